"""Pods bound per second on a real control plane, beside the stock kube-scheduler.

The pods are created first. A kube-scheduler is then started, with its client's rate limit lifted,
and the time runs from its first Binding to its last. The contenders take turns, since a shared
machine's speed drifts: compare them within one run.

    python -m benchmarks.throughput
    python -m benchmarks.throughput \\
        --extender 'env PORT={port} KUBECONFIG={kubeconfig} ./extender' \\
        --extender-prefix /gpushare-scheduler --extender-resource aliyun.com/gpu-mem
"""

import argparse
import asyncio
import json
import os
import random
import shlex
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Sequence, Set
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import uvloop

from benchmarks import workload
from gpudeck.kube.objects import Object
from gpudeck.kube.paths import NODES
from gpudeck.kube.watching import Watch
from gpudeck.model.clusters import Cluster, parse_cluster
from gpudeck.sandbox.processes import Process, free_ports
from gpudeck.sandbox.running import Sandbox, sandbox

PODS = "/api/v1/namespaces/default/pods"
_CARDS, _CARD_GIB = 8, 80
# The stock scheduler's way to share GPUs: one sum for each node, blind to cards.
_COUNTED = "example.com/gpu-memory"
STOCK_LIMITS = {_COUNTED: "16"}


@dataclass(frozen=True)
class Contender:
    name: str
    percent_of_nodes: int
    """0 is kube-scheduler's default sampling."""
    limits: dict[str, str] | None = None
    extenders: list[dict[str, Any]] = field(default_factory=list)
    server: Process | None = None


@dataclass(frozen=True)
class Lap:
    pods_per_s: float
    cpu_ms_per_pod: dict[str, float]
    """By process."""


class Bindings:
    def __init__(self, expected: int, processes: Sequence[Process]) -> None:
        self.times_s: list[float] = []
        self.cpu_ms: list[dict[str, float]] = []
        """At the first and at the last."""
        self.done = asyncio.Event()
        self._expected = expected
        self._processes = processes

    def put(self, item: Object) -> None:
        self.times_s.append(time.perf_counter())
        if len(self.times_s) in (1, self._expected):
            self.cpu_ms.append({process.name: cpu_ms(process) for process in self._processes})
        if len(self.times_s) == self._expected:
            self.done.set()

    def delete(self, item: Object) -> None:
        """None is deleted during a run."""

    def keep_only(self, uids: Set[str], *, version: int) -> None:
        """None is bound before a run."""


def cpu_ms(process: Process) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) * 1000 / os.sysconf("SC_CLK_TCK")


async def each_of(calls: Any) -> None:
    async def work() -> None:
        for call in calls:
            await call

    await asyncio.gather(*(work() for _ in range(16)))


async def race(box: Sandbox, contender: Contender, pods: int) -> Lap:
    client, chance = box.client, random.Random(0)
    # Each server runs only in its own turn, since it would hear of the others' pods.
    if contender.server:
        contender.server.start()
        if contender.server is box.installation.scheduler.process:
            await box.installation.until_ready()
    manifests = (workload.pod(number, chance, contender.limits) for number in range(pods))
    routing = {"schedulerName": "gpudeck"}
    await each_of(
        client.create(PODS, manifest | {"spec": manifest["spec"] | routing})
        for manifest in manifests
    )
    config = json.loads((box.plane.home / "gpudeck-kube-scheduler.json").read_text())
    config["clientConnection"] |= {
        "qps": 10_000,
        "burst": 10_000,
        "kubeconfig": str(box.plane.kubeconfig),
    }
    config |= {
        "leaderElection": {"leaderElect": False},
        "percentageOfNodesToScore": contender.percent_of_nodes,
    }
    if contender.limits is not None:
        config |= {"extenders": contender.extenders, "profiles": [{"schedulerName": "gpudeck"}]}
    (box.plane.home / "race.json").write_text(json.dumps(config))
    scheduler = box.plane.process(
        "kube-scheduler", f"--config={box.plane.home}/race.json", "--secure-port=0"
    )
    working = [box.plane.etcd, box.plane.api_server, scheduler, contender.server]
    bindings = Bindings(pods, [worker for worker in working if worker])
    watch = Watch(client, PODS, Object, bindings, {"fieldSelector": "spec.nodeName!="})
    watching = asyncio.create_task(watch.run())
    await watch.synced.wait()
    scheduler.start()
    with suppress(TimeoutError):
        async with asyncio.timeout(600):
            await bindings.done.wait()
    watching.cancel()
    await scheduler.stop()
    if contender.server:
        await contender.server.stop()
    await client.call("DELETE", PODS, {"gracePeriodSeconds": 0}, timeout_s=300)
    if len(bindings.times_s) < pods:
        raise SystemExit(f"{contender.name} bound only {len(bindings.times_s)} of {pods} pods")
    before, after = bindings.cpu_ms
    return Lap(
        (pods - 1) / (bindings.times_s[-1] - bindings.times_s[0]),
        {name: (after[name] - before[name]) / (pods - 1) for name in after},
    )


async def list_capacity(box: Sandbox, cluster: Cluster, listed: dict[str, str]) -> None:
    status = {"status": {"capacity": listed, "allocatable": listed}}
    await each_of(box.client.patch(f"{NODES}/{node.name}/status", status) for node in cluster.nodes)


async def other_extender(box: Sandbox, flags: argparse.Namespace, cluster: Cluster) -> Contender:
    """The nodes list its resource, a unit to the GiB, and gpushare's count of cards."""
    (port,) = free_ports(1)
    listed = {flags.extender_resource: str(_CARDS * _CARD_GIB), "aliyun.com/gpu-count": str(_CARDS)}
    await list_capacity(box, cluster, listed)
    await box.client.call(
        "DELETE", "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/gpudeck"
    )
    await box.client.call(
        "DELETE", "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings"
    )
    # The API server reloads its policies once a second.
    await asyncio.sleep(3)
    command = shlex.split(flags.extender.format(port=port, kubeconfig=box.plane.kubeconfig))
    extender = {
        "urlPrefix": f"http://127.0.0.1:{port}{flags.extender_prefix}",
        "filterVerb": "filter",
        "bindVerb": "bind",
        "nodeCacheCapable": True,
    }
    return Contender(
        "the other extender",
        100,
        {flags.extender_resource: "4"},
        [extender],
        Process("extender", command, logs=box.plane.home),
    )


@asynccontextmanager
async def large_sandbox(nodes: int, folder: Path) -> AsyncIterator[tuple[Sandbox, Cluster]]:
    cards = [{"model": "NVIDIA A100", "memory": f"{_CARD_GIB}Gi", "count": _CARDS}]
    kind = {"name": "node", "count": nodes, "cards": cards}
    cluster = parse_cluster({"nodes": [kind]})
    async with sandbox(cluster, folder, runs_pods=False, check_period_s=3600) as box:
        # On a real cluster these have machines of their own.
        box.nodes.stop()
        await box.plane.controller_manager.stop()
        await list_capacity(box, cluster, {_COUNTED: str(_CARDS * _CARD_GIB)})
        yield box, cluster


async def compare(flags: argparse.Namespace, folder: Path) -> None:
    async with large_sandbox(flags.nodes, folder) as (box, cluster):
        await box.plane.default_scheduler.stop()
        await box.installation.stop()
        ours = box.installation.scheduler.process
        contenders = [
            Contender("stock, at its defaults", 0, STOCK_LIMITS),
            Contender("gpudeck", 100, server=ours),
        ]
        laps: dict[str, list[Lap]] = {contender.name: [] for contender in contenders}
        for _ in range(flags.rounds):
            for contender in contenders:
                laps[contender.name].append(await race(box, contender, flags.pods))
        if flags.extender:
            # Last, since gpudeck declines nodes that list another system's resource.
            other = await other_extender(box, flags, cluster)
            laps[other.name] = [await race(box, other, flags.pods) for _ in range(flags.rounds)]
    for name, own in laps.items():
        report(name, own, laps[contenders[0].name])


def report(name: str, own: list[Lap], first: list[Lap]) -> None:
    ratio = statistics.median(
        lap.pods_per_s / stock.pods_per_s for lap, stock in zip(own, first, strict=True)
    )
    rates = ", ".join(f"{lap.pods_per_s:.0f}" for lap in own)
    costs = ", ".join(
        f"{process} {statistics.median(lap.cpu_ms_per_pod[process] for lap in own):.1f}"
        for process in own[0].cpu_ms_per_pod
    )
    print(f"{name:<28}{ratio:.2f} of the first; pods/s: {rates}")
    print(f"{'':<28}ms of CPU for each pod: {costs}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--pods", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--extender", help="a command that starts another extender to time")
    parser.add_argument("--extender-prefix", default="")
    parser.add_argument("--extender-resource", default="aliyun.com/gpu-mem")
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(compare(parser.parse_args(), Path(folder)))


if __name__ == "__main__":
    main()
