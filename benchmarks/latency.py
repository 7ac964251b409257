"""The time from a pod's creation to its Binding at a steady rate, beside the stock kube-scheduler.

It runs from just before the request that creates the pod, so the webhook is included, until a watch
shows the pod bound. The contenders take turns on one real control plane.

    python -m benchmarks.latency --nodes 1000 --rate 10
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import uvloop

from benchmarks import workload
from benchmarks.live_cluster import (
    PODS,
    STOCK_LIMITS,
    add_storage,
    delete_all_pods,
    large_sandbox,
    watched_bindings,
)
from gpudeck.sandbox.running import Sandbox

# Each with the limits that replace the pod's own.
_CONTENDERS = {"stock, at its defaults": STOCK_LIMITS, "gpudeck": None}


async def lap(box: Sandbox, pods: list[dict[str, Any]], rate: float) -> list[float]:
    created_s = dict[str, float]()
    async with watched_bindings(box.client) as bound, asyncio.TaskGroup() as creating:
        for pod in pods:
            created_s[pod["metadata"]["name"]] = time.perf_counter()
            creating.create_task(box.client.create(PODS, pod))
            await asyncio.sleep(1 / rate)
        await bound.until(len(pods), timeout_s=60 + len(pods) / rate)
    await delete_all_pods(box.client)
    await asyncio.sleep(2)
    return [bound.by_name[name] - since_s for name, since_s in created_s.items()]


async def measure(flags: argparse.Namespace, folder: Path) -> None:
    times_s: dict[str, list[float]] = {name: [] for name in _CONTENDERS}
    async with large_sandbox(flags.nodes, folder) as box:
        await add_storage(box, {flags.kind}, flags.pods)
        for _round in range(flags.rounds):
            for name, limits in _CONTENDERS.items():
                pods = workload.pods(flags.kind, flags.pods, limits)
                times_s[name] += await lap(box, pods, flags.rate)
    for name, own in times_s.items():
        p99_s = statistics.quantiles(own, n=100, method="inclusive")[98]
        print(f"{name:<28}median {statistics.median(own) * 1000:.0f} ms, p99 {p99_s * 1000:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--pods", type=int, default=150)
    parser.add_argument("--kind", choices=workload.KINDS, default="bare")
    parser.add_argument("--rate", type=float, default=10, help="pods each second")
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(measure(parser.parse_args(), Path(folder)))


if __name__ == "__main__":
    main()
