import jsonpatch
import pytest

from gpudeck.admission.mutation import prepare_pod
from gpudeck.cluster.convert import may_move, needs_of
from gpudeck.decisions.resizing import decide_resize, finished_resize
from gpudeck.kube.objects import Condition, Owner
from gpudeck.model.clusters import parse_cluster
from gpudeck.model.errors import InputError
from gpudeck.model.resizes import ResizeRequest
from gpudeck.model.usage import ContainerUsage, Excess, Usage
from gpudeck.snapshots.described import of_cluster_file
from tests.builders import cards, container, heartbeat, node, pod, slim
from tests.unit.test_enforcement import old_pod


def running(manifest, **settings):
    state = of_cluster_file(
        parse_cluster({"nodes": [node("gpu", cards(count=2))], "settings": settings})
    ).state
    manifest["metadata"] |= {"namespace": "default", "uid": "uid", "resourceVersion": "7"}
    made = slim(jsonpatch.apply_patch(manifest, prepare_pod(manifest, state.settings).patch))
    placed = state.engine.place(needs_of(made, state.settings), state.ledger.table.mask_of(["gpu"]))
    made.spec.node_name, made.metadata.annotations["gpudeck.io/grant"] = (
        "gpu",
        placed.grant.encode(),
    )
    state.pods.put(made)
    return state, made


def resized(state, made, gib, name="main"):
    return decide_resize(state, made, ResizeRequest(1, name, gib * 1024), [])


@pytest.mark.parametrize(
    ("manifest", "settings", "name", "gib", "words"),
    [
        (pod("p", 1), {}, "main", 4, "it has its card to itself"),
        (pod("p", "8Gi", options={"split": "2"}), {}, "main", 6, "shares of several cards"),
        (pod("p", "2Gi"), {}, "other", 4, "no container 'other' with a share"),
        (pod("p", "2Gi", init=[container("load", "1Gi")]), {}, "load", 4, "an init container"),
        (pod("p", "2Gi"), {}, "main", 16, "only below the 16 GiB of its card"),
        (pod("p", "16Gi"), {}, "main", 4, "only below the 16 GiB of its card"),
        (pod("p", "2Gi"), {"driverLimit": True}, "main", 4, "the driver holds it"),
        (pod("p", "2Gi", labels={"kueue.x-k8s.io/queue-name": "q"}), {}, "main", 4, "Kueue"),
    ],
)
def test_what_cannot_be_resized_says_why(manifest, settings, name, gib, words):
    with pytest.raises(InputError, match=words):
        resized(*running(manifest, **settings), gib, name)


def test_a_pod_with_the_limiter_of_release_0_1_can_be_resized():
    state, made = running(pod("p", "2Gi"))
    made.spec.init_containers = slim(old_pod()).spec.init_containers
    assert resized(state, made, 4).more.charges[0].memory_mib == 2048


def test_only_what_passes_the_pods_peak_is_held():
    tied = pod("p", "2Gi", init=[container("load", "6Gi")], options={"same-card": "true"})
    state, made = running(tied)
    assert resized(state, made, 6).more is None
    assert resized(state, made, 7).more.charges[0].memory_mib == 1024


def test_a_growth_is_held_until_a_later_version_is_seen_and_then_counts_once():
    state, made = running(pod("p", "2Gi"))
    made.metadata.owner_references = (Owner("ReplicaSet", "web", controller=True),)
    made.status.conditions = (Condition("Ready", "True"),)
    resize = resized(state, made, 5)
    state.holds.hold_growth("uid", resize.more, version=7)
    state.pods.put(made)
    assert (state.ledger.uses("gpu")[0].memory_mib, may_move(made, state.settings)) == (5120, True)
    made.metadata.annotations |= resize.annotations
    made.metadata.resource_version = "8"
    state.pods.put(made)
    assert (state.ledger.uses("gpu")[0].memory_mib, may_move(made, state.settings)) == (5120, False)


def test_a_growth_under_the_limiter_ends_only_with_the_agents_report_of_that_growth():
    state, made = running(pod("p", "2Gi"))
    assert resized(state, made, 4).outcome == "Resized"
    made.metadata.annotations["env.gpudeck.io/main.ld.so.preload"] = "/.gpudeck/limiter.so"
    growth = resized(state, made, 4)
    made.metadata.annotations |= growth.annotations
    state.pods.put(made)
    assert (growth.outcome, list(state.pods.resizing)) == ("Growing", ["uid"])

    def after_report(grown):
        own = {"pod": "uid", "container": "main", "share_mib": 4096, "protection": "limiter"}
        seen = ContainerUsage(uuid="GPU-a", grown=grown, **own)
        state.heartbeats.put(heartbeat("gpu", Usage(1, containers=(seen,))))
        return finished_resize(state, made)

    assert (after_report(""), after_report("6")) == (None, None)
    made.metadata.annotations |= (done := after_report("7")).annotations
    state.pods.put(made)
    assert (done.outcome, state.pods.resizing) == ("Resized", {})


def test_a_pod_may_grow_into_what_it_already_uses_and_its_neighbour_may_not():
    state, made = running(pod("p", "2Gi"))
    uuid = state.ledger.hosts["gpu"].cards[0].uuid
    state.heartbeats.put(heartbeat("gpu", Usage(1, excesses=(Excess("uid", uuid, 12288),))))
    assert resized(state, made, 12).more.charges[0].memory_mib == 10240
    state.ledger.put("other", state.ledger.allocations["uid"])
    state.heartbeats.put(heartbeat("gpu", Usage(1, excesses=(Excess("other", uuid, 12288),))))
    with pytest.raises(InputError, match="its card has 2 GiB free"):
        resized(state, made, 12)
