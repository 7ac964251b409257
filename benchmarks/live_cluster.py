"""What the benchmarks on a real control plane share: a large sandbox, and ways to observe it."""

import asyncio
import os
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Iterator, Sequence, Set
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks import workload
from gpudeck.kube.apply import Json, collection_of
from gpudeck.kube.client import Client
from gpudeck.kube.objects import Object
from gpudeck.kube.watching import Watch
from gpudeck.model.clusters import parse_cluster
from gpudeck.sandbox.installation import Replica
from gpudeck.sandbox.processes import Process
from gpudeck.sandbox.running import Sandbox, sandbox

PODS = "/api/v1/namespaces/default/pods"
CARDS, CARD_GIB = 8, 80
# The stock scheduler's way to share GPUs: one sum for each node, blind to cards.
_COUNTED = "example.com/gpu-memory"
STOCK_LIMITS = {_COUNTED: "16"}
_IDLE_PERIOD_SECONDS = 0.5
_IDLE_CORES = 0.2
_MOST_IDLE_PERIODS = 60


@asynccontextmanager
async def large_sandbox(nodes: int, folder: Path, *others: Json) -> AsyncIterator[Sandbox]:
    """The nodes are one tainted pool, in three zones. The `others` join that pool."""
    in_zones = [
        {
            "name": f"node-{zone}",
            "count": count,
            "cards": [{"model": "NVIDIA A100", "memory": f"{CARD_GIB}Gi", "count": CARDS}],
            "resources": {_COUNTED: CARDS * CARD_GIB},
            "labels": workload.POOL | {workload.ZONE: zone},
        }
        for position, zone in enumerate(workload.ZONES)
        if (count := len(range(position, nodes, len(workload.ZONES))))
    ]
    pool = {"labels": workload.POOL, "taints": [workload.TAINT]}
    cluster = parse_cluster({"nodes": [pool | kind for kind in (*in_zones, *others)]})
    async with sandbox(cluster, folder, runs_pods=False, check_period_s=3600) as box:
        # On a real cluster these have machines of their own.
        box.nodes.stop()
        await box.plane.controller_manager.stop()
        yield box


class BindingTimes:
    """When each pod was first seen bound, in that order."""

    def __init__(self) -> None:
        self.by_name: dict[str, float] = {}
        self._changed = asyncio.Event()

    def put(self, item: Object) -> None:
        self.by_name.setdefault(item.metadata.name, time.perf_counter())
        self._changed.set()

    def delete(self, item: Object) -> None:
        """The pod's time stays."""

    def keep_only(self, uids: Set[str], *, version: int) -> None:
        """The times of deleted pods stay."""

    async def until(self, count: int, *, timeout_s: float = 600) -> float:
        """Returns the time at which that many pods had been bound."""
        try:
            async with asyncio.timeout(timeout_s):
                while len(self.by_name) < count:
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            raise SystemExit(f"only {len(self.by_name)} of {count} pods were bound") from None
        return list(self.by_name.values())[count - 1]


@asynccontextmanager
async def watched_bindings(client: Client) -> AsyncIterator[BindingTimes]:
    bindings = BindingTimes()
    watch = Watch(client, PODS, Object, bindings, {"fieldSelector": "spec.nodeName!="})
    watching = asyncio.create_task(watch.run())
    try:
        await watch.synced.wait()
        yield bindings
    finally:
        watching.cancel()


async def each_of(calls: Iterator[Awaitable[object]]) -> None:
    """Makes the calls in their order, 16 at a time."""

    async def work() -> None:
        for call in calls:
            await call

    await asyncio.gather(*(work() for _ in range(16)))


async def add_storage(box: Sandbox, kinds: Set[str], pods: int) -> None:
    manifests = workload.storage(kinds, pods, box.nodes.sources)
    await each_of(box.client.create(collection_of(each), each) for each in manifests)


async def delete_all_pods(client: Client) -> None:
    await client.call("DELETE", PODS, {"gracePeriodSeconds": 0}, timeout_s=300)


def cpu_ms(pid: int | None) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) * 1000 / os.sysconf("SC_CLK_TCK")


def peak_mib(pid: int | None) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) >> 10


async def until_idle(processes: Sequence[Process]) -> None:
    """Gives up after half a minute, since a scheduler may never rest."""
    pids = [process.pid for process in processes]
    for _ in range(_MOST_IDLE_PERIODS):
        before_ms = sum(map(cpu_ms, pids))
        await asyncio.sleep(_IDLE_PERIOD_SECONDS)
        if sum(map(cpu_ms, pids)) - before_ms < 1000 * _IDLE_CORES * _IDLE_PERIOD_SECONDS:
            return


async def overruled_nominations(replica: Replica) -> Counter[str]:
    """Returns the replica's counts since its start, by the metric's label `rules`."""
    text = (await replica.status.call("GET", "/metrics")).decode()
    found = re.findall(r'^gpudeck_overruled_nominations_total{rules="(\w+)"} (\S+)', text, re.M)
    return Counter({rules: round(float(count)) for rules, count in found})


def describe_overruled(counts: Counter[str]) -> str:
    by_rules = "".join(f", {count} with {rules} rules" for rules, count in counts.items() if count)
    return f"overruled nominations: {counts.total()}{by_rules}"
