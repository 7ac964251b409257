"""The agent's NVML code on a real card, checked against nvidia-smi and against real allocations."""

import pytest

from gpudeck.agent.hardware.foreign import foreign_mib
from tests.gpu.timeouts import run


def test_each_card_reads_as_nvidia_smi_shows_it(source):
    query = "--query-gpu=index,uuid,name,memory.total,memory.reserved"
    shown = run(["nvidia-smi", query, "--format=csv,noheader,nounits"])
    assert source.count() == len(shown.stdout.splitlines()), shown.stdout + shown.stderr
    for line in shown.stdout.splitlines():
        index, uuid, model, total_mib, reserved_mib = line.split(", ")
        card = source.read(int(index))
        assert (card.uuid, card.model) == (uuid, model)
        assert card.memory_mib == pytest.approx(int(total_mib), abs=1)
        assert card.reserved_mib == pytest.approx(int(reserved_mib), abs=1)
    assert source.new_xids() == []


def test_what_a_card_offers_is_what_cuda_can_use(rig, source):
    card = source.read(0)
    _, cuda_total_mib = rig.start()("memory()")
    assert 0 <= cuda_total_mib - (card.memory_mib - card.reserved_mib) <= 1


def test_a_process_is_foreign_unless_it_is_a_pods_own(rig, source):
    before_mib = foreign_mib(source.read(0), lambda _: False, 0)
    tenant = rig.start()
    assert tenant("take(2048)") == 0
    card = source.read(0)
    assert source.cgroup_of(tenant.process.pid)
    # The process also has a context, of some hundred MiB.
    assert 2048 < foreign_mib(card, lambda _: False, 0) - before_mib < 3072
    assert foreign_mib(card, lambda pid: pid == tenant.process.pid, 3072) == before_mib


def test_managed_memory_within_a_pods_grant_is_not_foreign(rig, source):
    granted_mib = 3072
    before_mib = foreign_mib(source.read(0), lambda _: False, 0)
    tenant = rig.start()
    assert tenant("take(2048, 'managed')") == 0
    # Managed memory takes no room on the card until its pages are moved there.
    prefetch = "cuda.cuMemPrefetchAsync(held[0][0], size(2048), 0, None)"
    assert tenant(f"{prefetch} or cuda.cuCtxSynchronize()") == 0
    card = source.read(0)
    assert foreign_mib(card, lambda _: False, 0) - before_mib > 2048

    def is_the_pods(pid):
        return pid == tenant.process.pid

    shown_mib = sum(process.memory_mib for process in card.processes if is_the_pods(process.pid))
    assert foreign_mib(card, is_the_pods, granted_mib, granted_mib - shown_mib) <= before_mib
