"""Which profile a pod is sent to, and where it then goes."""

import jsonpatch
import pytest

from gpudeck.admission.mutation import prepare_pod
from gpudeck.admission.routing import route_cpu_pod
from gpudeck.cluster.convert import needs_of
from gpudeck.decisions.sampling import decide_from_sample
from gpudeck.model.clusters import parse_cluster
from gpudeck.model.settings import Settings
from gpudeck.placement.refusals import Unschedulable
from gpudeck.snapshots.described import of_cluster_file
from tests.builders import GPU, cards, container, cpus, gang, node, planner, pod, slim

SPREAD = {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}


def scheduler_of(written, **settings):
    settings = Settings(**settings)
    once = jsonpatch.apply_patch(written, prepare_pod(written, settings).patch)
    assert prepare_pod(once, settings).patch == []
    return once["spec"]["schedulerName"]


@pytest.mark.parametrize("delivery", ["env", "device-plugin"])
@pytest.mark.parametrize("limits", ["1Gi", 2, {"nvidia.com/gpumem": 100, "cpu": 1}])
def test_a_plain_pod_is_sampled_only_if_that_is_on(limits, delivery):
    written = pod("p", limits, nodeSelector={"pool": "a"})
    assert scheduler_of(written, delivery=delivery) == "gpudeck"
    on = {"sample_nodes": True, "enforcement": "limiter", "delivery": delivery}
    assert scheduler_of(written, **on) == "gpudeck-sampled"


@pytest.mark.parametrize(
    "written",
    [
        pod("named", 1, schedulerName="gpudeck"),
        pod("volume", 1, volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": "v"}}]),
        pod("port", container("main", 1, ports=[{"hostPort": 80}])),
        pod("other-resource", {GPU: 1, "rdma/hca": 1}),
        pod("preference", 1, topologySpreadConstraints=[SPREAD]),
        pod("spread", 1, options={"policy": "spread"}),
        gang("job", 2, 1)[0],
    ],
    ids=lambda each: each["metadata"]["name"],
)
def test_every_node_is_examined_for_a_pod_that_only_kube_scheduler_can_judge(written):
    assert scheduler_of(written, sample_nodes=True) == "gpudeck"


def test_a_copy_of_a_sampled_pod_is_routed_afresh_with_no_warning():
    changes = prepare_pod(pod("copy", 1, schedulerName="gpudeck-sampled"), Settings())
    assert changes.warnings == []
    assert scheduler_of(pod("copy", 1, schedulerName="gpudeck-sampled")) == "gpudeck"


def chosen(written, sample, **options):
    nodes = [node("t4", cards(), count=2), node("a10", cards("24Gi", model="A10")), node("plain")]
    state = of_cluster_file(parse_cluster({"nodes": nodes})).state
    table, waiting = state.ledger.table, slim(written)
    masks = table.mask_of(sample), table.mask_of(table.columns)
    return decide_from_sample(state, waiting, needs_of(waiting, Settings()), *masks, **options)


def test_the_sample_serves_unless_it_lacks_room_or_another_node_is_much_better():
    assert chosen(pod("p", 1), ["t4-1", "plain"]).node == "t4-1"
    assert chosen(pod("p", "20Gi"), ["t4-1", "plain"]).node == "a10"
    choosy = pod("p", 1, options={"prefer-models": "A10"})
    assert chosen(choosy, ["t4-1"]).node == "a10"
    assert chosen(choosy, ["t4-1"], is_nominated=True).node == "t4-1"


def test_a_refusal_covers_the_nodes_outside_the_sample():
    refused = chosen(pod("p", "30Gi"), ["plain"])
    assert isinstance(refused, Unschedulable)
    assert refused.nodes == {"t4-0", "t4-1", "a10", "plain"}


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
