import pytest

from gpudeck.cluster.snapshot import Snapshot
from gpudeck.model.grants import Grant, Share
from gpudeck.model.settings import Settings
from gpudeck.operations.doctor import runtime
from gpudeck.operations.doctor.findings import Context
from gpudeck.operations.doctor.probes import ProbeResult
from gpudeck.operations.doctor.tenant_path import judge
from tests.builders import container, pod, slim

GRANT = {"gpudeck.io/grant": Grant.of({"main": (Share("GPU-a", 0, 1),)}).encode()}
PLAIN = slim(pod("probe", "1Mi", annotations=GRANT))
LIMITED = slim(pod("probe", "1Mi", annotations=GRANT, init=[container("gpudeck-limiter")]))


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


async def test_a_refused_probe_that_is_being_deleted_is_no_finding_of_the_next_run():
    def refused(name, **metadata):
        written = pod(name, "1Mi", annotations=GRANT, nodeName="gpu")
        written["metadata"] |= {"namespace": "lab", **metadata}
        state = {"waiting": {"reason": "RunContainerError", "message": "no such device"}}
        return slim(written | {"status": {"containerStatuses": [{"name": "main", "state": state}]}})

    pods = [refused("probe", deletionTimestamp="2026-01-01T00:00:00Z"), refused("tenant")]
    context = Context(None, Snapshot(Settings(), [], pods), "gpudeck", "lab")
    assert [each.subject async for each in runtime.containers(context)] == ["lab/tenant"]
