"""The simulated cluster of `simulation`, with node groups and the sandbox's autoscaler."""

import asyncio
import itertools
from collections import Counter
from dataclasses import dataclass, field, replace

import msgspec

from gpudeck.cluster.described import node_of
from gpudeck.kube.errors import ApiError
from gpudeck.kube.objects import Condition, ConfigMap, Metadata, Pod
from gpudeck.kube.paths import NODES
from gpudeck.model.simulated_nodes import SimulatedNode, parse_machine
from gpudeck.sandbox.autoscaler import as_node, in_each_zone
from gpudeck.sandbox.scale_simulation import Offer, simulate
from gpudeck.snapshots.snapshot import Snapshot
from tests.builders import cards
from tests.unit.simulation import Simulation
from tests.whole_pods import ZONE

TIMEOUT = 120
_HOME = "/api/v1/namespaces/gpudeck/"


@dataclass
class Group:
    template: SimulatedNode
    most: int = 100
    boots_s: object = field(default_factory=lambda: itertools.repeat(20))
    agent_s: float = 10
    plugin_s: float = 0
    """From the agent's start until the other device plugins have listed their resources."""
    sold_out: tuple = ()
    """The zones that have no machines."""
    members: set = field(default_factory=set)

    def really(self, **written):
        own = {"labels": dict(self.template.labels), "cards": [cards()]}
        self.template = parse_machine(own | written).named(self.template.name)


class Elastic(Simulation):
    def __init__(self, *shapes, nodes=(), **settings):
        self.placeholders, self.stored, self.bought = {}, {}, Counter()
        self.refuses = lambda path, body: ""
        super().__init__(*nodes, nodeShapes=list(shapes), nodeTimeoutSeconds=TIMEOUT, **settings)
        self.groups_of_nodes = {
            each.name: Group(each.machine) for each in self.start.settings.shapes
        }
        self._upcoming, self._tasks = {}, set()
        self._scaling = asyncio.create_task(self._scale())

    def __getitem__(self, name):
        return self.groups_of_nodes[name]

    @property
    def node_names(self):
        return sorted(each.metadata.name for each in self.start.nodes)

    def told(self, name):
        """The reason and the message of each of the pod's Events."""
        return [each[1:] for each in self.events if each[0] == name]

    def cordon(self, name, *, is_seen=True):
        """The leader's watch may lag, so that only the autoscaler and kube-scheduler see it."""
        node = next(node for node in self.start.nodes if node.metadata.name == name)
        spec = msgspec.structs.replace(node.spec, unschedulable=True)
        self._set_node(name, cordoned := msgspec.structs.replace(node, spec=spec))
        if is_seen:
            self.state.nodes.put(cordoned)

    async def _scale(self):
        unneeded = Counter()
        while True:
            await asyncio.sleep(1)
            groups = list(self.groups_of_nodes.values())
            pods = [*self.pods.values(), *self.placeholders.values()]
            templates = [
                [
                    template
                    for template in in_each_zone(group.template, self.start.nodes, pods)
                    if template.labels.get(ZONE) not in group.sold_out
                ]
                for group in groups
            ]
            offers = [
                Offer(list(map(as_node, by_zone)), group.most - len(group.members))
                for group, by_zone in zip(groups, templates, strict=True)
            ]
            nodes = [*self.start.nodes, *self._upcoming.values()]
            verdict = simulate(nodes, pods, offers)
            for group, by_zone, positions in zip(groups, templates, verdict.more, strict=True):
                for position in positions:
                    self.bought[name := group.template.name] += 1
                    node = by_zone[position].named(f"{name}-{self.bought[name]}")
                    group.members.add(node.name)
                    self._upcoming[node.name] = as_node(node)
                    self._tasks.add(asyncio.create_task(self._boot(group, node)))
            unneeded = {
                name: unneeded.get(name, 0) + 1 for name in {*self.node_names} - verdict.needed
            }
            for group in groups:
                for name in [each for each in group.members if unneeded.get(each, 0) > 30]:
                    group.members.remove(name)
                    self.state.nodes.delete(self._set_node(name, None))

    async def _boot(self, group, node):
        await asyncio.sleep(next(group.boots_s))
        del self._upcoming[node.name]
        created = self.state.clock.now().isoformat()
        own = {name: amount for name, amount in node.resources.items() if "/" not in name}
        stages = [(replace(node, cards=(), resources=own), group.agent_s)]
        stages += [(replace(node, resources=own), group.plugin_s)] * bool(group.plugin_s)
        for version, wait_s in (*stages, (node, 0)):
            if node.name in group.members:
                registered = node_of(version)
                registered.metadata.creation_timestamp = created
                self._set_node(node.name, registered)
                self.state.nodes.put(registered)
                self._due |= self.pods.keys()
                await asyncio.sleep(wait_s)

    def _set_node(self, name, node):
        nodes = {each.metadata.name: each for each in self.start.nodes}
        before, nodes[name] = nodes.get(name), node
        self.start = Snapshot(self.start.settings, list(filter(None, nodes.values())), [])
        return before

    async def get(self, path, kind, **_):
        if path.startswith(f"{_HOME}configmaps"):
            return ConfigMap(Metadata("gpudeck-autoscaling", uid="1"), dict(self.stored))
        return await super().get(path, kind)

    async def find(self, path, kind):
        return self._pod_at(path)

    async def create(self, path, body, **_):
        if why := self.refuses(path, body):
            raise ApiError(403, why)
        if path != f"{_HOME}pods":
            return await super().create(path, body)
        if (name := body["metadata"]["name"]) in self.placeholders:
            raise ApiError(409, "it exists")
        self.placeholders[name] = pod = msgspec.convert(body, Pod)
        pod.metadata.namespace = "gpudeck"
        pod.metadata.creation_timestamp = self.state.clock.now().isoformat()
        return b""

    async def patch(self, path, patch, **_):
        if why := self.refuses(path, patch):
            raise ApiError(403, why)
        if path.startswith(f"{_HOME}configmaps"):
            self.stored |= patch["data"]
            return b""
        if "/pods/" not in path:
            return await super().patch(path, patch)
        is_home = path.startswith(_HOME)
        pod = self.placeholders[path.split("/")[6]] if is_home else self._pod_at(path)
        own = patch.get("metadata", {})
        if (
            own.get("resourceVersion", pod.metadata.resource_version)
            != pod.metadata.resource_version
        ):
            raise ApiError(409, "the object has been modified")
        new = msgspec.convert(patch["status"].get("conditions", []), list[Condition])
        pod.status.conditions = tuple(
            {each.type: each for each in (*pod.status.conditions, *new)}.values()
        )
        pod.metadata.labels = pod.metadata.labels | own.get("labels", {})
        return b"" if is_home else await super().patch(path, patch)

    async def call(self, method, path, options=None, query=None, **_):
        if path == NODES:
            wanted = dict(pair.split("=") for pair in query["labelSelector"].split(",")).items()
            nodes = [node for node in self.start.nodes if wanted <= node.metadata.labels.items()]
            return msgspec.json.encode({"metadata": {}, "items": nodes})
        if not path.startswith(_HOME):
            return await super().call(method, path, options)
        if why := method == "DELETE" and self.refuses(path, method):
            raise ApiError(403, why)
        if method == "DELETE" and not self.placeholders.pop(path.split("/")[6], None):
            raise ApiError(404, "not found")
        return msgspec.json.encode({"metadata": {}, "items": list(self.placeholders.values())})
