"""Real cards, through NVIDIA's management library."""

from collections.abc import Iterator
from contextlib import contextmanager

import pynvml

from gpudeck.agent.source import Reading, SourceError

_MIB = 1 << 20


class NvmlSource:
    def __init__(self) -> None:
        self._started = False

    def count(self) -> int:
        with _translated():
            # After a reboot the driver may come up later than the agent.
            if not self._started:
                pynvml.nvmlInit()
                self._started = True
            return int(pynvml.nvmlDeviceGetCount())

    def read(self, index: int) -> Reading:
        with _translated():
            card = pynvml.nvmlDeviceGetHandleByIndex(index)
            pci = pynvml.nvmlDeviceGetPciInfo(card)
            try:
                memory = pynvml.nvmlDeviceGetMemoryInfo(card, version=pynvml.nvmlMemory_v2)
            except pynvml.NVMLError_FunctionNotFound:
                # Drivers before R510 do not tell their reserve.
                memory = pynvml.nvmlDeviceGetMemoryInfo(card)
            return Reading(
                uuid=pynvml.nvmlDeviceGetUUID(card),
                index=index,
                model=pynvml.nvmlDeviceGetName(card),
                pci_address=(pci.domain, pci.bus, pci.device),
                memory_mib=memory.total // _MIB,
                reserved_mib=-(-getattr(memory, "reserved", 0) // _MIB),
            )


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except pynvml.NVMLError as error:
        raise SourceError(f"NVML: {error}") from error
