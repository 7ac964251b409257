"""The agent's NVML code on a real card, checked against nvidia-smi and against real allocations."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

from gpudeck.agent.hardware.foreign import foreign_mib

HOLDER = """
import ctypes, sys
cuda, context, memory = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert cuda.cuCtxSetCurrent(context) == 0
size = int(sys.argv[1]) << 20
if not size:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    assert cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
    print(total.value >> 20, flush=True)
else:
    print(cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(size)), flush=True)
sys.stdin.read()
"""


@contextmanager
def held(card, size_mib, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", card.uuid)
    command = [sys.executable, "-c", HOLDER, str(size_mib)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process.pid, int(process.stdout.readline())


def test_each_card_reads_as_nvidia_smi_shows_it(source):
    query = "--query-gpu=index,uuid,name,memory.total,memory.reserved"
    shown = subprocess.check_output(
        ["nvidia-smi", query, "--format=csv,noheader,nounits"], text=True
    )
    assert source.count() == len(shown.splitlines())
    for line in shown.splitlines():
        index, uuid, model, total_mib, reserved_mib = line.split(", ")
        card = source.read(int(index))
        assert (card.uuid, card.model) == (uuid, model)
        assert card.memory_mib == pytest.approx(int(total_mib), abs=1)
        assert card.reserved_mib == pytest.approx(int(reserved_mib), abs=1)
    assert source.new_xids() == []


def test_what_a_card_offers_is_what_cuda_can_use(source, monkeypatch):
    card = source.read(0)
    with held(card, 0, monkeypatch) as (_, cuda_total_mib):
        assert 0 <= cuda_total_mib - (card.memory_mib - card.reserved_mib) <= 1


def test_a_process_is_foreign_unless_it_is_a_pods_own(source, monkeypatch):
    before_mib = foreign_mib(source.read(0), lambda _: False, 0)
    with held(source.read(0), 2048, monkeypatch) as (pid, status):
        card = source.read(0)
        assert status == 0
        assert source.cgroup_of(pid)
    # The process also has a context, of some hundred MiB.
    assert 2048 < foreign_mib(card, lambda _: False, 0) - before_mib < 3072
    assert foreign_mib(card, lambda other: other == pid, 3072) == before_mib
