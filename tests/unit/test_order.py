"""Free room goes to the first waiting entry that fits, with the real leader in virtual time."""

import asyncio
import random

import pytest

from gpudeck.operations.plan.report import plan_manifests
from gpudeck.operations.queue import queue_of
from gpudeck.workloads.documents import Document
from tests.builders import allowing, cards, cpus, gang, gpus, names, node, pod, shape, team
from tests.unit.elastic import Elastic
from tests.unit.simulation import Simulation
from tests.unit.virtual_time import in_virtual_time
from tests.whole_pods import kept_apart

URGENT = {"priority": 1000, "preemptionPolicy": "Never"}
GATED = {"schedulingGates": [{"name": "example.com/wait"}]}
VOLUME = {"volumes": [{"name": "data", "ephemeral": {}}]}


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


@pytest.mark.parametrize("ending", ["never replaced", "all deleted", "succeeded"])
@in_virtual_time
async def test_a_lost_members_room_is_kept_only_while_a_replacement_may_come(ending):
    sim = Simulation(gpus(2))
    await sim.after(*owned(gang("a-train", 2, 1)))
    await sim.after(pod("a-rival", 1))
    if ending == "never replaced":
        sim.delete("a-train-0")
        assert "a-rival" not in await sim.after(seconds=58)
        assert sim.explain("a-rival").waiting.reason_codes == ["RoomIsReserved"]
    elif ending == "all deleted":
        sim.delete("a-train-0", "a-train-1")
    else:
        sim.finish("a-train-0")
    assert "a-rival" in await sim.after(seconds=4)


@in_virtual_time
async def test_a_gang_that_was_marked_but_never_evicted_is_spared_by_the_next_leader():
    sim = Simulation(gpus(2))
    await sim.after(*(members := gang("a-job", 2, 1)))
    create = sim.create

    async def lose_the_leader(path, body, **options):
        if path.endswith("/eviction") and not body["deleteOptions"]["dryRun"]:
            sim.delete("a-urgent")
            sim.lead()
            await asyncio.sleep(1)
        await create(path, body, **options)

    sim.create = lose_the_leader
    assert await sim.after(pod("a-urgent", 1, priority=9)) == names(members)
    assert "a-urgent" not in sim.pods
    sim.create = create
    sim.delete("a-job-0")
    assert (await sim.after(), sim.evicted) == ({"a-job-1"}, [])


@pytest.mark.parametrize(("spec", "winner"), [({}, "a-waiter"), (URGENT, "a-new")])
@in_virtual_time
async def test_a_pod_that_arrives_as_room_comes_free_takes_its_place_in_the_order(spec, winner):
    sim = Simulation(gpus(1))
    await sim.after(pod("a-holder", 1), pod("a-waiter", 1))
    sim.apply(pod("a-new", 1, **spec))
    sim.delete("a-holder")
    # Filter is called before the cycle has run.
    await sim._try(sim.pods["a-new"])
    assert await sim.after() == {winner}


@in_virtual_time
async def test_a_pod_that_fits_costs_no_write_however_many_wait():
    sim = Simulation(gpus(1, 2))
    await sim.after(pod("a-holder", 1), *(pod(f"a-pair-{number}", 2) for number in range(20)))
    for number in range(5):
        assert f"a-{number}" in await sim.after(pod(f"a-{number}", "1Gi"), seconds=1)
        sim.delete(f"a-{number}")
    assert sim.touches == 0


@pytest.mark.parametrize("leader_changes", [False, True])
@in_virtual_time
async def test_entries_whose_volumes_are_elsewhere_keep_nobody_from_free_room(leader_changes):
    sim = Simulation(gpus(2, cpu=8))
    sim.suits = lambda pod, node: pod.metadata.labels.get("zone", node) == node
    holders = [pod(f"a-holder-{n}", cpus(8, 1), labels={"zone": f"gpu-{n}"}) for n in range(2)]
    await sim.after(*holders)
    for zone in ("gpu-0", "nowhere"):
        spec = {"labels": {"zone": zone}, **VOLUME, **URGENT}
        await sim.after(*(pod(f"a-{zone}-{n}", cpus(4, 1), **spec) for n in range(30)))
    await sim.after(pod("a-waiter", cpus(4, 1)))
    if leader_changes:
        sim.lead()
    sim.delete("a-holder-1")
    assert await sim.after(seconds=3) == {"a-holder-0", "a-waiter"}
    sim.delete("a-holder-0")
    assert await sim.after(seconds=3) == {"a-gpu-0-0", "a-waiter"}


@in_virtual_time
async def test_a_replica_gets_the_node_that_the_replica_it_avoids_has_left():
    sim = Simulation(gpus(1))
    spec = URGENT | kept_apart("web")
    replicas = owned([pod(f"a-web-{number}", 1, **spec) for number in range(2)])
    await sim.after(replicas[0], pod("a-rival", 1))
    await sim.after(replicas[1])
    sim.scheduling_order = lambda pod: pod.spec.priority
    sim.delete("a-web-0")
    assert await sim.after() == {"a-web-1"}


@in_virtual_time
async def test_a_slow_kube_scheduler_does_not_lose_the_first_entry_its_room():
    sim = Simulation(gpus(1))
    await sim.after(pod("a-holder", 1), pod("a-first", 1), pod("a-second", 1))
    sim.delayed = {"a-first"}
    sim.delete("a-holder")
    for number in range(60):
        await sim.after(pod(f"a-backlog-{number}", 1), seconds=0.5)
    sim.delayed = set()
    assert await sim.after() == {"a-first"}


@in_virtual_time
async def test_a_preemptor_that_lacks_cpu_too_evicts_only_what_it_needs():
    sim = Simulation(gpus(1, 2, cpu=8))
    await sim.after(pod("a-card-0", cpus(1, 1)), pod("a-card-1", cpus(1, 1), priority=1))
    await sim.after(pod("a-cpu", cpus(6), schedulerName="gpudeck"))
    running = await sim.after(pod("a-urgent", cpus(6, 1), priority=9))
    assert (running, sorted(sim.evicted)) == ({"a-card-1", "a-urgent"}, ["a-card-0", "a-cpu"])


@in_virtual_time
async def test_the_queue_lists_the_order_in_which_entries_then_start():
    sim = Simulation(gpus(1, 2), preemption=False, teamless="protected")
    teams = team("a", allowing(0, 9)), team("b", allowing(2, 9))
    running = await sim.after(*teams, pod("none-holder", 2))
    await sim.after(pod("a-borrower", 2, priority=99), pod("none-old", 2), *gang("b-job", 2, 1))
    await sim.after(pod("none-urgent", 2, priority=9), pod("a-gated", 1, **GATED))
    entries = queue_of(sim.snapshot()).entries
    assert [(e.position, e.name, e.pods, e.team, e.reason_codes[0]) for e in entries] == [
        (1, "b-job", 2, "b", "GangDoesNotFit"),
        (2, "none-urgent", 1, None, "NoIdleCard"),
        (3, "none-old", 1, None, "NoIdleCard"),
        (4, "a-borrower", 1, "a", "NoIdleCard"),
    ]
    assert [sim.explain(name).waiting.position for name in ("b-job-1", "a-gated")] == [1, None]
    only_a = queue_of(sim.snapshot(), "a")
    assert ([entry.position for entry in only_a.entries], only_a.length) == ([4], 4)
    for entry in entries:
        sim.delete(*running)
        running = await sim.after()
        assert {name[: len(entry.name)] for name in running} == {entry.name}


@pytest.mark.parametrize(
    ("later", "code"), [("a-later", "RoomIsReserved"), ("b-later", "RoomForAnotherTeam")]
)
@in_virtual_time
async def test_explain_and_plan_leave_the_free_room_to_the_entry_that_is_ahead(later, code):
    sim = Simulation(gpus(1))
    await sim.after(team("b", allowing(0, 1)), pod("a-holder", 1), pod("a-first", 1), pod(later, 1))
    del sim.pods["a-holder"]
    assert sim.explain(later).waiting.reason_codes == [code]
    documents = [Document(pod("new", 1), "new.yaml")]
    assert plan_manifests(sim.snapshot(), documents, "a", more=False).pods[0].node is None
