"""Budgets, lending and reclaim, with the real leader in virtual time."""

import json
import random
from collections import Counter
from fractions import Fraction

import pytest

from gpudeck.kube.objects import Metadata, Object
from tests import builders as b
from tests.builders import allowing, cards, container, node, pod, team
from tests.unit.simulation import Simulation
from tests.unit.virtual_time import in_virtual_time

H100 = "NVIDIA H100 80GB HBM3"
pytestmark = pytest.mark.usefixtures("no_failure_is_swallowed")


def pods(prefix, count, limits=1, **spec):
    return [pod(f"{prefix}-{number}", limits, **spec) for number in range(count)]


def by_team(running):
    return Counter(name.partition("-")[0] for name in running)


@pytest.mark.parametrize(
    ("budget", "shape", "admitted"),
    [
        (2, pod("", 1), 2),
        (1, pod("", "4Gi"), 4),
        (1, pod("", {b.PERCENT: 33}), 3),
        (0.3, pod("", {b.MEMORY: "1Mi", b.COMPUTE: 10}), 3),
        (
            2,
            pod("", {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 700, "nvidia.com/gpucores": 100}),
            2,
        ),
        (1, pod("", {"volcano.sh/vgpu-number": 2, "volcano.sh/vgpu-memory": 4096}), 2),
        (1, pod("", {b.GPUSHARE_MEMORY: 8}), 2),
        (3, pod("", {b.VOLCANO_NUMBER: 2}), 1),
        (1, pod("", "1Gi", init=[container("load", "8Gi")]), 2),
        (2, pod("", container("one", 1), container("two", 1), container("three", 1)), 0),
        ("20Gi", pod("", 1), 1),
        ("20Gi", pod("", {b.PERCENT: 50}), 2),
        ("20Gi", pod("", "10Gi", options={"split": "2"}), 2),
    ],
)
@in_virtual_time
async def test_no_way_of_asking_passes_a_limit(budget, shape, admitted):
    world = Simulation(node("gpu", cards(count=8)))
    burst = [shape | {"metadata": shape["metadata"] | {"name": f"a-{n}"}} for n in range(6)]
    assert len(await world.after(team("a", allowing(budget)), *burst)) == admitted
    assert "team a would pass its limit" in world.reason("a-5")


@pytest.mark.parametrize("is_mixed", [False, True])
@in_virtual_time
async def test_a_team_that_is_out_of_one_model_gets_another_and_none_that_is_closed(is_mixed):
    kinds = cards("80Gi", 2, H100), cards(count=2), cards("24Gi", 2, "NVIDIA L4")
    nodes = (
        [node("all", *kinds)] if is_mixed else [node(f"n{n}", each) for n, each in enumerate(kinds)]
    )
    world = Simulation(*nodes)
    budgets = allowing(1, models=["H100"]), allowing(1, models=["T4"])
    await world.after(team("a", *budgets), *pods("a", 3, options={"prefer-models": "H100"}))
    assert [each.used for each in world.explain("a-2").team.budgets] == [1, 1]
    assert (
        "would pass its limit of 1 card of H100: it uses 1 card, and the pod needs 1 card"
        in world.reason("a-2")
    )
    assert "Have team a given a budget for NVIDIA L4" in world.explain("a-2").waiting.remedies
    world.delete("a-0", "a-1", "a-2")
    assert await world.after(pod("a-pair", 2)) == ({"a-pair"} if is_mixed else set())


@in_virtual_time
async def test_a_waiter_starts_once_its_budget_eases_and_a_lower_budget_evicts_nobody():
    world = Simulation(node("gpu", cards(count=4)))
    assert await world.after(team("a", allowing(1)), *pods("a", 3)) == {"a-0"}
    assert world.explain("a-1").waiting.remedies[0] == (
        "Free 1 card of any model in team a, or have its limit raised by that"
    )
    assert await world.after(team("a", allowing(2)), seconds=1) == {"a-0", "a-1"}
    assert await world.after(team("a", allowing(0))) == {"a-0", "a-1"}
    assert "limit of 0 cards of any model: it uses 2 cards" in world.reason("a-2")
    touches = world.touches
    await world.after(seconds=120)
    assert (world.touches, world.evicted) == (touches, [])


@in_virtual_time
async def test_a_grant_on_a_node_that_is_missing_still_counts():
    world = Simulation(node("gpu", cards(), count=2))
    await world.after(team("a", allowing(1, models=["T4"])), *pods("a", 2))
    world.state.nodes.delete(world.start.nodes[0])
    assert await world.after(team("a", allowing(1.5, models=["T4"]))) == {"a-0"}


@pytest.mark.parametrize("count", [8, 80])
@in_virtual_time
async def test_freed_room_is_lent_by_weight_whatever_the_pods_priority_and_age(count):
    world = Simulation(node("gpu", cards(count=8), count=count // 8))
    teams = team("a", allowing(0, 99)), team("b", allowing(0, 99), weight=3)
    holders = await world.after(*teams, *pods("none", count // 8, 8))
    await world.after(*pods("a", count, priority=9), *pods("b", count))
    world.delete(*holders)
    assert by_team(await world.after(seconds=20)) == {"a": count // 4, "b": count * 3 // 4}
    assert world.evicted == []


@in_virtual_time
async def test_a_borrower_leaves_freed_room_to_a_guarantee_but_none_of_it_idle():
    world = Simulation(node("gpu", cards(count=3)), teamless="protected")
    await world.after(team("a", allowing(0, 9)), team("b", allowing(1)), pod("none-0", 3))
    await world.after(*pods("a", 3, priority=9), *pods("b", 2))
    world.delete("none-0")
    assert (by_team(await world.after(seconds=3)), world.evicted) == ({"a": 2, "b": 1}, [])


@pytest.mark.parametrize("is_protected", [False, True])
@in_virtual_time
async def test_a_guarantee_is_reclaimed_whatever_the_borrowers_priority_and_budget(is_protected):
    world = Simulation(node("gpu", cards(count=4)))
    teams = team("a", allowing(1, 4)), team("b", allowing(3, 4))
    await world.after(*teams, pod("a-low", 1, priority=5), *pods("a", 3, priority=9))
    if is_protected:
        world.protect("a")
    world.on_evict = lambda gone: world.apply(pod(f"{gone.metadata.name}-again", 1, priority=9))
    world.apply(pod("b-first", 1))
    assert "reclaimed from borrowers" in " ".join(world.explain("b-first").waiting.remedies)
    assert "b-first" in await world.after(seconds=4)
    assert world.evicted == ["a-low"]
    assert by_team(await world.after(*pods("b", 3), seconds=120)) == {"a": 1, "b": 3}
    assert len(world.evicted) == 3
    assert ("a-low", "Reclaimed") in [each[:2] for each in world.events]


@in_virtual_time
async def test_as_few_borrowers_go_as_will_do_and_one_serves_several_pods():
    world = Simulation(node("gpu", cards(count=2), count=2))
    world.grace_s = 5
    await world.after(team("a", allowing(0, 9)), team("b", allowing(2)), pod("a-pair", 2))
    await world.after(*pods("a", 4, "8Gi"))
    assert {"b-0", "b-1"} <= await world.after(*pods("b", 2))
    assert world.evicted == ["a-pair"]


@in_virtual_time
async def test_several_teams_each_give_a_card_rather_than_one_going_below_its_guarantee():
    world = Simulation(node("gpu", cards(count=4)))
    teams = team("a", allowing(1, 2)), team("b", allowing(1, 2)), team("c", allowing(2))
    await world.after(*teams, *pods("a", 2), *pods("b", 2))
    assert by_team(await world.after(pod("c-pair", 2))) == {"a": 1, "b": 1, "c": 1}


@in_virtual_time
async def test_a_borrower_cannot_keep_its_cards_by_taking_the_cpu_too():
    world = Simulation(node("gpu", cards(count=4), cpu=8))
    greedy = {b.GPU: 1, "cpu": 8}
    await world.after(
        team("a", allowing(0, 4)), team("b", allowing(4)), pod("a-0", greedy, priority=9)
    )
    world.on_evict = lambda gone: world.apply(pod("a-again", greedy, priority=9))
    volume = {"name": "data", "persistentVolumeClaim": {"claimName": "elsewhere"}}
    assert await world.after(pod("b-unsure", {b.GPU: 1, "cpu": 1}, volumes=[volume])) == {"a-0"}
    assert "b-0" in await world.after(pod("b-0", {b.GPU: 1, "cpu": 1}), seconds=5)
    assert world.evicted == ["a-0"]


@pytest.mark.parametrize(
    ("settings", "spec", "evicted"),
    [
        ({"teamless": "protected"}, {"priority": 9}, []),
        ({"teamless": "borrow"}, {}, ["none-0"]),
        ({"teamless": "borrow", "preemption": False}, {}, []),
        ({"teamless": "borrow"}, {"preemptionPolicy": "Never"}, []),
    ],
)
@in_virtual_time
async def test_pods_of_no_team_go_only_where_they_are_borrowers(settings, spec, evicted):
    world = Simulation(node("gpu", cards()), **settings)
    await world.after(team("a", allowing(1)), pod("none-0", 1))
    await world.after(pod("a-0", 1, **spec))
    assert world.evicted == evicted


@in_virtual_time
async def test_priority_counts_within_a_team_for_its_budget_too_and_not_between_teams():
    world = Simulation(node("gpu", cards(), count=4))
    teams = team("a", allowing(2)), team("b", allowing(1, 4))
    await world.after(
        *teams, pod("a-low", 1, priority=1), pod("a-mid", 1, priority=2), pod("b-0", 1)
    )
    world.grace_s = 20
    running = await world.after(pod("a-high", 1, priority=3), seconds=23)
    assert (running, world.evicted) == ({"a-mid", "a-high", "b-0"}, ["a-low"])
    assert [each[1] for each in world.events].count("Preempting") == 1
    await world.after(
        pod("b-1", 1), pod("b-urgent", 2, priority=99), pod("none-urgent", 2, priority=99)
    )
    await world.after(pod("none-one", 1, priority=99))
    assert world.evicted == ["a-low"]


@in_virtual_time
async def test_the_status_has_the_figures_and_each_problem():
    world = Simulation(node("gpu", cards(count=2)))
    first = team("a", allowing("8Gi", "20Gi", models=["T4", "H200"]), namespaces=["a", "both"])
    await world.after(first, team("b", allowing(2), namespaces=["both"]), *pods("a", 2, "12Gi"))
    status = world.teams["a"].status
    assert status["summary"] == {
        "guaranteed": "8 GiB",
        "limit": "20 GiB",
        "used": "12 GiB",
        "borrowed": "4 GiB",
    }
    assert (status["waitingPods"], status["budgets"][0]["used"]) == (1, {"memory": "12288Mi"})
    assert status["conditions"][0]["message"].split("; ") == [
        "the teams a, b all have the namespace both, whose pods count only against a",
        "the teams' guarantees come to 125% of the 2 cards of Tesla T4",
        "no card is of the model H200",
        "the cluster has Tesla T4",
    ]


SHAPES = [
    *(pod("", size) for size in ("3Gi", "9Gi", "30Gi", 1, 1, 2)),
    pod("", {b.PERCENT: 50}),
    pod("", {b.MEMORY: "1Gi", b.COMPUTE: 70}),
    pod("", "12Gi", options={"split": "3"}),
    pod("", {"nvidia.com/gpu": 2, "nvidia.com/gpumem": 3000, "nvidia.com/gpucores": 100}),
    pod("", container("one", "5Gi"), container("two", {b.MEMORY: "2Gi", b.COMPUTE: 50})),
]


def use_of(world, name, *, with_leaving=True):
    """By budget, from the grants alone."""
    budgets, use = world.teams[name].spec.budgets, Counter()
    for each in world.pods.values():
        is_counted = each.spec.node_name and (with_leaving or not each.is_leaving)
        if is_counted and each.metadata.namespace == name:
            grant = json.loads(each.metadata.annotations["gpudeck.io/grant"])["containers"]
            for card in world.state.ledger.hosts[each.spec.node_name].cards:
                own = [s for held in grant.values() for s in held if s["uuid"] == card.uuid]
                mib = (
                    card.memory_mib
                    if any(s.get("whole") for s in own)
                    else sum(s["memoryMiB"] for s in own)
                )
                compute = Fraction(sum(s.get("computePercent", 0) for s in own), 100)
                position = 0 if card.model == H100 else 1
                is_in_cards = budgets[position].limit.cards is not None
                use[position] += (
                    max(Fraction(mib, card.memory_mib), compute) if is_in_cards else mib
                )
    return use


def bound_of(world, name, position, bound):
    amount = getattr(world.teams[name].spec.budgets[position], bound)
    return int(amount.memory[:-2]) * 1024 if amount.cards is None else amount.cards


@pytest.mark.parametrize("seed", range(12))
@in_virtual_time
async def test_under_random_churn_limits_hold_and_only_borrowers_are_reclaimed(seed):
    chance = random.Random(seed)
    big, small = cards("80Gi", 2, H100), cards(count=3)
    world = Simulation(node("big", big), node("small", small), node("mixed", big, small))
    for name in "abc":
        gib, count = chance.choice([0, 16, 32]), chance.choice([0, 0.5, 1])
        of_h100 = allowing(count, count + chance.choice([0, 1.5, 4]), models=["H100"])
        of_t4 = allowing(f"{gib}Gi", f"{gib + chance.choice([0, 20, 96])}Gi")
        world.apply(team(name, of_h100, of_t4, weight=chance.randint(1, 3)))
    violations, staying = [], {}

    def on_bind(bound):
        name = bound.metadata.namespace
        violations.extend(
            (bound.metadata.name, use)
            for position, use in use_of(world, name).items()
            if use > bound_of(world, name, position, "limit")
        )

    def on_evict(gone):
        name, timestamp = gone.metadata.namespace, gone.metadata.deletion_timestamp
        after, gone.metadata.deletion_timestamp = use_of(world, name, with_leaving=False), None
        before, gone.metadata.deletion_timestamp = (
            use_of(world, name, with_leaving=False),
            timestamp,
        )
        staying[gone.metadata.name] = any(
            before[position] > bound_of(world, name, position, "guaranteed")
            for position in before - after
        )

    world.on_bind, world.on_evict = on_bind, on_evict
    for number in range(70):
        if chance.random() < 0.05:
            world.lead()
        if world.pods and chance.random() < 0.3:
            world.delete(chance.choice(sorted(world.pods)))
        shape, name = (
            chance.choice(SHAPES),
            f"{chance.choice('aab' if number < 35 else 'bcc')}-{number}",
        )
        written = shape | {"metadata": shape["metadata"] | {"name": name}}
        await world.after(
            written | {"spec": shape["spec"] | {"priority": chance.choice([0, 0, 5])}},
            seconds=chance.choice([0, 1, 3]),
        )
    await world.after(seconds=30)
    evictions = len(world.evicted)
    await world.after(seconds=100)
    assert (violations, len(world.evicted), dict(world.state.reservations.by_key)) == (
        [],
        evictions,
        {},
    )
    assert all(staying[name] for name, reason, _ in world.events if reason == "Reclaimed")
    # Nobody is left waiting for room that is free, or that could be reclaimed.
    for name in (name for name, each in world.pods.items() if not each.spec.node_name):
        waiting = world.explain(name).waiting
        assert waiting.reason_codes, name
        assert not any(each.startswith("Wait") for each in waiting.remedies), name


@in_virtual_time
async def test_a_team_that_cannot_be_read_closes_every_card_to_itself_alone():
    world = Simulation(node("gpu", cards(count=2)))
    teams = team("a", allowing("lots")), team("b", allowing("999999999999999Pi"))
    assert await world.after(*teams, pod("a-0", 1), pod("b-0", 1)) == {"b-0"}
    assert world.teams["a"].status["conditions"][0]["reason"] == "Unreadable"


@in_virtual_time
async def test_a_pod_waits_until_its_namespace_is_seen_if_a_selector_could_match_that():
    world = Simulation(node("gpu", cards()))
    assert not await world.after(
        team("a", namespaceSelector={"matchLabels": {"a": "b"}}), pod("new-0", 1)
    )
    world.state.teams.namespaces.put(Object(Metadata("new")))
    assert await world.after(seconds=1) == {"new-0"}
