"""Pods, gangs, nodes and leaders come and go at random, and the queue has to come to rest."""

import asyncio
import os
import random
from collections import defaultdict

import pytest

from gpudeck.cluster.convert import needs_of
from gpudeck.kube.selectors import obstacle
from gpudeck.model.kept_room import Purpose
from gpudeck.serving.loops import Pacer
from tests.builders import allowing, cpus, gang, gpus, pod, team
from tests.unit.simulation import Simulation
from tests.unit.test_order import VOLUME, owned
from tests.unit.virtual_time import in_virtual_time

SEEDS = range(int(os.environ.get("GPUDECK_CHURN_SEEDS", "5")))
TEAM_LIMIT_CARDS = 6
HOST_PORT = {"ports": [{"containerPort": 80, "hostPort": 80}]}
PREFERENCE = {"matchExpressions": [{"key": "fast", "operator": "Exists"}]}
PREFERRED = {
    "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": PREFERENCE}]
}


class Churn(Simulation):
    """The label `zone` names the node of a pod's volume, and the label `port` marks a host port."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        gathers_after_s = self.chance.choice([0, 20])
        super().__init__(
            gpus(3, 4, cpu=16), gangTimeoutSeconds=15, reserveAfterSeconds=gathers_after_s
        )
        self.suits = self._suits
        # Only the test draws from `chance`, so the leader's timing cannot change the workloads.
        self.scheduling_order = lambda pod: self._chance_of(pod.metadata.name).random()
        self.absent_nodes = []
        self.gang_members = {}
        self.workloads = 0
        self.apply(team("a", allowing(4, TEAM_LIMIT_CARDS)), team("b", allowing(4, 12)))

    def _suits(self, pod, node):
        labels = pod.metadata.labels
        has_port_conflict = "port" in labels and any(
            "port" in other.metadata.labels
            and node in (other.spec.node_name, self._assumed.get(name))
            for name, other in self.pods.items()
            if other is not pod
        )
        is_kept_off = obstacle(pod.spec, self.start.state.nodes.get(node))
        return labels.get("zone", node) == node and not (has_port_conflict or is_kept_off)

    def _chance_of(self, subject):
        return random.Random(f"{subject} at {self.state.clock.monotonic_s()}")

    def _new_name(self):
        self.workloads += 1
        return f"{self.chance.choice(['a', 'b', 'none'])}-w{self.workloads}"

    def _spec(self):
        spec = {"priority": self.chance.choice([0, 0, 5, 9])}
        return spec | self.chance.choice([{}, {}, {"preemptionPolicy": "Never"}])

    def add_replicas(self):
        name = self._new_name()
        main = cpus(self.chance.choice([1, 4, 10]), self.chance.choice([1, 1, 2, 4, "8Gi"]))
        spec = self._spec()
        match self.chance.randrange(6):
            case 0:
                spec |= {"labels": {"zone": f"gpu-{self.chance.randrange(3)}"}, **VOLUME}
            case 1:
                main |= HOST_PORT
                spec |= {"labels": {"port": "80"}}
            case 2:
                spec |= {"affinity": {"nodeAffinity": PREFERRED}}
        replicas = range(self.chance.randint(1, 3))
        self.apply(*owned([pod(f"{name}-{number}", main, **spec) for number in replicas], name))

    def add_gang(self):
        name = self._new_name()
        workers = self.chance.randint(2, 3)
        has_launcher = self.chance.random() < 0.5
        size = workers + has_launcher
        spec = self._spec()
        main = cpus(self.chance.choice([1, 6]), self.chance.choice([1, 2]))
        members = gang(name, workers, main, size=size, **spec)
        if has_launcher:
            options = {"gang": name, "gang-size": str(size)}
            members.append(pod(f"{name}-launcher", cpus(2), options=options, **spec))
        self.gang_members |= {made["metadata"]["name"]: made for made in owned(members, name)}
        self.apply(*owned(members, name))

    def delete_pod(self):
        """The controller of a gang replaces the member."""
        if not self.pods:
            return
        name = self.chance.choice(sorted(self.pods))
        self.delete(name)
        if member := self.gang_members.get(name):
            replacement = member | {"metadata": member["metadata"] | {"name": f"{name}x"}}
            self.gang_members[f"{name}x"] = replacement
            self.apply(replacement)

    def delete_workload(self):
        if owners := sorted({pod.controller.name for pod in self.pods.values()}):
            owner = self.chance.choice(owners)
            self.delete(*(name for name, pod in self.pods.items() if pod.controller.name == owner))

    def toggle_cordon(self):
        node = self.chance.choice(self.start.nodes)
        node.spec = type(node.spec)(unschedulable=not node.spec.unschedulable)
        self._put_node(node)

    def remove_or_restore_node(self):
        if self.absent_nodes:
            self.start.nodes.append(node := self.absent_nodes.pop())
            self._put_node(node)
        elif not self._assumed:
            node = self.start.nodes.pop(self.chance.randrange(len(self.start.nodes)))
            self.absent_nodes.append(node)
            self.start.state.nodes.delete(node)
            self.state.nodes.delete(node)
            self.delete(*self._names_on(node.metadata.name))

    def change_grace_period(self):
        self.grace_s = self.chance.choice([1, 8, 20])

    def _put_node(self, node):
        """As before Kubernetes 1.32, kube-scheduler retries no pod for this change."""
        self.start.state.nodes.put(node)
        self.state.nodes.put(node)

    def _names_on(self, node):
        return [name for name, pod in self.pods.items() if pod.spec.node_name == node]

    async def pause(self):
        """Only the cycle pauses, since the simulated kube-scheduler expects no pause in a call."""
        if asyncio.current_task() is not self._scheduling:
            await asyncio.sleep(self._chance_of("pause").choice([0, 0.01, 0.05, 0.3]))

    async def disturb(self):
        weights = {
            self.add_replicas: 6,
            self.add_gang: 3,
            self.delete_pod: 4,
            self.delete_workload: 3,
            self.toggle_cordon: 1,
            self.remove_or_restore_node: 1,
            self.change_grace_period: 1,
            self.lead: 1,
        }
        self.chance.choices([*weights], [*weights.values()])[0]()
        await asyncio.sleep(self.chance.choice([0, 0.1, 0.5, 1, 3]))

    async def come_to_rest(self):
        for _ in range(8):
            writes = self.touches, len(self.evicted)
            await self.after(seconds=25)
            purposes = {room.purpose for room in self.state.reservations} - {Purpose.GATHERING}
            if writes == (self.touches, len(self.evicted)) and not purposes:
                return
        pytest.fail(f"the touches, the evictions or the reservations do not end: {purposes}")

    def waiting_entries(self):
        """Yields each lone pod that waits, and the members of each gang that waits as a whole."""
        gangs = defaultdict(list)
        for waiting in self.pods.values():
            if waiting.spec.node_name:
                continue
            if name := waiting.metadata.annotations.get("gpudeck.io/gang"):
                gangs[name].append(waiting)
            else:
                yield [waiting]
        for members in gangs.values():
            if len(members) == int(members[0].metadata.annotations["gpudeck.io/gang-size"]):
                yield members

    def fits(self, members):
        """Whether idle cards would take the pods. A node that is being gathered does not count."""
        ledger = self.state.ledger
        nodes = ledger.hosts.keys() - {room.allocation.node for room in self.state.reservations}
        idle_cards = {node: sum(not use.pods for use in ledger.uses(node)) for node in nodes}
        free_milli = {node: ledger.room(node).cpu_milli for node in nodes}
        team_cards = sum(
            len(held.charges) for held in ledger.allocations.values() if held.namespace == "a"
        )
        for member in members:
            needs = needs_of(member, self.start.settings)
            cards = sum(ask.cards for ask in needs.request.asks)
            team_cards += cards
            roomy = [
                node
                for node in sorted(nodes)
                if idle_cards[node] >= cards and free_milli[node] >= needs.cpu_milli
                if self.suits(member, node)
            ]
            if not roomy or (needs.namespace == "a" and team_cards > TEAM_LIMIT_CARDS):
                return False
            idle_cards[roomy[0]] -= cards
            free_milli[roomy[0]] -= needs.cpu_milli
        return True


@pytest.mark.parametrize("seed", SEEDS)
@in_virtual_time
async def test_the_queue_comes_to_rest_with_nothing_left_over(seed, monkeypatch):
    sim = Churn(seed)
    # Real pauses depend on the machine's speed. These pauses are the same in every run.
    monkeypatch.setattr(Pacer, "pause_if_due", lambda pacer: sim.pause())
    for _ in range(3):
        for _ in range(20):
            await sim.disturb()
        await sim.come_to_rest()
        waiting = {name for name, pod in sim.pods.items() if not pod.spec.node_name}
        assert sim.leader.cycle.queue.pods.keys() <= waiting
        assert {room.pod for room in sim.state.reservations} <= waiting
        fitting = filter(sim.fits, sim.waiting_entries())
        assert [(first.metadata.name, first.why_unscheduled) for first, *_ in fitting] == []
