"""The queue keeps its order although kube-scheduler's answers are late, stale or partial."""

import asyncio
import json
import random

import msgspec
import pytest

from gpudeck.decisions import allocate
from gpudeck.scheduler.extender.protocol import ExtenderArgs
from tests.builders import allowing, cpus, gang, gpus, names, pod, team
from tests.unit.simulation import Simulation
from tests.unit.virtual_time import in_virtual_time

NEVER = {"priority": 1000, "preemptionPolicy": "Never"}
VOLUME = {"volumes": [{"name": "data", "ephemeral": {}}]}
PORT = {"ports": [{"containerPort": 80, "hostPort": 80}]}


def zones(sim):
    sim.suits = lambda pod, node: pod.metadata.labels.get("zone", node) == node


def on(node):
    return {"labels": {"zone": node}, **VOLUME}


def late_filter(sim, gone, nodes):
    sim.leader.extender.filter(ExtenderArgs(gone, msgspec.Raw(json.dumps(nodes).encode())))


@in_virtual_time
async def test_an_entry_takes_its_gathered_card_with_another_that_comes_free():
    sim = Simulation(gpus(1, 3))
    await sim.after(pod("a-0", 1), pod("a-1", 1))
    await sim.after(pod("a-pair", 2), seconds=610)
    await sim.after(pod("a-small", 1))
    gathered = {charge.card for charge in sim.state.reservations.find("a-pair").allocation.charges}
    held = sim.state.ledger.allocations
    sim.delete(next(name for name in ("a-0", "a-1") if held[name].charges[0].card not in gathered))
    assert "a-pair" in await sim.after()


@in_virtual_time
async def test_a_pod_whose_volume_is_elsewhere_does_not_end_a_gathering():
    sim = Simulation(gpus(2, 2, cpu=8), reserveAfterSeconds=60)
    zones(sim)
    await sim.after(pod("a-full", cpus(1, 2), **on("gpu-0")), pod("a-one", cpus(1, 1)))
    await sim.after(
        pod("a-pair", cpus(6, 2), nodeSelector={"kubernetes.io/hostname": "gpu-1"}), seconds=65
    )
    assert "a-small" not in await sim.after(pod("a-small", cpus(1, 1)))
    running = await sim.after(pod("a-elsewhere", cpus(4, 1), **on("gpu-0"), **NEVER))
    assert "a-small" not in running


@in_virtual_time
async def test_pods_whose_volumes_are_elsewhere_do_not_pass_free_room_around():
    sim = Simulation(gpus(2, cpu=8))
    zones(sim)
    await sim.after(*(pod(f"a-holder-{n}", cpus(n * 7 + 1, 1), **on(f"gpu-{n}")) for n in range(2)))
    await sim.after(*(pod(f"a-far-{n}", cpus(6, 1), **on("gpu-0")) for n in range(20)))
    await sim.after(pod("b-waiter", cpus(6, 1)))
    chance = random.Random(0)
    sim.scheduling_order = lambda pod: chance.random()
    attempt = sim._try

    async def slowly(pod):
        await asyncio.sleep(0.03)
        await attempt(pod)

    sim._try = slowly
    sim.delete("a-holder-1")
    for _ in range(15):
        # Some unrelated pod ends every second, so kube-scheduler retries the waiting pods.
        sim.delete()
        running = await sim.after(seconds=1)
    assert "b-waiter" in running, f"{sim.touches} touches"


@pytest.mark.parametrize("spec", [NEVER, {"priority": 1000}], ids=["waits", "preempts"])
@in_virtual_time
async def test_the_first_entry_gets_the_room_of_the_pod_that_held_its_port(spec):
    sim = Simulation(gpus(1))
    sim.suits = lambda pod, node: pod.metadata.name != "a-urgent" or "a-holder" not in sim.pods
    await sim.after(pod("a-holder", cpus(1, 1) | PORT, priority=1000))
    await sim.after(pod("a-urgent", cpus(1, 1) | PORT, **spec))
    await sim.after(pod("a-later", 1))
    # The urgent pod is in kube-scheduler's backoff for a second.
    sim.delayed = {"a-urgent"}
    sim.delete("a-holder")
    await sim.after(seconds=1)
    sim.delayed = set()
    assert (await sim.after(), sim.evicted) == ({"a-urgent"}, [])


@in_virtual_time
async def test_the_first_entry_gets_the_room_of_the_pod_that_held_its_port_with_no_backoff():
    sim = Simulation(gpus(1))
    sim.suits = lambda pod, node: pod.metadata.name != "a-urgent" or "a-holder" not in sim.pods
    await sim.after(pod("a-holder", cpus(1, 1) | PORT))
    await sim.after(pod("a-urgent", cpus(1, 1) | PORT, **NEVER))
    await sim.after(pod("a-later", 1))
    sim.delete("a-holder")
    assert await sim.after() == {"a-urgent"}


@in_virtual_time
async def test_a_pod_that_is_deleted_during_its_attempt_leaves_no_entry():
    sim = Simulation(gpus(1, 2))
    await sim.after(pod("a-holder", 1), pod("a-gone", 2))
    gone = sim.pods["a-gone"]
    sim.delete("a-gone")
    late_filter(sim, gone, list(sim.state.ledger.hosts))
    await sim.after(seconds=610)
    assert "a-small" in await sim.after(pod("a-small", 1), seconds=60)


@in_virtual_time
async def test_a_preemptor_whose_cpu_was_taken_does_not_sit_on_the_card():
    sim = Simulation(gpus(1, cpu=8))
    await sim.after(pod("a-victim", cpus(8, 1), terminationGracePeriodSeconds=3600))
    sim.grace_s = 5
    await sim.after(pod("a-urgent", cpus(8, 1), priority=9), pod("a-small", cpus(1, 1)), seconds=3)
    assert sim.evicted == ["a-victim"]
    sim.delayed = {"a-urgent"}
    await sim.after(seconds=3.5)
    # The default scheduler places a pod while the preemptor is in backoff.
    sim.apply(pod("a-web", cpus(2), nodeName=next(iter(sim.state.ledger.hosts))))
    sim.delayed = set()
    assert await sim.after(seconds=20) & {"a-urgent", "a-small"}


@in_virtual_time
async def test_a_late_status_write_does_not_evict_beside_a_free_node():
    sim = Simulation(gpus(2, cpu=8))
    await sim.after(pod("a-ending", cpus(8, 1), priority=9), pod("a-victim", cpus(8, 1)))
    sim.delayed = {"a-urgent"}
    await sim.after(pod("a-urgent", cpus(8, 1), priority=9), seconds=1)
    sim.delete("a-ending")
    # The attempt began before the deletion, and its result is written after the deletion.
    sim._set_condition("a-urgent", "Unschedulable", "0/2 nodes are available: 2 Insufficient cpu.")
    sim._changed("a-urgent")
    await sim.after(seconds=1)
    sim.delayed = set()
    assert (await sim.after(), sim.evicted) == ({"a-urgent", "a-victim"}, [])


@in_virtual_time
async def test_a_team_gets_its_guarantee_back_when_borrowers_hold_the_cpu_too():
    sim = Simulation(gpus(1, cpu=8))
    await sim.after(
        team("a", allowing(0, 8)), team("b", allowing(1)), pod("a-borrower", cpus(8, 1))
    )
    assert await sim.after(pod("b-owner", cpus(8, 1)), seconds=120) == {"b-owner"}


@in_virtual_time
async def test_room_is_gathered_for_a_pod_that_lacks_cpu_too():
    sim = Simulation(gpus(1, 2, cpu=8), reserveAfterSeconds=30)
    await sim.after(pod("a-holder", cpus(4, 1)))
    await sim.after(pod("a-pair", cpus(8, 2)), seconds=40)
    assert "a-small" not in await sim.after(pod("a-small", cpus(4, 1)))


@in_virtual_time
async def test_a_preemptor_that_is_deleted_with_a_finalizer_gives_up_its_room():
    sim = Simulation(gpus(1))
    await sim.after(pod("a-victim", 1))
    sim.grace_s = 5
    await sim.after(pod("a-urgent", 1, priority=9), pod("a-small", 1), seconds=3)
    sim.pods["a-urgent"].metadata.deletion_timestamp = "2030-01-01T00:00:13Z"
    sim.delayed = {"a-urgent"}
    sim._changed("a-urgent")
    assert await sim.after(seconds=15) == {"a-small"}


@in_virtual_time
async def test_a_late_echo_of_the_touch_does_not_cost_a_pod_with_preferences_its_room():
    term = {"weight": 1, "preference": {"matchExpressions": [{"key": "x", "operator": "Exists"}]}}
    likes = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}
    sim = Simulation(gpus(1, cpu=8))
    await sim.after(pod("a-holder", cpus(8, 1)))
    await sim.after(pod("a-first", cpus(4, 1), affinity=likes), pod("a-second", cpus(4, 1)))
    bind = sim._bind

    async def bind_after_the_echo(pod):
        sim.state.pods.put(pod)
        await asyncio.sleep(0.05)
        await bind(pod)

    sim._bind = bind_after_the_echo
    sim.delete("a-holder")
    assert await sim.after() == {"a-first"}


@in_virtual_time
async def test_a_pod_that_waits_for_its_volume_is_not_overtaken():
    sim = Simulation(gpus(1))
    await sim.after(pod("a-holder", 1))
    await sim.after(pod("a-first", 1, **VOLUME, **NEVER), pod("a-second", 1))
    bind = sim._bind

    async def provision(pod):
        await asyncio.sleep(15 if pod.spec.volumes else 0)
        await bind(pod)

    sim._bind = provision
    sim.delete("a-holder")
    assert await sim.after(seconds=60) == {"a-first"}


@in_virtual_time
async def test_a_retry_that_changes_nothing_plans_no_gang_again(monkeypatch):
    sim = Simulation(gpus(1, 8))
    members = [member for number in range(20) for member in gang(f"a-job{number}", 2, 1)]
    await sim.after(pod("a-holder", 7), *members)
    plans = []
    plan_gang = allocate.plan_gang
    monkeypatch.setattr(
        allocate, "plan_gang", lambda *a, **k: plans.append(1) or plan_gang(*a, **k)
    )
    attempt = sim._try

    async def slowly(pod):
        await asyncio.sleep(0.03)
        await attempt(pod)

    sim._try = slowly
    # kube-scheduler retries every waiting pod once.
    sim.delete()
    await sim.after()
    assert plans == []


@in_virtual_time
async def test_a_touch_that_voids_the_binding_does_not_cost_the_pod_its_room():
    sim = Simulation(gpus(1))
    await sim.after(pod("a-holder", 1), pod("a-first", 1), pod("a-second", 1))
    get = sim.get

    def touch_once(bound, *, dry_run):
        sim.before_binding = lambda bound, *, dry_run: None
        sim._changed(bound.metadata.name)

    async def get_slowly(path, kind):
        await asyncio.sleep(0.3)
        return await get(path, kind)

    sim.before_binding, sim.get = touch_once, get_slowly
    sim.delete("a-holder")
    assert (await sim.after(), sim.bind_errors) == ({"a-first"}, [])


@pytest.mark.parametrize(
    "claimants", [gang("a-job", 2, 1, priority=9), [pod("a-pair", 2, priority=9)]]
)
@in_virtual_time
async def test_an_entry_preempts_although_filter_saw_it_before_the_watch_did(claimants):
    sim = Simulation(gpus(1, 2))
    await sim.after(pod("a-low", 2))
    put, sim.state.pods.put = sim.state.pods.put, lambda unseen: None
    await sim.after(*claimants, seconds=2)
    sim.state.pods.put = put
    for name in names(claimants):
        put(sim.pods[name])
    assert await sim.after() == names(claimants)
