"""No object stops the scheduler or a command. The API server's tier shows that it takes such."""

import random
import tracemalloc
from contextlib import suppress

import jsonpatch
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpudeck.admission.mutation import prepare_pod
from gpudeck.cluster import pods as cluster_pods
from gpudeck.cluster.convert import needs_of
from gpudeck.decisions.upkeep import follow_defrag
from gpudeck.kube.disruption_budgets import DisruptionBudget
from gpudeck.kube.isolation import decode_object
from gpudeck.kube.leases import Lease, Term
from gpudeck.kube.objects import Node, Pod
from gpudeck.model.clusters import parse_cluster
from gpudeck.model.errors import InputError
from gpudeck.model.grants import Charge
from gpudeck.model.settings import Settings
from gpudeck.operations.defrag.planner import DefragPlanner
from gpudeck.operations.explain.diagnosis.diagnose import diagnose
from gpudeck.operations.migrate.report import plan_migration
from gpudeck.operations.plan.planner import Planner
from gpudeck.operations.status import status_of
from gpudeck.placement.allocations import Allocation
from gpudeck.placement.effort import UNITS_PER_POD, Effort
from gpudeck.scheduler.extender.protocol import ExtenderArgs
from gpudeck.scheduler.leader import Leader
from gpudeck.snapshots.described import of_cluster_file
from gpudeck.snapshots.snapshot import Snapshot
from tests import awkward
from tests.builders import cards, container, node, pod, slim


def snapshot_of(*nodes):
    return of_cluster_file(parse_cluster({"nodes": list(nodes)}))


def stored(manifest, kind):
    own = {"uid": manifest["metadata"]["name"], "namespace": "default", "resourceVersion": "1"}
    body = msgspec.json.encode(manifest | {"metadata": manifest["metadata"] | own})
    return decode_object(body, kind)


def admitted(manifest):
    """A pod that the webhook refuses may still be there from before, or in another namespace."""
    with suppress(InputError):
        return jsonpatch.apply_patch(manifest, prepare_pod(manifest, Settings()).patch)
    return manifest


@given(st.integers(0, 1 << 32))
def test_every_object_is_read_whole_and_an_ordinary_pod_is_still_placed(seed):
    chance, names = random.Random(seed), ["odd-0", "odd-1", "gpu"]
    written = [awkward.any_pod(chance, f"pod-{n}", names) for n in range(12)]
    # A waiting pod's anti-affinity may keep a whole node, so there are more nodes than pods.
    spares = [f"spare-{number}" for number in range(len(written) + 1)]
    now = Snapshot(
        Settings(),
        snapshot_of(node("gpu", cards(count=4)), *(node(name, cards()) for name in spares)).nodes
        + [stored(awkward.any_node(chance, name), Node) for name in names[:2]],
        [stored(chance.choice([admitted(each), each]), Pod) for each in written],
        disruption_budgets=[
            stored(awkward.any_budget(chance, f"b-{n}"), DisruptionBudget) for n in range(2)
        ],
    )
    state = now.state
    now.heartbeats = [stored(awkward.any_lease(chance, name, names), Lease) for name in names]
    for lease in now.heartbeats:
        state.heartbeats.put(lease)
    assert not any(
        each.metadata.read_error for each in (*now.nodes, *now.pods, *now.disruption_budgets)
    )

    list(follow_defrag(state))
    extender = Leader(state, None, Term(lambda: True, state.clock.now)).extender

    def verdict_on(waiting, nodes):
        offer = msgspec.json.encode({"Pod": waiting, "NodeNames": nodes})
        return extender.filter(msgspec.json.decode(offer, type=ExtenderArgs))

    for waiting in state.pods.unbound.values():
        assert not verdict_on(waiting, names).error
        assert diagnose(now, waiting).cause
    for report in status_of(now).nodes:
        assert len(report.cards) == len(state.ledger.hosts[report.name].cards)
    assert plan_migration(now, [], []).steps
    assert verdict_on(stored(admitted(pod("plain", "1Gi")), Pod), spares).node_names
    assert DefragPlanner(now).stages(None, most_moves=2) == []


def test_a_pod_that_cannot_be_read_closes_the_cards_of_its_node_and_no_others(monkeypatch):
    now, read = (
        snapshot_of(node("a", cards(count=2)), node("b", cards())),
        cluster_pods.allocation_of,
    )

    def allocation_of(bound, held):
        if bound.spec.containers:
            raise OverflowError("a fault that nobody has found yet")
        return read(bound, held)

    monkeypatch.setattr(cluster_pods, "allocation_of", allocation_of)
    now.pods.append(stored(pod("odd", "1Gi", nodeName="a"), Pod))
    planner = Planner(now)
    assert [planner.place(slim(pod("plain", "9Gi"))).node for _ in range(2)] == ["b", None]
    assert "OverflowError: a fault that nobody has found yet" in now.why_unknown(now.pods[0])


@pytest.mark.parametrize("sizes_mib", [[9216] * 9, range(4100, 4100 + 23 * 101, 101)])
def test_the_work_for_a_pod_does_not_grow_with_the_nodes(sizes_mib):
    now, chance = snapshot_of(node("gpu", cards(count=8), count=200)), random.Random(0)
    ledger, effort = now.state.ledger, Effort()
    for host in ledger.hosts.values():
        used = (Charge(card.uuid, chance.randrange(300, 1200)) for card in host.cards)
        ledger.put(host.name, Allocation(host.name, tuple(used)))
    parts = (container(f"c-{n}", f"{mib}Mi") for n, mib in enumerate(sizes_mib))
    needs = needs_of(slim(pod("hard", *parts)), now.settings)
    assert not now.state.engine.place(needs, ledger.table.mask_of(ledger.hosts), effort)
    assert effort.used < 2 * UNITS_PER_POD


def test_memory_grows_in_step_with_a_pods_containers():
    def peak_bytes(count):
        manifest = awkward.many_containers("many", "1Gi")
        del manifest["spec"]["initContainers"][count:]
        tracemalloc.start()
        assert Planner(snapshot_of(node("gpu", cards()))).place(slim(admitted(manifest))).node
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak_bytes(3000) < 5 * peak_bytes(750)


def test_a_pod_is_refused_if_too_many_of_its_init_containers_ask_for_cards():
    def with_init(count):
        return pod("many", "1Gi", init=[container(f"c-{n}", "1Gi") for n in range(count)])

    assert prepare_pod(with_init(32), Settings()).patch
    with pytest.raises(InputError, match="33 init containers ask for cards; at most 32 may"):
        prepare_pod(with_init(33), Settings())
