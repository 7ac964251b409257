"""Which pods are evicted for a pod of higher priority, with the real leader in virtual time."""

import msgspec
import pytest

from gpudeck.kube.disruption_budgets import DisruptionBudget
from tests.builders import budget, cards, gang, names, node, pod, within
from tests.unit.simulation import Simulation
from tests.unit.virtual_time import in_virtual_time


class WithCountedPdb(Simulation):
    """A PodDisruptionBudget covers the pods labelled app=low, and lets a set number of them go.

    The API server accepts every eviction, so only gpudeck's own count can spare a pod.
    """

    def allow_disruptions(self, count):
        written = within("a", budget("low")) | {"status": {"disruptionsAllowed": count}}
        self.pdb = msgspec.convert(written, DisruptionBudget)
        self.state.disruption_budgets.put(self.pdb)

    async def find(self, path, kind):
        return self.pdb if kind is DisruptionBudget else await super().find(path, kind)


@in_virtual_time
async def test_the_lowest_priorities_and_then_the_fewest_go_and_only_where_the_pod_may_run():
    sim = Simulation(node("gpu", cards(count=3), labels={"zone": "a"}), node("far", cards()))
    here = {"nodeSelector": {"zone": "a"}}
    halves = [pod(f"a-half{n}", "8Gi", options={"cards": "0"}, **here) for n in range(2)]
    quarters = [pod(f"a-quarter{n}", "4Gi", options={"cards": "1"}, **here) for n in range(4)]
    middle = pod("a-middle", 1, options={"cards": "2"}, priority=10)
    far = pod("a-far", 1, nodeSelector={"kubernetes.io/hostname": "far"})
    assert len(await sim.after(*halves, *quarters, middle, far)) == 8
    urgent = pod("a-urgent", 1, priority=100, **here)
    assert await sim.after(urgent) == names([*quarters, middle, far, urgent])
    assert sorted(sim.evicted) == sorted(names(halves))


@in_virtual_time
async def test_a_still_higher_pod_takes_over_the_room_that_was_being_made():
    sim = Simulation(node("gpu", cards()))
    sim.grace_s = 25
    await sim.after(pod("a-low", 1))
    assert await sim.after(pod("a-high", 1, priority=100)) == {"a-low"}
    assert await sim.after(pod("a-top", 1, priority=1000)) == {"a-low"}
    assert await sim.after(seconds=60) == {"a-top"}
    assert "no card is wholly free" in sim.reason("a-high")
    assert sim.evicted == ["a-low"]
    assert [event[:2] for event in sim.events if event[1].startswith("Preempt")] == [
        ("a-low", "Preempted"),
        ("a-high", "Preempting"),
        ("a-top", "Preempting"),
    ]


@pytest.mark.parametrize("allowed", [0, 1])
@in_virtual_time
async def test_a_victim_gang_goes_only_once_its_pdb_lets_all_of_the_members_go(allowed):
    sim = WithCountedPdb(node("gpu", cards(count=2)))
    members = gang("a-low", 2, 1, labels={"app": "low"})
    sim.allow_disruptions(allowed)
    await sim.after(*members)
    urgent = pod("b-urgent", 1, priority=100)
    assert await sim.after(urgent, seconds=300) == names(members)
    assert sim.evicted == []
    sim.allow_disruptions(2)
    assert await sim.after() == {"b-urgent"}
    assert sorted(sim.evicted) == sorted(names(members))
