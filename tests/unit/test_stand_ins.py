"""A stand-in is there from before the first eviction until after the Binding."""

import asyncio

import pytest

from tests.builders import cards, cpus, gang, node, pod
from tests.unit.simulation import Simulation
from tests.unit.virtual_time import in_virtual_time


def kept(sim):
    """Returns each nominated stand-in's node and requests."""
    return sorted(
        (found["status"]["nominatedNodeName"], *container["resources"]["requests"].items())
        for found in sim.stand_ins.values()
        for container in found["spec"]["containers"]
        if "status" in found
    )


def noting(sim):
    """Returns what was kept at each eviction, and at each Binding."""
    at_eviction = []
    at_binding = []
    sim.on_evict = lambda _: at_eviction.append(kept(sim))
    sim.on_bind = lambda _: at_binding.append(kept(sim))
    return at_eviction, at_binding


@pytest.mark.parametrize("cards_held", [1, None], ids=["gpudeck evicts", "kube-scheduler deletes"])
@in_virtual_time
async def test_a_pods_room_is_kept_from_the_eviction_to_the_binding(cards_held):
    sim = Simulation(node("gpu", cards(), cpu=32))
    await sim.after(pod("a-low", cpus(32, cards_held)))
    at_eviction, at_binding = noting(sim)
    assert await sim.after(pod("a-high", cpus(8, 1), priority=5)) == {"a-high"}
    assert at_eviction == at_binding == [[("gpu", ("cpu", "8000m"))]]
    assert not sim.stand_ins


@in_virtual_time
async def test_a_gangs_room_is_kept_while_the_gang_starts():
    sim = Simulation(node("gpu", cards(), cpu=32, count=2))
    await sim.after(pod("a-one", cpus(32, 1)), pod("a-two", cpus(32, 1)))
    sim.latency_s = 0.5
    at_eviction, at_binding = noting(sim)
    running = await sim.after(*gang("a-job", 2, cpus(32, 1), priority=5), seconds=20)
    assert running == {"a-job-0", "a-job-1"}
    both = [(name, ("cpu", "32000m")) for name in ("gpu-0", "gpu-1")]
    assert at_eviction == [both, both]
    assert at_binding[0] == both
    assert not sim.stand_ins


@in_virtual_time
async def test_a_pod_that_evicts_nobody_gets_no_stand_in():
    sim = Simulation(node("gpu", cards(), cpu=32))
    await sim.after(pod("a-first", cpus(8, 1)))
    await sim.after(pod("a-waiter", cpus(8, 1)))
    at_eviction, at_binding = noting(sim)
    sim.delete("a-first")
    assert await sim.after() == {"a-waiter"}
    assert (at_eviction, at_binding) == ([], [[]])


@in_virtual_time
async def test_an_eviction_goes_ahead_while_the_creation_of_a_stand_in_hangs():
    class Hanging(Simulation):
        async def create(self, path, body, **options):
            await asyncio.sleep(3600 if path.endswith("/gpudeck/pods") else 0)
            await super().create(path, body, **options)

    sim = Hanging(node("gpu", cards(), cpu=32))
    await sim.after(pod("a-low", cpus(32, 1)))
    assert await sim.after(pod("a-high", cpus(8, 1), priority=5), seconds=15) == {"a-high"}
