"""Gangs under teams and preemption, with the real leader in virtual time."""

import random

import pytest

from tests.builders import allowing, cards, cpus, gang, gpus, names, node, pod, team
from tests.unit.simulation import Simulation
from tests.unit.virtual_time import in_virtual_time

pytestmark = pytest.mark.usefixtures("no_failure_is_swallowed")


@in_virtual_time
async def test_a_gang_is_charged_to_its_team_as_a_whole():
    sim, members = Simulation(gpus(4)), gang("a-job", 3, 1)
    assert await sim.after(team("a", allowing(1, 2)), *members) == set()
    assert "its gang would pass its team's limit" in sim.reason("a-job-0")
    assert await sim.after(team("a", allowing(1, 3))) == names(members)


def with_launcher(name, workers, limits=1, **spec):
    options = {"gang": name, "gang-size": str(workers + 1)}
    launcher = pod(f"{name}-launcher", options=options, **spec)
    return [launcher, *gang(name, workers, limits, size=workers + 1, **spec)]


@in_virtual_time
async def test_a_gangs_claim_is_that_of_its_cards_though_a_launcher_came_first():
    sim = Simulation(gpus(2), preemption=False)
    await sim.after(team("a", allowing(0, 2)), team("b", allowing(2)), pod("c-hog", 1))
    await sim.after(*with_launcher("a-job", 2))
    await sim.after(*(own := with_launcher("b-job", 2)))
    sim.delete("c-hog")
    assert await sim.after() == names(own)


@pytest.mark.parametrize("seed", range(4))
@in_virtual_time
async def test_under_random_churn_with_teams_no_gang_stays_partly_bound(seed):
    sim, chance = Simulation(gpus(3, 2), reserveAfterSeconds=20), random.Random(seed)
    sim.apply(team("a", allowing(2, 5)), team("b", allowing(3, 6)))
    jobs, started = {}, set()
    for number in range(40):
        name, spec = f"{chance.choice('abc')}-{number}", {"priority": chance.choice([0, 0, 9])}
        limits, workers = chance.choice([1, 2, "6Gi", None]), chance.randint(1, 3)
        jobs[name] = chance.choice(
            [
                with_launcher(name, workers, limits, **spec),
                gang(name, workers + 1, limits, **spec),
                [pod(name, limits or 1, **spec)],
            ]
        )
        sim.apply(*jobs[name])
        if len(jobs) > 7:
            sim.delete(*names(jobs.pop(chance.choice(sorted(jobs)))))
        if chance.random() < 0.1:
            sim.lead()
        await sim.after(seconds=chance.choice([0, 0.6, 15]))
        if number % 4 == 3:
            running = await sim.after(seconds=30)
            started |= running
            assert not any(set() < each & running < each for each in map(names, jobs.values()))
    assert any("launcher" in each for each in started)


@in_virtual_time
async def test_a_gang_evicts_nobody_until_there_is_room_for_all_of_it():
    sim = Simulation(gpus(3, cpu=8))
    low = [pod(f"a-low-{n}", cpus(6, 1)) for n in range(2)]
    await sim.after(*low, pod("a-top", 1, priority=99))
    await sim.after(*(members := gang("a-job", 3, cpus(6, 1), priority=9)), seconds=30)
    assert sim.evicted == []
    sim.grace_s = 5
    sim.delete("a-top")
    await sim.after(seconds=2)
    assert await sim.after(pod("a-new", 1), seconds=15) == names(members)
    assert set(sim.evicted) == names(low)


@in_virtual_time
async def test_a_gang_counts_all_its_victims_against_a_disruption_budget():
    sim = Simulation(gpus(2))
    await sim.after(pod("a-low", 1), pod("b-low", 1))
    sim.protect("a")
    await sim.after(*gang("c-job", 2, 1, priority=9), seconds=30)
    assert sim.evicted == []


@in_virtual_time
async def test_a_gang_reclaims_its_guarantee_but_no_more():
    sim = Simulation(gpus(4))
    await sim.after(
        team("a", allowing(2, 4)), team("b", allowing(0, 4)), *(pod(f"b-{n}", 1) for n in range(4))
    )
    await sim.after(*gang("a-large", 3, 1), seconds=30)
    assert sim.evicted == []
    assert names(members := gang("a-job", 2, 1)) <= await sim.after(*members)
    assert len(sim.evicted) == 2


@in_virtual_time
async def test_a_victim_gang_loses_its_surplus_first_and_then_goes_whole():
    sim, members = Simulation(gpus(3)), gang("a-job", 3, 1, size=3)
    launcher = pod("a-launcher", options={"gang": "a-job", "gang-size": "3"})
    await sim.after(launcher, *members)
    assert len(await sim.after(pod("a-first", 1, priority=9))) == 4
    assert len(sim.evicted) == 1
    assert await sim.after(pod("a-second", 1, priority=9)) == {"a-first", "a-second"}


@in_virtual_time
async def test_the_whole_gang_counts_in_choosing_a_victim():
    sim = Simulation(gpus(3), node("two", cards(count=2)))
    await sim.after(pod("a-pair", 2))
    await sim.after(*gang("a-job", 3, 1))
    await sim.after(pod("a-urgent", 1, priority=9))
    assert sim.evicted == ["a-pair"]


@in_virtual_time
async def test_a_gang_with_a_member_that_may_not_go_is_no_victim():
    sim, members = Simulation(gpus(2)), gang("a-job", 2, 1)
    members[1]["spec"]["priority"] = 99
    await sim.after(*members)
    assert await sim.after(pod("a-urgent", 1, priority=9), seconds=30) == names(members)


@in_virtual_time
async def test_a_gang_that_is_partly_borrowed_is_reclaimed_whole_and_does_not_strike_back():
    sim, members = Simulation(gpus(4)), gang("b-job", 4, 1)
    await sim.after(team("a", allowing(2)), team("b", allowing(2, 4)), *members)
    assert await sim.after(pod("a-own", 1)) == {"a-own"}
    assert await sim.after(*members, seconds=100) == {"a-own"}
