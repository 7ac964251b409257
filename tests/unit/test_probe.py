import pytest

from gpudeck.model.grants import Grant, Share
from gpudeck.operations.doctor.probes import ProbeResult
from gpudeck.operations.doctor.tenant_path import judge
from tests.builders import pod, slim

GRANT = {"gpudeck.io/grant": Grant.of({"main": (Share("GPU-a", 0, 1),)}).encode()}
PLAIN = slim(pod("probe", "1Mi", annotations=GRANT))
PRELOAD = {"env.gpudeck.io/main.ld.so.preload": "/.gpudeck/limiter.so"}
LIMITED = slim(pod("probe", "1Mi", annotations=GRANT | PRELOAD))


@pytest.mark.parametrize(
    ("probe", "sizes", "problem"),
    [
        (PLAIN, {"GPU-a": "16384"}, None),
        (LIMITED, {"GPU-a": "1"}, None),
        (PLAIN, {"GPU-b": "16384"}, "a GPU pod was granted GPU-a, and sees GPU-b"),
        (PLAIN, {"GPU-a": "1", "GPU-b": "1"}, "a GPU pod was granted GPU-a, and sees GPU-a, GPU-b"),
        (LIMITED, {"GPU-a": "16384"}, "the limiter does not hold a GPU pod to its share"),
        (slim(pod("probe", "1Mi")), {"GPU-a": "16384"}, "a GPU pod ran with no grant"),
    ],
)
def test_a_probe_has_to_see_its_own_card_and_no_other(probe, sizes, problem):
    finding = judge(ProbeResult(probe, sizes=sizes))
    assert (finding and finding.problem) == problem
