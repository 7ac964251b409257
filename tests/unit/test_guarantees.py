"""Borrowed room always comes back, with the real leader in virtual time."""

import asyncio
from collections import Counter

import pytest

from gpudeck.fairshare.reports import team_reports, teamless_report
from gpudeck.operations.queue import queue_of
from tests import builders as b
from tests.builders import allowing, cards, cpus, gang, gpus, node, pod, team
from tests.unit.services import Services
from tests.unit.virtual_time import in_virtual_time
from tests.whole_pods import HOSTNAME, asking, bound_claim, mounting

pytestmark = pytest.mark.usefixtures("no_failure_is_swallowed")
DAY = {"terminationGracePeriodSeconds": 86400}
SPREAD = {"policy": "spread"}
T4, A100 = node("t4", cards(count=4)), node("a100", cards("80Gi", 4, "NVIDIA A100"))


def pods(prefix, count, limits=1, **spec):
    return [pod(f"{prefix}-{number}", limits, **spec) for number in range(count)]


def on(model):
    return {"options": {"models": model}}


def by_team(names):
    return Counter(name.partition("-")[0] for name in names)


def nodes_of(world, names):
    return Counter(world.pods[name].spec.node_name for name in names)


# Partly borrowed pods


@pytest.mark.parametrize(
    ("guarantee", "holders", "wanted", "evicted"),
    [
        (2, [pod("a-big", 8)], 1, {"a-big"}),
        (2, gang("a-job", 4, 2), 1, {f"a-job-{number}" for number in range(4)}),
        (2, pods("a", 2, 3), 6, {"a-0", "a-1"}),
        (7, [*pods("a", 4), pod("a-big", 4)], 4, {"a-big"}),
        (2, [pod("a-big", 7), pod("a-small", 1, priority=9)], 1, {"a-small"}),
        (2, [pod("a-wide", "8Gi", options={"split": "8"})], 1, {"a-wide"}),
        (8, [pod("a-big", 8)], 1, set()),
        (4, pods("a", 2, 4), 8, set()),
    ],
)
@in_virtual_time
async def test_a_partly_borrowed_pod_or_gang_goes_as_the_last_resort(
    guarantee, holders, wanted, evicted
):
    world = Services(gpus(1, 8))
    await world.after(team("a", allowing(guarantee, 8)), team("b", allowing(wanted)), *holders)
    running = await world.after(pod("b-owed", wanted))
    assert (set(world.evicted), "b-owed" in running) == (evicted, bool(evicted))


@in_virtual_time
async def test_a_share_that_has_outgrown_its_guarantee_goes():
    world = Services(node("gpu", cards("80Gi")))
    await world.after(team("a", allowing("8Gi", "80Gi")), team("b", allowing("40Gi")))
    await world.after(pod("a-grown", "79Gi"))
    assert await world.after(pod("b-owed", "40Gi")) == {"b-owed"}


@in_virtual_time
async def test_a_gang_that_borrows_one_model_goes_with_its_members_on_its_own_model():
    world = Services(T4, A100)
    owner = team("a", allowing(4, models=["A100"]), allowing(0, 4))
    await world.after(owner, team("b", allowing(4, models=["T4"])))
    assert nodes_of(world, await world.after(*gang("a-job", 6, 1))) == {"a100": 4, "t4": 2}
    assert await world.after(pod("b-owed", 4)) == {"b-owed"}


# Small shares


@pytest.mark.parametrize(
    ("shares", "wanted", "count"), [(8, 1, 6), (16, 1, 6), (8, 6, 1), (8, "15.5Gi", 6)]
)
@in_virtual_time
async def test_small_shares_borrow_the_cards_that_they_keep_from_being_whole(shares, wanted, count):
    world = Services(gpus(1, 8))
    await world.after(team("a", allowing(2)), team("b", allowing(7)))
    world.serve(*pods("a", shares, "1Gi", options=SPREAD))
    await world.after()
    budget = next(team_reports(world.state)).budgets[0]
    assert (budget.used, budget.borrowed) == (shares / 16, 6)
    running = await world.after(*pods("b", count, wanted), seconds=30)
    assert by_team(running) == {"a": shares, "b": count}
    # The team is now on as many cards as it is guaranteed, and keeps them.
    evicted = [*world.evicted]
    assert "b-more" not in await world.after(pod("b-more", 1), seconds=30)
    assert world.evicted == evicted


@in_virtual_time
async def test_small_shares_go_after_other_borrowers_and_never_for_a_share_as_small():
    world = Services(gpus(1, 4))
    teams = team("a", allowing(1.5)), team("b", allowing(2)), team("c", allowing(0, 1))
    await world.after(*teams, pod("c-0", 1), *pods("a", 3, "4Gi", options=SPREAD))
    assert "b-0" in await world.after(pod("b-0", 1))
    assert world.evicted == ["c-0"]
    await world.after(team("d", allowing(3)), *pods("d", 3, "12Gi"))
    assert "b-1" not in await world.after(pod("b-1", "4Gi"))
    assert world.evicted == ["c-0"]


@pytest.mark.parametrize(
    "holders",
    [
        [pod("a-big", asking(4, cpu=8, **{"rdma/hca": 2}))],
        [pod(f"a-{number}", asking("1Gi", cpu=2), options=SPREAD) for number in range(4)],
    ],
    ids=["partly borrowed", "small shares"],
)
@in_virtual_time
async def test_a_pod_with_a_volume_and_other_resources_reclaims_from_either_kind(holders):
    fields = {"cpu": 8, "resources": {"rdma/hca": 2}}
    world = Services(node("near", cards(count=4), **fields), node("far", cards(count=1), **fields))
    await world.after(team("a", allowing(1, 4)), team("b", allowing(2)), seconds=0)
    on_near = {"nodeSelector": {HOSTNAME: "near"}}
    await world.after(*(holder | {"spec": holder["spec"] | on_near} for holder in holders))
    owed = pod("b-owed", asking(1, cpu=5, **{"rdma/hca": 1}), **mounting("b-data"))
    assert "b-owed" in await world.after(*bound_claim("b-data", node="near"), owed)
    assert len(world.evicted) == min(len(holders), 3)


@in_virtual_time
async def test_a_gang_that_has_to_take_a_partly_borrowed_pod_spares_the_others():
    world = Services(gpus(1, 8))
    await world.after(team("a", allowing(2, 8)), team("b", allowing(4)))
    await world.after(pod("a-big", 7), pod("a-small", 1))
    assert by_team(await world.after(*gang("b", 4, 1))) == {"a": 1, "b": 4}
    assert world.evicted == ["a-big"]


# Pods of no team


@pytest.mark.parametrize(
    ("teamless", "evicted"), [("remainder", 3), ("protected", 0), ("borrow", 4)]
)
@in_virtual_time
async def test_pods_of_no_team_keep_the_room_that_no_team_is_guaranteed(teamless, evicted):
    world = Services(T4, A100, **({} if teamless == "remainder" else {"teamless": teamless}))
    await world.after(team("a", allowing(5)), *pods("none", 6))
    borrowed = {"remainder": 3, "protected": 0, "borrow": 6}[teamless]
    assert teamless_report(world.state).borrowed_cards == borrowed
    # Two T4s or two A100s are idle, and these pods cannot use them.
    (full,) = (name for name, count in nodes_of(world, world.pods).items() if count == 4)
    await world.after(*pods("a", 4, **on(full)))
    assert len(world.evicted) == evicted


@pytest.mark.parametrize(
    ("budgets", "held", "borrowed"),
    [
        ([allowing(4, models=["A100"])], {"T4": 4}, 0),
        ([allowing(4, models=["A100"])], {"A100": 2}, 2),
        ([allowing(9, models=["A100"])], {"T4": 4}, 0),
        ([allowing(4)], {"A100": 4}, 0),
        ([allowing(2, models=["A100"]), allowing(2)], {"A100": 4}, 2),
        ([allowing(4, models=["A100"]), allowing(1)], {"A100": 4, "T4": 3}, 4),
        ([allowing("224Gi")], {"A100": 4}, 2),
        ([allowing("224Gi")], {"T4": 4}, 0),
        ([allowing(0, 8)], {"A100": 4, "T4": 4}, 0),
    ],
)
@in_virtual_time
async def test_the_remainder_is_worked_out_by_model(budgets, held, borrowed):
    world = Services(T4, A100)
    world.apply(*(team(f"t{number}", budget) for number, budget in enumerate(budgets)))
    for model, count in held.items():
        await world.after(*pods(f"none-{model.lower()}", count, **on(model)), seconds=1)
    report = teamless_report(world.state)
    assert (report.used_cards, report.borrowed_cards) == (sum(held.values()), borrowed)


@in_virtual_time
async def test_a_faulty_card_comes_out_of_the_remainder():
    world = Services(node("gpu", cards(count=2), cards(fault="Xid 79")))
    await world.after(team("a", allowing(2)), pod("none-0", 1))
    assert "a-pair" in await world.after(pod("a-pair", 2))


@pytest.mark.parametrize(("held", "first"), [(1, "none-old"), (3, "b-new")])
@in_virtual_time
async def test_pods_of_no_team_wait_among_the_borrowers_beyond_the_remainder(held, first):
    world = Services(gpus(1, 4), preemption=False)
    teams = team("a", allowing(2, 4)), team("b", allowing(0, 4))
    await world.after(*teams, *pods("none", held), *pods("a", 4 - held))
    await world.after(pod("none-old", 2), pod("none-small", 1), pod("b-new", 1, priority=9))
    assert queue_of(world.snapshot()).entries[0].name == first


# Pods that end slowly


@in_virtual_time
async def test_a_borrower_that_ends_slowly_is_not_waited_for_but_an_ordinary_one_is():
    for grace_s, evicted in ((86400, 2), (120, 1)):
        world = Services(gpus(1, 4))
        await world.after(team("a", allowing(0, 4)), team("b", allowing(1)), *pods("a", 3))
        await world.after(pod("a-ending", 1, terminationGracePeriodSeconds=grace_s))
        world.grace_s = 100
        await world.call("DELETE", world.pods["a-ending"].path, {"dryRun": []})
        world.grace_s = 1
        assert ("b-0" in await world.after(pod("b-0", 1), seconds=4)) == (evicted == 2)
        assert "b-0" in await world.after(seconds=120)
        assert len(world.evicted) == evicted


@in_virtual_time
async def test_a_quick_victim_goes_before_a_slow_one_of_lower_priority():
    world = Services(gpus(1, 2))
    teams = team("a", allowing(0, 2)), team("b", allowing(2))
    await world.after(*teams, pod("a-slow", 1, **DAY), pod("a-quick", 1, priority=9))
    assert await world.after(pod("b-0", 1)) == {"a-slow", "b-0"}
    await world.after(pod("b-1", 1), seconds=100)
    assert world.evicted == ["a-quick", "a-slow"]


@pytest.mark.parametrize("waiters", [[pod("b-0", 1)], gang("b", 2, "8Gi")])
@pytest.mark.parametrize("changes_leader", [False, True])
@in_virtual_time
async def test_a_pod_that_awaits_a_slow_victim_takes_a_quick_one_later(waiters, changes_leader):
    world = Services(gpus(3))
    teams = team("a", allowing(0, 2)), team("b", allowing(1))
    await world.after(*teams, team("c", allowing(2)), pod("a-slow", 1, **DAY), *pods("c", 2))
    await world.after(*waiters, seconds=100)
    assert world.evicted == ["a-slow"]
    if changes_leader:
        world.lead()
    running = await world.after(team("c", allowing(0, 2)))
    assert (by_team(running)["b"], by_team(world.evicted)) == (len(waiters), {"a": 1, "c": 1})


# Pods with no card


@pytest.mark.parametrize(
    ("namespace", "guarantee", "evicted"),
    [("b", 1, []), ("none", 1, []), ("b", 0, ["a-0"]), ("a", 1, ["a-0"])],
)
@in_virtual_time
async def test_a_pod_with_no_card_evicts_no_guaranteed_pod_of_another_team(
    namespace, guarantee, evicted
):
    world = Services(gpus(1, cpu=8), takeCpuPods=True)
    await world.after(team("a", allowing(guarantee, 1)), team("b"), pod("a-0", cpus(6, 1)))
    await world.after(pod(f"{namespace}-urgent", cpus(6), priority=9))
    assert world.evicted == evicted


# A team's own cards first

TRAIN = team("a", allowing(4, models=["A100"]), allowing(0, 4))
NOTEBOOKS = team("b", allowing(4, models=["T4"]))
SOFT = {
    "nodeAffinity": {
        "preferredDuringSchedulingIgnoredDuringExecution": [
            {"weight": 1, "preference": {"matchExpressions": [{"key": "a", "operator": "Exists"}]}}
        ]
    }
}


@pytest.mark.parametrize("is_queued", [False, True])
@pytest.mark.parametrize(
    "workload", [pods("a", 5), pods("a", 5, affinity=SOFT), gang("a", 5, 1), gang("a", 3, 1)]
)
@in_virtual_time
async def test_a_team_fills_its_own_cards_before_it_borrows(workload, is_queued):
    world = Services(T4, A100, preemption=False)
    holders = await world.after(TRAIN, NOTEBOOKS, *pods("none", 2 * is_queued, 4))
    await world.after(*workload)
    world.delete(*holders)
    assert nodes_of(world, await world.after())["a100"] == min(4, len(workload))


@in_virtual_time
async def test_a_team_fills_its_own_cards_first_on_a_node_of_two_models():
    world = Services(node("both", *T4["cards"], *A100["cards"]))
    await world.after(TRAIN, NOTEBOOKS, *pods("a", 2, affinity=SOFT), *gang("a-job", 2, 1))
    assert [budget.used for budget in next(team_reports(world.state)).budgets] == [4, 0]


@in_virtual_time
async def test_explain_names_the_teams_own_cards_first_and_says_when_a_remedy_borrows():
    world = Services(T4, A100, node("l4", cards("24Gi", 1, "NVIDIA L4")))
    await world.after(TRAIN, NOTEBOOKS, *pods("a", 2, **on("L4")))
    assert world.explain("a-1").waiting.remedies == ["Allow the model NVIDIA A100"]
    await world.after(pod("a-own", 4))
    assert world.explain("a-1").waiting.remedies == [
        "Allow the model Tesla T4; it would then borrow, and could be evicted"
    ]


# Disruption budgets

OWNERS = [pods("b", 4), [pod("b-big", 4)], gang("b", 4, 1)]


async def service(*nodes, max_unavailable=1, ready_after_s=120):
    """Four replicas borrow the T4s, and take `ready_after_s` to load their model."""
    world = Services(*nodes)
    world.ready_after_s = ready_after_s
    world.apply(team("a", allowing(0, 8)), NOTEBOOKS)
    world.serve(*pods("a", 4, {b.GPU: 1, "cpu": 2}, options={"prefer-models": "T4"}))
    await world.after(seconds=ready_after_s + 5)
    world.limit_disruptions("a", max_unavailable=max_unavailable)
    return world


@pytest.mark.parametrize("owners", OWNERS)
@pytest.mark.parametrize("max_unavailable", [1, 2])
@in_virtual_time
async def test_replicas_that_can_move_go_at_the_pace_of_their_budget(owners, max_unavailable):
    world = await service(T4, A100, max_unavailable=max_unavailable)
    await world.after(*owners, seconds=100)
    assert len(world.evicted) == max_unavailable
    paced = "Wait: room is being reclaimed from borrowers, at the pace"
    waiter = owners[-1]["metadata"]["name"]
    assert any(remedy.startswith(paced) for remedy in world.explain(waiter).waiting.remedies)
    running = await world.after(seconds=300)
    assert by_team(running) == {"a": 4, "b": len(owners)}
    assert (len(world.evicted), world.broke_a_budget) == (4, [])
    assert world.fewest_ready["a"] == 4 - max_unavailable


@pytest.mark.parametrize("owners", OWNERS)
@pytest.mark.parametrize(
    ("nodes", "options", "broken", "earliest_s", "latest_s"),
    [
        ([T4], {}, 3, 8, 20),
        ([T4, A100], {"max_unavailable": 0}, 4, 0, 6),
        ([T4, A100], {"ready_after_s": 600}, 3, 290, 320),
    ],
    ids=["no room for a replacement", "no pod may ever go", "no replacement gets ready"],
)
@in_virtual_time
async def test_a_budget_that_is_not_going_to_let_a_replica_go_is_broken(
    owners, nodes, options, broken, earliest_s, latest_s
):
    world = await service(*nodes, **options)
    await world.after(*owners, seconds=earliest_s)
    assert world.broke_a_budget == []
    running = await world.after(seconds=latest_s - earliest_s)
    assert (by_team(running)["b"], len(world.broke_a_budget)) == (len(owners), broken)


@pytest.mark.parametrize("change", ["the pod is deleted", "the team stops borrowing", "new leader"])
@in_virtual_time
async def test_a_paced_reclaim_follows_the_cluster(change):
    world = await service(T4, A100)
    await world.after(pod("b-big", 4), seconds=60)
    if change == "the pod is deleted":
        world.delete("b-big")
    elif change == "the team stops borrowing":
        world.apply(team("a", allowing(8)))
    else:
        world.lead()
    await asyncio.sleep(400)
    assert (len(world.evicted), world.broke_a_budget) == (4 if change == "new leader" else 1, [])
