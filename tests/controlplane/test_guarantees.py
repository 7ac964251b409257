"""Guarantees on the real control plane. `tests/unit/test_guarantees.py` has the finer cases."""

from collections import Counter

import pytest

import gpudeck
from tests import builders as b
from tests.builders import allowing, budget, cards, deployment, node, pod, team
from tests.waiting import eventually

AT_ONCE = {"terminationGracePeriodSeconds": 0}
T4, A100 = node("t4", cards(count=4)), node("a100", cards("80Gi", 4, "NVIDIA A100"))


async def two_teams(lab, own_budgets, other_budgets):
    """Returns the namespace of the second team."""
    other = await lab.neighbour()
    await lab.apply(team("other", *other_budgets, namespaces=[other.namespace]))
    await lab.set_team(team("own", *own_budgets, namespaces=[lab.namespace]))
    return other


async def test_each_kind_of_borrower_gives_its_cards_back(lab):
    await lab.add_nodes(node("gpu", cards(count=8)))
    owner = await two_teams(lab, [allowing(2, 8)], [allowing(6)])

    # One pod is partly borrowed.
    await lab.place(pod("large", 8, **AT_ONCE))
    await owner.place(pod("first", 1, **AT_ONCE))
    assert await lab.pods() == []
    await owner.delete("first")

    # Small shares are on every card.
    await lab.create(deployment(pod("shares", "1Gi", options={"policy": "spread"}, **AT_ONCE), 8))
    await lab.settled(running=8)
    (own,) = (await lab.ask(gpudeck.teams, "own")).teams
    assert (own.budgets[0].used, own.budgets[0].borrowed) == (0.5, 6)
    await owner.place(pod("second", 6, **AT_ONCE))
    await lab.settled(running=8)
    await lab.kubectl("delete", "deployment/shares")
    await owner.delete("second")

    # Pods of no team are beyond the remainder, and one of them ends slowly.
    teamless = await lab.neighbour()
    slow = {"annotations": b.simulated(stops_after="1h"), "terminationGracePeriodSeconds": 86400}
    await teamless.create(pod("slow", 2, **slow), *(pod(f"pair-{n}", 2, **AT_ONCE) for n in "abc"))
    await teamless.settled(running=4)
    await teamless.delete("slow")
    await owner.place(pod("third", 2, **AT_ONCE))
    assert len(await lab.events("Reclaimed", teamless.namespace, at_least=1)) == 1
    assert (await teamless.pod("slow")).node == "gpu"


async def test_a_team_fills_its_own_cards_first_and_explain_says_so(lab):
    await lab.add_nodes(T4, A100, node("l4", cards("24Gi", 1, "NVIDIA L4")))
    budgets = [allowing(4, models=["A100"]), allowing(0, 4)]
    await two_teams(lab, budgets, [allowing(4, models=["T4"])])
    await lab.place(pod("first", 1, options={"models": "L4"}))
    await lab.create(pod("second", 1, options={"models": "L4"}))
    await lab.waiting("second", "no card is wholly free")

    async def remedies():
        return (await lab.ask(gpudeck.explain, f"{lab.namespace}/second")).waiting.remedies

    assert await remedies() == ["Allow the model NVIDIA A100"]
    await lab.create(deployment(pod("train", 1), 5))
    nodes = Counter(live.node for live in await lab.settled(running=6, waiting=1) if live.node)
    assert nodes == {"a100": 4, "t4": 1, "l4": 1}
    assert await remedies() == [
        "Allow the model Tesla T4; it would then borrow, and could be evicted"
    ]


@pytest.mark.parametrize("has_spare_cards", [True, False])
async def test_a_service_goes_at_the_pace_of_its_budget_if_it_has_room_elsewhere(
    lab, has_spare_cards
):
    await lab.add_nodes(T4, *[A100] * has_spare_cards)
    owner = await two_teams(lab, [allowing(0, 8)], [allowing(4, models=["T4"])])
    replica = pod("api", {b.GPU: 1, "cpu": 2}, options={"prefer-models": "T4"}, **AT_ONCE)
    await lab.create(deployment(replica, 4), budget("api", maxUnavailable=1))
    await lab.settled(running=4)
    await lab.budget_allows("api", 1)
    await owner.place(pod("owner", 4))
    await lab.settled(running=4 * has_spare_cards, waiting=4 * (not has_spare_cards))
    messages = await lab.events("Reclaimed", lab.namespace, at_least=4)
    broken = sum("within the disruption budgets" in message for message in messages)
    assert (len(messages), broken) == (4, 0 if has_spare_cards else 3)


async def test_a_misspelt_namespace_is_reported_from_both_sides(lab):
    await lab.add_nodes(T4)
    misspelt = team("research", allowing(1), namespaces=["reserch"])
    (condition,) = (await lab.set_team(misspelt))["conditions"]
    assert (condition["status"], condition["reason"]) == ("False", "NamespaceNotFound")
    await lab.create(deployment(pod("large", 1), 4))
    await lab.settled(running=4)
    assert [(found["subject"], found["warning"]) for found in await lab.findings("teams")] == [
        ("research", True),
        (lab.namespace, True),
    ]
    shown = " ".join((await lab.gpudeck("teams")).out.split())
    assert "research: there is no namespace reserch." in shown
    assert f"Pods of no team, in {lab.namespace}, use 4 cards and borrow 1 card." in shown

    await lab.apply(team("research", allowing(1), namespaces=["reserch", lab.namespace]))
    tenant = await lab.user("view")

    async def seen_by_the_tenant():
        listing = await lab.ask(gpudeck.teams, namespace=lab.namespace, kubeconfig=tenant)
        return [problem.message for report in listing.teams for problem in report.problems]

    assert await eventually(seen_by_the_tenant) == ["it names a namespace that does not exist"]
