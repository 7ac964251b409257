"""The container's card as NVML shows it. NVML's figure for a process is the truth to count by."""

from ctypes import byref, c_uint, c_void_p, create_string_buffer

from gpudeck.limiter.probe import declarations as nvidia
from gpudeck.limiter.probe.allocations import take_linear
from gpudeck.limiter.probe.card import Card
from gpudeck.limiter.probe.declarations import MIB
from gpudeck.limiter.probe.progress import Failure, comes_true
from gpudeck.limiter.probe.routes import CallFailed, through_dlsym

# NVML's figures can follow an allocation or a free about a second late.
CATCH_UP_SECONDS = 3.0
_MOST_PROCESSES = 1024
# Another tenant is unlikely to allocate and free one of these sizes just as the probe does.
_TELLTALE_SIZES_MIB = (202, 334, 278)
_TELLTALE_SLACK_MIB = 16


class Nvml:
    def __init__(self, uuid: str) -> None:
        self._call = through_dlsym("libnvidia-ml.so.1").call
        self._call("nvmlInit_v2")
        self._handle = self._handle_of(uuid)

    def total_mib(self) -> int:
        memory = nvidia.NvmlMemory()
        self._call("nvmlDeviceGetMemoryInfo", self._handle, byref(memory))
        return int(memory.total) // MIB

    def used_mib_by_pid(self) -> dict[int, int]:
        return {pid: used // MIB for pid, used in self._used_bytes_by_pid().items()}

    def own_pid(self, card: Card) -> int | None:
        """Returns NVML's PID for this process, or None if NVML says that it has no such figures.

        NVML may list the host's PIDs, so the process is known by how its figure follows a trial.
        """
        if not self._has_figures():
            return None
        for mib in _TELLTALE_SIZES_MIB:
            before = self.used_mib_by_pid()
            memory = take_linear(card, mib)
            risen = self._moved_by(mib, before)
            memory.free()
            if len(fallen := self._moved_by(-mib, risen)) == 1:
                return next(iter(fallen))
        raise Failure("no figure in NVML's list of processes followed an allocation and its free")

    def _moved_by(self, change_mib: int, before: dict[int, int]) -> dict[int, int]:
        """Returns the new figure of each process whose figure soon changes by that much."""

        def moved() -> dict[int, int]:
            return {
                pid: mib
                for pid, mib in self.used_mib_by_pid().items()
                if pid in before and abs(mib - before[pid] - change_mib) <= _TELLTALE_SLACK_MIB
            }

        comes_true(moved, CATCH_UP_SECONDS)
        return moved()

    def _has_figures(self) -> bool:
        try:
            return set(self._used_bytes_by_pid().values()) != {nvidia.NVML_VALUE_NOT_AVAILABLE}
        except CallFailed as error:
            if error.code != nvidia.NVML_ERROR_NOT_SUPPORTED:
                raise
            return False

    def _used_bytes_by_pid(self) -> dict[int, int]:
        count = c_uint(_MOST_PROCESSES)
        processes = (nvidia.NvmlProcess * _MOST_PROCESSES)()
        self._call("nvmlDeviceGetComputeRunningProcesses_v3", self._handle, byref(count), processes)
        return {process.pid: process.usedGpuMemory for process in processes[: count.value]}

    def _handle_of(self, uuid: str) -> c_void_p:
        count = c_uint()
        self._call("nvmlDeviceGetCount_v2", byref(count))
        for index in range(count.value):
            handle = c_void_p()
            listed = create_string_buffer(nvidia.NVML_DEVICE_UUID_V2_BUFFER_SIZE)
            self._call("nvmlDeviceGetHandleByIndex_v2", index, byref(handle))
            self._call("nvmlDeviceGetUUID", handle, listed, len(listed))
            if listed.value.decode() == uuid:
                return handle
        raise Failure(f"NVML listed no card with CUDA's UUID, {uuid}")
