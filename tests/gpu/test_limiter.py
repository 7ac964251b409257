"""The limiter's scenarios on a real card."""

from gpudeck.agent.hardware.kernel import limited_pids
from tests.gpu.timeouts import run
from tests.limiter.scenarios import *  # noqa: F403
from tests.limiter.scenarios import MARGIN_MIB


def test_nvidia_smi_shows_the_share(rig):
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    assert run(query, rig.share(4096)).stdout.strip() == "4096"


def test_a_context_is_charged_no_less_than_it_takes(rig):
    before_mib = rig.used_mib()
    free_mib, total_mib = rig.start(rig.share(4096))("memory()")
    assert 0 <= total_mib - free_mib - (rig.used_mib() - before_mib) <= MARGIN_MIB


def test_the_agent_sees_what_each_process_uses_and_which_has_the_limiter(rig, source):
    limited, plain = rig.start(rig.share(4096)), rig.start()
    assert plain("take(6144)") == 0
    seen = {process.pid: process for process in source.read(0).processes}
    assert seen[limited.process.pid].memory_mib < 1024 < 6144 < seen[plain.process.pid].memory_mib
    assert limited_pids() & seen.keys() == {limited.process.pid}
    assert source.read(0).utilisation_percent is not None
