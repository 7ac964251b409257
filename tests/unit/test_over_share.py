"""Pods that use more than their shares, from the agent's readings to the leader's actions."""

import asyncio

import pytest
from msgspec.structs import replace

from gpudeck.agent.excesses import Excesses
from gpudeck.agent.hardware.source import Process, Reading
from gpudeck.agent.tenants import Tenants
from gpudeck.agent.watchdog import Evidence, Watchdog
from gpudeck.kube.objects import ContainerStatus
from gpudeck.model.clusters import parse_cluster
from gpudeck.operations.export import cluster_file
from gpudeck.operations.status import status_of
from gpudeck.snapshots.described import of_cluster_file
from tests.builders import cards, container, cpus, heartbeat, node, pod
from tests.unit.simulation import Simulation
from tests.unit.virtual_time import in_virtual_time

pytestmark = pytest.mark.usefixtures("no_failure_is_swallowed")
CHECK_SECONDS = 10


class Watched(Simulation):
    """One node of 7,611 MiB cards, whose agent checks the use that a test sets."""

    def __init__(self, count=1, **settings):
        super().__init__(node("gpu", cards("7611Mi", count)), **settings)
        self.uses = {}
        """The MiB of each process, by the pod's name or by POD/CONTAINER."""
        self._watchdog, self._excesses = (
            Watchdog(self.start.settings),
            Excesses(self.start.settings),
        )
        self._checking = asyncio.create_task(self._keep_checking())

    async def start_pods(self, **shares_mib):
        for name, mib in shares_mib.items():
            await self.after(pod(name.replace("_", "-"), cpus(1, f"{mib}Mi")), seconds=2)

    async def run_with(self, checks=6, **uses):
        self.uses |= {name.replace("_", "-"): mib for name, mib in uses.items()}
        await self.after(seconds=checks * CHECK_SECONDS)
        assert not self._checking.done(), self._checking.result()

    def card_of(self, name):
        (charge,) = self.state.ledger.allocations[name].charges
        return charge.position_in(self.state.ledger.hosts["gpu"].cards)

    def told(self, reason):
        return {name: message for name, why, message in self.events if why == reason}

    def snapshot(self):
        now = super().snapshot()
        now.heartbeats = [self._heartbeat]
        return now

    async def _keep_checking(self):
        while True:
            self._check()
            await asyncio.sleep(CHECK_SECONDS)

    def _check(self):
        tenants, cgroups, readings = Tenants(self.start.settings), {}, []
        tenants.cards = self.state.ledger.hosts["gpu"].cards
        for name, bound in self.pods.items():
            ids = {each.name: f"{name}/{each.name}" for each in bound.containers}
            statuses = (
                ContainerStatus(own, f"x://{id.replace('/', '.')}") for own, id in ids.items()
            )
            bound.status = replace(bound.status, container_statuses=tuple(statuses))
            if bound.spec.node_name:
                tenants.put(bound)
        for card in tenants.cards:
            processes, there = [], tenants.on(card.uuid)
            for owner, mib in self.uses.items():
                name, _, inner = owner.partition("/")
                if name in [tenant.pod.metadata.name for tenant in there]:
                    for part_mib in mib if isinstance(mib, list) else [mib]:
                        cgroups[pid := len(cgroups)] = f"/{name}.{inner or 'main'}"
                        processes.append(Process(pid, part_mib))
            reading = Reading(
                card.uuid, card.index, card.model, (), 7611, processes=tuple(processes)
            )
            readings.append((reading, [own for tenant in there for own in tenant.allowances]))
        self._watchdog.check(readings, Evidence(cgroups))
        usage, on_cards = self._watchdog.usage, [(c, tenants.on(c.uuid)) for c in tenants.cards]
        excesses = self._excesses.check(on_cards, usage.containers)
        self._heartbeat = heartbeat("gpu", replace(usage, excesses=excesses))
        self.state.heartbeats.put(self._heartbeat)


@in_virtual_time
async def test_the_next_pod_goes_to_another_card_and_the_greedy_pod_is_left_alone():
    cluster = Watched(count=4)
    await cluster.start_pods(a_greedy=2000)
    await cluster.run_with(checks=1, a_greedy=7227)
    await cluster.start_pods(b_next=2000, c_tiny=384)
    await cluster.run_with(checks=60)
    assert [cluster.card_of(name) for name in ("a-greedy", "b-next")] == [0, 1]
    assert cluster.evicted == []


@in_virtual_time
async def test_a_waiting_pod_is_told_of_the_excess_and_starts_when_that_is_let_go():
    cluster = Watched()
    await cluster.start_pods(a_greedy=2000)
    await cluster.run_with(a_greedy=7227)
    await cluster.start_pods(b_next=2000)
    waiting = cluster.explain("b-next").waiting
    assert (waiting.nearest[0].free_mib, waiting.nearest[0].excess_mib) == (384, 5227)
    assert "they use 5,227 MiB more than they were granted" in waiting.remedies[0]
    assert cluster.explain("a-greedy").devices[0].excess_mib == 5227
    total = status_of(cluster.snapshot()).total
    assert (total.granted_mib, total.excess_mib, total.free_mib) == (2000, 5227, 384)
    exported = of_cluster_file(parse_cluster(cluster_file(cluster.snapshot())))
    assert status_of(exported).total == total
    await cluster.run_with(checks=7, a_greedy=1900)
    assert cluster.card_of("b-next") == 0


@in_virtual_time
async def test_no_pod_is_placed_in_the_trough_of_a_swing():
    cluster = Watched()
    await cluster.start_pods(a_greedy=2000)
    await cluster.run_with(checks=1, a_greedy=7227)
    await cluster.start_pods(b_next=2000)
    changes = cluster.state.ledger.host_changes
    for _ in range(10):
        await cluster.run_with(checks=4, a_greedy=100)
        await cluster.run_with(checks=1, a_greedy=7227)
    assert (await cluster.after(), cluster.state.ledger.host_changes) == ({"a-greedy"}, changes)


@in_virtual_time
async def test_the_excess_is_free_as_soon_as_its_pod_has_gone_and_preemption_counts_on_that():
    cluster = Watched()
    await cluster.start_pods(a_greedy=1000, a_modest=2000)
    await cluster.run_with(a_greedy=5000, a_modest=2000)
    assert await cluster.after(pod("a-urgent", "5000Mi", priority=9), seconds=5) == {
        "a-modest",
        "a-urgent",
    }
    assert cluster.evicted == ["a-greedy"]


FULL_CARD = {"a_first": 2500, "b_second": 2500, "c_third": 2611}


@pytest.mark.parametrize(
    ("shares", "uses", "evicted"),
    [
        ({"a_first": 2000, "b_second": 2000}, {"a_first": 5611}, []),
        ({"a_first": 2000, "b_second": 2000}, {"a_first": 5612}, ["a-first"]),
        ({"a_first": 2000, "b_second": 2000}, {"a_first": 5600, "b_second": 2011}, []),
        (FULL_CARD, {"a_first": 3012, "b_second": 3012}, []),
        (FULL_CARD, {"a_first": 3013}, ["a-first"]),
        (FULL_CARD, {"a_first": [900] * 4}, []),
        (FULL_CARD, {"a_first": 3200, "b_second": 4000}, ["b-second"]),
    ],
    ids=[
        "the neighbour's grant is still there",
        "the neighbour's grant is not",
        "the neighbour already has its grant",
        "small excesses on a full card",
        "past the tolerance on a full card",
        "the kernels of several processes",
        "only the furthest over, which is enough",
    ],
)
@in_virtual_time
async def test_a_pod_is_evicted_only_once_a_neighbour_could_not_get_its_grant(
    shares, uses, evicted
):
    cluster = Watched()
    cluster.grace_s = 120
    await cluster.start_pods(**shares)
    await cluster.run_with(checks=30, **uses)
    assert cluster.evicted == evicted


@in_virtual_time
async def test_the_replacement_of_an_evicted_pod_is_not_packed_beside_a_neighbour_again():
    def replica(name):
        written = pod(name, "2000Mi")
        written["metadata"]["ownerReferences"] = [{"kind": "Job", "name": "tf", "controller": True}]
        return written

    cluster = Watched(count=2)
    await cluster.after(pod("b-neighbour", "2000Mi"), replica("a-first"))
    cluster.on_evict = lambda _: cluster.apply(replica("a-second"))
    await cluster.run_with(checks=30, a_first=7227, a_second=7227)
    assert (cluster.evicted, cluster.card_of("a-second")) == (["a-first"], 1)


@in_virtual_time
async def test_a_short_spike_evicts_nobody():
    cluster = Watched()
    await cluster.start_pods(**FULL_CARD)
    for _ in range(5):
        await cluster.run_with(checks=2, a_first=7000)
        await cluster.run_with(checks=1, a_first=2700)
    assert cluster.evicted == []


@in_virtual_time
async def test_a_finished_init_containers_share_covers_its_pods_later_use():
    cluster = Watched()
    staged = pod(
        "a-staged", "1000Mi", init=[container("load", "5000Mi")], options={"same-card": "true"}
    )
    await cluster.after(staged, pod("b-other", "2611Mi"))
    await cluster.run_with(a_staged=5000)
    assert (cluster.evicted, cluster.state.ledger.uses("gpu")[0].excess_mib) == ([], 0)


@in_virtual_time
async def test_both_are_told_why_and_neither_learns_another_tenants_names():
    cluster = Watched()
    await cluster.start_pods(a_greedy=2000, a_friend=2000, b_stranger=2000)
    await cluster.run_with(a_greedy=7227)
    taken = "took 7,227 MiB of card 0 of gpu, where its share is 2,000 MiB, so"
    short = "this pod could not get all of its own share. That pod has been evicted."
    assert cluster.told("Evicted") == {
        "a-greedy": f"It {taken} a neighbour could no longer get its own share."
    }
    assert cluster.told("ShareTaken") == {
        "a-friend": f"The pod a-greedy {taken} {short}",
        "b-stranger": f"A pod of another namespace {taken} {short}",
    }


@pytest.mark.parametrize(("later_mib", "evicted"), [(7227, ["a-greedy"]), (2000, [])])
@in_virtual_time
async def test_a_disruption_budget_gives_the_pod_a_minute_to_let_go(later_mib, evicted):
    cluster = Watched()
    cluster.protect("a")
    await cluster.start_pods(a_greedy=2000, b_other=2000)
    await cluster.run_with(checks=7, a_greedy=7227)
    assert (cluster.evicted, list(cluster.told("EvictionDelayed"))) == ([], ["a-greedy"])
    await cluster.run_with(checks=6, a_greedy=later_mib)
    assert cluster.evicted == evicted


@pytest.mark.parametrize(
    "settings",
    [{"overSharePolicy": "report"}, {"unenforcedNamespaces": ["a"]}, {"enforcement": "none"}],
)
@in_virtual_time
async def test_where_nobody_is_evicted_the_excess_is_still_not_offered(settings):
    cluster = Watched(**settings)
    await cluster.start_pods(a_greedy=2000, b_other=2000)
    await cluster.run_with(a_greedy=7227)
    assert await cluster.after(pod("c-next", "1000Mi"), seconds=120) == {"a-greedy", "b-other"}


@pytest.mark.parametrize(
    ("used_mib", "has_process", "foreign_mib"),
    [(6144, True, 0), (7144, True, 1000), (5844, False, 5844)],
    ids=["within the grant", "beyond the grant", "the pod has no process"],
)
@in_virtual_time
async def test_managed_memory_is_counted_once(used_mib, has_process, foreign_mib):
    cluster = Watched()
    await cluster.start_pods(a_managed=6144)
    tenants = Tenants(cluster.start.settings)
    (card,) = tenants.cards = cluster.state.ledger.hosts["gpu"].cards
    tenants.put(cluster.pods["a-managed"])
    processes = (Process(1, 300),) * has_process
    reading = Reading(card.uuid, 0, "T4", (), 7611, used_mib=used_mib, processes=processes)
    assert tenants.foreign_mib(reading, {1: "/a-managed.main"}) == foreign_mib
