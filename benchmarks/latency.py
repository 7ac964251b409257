"""The time from a pod's creation to its Binding at a steady rate, beside the stock kube-scheduler.

It runs from just before the request that creates the pod, so the webhook is included, until a watch
shows the pod bound. The contenders take turns on one real control plane.

    python -m benchmarks.latency --nodes 1000 --rate 10
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from collections.abc import Set
from pathlib import Path
from typing import Any

import uvloop

from benchmarks import workload
from benchmarks.throughput import PODS, STOCK_LIMITS, large_sandbox
from gpudeck.kube.objects import Object
from gpudeck.kube.watching import Watch
from gpudeck.sandbox.running import Sandbox

# Each with the limits that replace the pod's own, and what is added to its spec.
_CONTENDERS: dict[str, tuple[dict[str, str] | None, dict[str, str]]] = {
    "stock, at its defaults": (STOCK_LIMITS, {}),
    "gpudeck": (None, {"schedulerName": "gpudeck"}),
}


class BindingTimes:
    def __init__(self) -> None:
        self.by_name: dict[str, float] = {}

    def put(self, item: Object) -> None:
        self.by_name.setdefault(item.metadata.name, time.perf_counter())

    def delete(self, item: Object) -> None:
        """Its time stays."""

    def keep_only(self, uids: Set[str], *, version: int) -> None:
        """Likewise."""


async def lap(box: Sandbox, pods: list[dict[str, Any]], rate: float) -> list[float]:
    bound, created_s = BindingTimes(), dict[str, float]()
    watch = Watch(box.client, PODS, Object, bound, {"fieldSelector": "spec.nodeName!="})
    watching = asyncio.create_task(watch.run())
    await watch.synced.wait()
    async with asyncio.timeout(60 + 2 * len(pods) / rate), asyncio.TaskGroup() as creating:
        for pod in pods:
            created_s[pod["metadata"]["name"]] = time.perf_counter()
            creating.create_task(box.client.create(PODS, pod))
            await asyncio.sleep(1 / rate)
        while len(bound.by_name) < len(pods):
            await asyncio.sleep(0.1)
    watching.cancel()
    await box.client.call("DELETE", PODS, {"gracePeriodSeconds": 0}, timeout_s=300)
    await asyncio.sleep(2)
    return [bound.by_name[name] - since_s for name, since_s in created_s.items()]


async def measure(flags: argparse.Namespace, folder: Path) -> None:
    times_s: dict[str, list[float]] = {name: [] for name in _CONTENDERS}
    async with large_sandbox(flags.nodes, folder) as (box, _):
        for _round in range(flags.rounds):
            for name, (limits, routing) in _CONTENDERS.items():
                chance = random.Random(0)
                pods = (workload.pod(number, chance, limits) for number in range(flags.pods))
                routed = [manifest | {"spec": manifest["spec"] | routing} for manifest in pods]
                times_s[name] += await lap(box, routed, flags.rate)
    for name, own in times_s.items():
        p99_s = statistics.quantiles(own, n=100, method="inclusive")[98]
        print(f"{name:<28}median {statistics.median(own) * 1000:.0f} ms, p99 {p99_s * 1000:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--pods", type=int, default=150)
    parser.add_argument("--rate", type=float, default=10, help="pods each second")
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(measure(parser.parse_args(), Path(folder)))


if __name__ == "__main__":
    main()
