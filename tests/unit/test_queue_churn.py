"""Pods, gangs, nodes and leaders come and go at random, and the queue has to come to rest."""

import asyncio
import os
import random
from collections import defaultdict

import pytest

from gpudeck.cluster.convert import needs_of
from gpudeck.model.kept_room import Purpose
from gpudeck.serving.loops import Pacer
from tests.builders import allowing, cards, cpus, node, pod, team
from tests.faults.realism import NETWORK_CARD, ZONES, made_whole, replicas_of, storage
from tests.unit.simulation import Simulation
from tests.unit.test_order import VOLUME, owned
from tests.unit.virtual_time import in_virtual_time
from tests.whole_pods import ZONE

SEEDS = range(int(os.environ.get("GPUDECK_CHURN_SEEDS", "5")))
TEAM_LIMIT_CARDS = 6
NAMESPACES = ["a", "b", "none"]
NODES = {f"gpu-{number}": ZONES[number % 2] for number in range(3)}
PREFERENCE = {"matchExpressions": [{"key": "fast", "operator": "Exists"}]}
PREFERRED = {
    "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": PREFERENCE}]
}


class Churn(Simulation):
    """The label `zone` names the only node for a pod's new volume, which gpudeck cannot know."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        gathers_after_s = self.chance.choice([0, 20])
        host = {"cpu": 16, "resources": {NETWORK_CARD: 2}}
        nodes = (node(name, cards(count=4), labels={ZONE: NODES[name]}, **host) for name in NODES)
        super().__init__(*nodes, gangTimeoutSeconds=15, reserveAfterSeconds=gathers_after_s)
        self.apply(*storage(NAMESPACES, NODES, attachments=3))
        self.suits = lambda pod, node: pod.metadata.labels.get("zone", node) == node
        # Only the test draws from `chance`, so the leader's timing cannot change the workloads.
        self.scheduling_order = lambda pod: self._chance_of(pod.metadata.name).random()
        self.absent_nodes = []
        self.gang_members = {}
        self.workloads = 0
        self.apply(team("a", allowing(4, TEAM_LIMIT_CARDS)), team("b", allowing(4, 12)))

    def _chance_of(self, subject):
        return random.Random(f"{subject} at {self.state.clock.monotonic_s()}")

    def _new_name(self):
        self.workloads += 1
        return f"{self.chance.choice(NAMESPACES)}-w{self.workloads}"

    def _spec(self):
        spec = {"priority": self.chance.choice([0, 0, 5, 9])}
        return spec | self.chance.choice([{}, {}, {"preemptionPolicy": "Never"}])

    def add_replicas(self):
        name = self._new_name()
        template = pod(name, self.chance.choice([1, 1, 2, 4, "8Gi"]), **self._spec())
        template = made_whole(template, self.chance, cpus=[1, 4, 10], app=name)
        match self.chance.randrange(6):
            case 0:
                template["metadata"]["labels"]["zone"] = self.chance.choice(list(NODES))
                template["spec"] |= VOLUME
            case 1:
                template["spec"]["affinity"]["nodeAffinity"] = PREFERRED
        self.apply(*owned(replicas_of(template, self.chance.randint(1, 3)), name))

    def add_gang(self):
        name = self._new_name()
        workers = self.chance.randint(2, 3)
        has_launcher = self.chance.random() < 0.5
        size = workers + has_launcher
        spec = self._spec()
        options = {"gang": name, "gang-size": str(size)}
        template = pod(name, self.chance.choice([1, 2]), options=options, **spec)
        members = replicas_of(made_whole(template, self.chance, cpus=[1, 6], app=name), workers)
        if has_launcher:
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
        self.cluster.nodes = self.modelled_nodes()
        ledger = self.state.ledger
        nodes = ledger.hosts.keys() - {room.allocation.node for room in self.state.reservations}
        idle_cards = {node: sum(not use.pods for use in ledger.uses(node)) for node in nodes}
        placed = [self._modelled[name].on(pod.spec.node_name) for name, pod in self.pods.items()]
        team_cards = sum(
            len(held.charges) for held in ledger.allocations.values() if held.namespace == "a"
        )
        for member in members:
            needs = needs_of(member, self.start.settings)
            count = sum(ask.cards for ask in needs.request.asks)
            team_cards += count
            modelled = self._modelled[member.metadata.name]
            attempt = self.cluster.attempt(modelled, placed)
            roomy = [
                node
                for node in sorted(nodes)
                if idle_cards[node] >= count and attempt.passes(node)
                if self.suits(member, node)
            ]
            if not roomy or (needs.namespace == "a" and team_cards > TEAM_LIMIT_CARDS):
                return False
            idle_cards[roomy[0]] -= count
            placed.append(modelled.on(roomy[0]))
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
