"""Which profile a pod is sent to, and where it then goes."""

import jsonpatch
import pytest

from gpudeck.admission.mutation import prepare_pod
from gpudeck.admission.routing import route_cpu_pod
from gpudeck.cluster.convert import may_be_ours
from gpudeck.model.clusters import parse_cluster
from gpudeck.model.settings import Settings
from gpudeck.snapshots.described import of_cluster_file
from tests.builders import cards, cpus, node, planner, pod, slim


def scheduler_of(written, **settings):
    settings = Settings(**settings)
    once = jsonpatch.apply_patch(written, prepare_pod(written, settings).patch)
    assert prepare_pod(once, settings).patch == []
    return once["spec"]["schedulerName"]


@pytest.mark.parametrize("delivery", ["env", "device-plugin"])
@pytest.mark.parametrize("limits", ["1Gi", 2, {"nvidia.com/gpumem": 100, "cpu": 1}])
def test_a_gpu_pod_gets_gpudecks_scheduler_name(limits, delivery):
    written = pod("p", limits, nodeSelector={"pool": "a"})
    assert scheduler_of(written, delivery=delivery) == "gpudeck"
    assert scheduler_of(written, delivery=delivery, scheduler_name="cards") == "cards"


def test_a_copy_of_a_pod_of_the_removed_profile_is_routed_afresh_with_no_warning():
    changes = prepare_pod(pod("copy", 1, schedulerName="gpudeck-sampled"), Settings())
    assert changes.warnings == []
    assert scheduler_of(pod("copy", 1, schedulerName="gpudeck-sampled")) == "gpudeck"


def test_a_pod_of_the_removed_profile_is_ours_only_once_it_is_bound():
    """No profile would take the waiting pod, so the queue must keep no room for that pod."""
    waiting = pod("old", 1, schedulerName="gpudeck-sampled")
    running = pod("old", 1, schedulerName="gpudeck-sampled", nodeName="gpu")
    assert may_be_ours(slim(running), Settings())
    assert not may_be_ours(slim(waiting), Settings())


def daemon():
    written = pod("daemon")
    written["metadata"]["ownerReferences"] = [{"kind": "DaemonSet", "controller": True}]
    return written


@pytest.mark.parametrize(
    "written",
    [
        daemon(),
        pod("anothers", schedulerName="volcano"),
        pod("bound", nodeName="gpu"),
        pod("nvidias", {"nvidia.com/gpu": 1}),
        pod("claim", resourceClaims=[{"name": "gpu", "resourceClaimName": "gpu"}]),
        pod("member", labels={"scheduling.x-k8s.io/pod-group": "job"}),
    ],
    ids=lambda each: each["metadata"]["name"],
)
def test_some_pods_with_no_card_are_left_alone(written):
    settings = Settings(take_cpu_pods=True)
    assert route_cpu_pod(pod("plain"), settings).patch
    assert route_cpu_pod(written, settings).patch == []


@pytest.mark.parametrize(("takes", "wanted"), [(False, "idle"), (True, "full")])
def test_plan_puts_a_pod_with_no_card_where_the_cluster_would(takes, wanted):
    nodes = node("full", cards(), cpu=8), node("idle", cards(), cpu=32)
    plan = planner(*nodes, takeCpuPods=takes)
    assert plan.place(slim(pod("tenant", cpus(4, 1), nodeName="full"))).node == "full"
    assert plan.place(slim(pod("web", cpus(2)))).node == wanted


def test_a_pod_with_no_card_does_not_count_as_waiting_for_one():
    pods = of_cluster_file(parse_cluster({"nodes": [node("gpu", cards())]})).state.pods
    for written in (
        pod("web", schedulerName="gpudeck-cpu"),
        pod("job", 1, schedulerName="gpudeck"),
    ):
        written["metadata"]["uid"] = written["metadata"]["name"]
        pods.put(slim(written))
    assert [each.metadata.name for each in pods.waiting()] == ["job"]
