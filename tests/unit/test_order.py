"""Free room goes to the first waiting entry that fits, with the real leader in virtual time."""

import random

import pytest

from tests.builders import allowing, cards, cpus, gang, gpus, names, node, pod, shape, team
from tests.unit.elastic import Elastic
from tests.unit.simulation import Simulation
from tests.unit.virtual_time import in_virtual_time

URGENT = {"priority": 1000, "preemptionPolicy": "Never"}
GATED = {"schedulingGates": [{"name": "example.com/wait"}]}
VOLUME = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}


def owned(pods, owner="job"):
    reference = {"kind": "Job", "name": owner, "uid": owner, "controller": True}
    return [
        made | {"metadata": made["metadata"] | {"ownerReferences": [reference]}} for made in pods
    ]


def retry_at_random(sim):
    chance = random.Random(0)
    sim.scheduling_order = lambda pod: chance.random()


@pytest.mark.parametrize("waiters", [40, 125])
@pytest.mark.parametrize(
    ("container", "spec"), [(1, {}), (cpus(8, 1), VOLUME)], ids=["bare", "with CPU and a volume"]
)
@in_virtual_time
async def test_the_urgent_pod_starts_first_and_then_the_oldest(waiters, container, spec):
    sim = Simulation(gpus(1, cpu=8))
    running = await sim.after(pod("a-holder", container, **spec))
    await sim.after(*(pod(f"a-{number}", container, **spec) for number in range(waiters)))
    await sim.after(pod("a-urgent", container, **spec, **URGENT))
    retry_at_random(sim)
    started = []
    for _ in range(4):
        sim.delete(*running)
        started += (running := await sim.after(seconds=3))
    assert started == ["a-urgent", "a-0", "a-1", "a-2"]


@in_virtual_time
async def test_an_older_pod_of_higher_priority_goes_before_a_gang():
    sim = Simulation(gpus(1, 2), preemption=False)
    await sim.after(pod("a-holder", 2))
    await sim.after(pod("a-pair", 2, priority=50), *gang("a-job", 2, 1))
    sim.delete("a-holder")
    assert await sim.after() == {"a-pair"}


@in_virtual_time
async def test_an_older_gang_goes_before_younger_pods():
    sim = Simulation(gpus(1, 2))
    await sim.after(pod("a-holder", 2))
    await sim.after(*(members := gang("a-job", 2, 1)), pod("a-0", 1), pod("a-1", 1))
    sim.delete("a-holder")
    assert await sim.after() == names(members)


@in_virtual_time
async def test_an_urgent_pod_takes_a_card_that_is_being_gathered_for_a_lesser_one():
    sim = Simulation(gpus(1, 2))
    await sim.after(pod("a-holder", 1))
    await sim.after(pod("a-pair", 2), seconds=610)
    assert ("a-pair", "GatheringRoom") in {event[:2] for event in sim.events}
    assert "a-later" not in await sim.after(pod("a-later", 1))
    assert await sim.after(pod("a-urgent", 1, **URGENT), seconds=3) == {"a-holder", "a-urgent"}


@in_virtual_time
async def test_replicas_do_not_take_turns_at_gathering_the_same_room():
    sim = Simulation(gpus(1, 8), reserveAfterSeconds=4)
    await sim.after(pod("a-holder", 1))
    await sim.after(*owned([pod(f"a-large-{number}", 8) for number in range(3)]), seconds=6)
    assert "a-small" not in await sim.after(pod("a-small", "1Gi"), seconds=1)
    assert "a-small" in await sim.after(seconds=5)


@in_virtual_time
async def test_gated_pods_delay_nobody():
    sim = Simulation(gpus(1))
    await sim.after(pod("a-holder", 1), *(pod(f"a-gated-{n}", 1, **GATED) for n in range(100)))
    await sim.after(pod("a-waiter", 1))
    sim.start.nodes[0].metadata.labels = sim.start.nodes[0].metadata.labels | {"new": "label"}
    sim.state.nodes.put(sim.start.nodes[0])
    await sim.after(seconds=1)
    # kube-scheduler has heard of the deletion before gpudeck, and so retries nobody.
    sim.state.pods.delete(sim.pods.pop("a-holder"))
    assert await sim.after(seconds=1) == {"a-waiter"}


@in_virtual_time
async def test_no_node_is_asked_for_pods_that_have_just_lost_their_gates():
    cloud = Elastic(shape(), nodes=[gpus(1, 8)])
    await cloud.after(pod("a-holder", 1), *(pod(f"a-{n}", 1, **GATED) for n in range(4)))
    # A busy kube-scheduler takes some seconds to come to these pods.
    cloud.delayed = {f"a-{number}" for number in range(4)}
    cloud.ungate(*cloud.delayed)
    await cloud.after(seconds=5)
    cloud.delayed = set()
    assert len(await cloud.after(seconds=60)) == 5
    assert not cloud.bought


@pytest.mark.parametrize(
    "claimants",
    [gang("b-job", 4, 1), [pod(f"b-{number}", 1) for number in range(4)]],
    ids=["gang", "pods"],
)
@in_virtual_time
async def test_a_new_leader_evicts_nobody_again_for_a_reclaim_that_is_under_way(claimants):
    sim = Simulation(gpus(1, 4))
    teams = team("a", allowing(0, 8)), team("b", allowing(4))
    await sim.after(*teams, *(pod(f"a-{number}", 1) for number in range(4)))

    def replace(gone):
        sim.grace_s += 1
        sim.apply(pod(f"{gone.metadata.name}-again", 1, priority=9))

    sim.grace_s, sim.on_evict = 4, replace
    await sim.after(*claimants, seconds=3)
    assert len(sim.evicted) == 4
    # The borrowers' replacements reach the new leader long before the claimants do.
    sim.lead()
    sim.delayed = names(claimants)
    await sim.after(seconds=8)
    sim.delayed = set()
    assert await sim.after(seconds=30) == names(claimants)
    assert len(sim.evicted) == 4


@pytest.mark.parametrize("preemptor_stays", [True, False])
@in_virtual_time
async def test_a_new_leader_finishes_evicting_a_gang(preemptor_stays):
    sim = Simulation(gpus(6, 8))
    await sim.after(*(members := gang("a-job", 48, 1)))

    def lose_the_leader(gone):
        sim.on_evict = lambda gone: None
        if not preemptor_stays:
            sim.delete("a-urgent")
        sim.lead()

    sim.latency_s, sim.on_evict = 0.01, lose_the_leader
    running = await sim.after(pod("a-urgent", 1, priority=9), seconds=30)
    assert running == ({"a-urgent"} if preemptor_stays else set())
    assert set(sim.evicted) == names(members)


@pytest.mark.parametrize("backoff_s", [0, 10])
@in_virtual_time
async def test_a_gang_below_its_minimum_gets_its_replacements_room_first(backoff_s):
    sim, members = Simulation(node("gpu", cards(), count=2)), owned(gang("a-train", 3, 1, size=2))
    await sim.after(*members[:2])
    await sim.after(pod("a-rival", 1, **URGENT))
    sim.delete("a-train-0")
    # A Job waits 10 s before it replaces a pod that has failed.
    await sim.after(seconds=backoff_s)
    assert await sim.after(members[2]) == {"a-train-1", "a-train-2"}
