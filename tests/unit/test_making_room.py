"""Plans to preempt and to move pods, carried out by plain arithmetic."""

import itertools
import random
from collections import Counter
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from gpudeck.admission.mutation import prepare_pod
from gpudeck.cluster.convert import needs_of
from gpudeck.cluster.team_objects import TeamObject
from gpudeck.decisions.upkeep import follow_defrag
from gpudeck.dialects.options import PINNED_LABEL, STAYS_PUT
from gpudeck.kube.objects import Condition, Owner
from gpudeck.model.clusters import parse_cluster
from gpudeck.model.expectations import Expectation
from gpudeck.model.grants import Share
from gpudeck.operations.defrag.planner import DefragPlanner
from gpudeck.operations.explain.diagnosis.diagnose import diagnose
from gpudeck.placement.effort import UNITS_PER_PREEMPTION, Effort
from gpudeck.placement.losses import Importance, Weight
from gpudeck.placement.victim_rules import Evictable, VictimRules
from gpudeck.placement.victims import VictimSearch
from gpudeck.snapshots.described import of_cluster_file
from tests.builders import (
    COMPUTE,
    GPUSHARE_MEMORY,
    MEMORY,
    PERCENT,
    allowing,
    cards,
    container,
    node,
    pod,
    shape,
    slim,
    team,
)

SHAPES = [
    *(pod("", f"{gib}Gi") for gib in (2, 3, 5, 8, 11)),
    pod("", {PERCENT: 40}),
    pod("", {MEMORY: "1Gi", COMPUTE: 60}),
    pod("", "8Gi", options={"split": "2"}),
    pod("", container("a", "6Gi"), container("b", "7Gi")),
    pod("", 1),
    pod("", 2),
]
NODES = [node("a", cards(count=3)), node("b", cards("24Gi", reserved="512Mi"), cards())]


class World:
    def __init__(self, nodes=NODES, **settings):
        cluster = parse_cluster({"nodes": nodes, "settings": settings})
        self.now = of_cluster_file(cluster)
        self.state = self.now.state
        self.offered_mib = {
            card.uuid: card.offered_mib for each in cluster.nodes for card in each.cards
        }
        self.shares = {}

    def create(self, name, manifest, *, priority=0):
        made = slim(prepare_pod(manifest, self.now.settings).edited)
        made.metadata.name = made.metadata.uid = name
        made.metadata.namespace, made.spec.scheduler_name = "default", "gpudeck"
        made.metadata.owner_references = (Owner("ReplicaSet", name, controller=True),)
        made.spec.priority, made.status.conditions = priority, (Condition("Ready", "True"),)
        return made

    def place(self, made, nodes=None):
        mask = self.state.ledger.table.mask_of(nodes or self.state.ledger.hosts)
        return self.state.engine.place(needs_of(made, self.now.settings), mask)

    def add(self, made, *, may_wait=False):
        if placement := self.place(made):
            made.spec.node_name = placement.node
            made.metadata.annotations["gpudeck.io/grant"] = placement.grant.encode()
            self.shares[made.metadata.uid] = placement.grant.shares
        if placement or may_wait:
            self.now.pods.append(made)
            self.state.pods.put(made)
        return made

    def is_within_cards(self, *more, without=()):
        mib, compute, holders, whole = Counter(), Counter(), Counter(), set()
        for shares in (*(each for uid, each in self.shares.items() if uid not in without), *more):
            holders.update({share.uuid for share in shares})
            for share in shares:
                mib[share.uuid] += share.memory_mib
                compute[share.uuid] += share.compute_percent
                whole |= {share.uuid} if share.whole else set()
        return all(
            mib[uuid] <= offered
            and compute[uuid] <= 100
            and (uuid not in whole or holders[uuid] == 1)
            for uuid, offered in self.offered_mib.items()
        )


def crowded(chance, *, pods, nodes=NODES):
    world = World(nodes)
    for number in range(pods):
        drawn = chance.choice(SHAPES[:9] * 3 + SHAPES)
        spread = {"annotations": drawn["metadata"]["annotations"] | {"gpudeck.io/policy": "spread"}}
        made = world.create(
            f"pod-{number}", drawn | {"metadata": spread}, priority=chance.randrange(3)
        )
        world.add(made)
    return world


def cheapest_victim_set(world, waiter, budgets):
    def evictable(uid):
        priority = world.state.ledger.allocations[uid].priority
        return (
            Evictable(Importance(priority=priority), "odd" * (int(uid[-1]) % 2))
            if priority < 2
            else None
        )

    search = VictimSearch(
        world.state.ledger,
        needs_of(waiter, world.now.settings),
        VictimRules(evictable, budgets),
        Effort(UNITS_PER_PREEMPTION),
    )
    search.consider(world.state.ledger.hosts)
    return next(search.victim_sets(), None), evictable


def test_a_preemption_fits_its_pod_within_the_budgets_and_spares_all_that_it_can():
    carried_out = 0
    for seed in range(150):
        chance = random.Random(seed)
        world, allowed = crowded(chance, pods=14), chance.randrange(3)
        waiter = world.create("waiter", chance.choice(SHAPES))
        victim_set, evictable = cheapest_victim_set(world, waiter, {"odd": allowed})
        if not (victim_set and victim_set.victims):
            continue
        carried_out += 1
        assert sum(evictable(uid).pdb == "odd" for uid in victim_set.victims) <= allowed, seed
        ledger = world.state.ledger
        allocations = {uid: ledger.allocations[uid] for uid in victim_set.victims}
        for uid in allocations:
            del world.shares[uid]
            ledger.release(uid)
        assert world.is_within_cards(victim_set.placement.grant.shares), seed
        assert world.place(waiter), seed
        for uid, allocation in allocations.items():
            ledger.put(uid, allocation)
            assert not world.place(waiter, [allocation.node]), seed
            ledger.release(uid)
    assert carried_out > 40


@pytest.mark.parametrize(("wanted_gib", "compute"), [(12, 0), (7, 0), (1, 70)])
def test_for_one_share_no_other_set_of_victims_is_cheaper(wanted_gib, compute):
    def cost(world, victims, evictable):
        lost_mib, pods = Counter(), Counter()
        for uid in victims:
            pods[evictable(uid).importance] += 1
            for share in world.shares[uid]:
                percent = 100 if share.whole else share.compute_percent
                of_card_mib = world.offered_mib[share.uuid] * percent // 100
                lost_mib[evictable(uid).importance] += max(share.memory_mib, of_card_mib)
        return tuple(
            (each, Weight(capacity_mib=lost_mib[each]), pods[each])
            for each in sorted(pods, reverse=True)
        )

    compared = 0
    for seed in range(60):
        world = crowded(random.Random(seed), pods=24 if compute else 14)
        limits = {MEMORY: f"{wanted_gib}Gi"} | ({COMPUTE: compute} if compute else {})
        waiter = world.create("waiter", pod("", limits))
        victim_set, evictable = cheapest_victim_set(world, waiter, {"odd": 99})
        everybody, costs = world.shares, []
        for uuid in world.offered_mib:
            wanted = [Share(uuid, 0, wanted_gib * 1024, compute)]
            there = [
                uid
                for uid, shares in everybody.items()
                if evictable(uid) and any(share.uuid == uuid for share in shares)
            ]
            for count in range(len(there) + 1):
                for victims in itertools.combinations(there, count):
                    if world.is_within_cards(wanted, without=victims):
                        costs.append(cost(world, victims, evictable))
        assert (victim_set and victim_set.cost) == min(costs, default=None), seed
        compared += bool(victim_set and victim_set.victims)
    assert compared > 10


def test_small_shares_go_before_a_job_of_several_cards():
    world = World([node("a", cards(count=3))])
    world.add(world.create("job-0", pod("", 2)))
    small = [world.add(world.create(f"small-{n}", pod("", "4Gi"))).metadata.uid for n in range(4)]
    victim_set, _ = cheapest_victim_set(world, world.create("waiter", pod("", 1)), {"odd": 99})
    assert list(victim_set.victims) == small


@pytest.mark.parametrize("goal", ["waiting", "cards"])
def test_each_move_fits_before_its_pod_leaves_and_the_gain_is_real(goal):
    gained = 0
    for seed in range(100):
        chance = random.Random(seed)
        world = crowded(chance, pods=chance.randrange(4, 9))
        for number in range(2 * (goal == "waiting")):
            world.add(world.create(f"waiter-{number}", chance.choice(SHAPES[-3:])), may_wait=True)
        idle = len(world.offered_mib) - len(
            {each.uuid for held in world.shares.values() for each in held}
        )
        stages = DefragPlanner(world.now).stages(goal, most_moves=4)
        moves = [move for stage in stages for move in stage.gain.moves]
        assert len({move.uid for move in moves}) == len(moves) <= 4, seed
        for stage in stages:
            for move in stage.gain.moves:
                assert world.is_within_cards(move.target.grant.shares), seed
                world.shares[move.uid] = move.target.grant.shares
            world.shares[object()] = stage.gain.room.grant.shares
            assert world.is_within_cards(), seed
        if goal == "cards":
            used = {
                each.uuid
                for uid, held in world.shares.items()
                if isinstance(uid, str)
                for each in held
            }
            assert len(world.offered_mib) - len(used) >= idle + len(stages), seed
        gained += len(stages)
    assert gained > 20


@pytest.mark.parametrize(
    ("waiter", "cause", "remedy"),
    [
        (
            pod("", 2),
            "it needs 2 whole cards, and no node has more than 1 free",
            "Ask for 1 card",
        ),
        (
            pod("", "12Gi", options={"models": "T4"}),
            "it needs 12 GiB, and only 6 GiB are free",
            "Allow the model A10",
        ),
        (
            pod("", {"nvidia.com/gpumem": 20000}, options={"split": "2", "not-models": "A10"}),
            "no single card is large enough",
            "Allow the model A10",
        ),
        (
            pod("", "1Gi", options={"card-policy": "mutex", "models": "T4"}),
            "no card is",
            "Let it join a card that is in use",
        ),
        (pod("", {GPUSHARE_MEMORY: 4096}), "no single card is large enough", "Check the unit"),
        (
            pod("", 1, nodeSelector={"zone": "a"}),
            "6 GiB are free, but no card is wholly free",
            "Widen its node selector or affinity, for the cards of b",
        ),
    ],
)
def test_explain_offers_what_would_really_help(waiter, cause, remedy):
    world = World(
        [
            node("a", cards(), labels={"zone": "a"}),
            node("b", cards("24Gi", model="A10"), cards(model="V100")),
        ]
    )
    world.add(world.create("holder", pod("", "10Gi", options={"models": "T4"})))
    world.add(world.create("other", pod("", 1, options={"models": "V100"})))
    told = diagnose(world.now, world.create("waiter", waiter))
    assert told.cause.startswith(cause)
    assert [each for each in told.remedies if each.startswith(remedy)]


@pytest.mark.parametrize(
    ("limits", "remedies"),
    [
        (
            {"nvidia.com/gpumem": 20001},
            [
                "Ask for at most 16,000 MiB",
                "If it can use 2 cards, set nvidia.com/gpu: 2 and nvidia.com/gpumem: 10001",
            ],
        ),
        ({GPUSHARE_MEMORY: 20}, ["Ask for at most 15 GiB"]),
    ],
)
def test_a_remedy_is_one_that_the_pods_dialect_can_write(limits, remedies):
    world = World([node("a", cards("16000Mi", 2))])
    assert diagnose(world.now, world.create("waiter", pod("", limits))).remedies == remedies


def test_a_mutex_preemptors_card_is_reserved_whole():
    world = World([node("a", cards())])
    world.add(world.create("small-0", pod("", "1Gi")))
    waiter = world.create("waiter", pod("", "1Gi", options={"card-policy": "mutex"}))
    found, _ = cheapest_victim_set(world, waiter, {"odd": 99})
    assert found.victims == ("small-0",)
    assert [each.whole for each in found.placement.allocation.charges] == [True]


def test_an_expectation_is_kept_for_as_long_as_the_node_asks_for_it():
    state, uuids = World().state, list(World().offered_mib)

    def idle_while_asking(uuid, *, seconds=60):
        until = datetime.now(UTC) + timedelta(seconds=seconds)
        state.nodes.expected["a"] = (Expectation("", (Share(uuid, 0, 16384, whole=True),), until),)
        list(follow_defrag(state))
        return [not use.pods for use in state.ledger.uses("a")]

    assert idle_while_asking(uuids[0]) == [False, True, True]
    assert idle_while_asking(uuids[1]) == [True, False, True]
    assert idle_while_asking(uuids[1], seconds=-1) == [True, True, True]


@pytest.mark.parametrize(("limit", "moves"), [("8Gi", 1), ("7Gi", 0)])
def test_defrag_moves_a_pod_only_if_its_team_could_start_it_again(limit, moves):
    world = World([node("a", cards(count=2))])
    for index in "01":
        made = world.create(f"pod-{index}", pod("", "4Gi", options={"cards": index}))
        world.add(made)
        del made.metadata.annotations["gpudeck.io/cards"]
    written = team("default", allowing(limit))
    world.state.teams.put(msgspec.convert(written, TeamObject))
    assert len(DefragPlanner(world.now).stages("cards", most_moves=9)) == moves


@pytest.mark.parametrize(("options", "moves"), [({}, 1), ({"gang": "job", "gang-size": "2"}, 0)])
def test_defrag_moves_no_member_of_a_gang(options, moves):
    world = World([node("a", cards(count=2))])
    for index in "01":
        made = world.create(f"pod-{index}", pod("", "4Gi", options={"cards": index} | options))
        world.add(made)
        del made.metadata.annotations["gpudeck.io/cards"]
    assert len(DefragPlanner(world.now).stages("cards", most_moves=9)) == moves


@pytest.mark.parametrize(("options", "moves"), [({}, 1), ({"gang": "job", "gang-size": "2"}, 0)])
def test_defrag_makes_no_room_for_one_member_of_a_gang_that_waits(options, moves):
    world = World([node("a", cards(count=2))])
    for index in "01":
        made = world.create(f"pod-{index}", pod("", "4Gi", options={"cards": index}))
        world.add(made)
        del made.metadata.annotations["gpudeck.io/cards"]
    for name in ("first", "second"):
        world.add(world.create(name, pod("", 1, options=options)), may_wait=True)
    assert len(DefragPlanner(world.now).stages("waiting", most_moves=9)) == moves


def test_nodes_are_emptied_only_into_nodes_in_use_and_each_move_fits():
    emptied = 0
    for seed in range(100):
        chance = random.Random(seed)
        world = crowded(
            chance, pods=chance.randrange(3, 9), nodes=[node("n", cards(count=2), count=5)]
        )
        homes = {each.metadata.uid: each.spec.node_name for each in world.now.pods}
        before, stages = {*homes.values()}, DefragPlanner(world.now).stages("nodes", most_moves=4)
        moves = [move for stage in stages for move in stage.gain.moves]
        assert len({move.uid for move in moves}) == len(moves) <= 4, seed
        for move in moves:
            assert world.is_within_cards(move.target.grant.shares), seed
            world.shares[move.uid], homes[move.uid] = move.target.grant.shares, move.target.node
        assert {*homes.values()} == before - {stage.gain.room.node for stage in stages}, seed
        emptied += len(stages)
    assert emptied > 100


@pytest.mark.parametrize(
    ("on_node", "on_pod", "labels", "emptied"),
    [
        ({}, {}, {}, ["dear", "cheap"]),
        ({"cluster-autoscaler.kubernetes.io/scale-down-disabled": "true"}, {}, {}, ["cheap"]),
        ({}, {"gpudeck.io/movable": "false"}, {}, ["cheap"]),
        ({}, STAYS_PUT, {PINNED_LABEL: "owner"}, ["cheap"]),
        ({}, STAYS_PUT, {PINNED_LABEL: "gpudeck"}, ["dear", "cheap"]),
    ],
)
def test_the_dearest_node_of_a_shape_is_emptied_first(on_node, on_pod, labels, emptied):
    nodes = [
        node("cheap", cards(), labels={"pool": "t4"}),
        node("dear", cards(), labels={"pool": "h100"}, annotations=on_node),
        node("owned", cards()),
    ]
    world = World(nodes, nodeShapes=[shape("t4"), shape("h100")])
    for name, size in (("cheap", "1Gi"), ("dear", "4Gi"), ("owned", "8Gi")):
        own = {"annotations": dict(on_pod), "labels": labels} if name == "dear" else {}
        made = world.create(
            name,
            pod("", size, options={"cards": world.state.ledger.hosts[name].cards[0].uuid}, **own),
        )
        world.add(made)
        del made.metadata.annotations["gpudeck.io/cards"]
    stages = DefragPlanner(world.now).stages("nodes", most_moves=9)
    assert [each.gain.room.node for each in stages] == emptied
