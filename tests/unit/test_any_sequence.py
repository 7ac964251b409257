"""The real extender and ledger, against an API server whose every delay the test chooses."""

import asyncio
import json
import random
from collections import Counter, deque

import jsonpatch
import msgspec
import pytest

from gpudeck.admission.mutation import prepare_pod
from gpudeck.clock import Clock
from gpudeck.cluster.convert import needs_of
from gpudeck.cluster.state import ClusterState
from gpudeck.kube.errors import ApiError, Unreachable
from gpudeck.kube.leases import Term
from gpudeck.model.clusters import parse_cluster
from gpudeck.model.settings import Settings
from gpudeck.placement.holds import Holds
from gpudeck.scheduler.extender.protocol import BindingArgs, ExtenderArgs
from gpudeck.scheduler.leader import Leader
from gpudeck.snapshots.described import of_cluster_file
from tests.builders import (
    COMPUTE,
    GPUSHARE_MEMORY,
    MEMORY,
    PERCENT,
    VOLCANO_NUMBER,
    cards,
    container,
    node,
    pod,
    sidecar,
    slim,
)
from tests.comparison.mismatches import put_into
from tests.faults.realism import NETWORK_CARD, ZONES, made_whole, storage
from tests.whole_pods import ZONE

EAST, WEST = ({"cpu": 16, "resources": {NETWORK_CARD: 2}, "labels": {ZONE: zone}} for zone in ZONES)
CLUSTER = parse_cluster(
    {
        "nodes": [
            node("a", cards(count=2, reserved="384Mi"), **EAST),
            node("b", cards("24Gi"), **WEST),
        ]
    }
)
STORAGE = storage(["default"], ["a", "b"], attachments=3)
NODES = of_cluster_file(CLUSTER).nodes
OFFERED_MIB = {card.uuid: card.offered_mib for each in CLUSTER.nodes for card in each.cards}
SOFT = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{}]}}
SHAPES = [
    pod("", "9Gi"),
    pod("", "16Gi"),
    pod("", "7Gi", affinity=SOFT),
    pod("", {PERCENT: 50}),
    pod("", {MEMORY: "1Gi", COMPUTE: 60}),
    pod("", {VOLCANO_NUMBER: 1}),
    pod("", 2),
    pod("", "10Gi", options={"split": "2"}),
    pod("", container("a", {GPUSHARE_MEMORY: 3}), container("b", {GPUSHARE_MEMORY: 5})),
    pod("", "4Gi", init=[sidecar("log", "2Gi"), container("load", "10Gi")]),
]


class ApiServer:
    """Pods by name, with versions, preconditions and a watch that can lag."""

    def __init__(self, chance):
        self.chance = chance
        self.pods = {}
        self.version = 0
        self.events = deque()
        self.in_flight = []
        self.bound = 0

    def store(self, written, *, gone=False):
        self.version += 1
        written["metadata"]["resourceVersion"] = str(self.version)
        self.events.append((gone, slim(written)))
        self.pods[written["metadata"]["name"]] = written
        if gone:
            del self.pods[written["metadata"]["name"]]

    def touch(self, name):
        if name not in self.pods:
            raise ApiError(404, "not found")
        self.store(self.pods[name])
        return json.dumps(self.pods[name]).encode()

    def land(self, binding):
        wanted = binding["metadata"]
        found = self.pods.get(wanted["name"])
        if (
            not found
            or found["metadata"]["resourceVersion"] != wanted["resourceVersion"]
            or "nodeName" in found["spec"]
        ):
            return False
        found["spec"]["nodeName"] = binding["target"]["name"]
        found["metadata"]["annotations"] |= wanted["annotations"]
        self.store(found)
        self.bound += 1
        return True

    async def create(self, path, binding, **_):
        fate = self.chance.choice(["answered"] * 3 + ["reply lost", "delayed"])
        if fate == "delayed":
            self.in_flight.append(binding)
        elif not self.land(binding) and fate == "answered":
            raise ApiError(409, "conflict")
        if fate != "answered":
            raise Unreachable("no answer")

    async def patch(self, path, patch, **_):
        for _ in range(self.chance.randrange(8)):
            await asyncio.sleep(0)
        return self.touch(path.split("/")[-2])

    async def get(self, path, kind):
        if (name := path.split("/")[-1]) not in self.pods:
            raise ApiError(404, "not found")
        return slim(self.pods[name])


def overbooked_cards(pods):
    """From the pods' JSON alone, with none of the ledger's code."""
    memory, compute, tenants, whole = Counter(), Counter(), Counter(), set()
    for written in pods:
        grant = json.loads(written["metadata"]["annotations"].get("gpudeck.io/grant", "{}"))
        if not grant or written.get("status"):
            continue
        lasting, highest = Counter(), Counter()
        for each in written["spec"]["initContainers"] + written["spec"]["containers"]:
            now = lasting.copy()
            for share in grant["containers"].get(each["name"], []):
                now[share["uuid"]] += share["memoryMiB"]
                compute[share["uuid"]] += share.get("computePercent", 0)
                whole |= {share["uuid"]} if share.get("whole") else set()
            highest |= now
            if each in written["spec"]["containers"] or "restartPolicy" in each:
                lasting = now
        memory += highest
        tenants.update(highest.keys())
    return [
        card
        for card, mib in memory.items()
        if mib > OFFERED_MIB[card] or compute[card] > 100 or (card in whole and tenants[card] > 1)
    ]


class World:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.api = ApiServer(self.chance)
        self.passed = []
        self.task = None
        self.start_scheduler()

    def start_scheduler(self):
        if self.task:
            self.task.cancel()
        for name, written in list(self.api.pods.items()):
            if "nodeName" not in written["spec"]:
                self.api.touch(name)
        self.state = self.rebuilt()
        self.api.events.clear()
        leader = Leader(self.state, self.api, Term(lambda: True, self.state.clock.now))
        self.extender, self.task = leader.extender, asyncio.create_task(leader.run())

    def rebuilt(self):
        state = ClusterState(Settings(), Clock())
        for each in NODES:
            state.nodes.put(each)
        put_into(state, STORAGE)
        for written in self.api.pods.values():
            state.pods.put(slim(written))
        return state

    def draw_pod(self):
        app = self.chance.choice(["web", "db", "train", "chat"])
        written = made_whole(self.chance.choice(SHAPES), self.chance, cpus=[1, 2, 6], app=app)
        written = jsonpatch.apply_patch(written, prepare_pod(written, Settings()).patch)
        name = f"pod-{self.api.version}"
        written["metadata"] |= {"name": name, "uid": name, "namespace": "default"}
        return written

    def create(self):
        self.api.store(self.draw_pod())

    def end(self):
        if self.api.pods:
            written = self.api.pods[self.chance.choice(sorted(self.api.pods))]
            if gone := self.chance.random() < 0.6 or "nodeName" not in written["spec"]:
                self.api.store(written, gone=gone)
            else:
                self.api.store(written | {"status": {"phase": "Succeeded"}})

    def hear(self):
        if self.api.events:
            gone, heard = self.api.events.popleft()
            for _ in range(self.chance.choice([1, 1, 2])):
                (self.state.pods.delete if gone else self.state.pods.put)(heard)

    def list_again(self):
        self.api.events.clear()
        for written in self.api.pods.values():
            self.state.pods.put(slim(written))
        self.state.pods.keep_only(set(self.api.pods), version=self.api.version)

    def filter(self):
        if unbound := [each for each in self.api.pods.values() if "nodeName" not in each["spec"]]:
            offered = msgspec.json.decode(
                json.dumps({"Pod": self.chance.choice(unbound), "NodeNames": ["a", "b"]}),
                type=ExtenderArgs,
            )
            if names := self.extender.filter(offered).node_names:
                name = offered.pod.metadata.name
                self.passed.append(BindingArgs(name, "default", name, self.chance.choice(names)))

    async def bind(self):
        if self.passed:
            await self.extender.bind(self.passed.pop(self.chance.randrange(len(self.passed))))

    def land_late(self):
        if self.api.in_flight:
            self.api.land(self.api.in_flight.pop(self.chance.randrange(len(self.api.in_flight))))

    def expire(self):
        self.state.holds.expire(now_s=float("inf"))

    async def churn(self):
        """Returns the first cards that are overbooked."""
        weights = {
            self.create: 5,
            self.end: 4,
            self.hear: 8,
            self.filter: 14,
            self.bind: 10,
            self.land_late: 3,
            self.expire: 2,
            self.list_again: 0.7,
            self.start_scheduler: 0.4,
        }
        for action in self.chance.choices(list(weights), list(weights.values()), k=500):
            await (action() or asyncio.sleep(0))
            if overbooked := overbooked_cards(self.api.pods.values()):
                return overbooked
        return []


@pytest.mark.parametrize("seed", range(40))
async def test_no_card_is_overbooked_and_the_ledger_equals_one_rebuilt(seed):
    world = World(seed)
    assert await world.churn() == []
    for _ in range(100):
        await asyncio.sleep(0)
    assert not world.task.done()
    world.task.cancel()
    while world.api.events:
        world.hear()
    world.expire()
    world.state.reservations.drop(*world.state.reservations)
    fresh = world.rebuilt()
    kept, rebuilt = world.state.ledger, fresh.ledger
    assert world.api.bound > 3
    assert len(world.state.holds) == 0
    assert kept.allocations == rebuilt.allocations
    for array in ("free_mib", "free_compute", "idle", "free_pods"):
        assert getattr(kept.table, array).tolist() == getattr(rebuilt.table, array).tolist()
    for probe in (slim(world.draw_pod()) for _ in range(20)):
        needs = needs_of(probe, Settings())
        assert world.state.node_filters.why_not(probe, needs) == fresh.node_filters.why_not(
            probe, needs
        )


async def test_that_check_fails_if_a_hold_may_expire_after_its_binding_is_sent(monkeypatch):
    monkeypatch.setattr(Holds, "sending", lambda *_, **__: None)
    overbooked = []
    for seed in range(10):
        world = World(seed)
        overbooked += await world.churn()
        world.task.cancel()
    assert overbooked
