"""Where soft preferences take a GPU pod. tests/comparison checks the scores themselves."""

from collections import Counter

import pytest

import gpudeck
from gpudeck.cluster.convert import needs_of
from gpudeck.decisions.placing import best_placement, decide
from gpudeck.model.kept_room import Purpose
from gpudeck.placement.effort import UNITS_PER_POD, Effort
from gpudeck.placement.reservations import Reservation
from tests.builders import cards, container, gang, names, node, pod, slim, within
from tests.unit.simulation import Simulation
from tests.unit.test_any_object import snapshot_of
from tests.unit.virtual_time import in_virtual_time
from tests.whole_pods import (
    HOSTNAME,
    PREFERRED,
    ZONE,
    asking,
    bound_claim,
    mounting,
    rather_apart,
    rather_beside,
    rather_in,
    rather_spread,
)

pytestmark = pytest.mark.usefixtures("no_failure_is_swallowed")
SERVER = asking("2Gi", cpu=1)
DRAINING = [{"key": "draining", "effect": "PreferNoSchedule"}]


def zoned(*node_names, each=2, **fields):
    """A node's zone is the first letter of its name."""
    return [node(name, cards(count=each), labels={ZONE: name[0]}, **fields) for name in node_names]


def replicas(count, main=SERVER, **fields):
    return [pod(f"shop-web-{number}", main, **fields) for number in range(count)]


def planned_nodes(nodes, pods):
    return [planned.node for planned in gpudeck.plan(pods, cluster={"nodes": nodes}).pods]


def both(one, other):
    return one | other | {"affinity": one["affinity"] | other["affinity"]}


def reserve(state, manifest, effort=None):
    """Reserves the pod's best room as the cycle does, and returns the node."""
    waiting = slim(within("shop", manifest))
    uid = waiting.metadata.uid = waiting.metadata.name
    needs = needs_of(waiting, state.settings)
    nodes = state.node_filters.feasible(waiting, needs).nodes
    placement = best_placement(state, needs, waiting, nodes, effort)
    state.reservations.add(Reservation(Purpose.BINDING, uid, placement.allocation))
    return placement.node


@in_virtual_time
async def test_replicas_keep_apart_where_their_volume_reaches_and_then_share_nodes():
    nodes = zoned("a1", "a2", "a3", "b1")
    sim = Simulation(*nodes)
    web = replicas(6, **rather_apart("web"), **mounting("shop-models"))
    sim.apply(*bound_claim("shop-models", mode="ReadWriteMany", zone="a"))
    assert await sim.after(*web) == names(web)
    placed = Counter(each.spec.node_name for each in sim.pods.values())
    assert placed == {"a1": 2, "a2": 2, "a3": 2}
    assert set(planned_nodes(nodes, replicas(6))) == {"a1"}


@pytest.mark.parametrize("rule", [rather_apart, rather_spread])
def test_a_burst_of_reservations_keeps_apart_before_any_pod_is_bound(rule):
    state = snapshot_of(node("gpu", cards(count=2), count=40)).state
    assert len({reserve(state, each) for each in replicas(32, **rule("web"))}) == 32


def test_replicas_spread_over_the_zones_and_pack_within_each():
    nodes = [*zoned("a1", "a2", "b1", "b2", "c1", "c2"), node("0-no-zone", cards(count=2))]
    placed = planned_nodes(nodes, replicas(6, **rather_spread("web", ZONE)))
    assert Counter(placed) == {"a1": 2, "b1": 2, "c1": 2}


def test_a_pod_takes_the_heaviest_preference_that_has_room_and_never_waits_for_one():
    pods = replicas(4, asking(2, cpu=1), **rather_in(b=20, c=90))
    assert planned_nodes(zoned("a1", "b1", "c1"), pods) == ["c1", "b1", "a1", None]


@pytest.mark.parametrize(("near", "apart", "expected"), [(90, 10, "b1"), (10, 90, "a1")])
def test_affinity_and_anti_affinity_are_weighed_against_each_other(near, apart, expected):
    there = {"nodeSelector": {ZONE: "b"}}
    others = [pod(app, SERVER, labels={"app": app}, **there) for app in ("cache", "web")]
    torn = both(rather_beside("cache", weight=near), rather_apart("web", weight=apart))
    assert planned_nodes(zoned("a1", "b1"), [*others, *replicas(1, **torn)])[-1] == expected


@pytest.mark.parametrize(
    ("scope", "expected"),
    [
        ({}, "a1"),
        ({"namespaces": ["data"]}, "b1"),
        ({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "data"}}}, "b1"),
        ({"namespaceSelector": {"matchLabels": {"tier": "gold"}}}, "a1"),
    ],
)
def test_a_term_counts_the_pods_of_the_namespaces_that_it_covers(scope, expected):
    cache = pod("cache", asking(None, cpu=1), labels={"app": "cache"}, nodeSelector={ZONE: "b"})
    pods = [pod("first", SERVER), within("data", cache)]
    pods += replicas(1, **rather_beside("cache", **scope))
    assert planned_nodes(zoned("a1", "b1"), pods) == ["a1", "b1", expected]


def test_a_soft_taint_outweighs_a_preferred_node_unless_the_pod_tolerates_it():
    nodes = [*zoned("a1"), *zoned("b1", taints=DRAINING)]
    tolerations = [{"key": "draining", "operator": "Exists"}]
    pods = [
        pod("first", SERVER),
        pod("wary", SERVER, **rather_in(b=100)),
        pod("tolerant", SERVER, **rather_in(b=100), tolerations=tolerations),
    ]
    assert planned_nodes(nodes, pods) == ["a1", "a1", "b1"]


@pytest.mark.parametrize(("weight", "expected"), [(60, "a1"), (40, "b1")])
def test_packing_outweighs_a_slight_preference(weight, expected):
    pods = [pod("first", SERVER), pod("choosy", SERVER, **rather_in(a=weight, b=100))]
    assert planned_nodes(zoned("a1", "b1"), pods) == ["a1", expected]


def test_containers_that_cannot_share_the_best_node_go_to_the_next_best():
    parts = [container(f"part-{number}", "10Gi") for number in range(3)]
    nodes = [*zoned("a1", "b1", each=3), *zoned("c1", each=2)]
    assert planned_nodes(nodes, [pod("trio", *parts, **rather_in(b=60, c=100))]) == ["b1"]


def test_a_pod_takes_its_reservation_even_if_a_better_node_has_come_free():
    state = snapshot_of(*zoned("a1", "b1")).state
    reserve(state, pod("blocker", 2, **rather_in(b=100)))
    manifest = pod("web", SERVER, **rather_in(b=100))
    assert reserve(state, manifest) == "a1"
    state.reservations.drop(state.reservations.find("blocker"))
    web = slim(within("shop", manifest))
    needs = needs_of(web, state.settings)
    for uid, expected in (("web", "a1"), ("unreserved", "b1")):
        web.metadata.uid = uid
        assert decide(state, web, needs, state.node_filters.feasible(web, needs)).node == expected


def test_of_hundreds_of_terms_the_heaviest_count_within_a_bounded_effort():
    state = snapshot_of(node("a", cards(), count=500), *zoned("b1")).state
    affinity = rather_in(b=100)["affinity"] | {"podAntiAffinity": {PREFERRED: []}}
    for number in range(900):
        light = rather_in(f"label-{number}", x=1)["affinity"]["nodeAffinity"][PREFERRED]
        affinity["nodeAffinity"][PREFERRED][:0] = light
        apart = rather_apart(f"app-{number}", f"domain-{number}", weight=1)["affinity"]
        affinity["podAntiAffinity"][PREFERRED] += apart["podAntiAffinity"][PREFERRED]
    assert reserve(state, pod("web", SERVER, affinity=affinity), effort := Effort()) == "b1"
    assert effort.used < 2 * UNITS_PER_POD


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"a1": 2}),
        (rather_in(b=100), {"b1": 2}),
        (rather_apart("job"), {"a1": 1, "a2": 1}),
        (rather_spread("job", ZONE), {"a1": 1, "b1": 1}),
    ],
)
@in_virtual_time
async def test_a_gangs_members_go_where_they_prefer_and_otherwise_stay_close(fields, expected):
    sim = Simulation(*zoned("a1", "a2", "b1", "b2"))
    await sim.after(*gang("a-job", 2, asking(1, cpu=1), **fields))
    assert Counter(each.spec.node_name for each in sim.pods.values()) == expected


def test_a_gang_that_fits_only_against_its_preferences_still_starts():
    workers = gang("worker", 2, asking(1, cpu=1), size=3, **rather_apart("job", HOSTNAME))
    (head,) = gang("head", 1, asking(None, cpu=8), size=3, options={"gang": "worker"})
    placed = planned_nodes(zoned("a1", "a2", cpu=8), [*workers, head])
    assert placed == ["a1", "a1", "a2"]
