"""Pods bound per second on a real control plane, beside the stock kube-scheduler.

The contenders take turns, since a shared machine's speed drifts: compare them within one run. In
its turn a contender starts, binds a few pods so that its caches are full, and is then timed twice.
Both times end when a watch shows the last Binding.

- *Without creation.* The contender's schedulers are suspended while the pods are created, and the
  time begins when they are resumed. So the time covers all that a scheduler does for a pod, from
  reading the pod off a watch. It leaves out the API server's admission and storing of the pod,
  which for gpudeck includes the webhook.
- *With creation.* The schedulers run, and the time begins as 16 clients start to create the pods.

Neither time covers a process's start, or the Events that are written after the last Binding.

Each kube-scheduler's rate limit is lifted. Otherwise stock has its defaults, and runs with none of
gpudeck's webhooks and admission policies. gpudeck's kube-scheduler has the chart's configuration,
and goes through the proxy. A second replica serves the webhook, and its CPU counts too.
benchmarks/workload.py describes the kinds of pod.

    python -m benchmarks.throughput --kind bare shared zonal
    python -m benchmarks.throughput \\
        --extender 'env PORT={port} KUBECONFIG={kubeconfig} ./extender' \\
        --extender-prefix /gpushare-scheduler --extender-resource aliyun.com/gpu-mem
"""

import argparse
import asyncio
import json
import logging
import os
import shlex
import signal
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import uvloop
import yaml

from benchmarks import workload
from benchmarks.live_cluster import (
    CARD_GIB,
    CARDS,
    PODS,
    STOCK_LIMITS,
    add_storage,
    cpu_ms,
    delete_all_pods,
    describe_overruled,
    each_of,
    large_sandbox,
    overruled_nominations,
    until_idle,
    watched_bindings,
)
from gpudeck.kube.apply import Json
from gpudeck.kube.errors import ApiError
from gpudeck.kube.paths import NODES
from gpudeck.sandbox.installation import Replica
from gpudeck.sandbox.processes import Process, free_ports
from gpudeck.sandbox.running import Sandbox

_NO_RATE_LIMIT = {"qps": 10_000, "burst": 10_000}
_WARM_UP_PODS = 20
_ADMISSION = [
    f"/apis/admissionregistration.k8s.io/v1/{resource}"
    for resource in ("mutatingwebhookconfigurations", "validatingadmissionpolicybindings")
]
# The API server reloads its policies once a second.
_RELOAD_SECONDS = 2
# The leader must not lose its Lease while it is suspended.
_LEASE_SECONDS = 600


@dataclass(frozen=True)
class Lap:
    pods_per_s: float
    cpu_ms_per_pod: dict[str, float]
    """By process."""


@dataclass
class Results:
    """One contender's laps with one kind of pod."""

    without_creation: list[Lap] = field(default_factory=list)
    with_creation: list[Lap] = field(default_factory=list)
    overruled: Counter[str] | None = None


@contextmanager
def suspended(processes: Sequence[Process]) -> Iterator[None]:
    pids = [process.pid for process in processes if process.pid]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


class Turn:
    """One contender's laps, while its processes run."""

    def __init__(
        self, box: Sandbox, schedulers: dict[str, Process], webhook: Process | None = None
    ) -> None:
        self._client = box.client
        self._schedulers = list(schedulers.values())
        self._working = {"etcd": box.plane.etcd, "API server": box.plane.api_server} | schedulers
        if webhook:
            self._working["webhook"] = webhook

    async def run(self, pods: list[Json], results: Results, *, counts_creation: bool) -> None:
        await self._lap(pods[:_WARM_UP_PODS], is_creation_timed=True)
        results.without_creation.append(await self._lap(pods, is_creation_timed=False))
        if counts_creation:
            results.with_creation.append(await self._lap(pods, is_creation_timed=True))

    async def _lap(self, pods: list[Json], *, is_creation_timed: bool) -> Lap:
        creations = (self._client.create(PODS, pod) for pod in pods)
        async with watched_bindings(self._client) as bindings:
            await until_idle(list(self._working.values()))
            with suspended([] if is_creation_timed else self._schedulers):
                if not is_creation_timed:
                    await each_of(creations)
                    await until_idle(list(self._working.values()))
                before_ms, began_s = self._cpu_ms(), time.perf_counter()
            if is_creation_timed:
                await each_of(creations)
            ended_s = await bindings.until(len(pods))
            after_ms = self._cpu_ms()
        await delete_all_pods(self._client)
        return Lap(
            len(pods) / (ended_s - began_s),
            {name: (after_ms[name] - before_ms[name]) / len(pods) for name in after_ms},
        )

    def _cpu_ms(self) -> dict[str, float]:
        return {name: cpu_ms(process.pid) for name, process in self._working.items()}


@asynccontextmanager
async def without_gpudecks_admission(box: Sandbox) -> AsyncIterator[None]:
    removed = {path: json.loads(await box.client.call("DELETE", path)) for path in _ADMISSION}
    await asyncio.sleep(_RELOAD_SECONDS)
    yield
    for path, listed in removed.items():
        for item in listed["items"]:
            await box.client.create(path, item | {"metadata": {"name": item["metadata"]["name"]}})
    await asyncio.sleep(_RELOAD_SECONDS)


@asynccontextmanager
async def stock_turn(
    box: Sandbox, server: Process | None = None, **changes: object
) -> AsyncIterator[Turn]:
    """Another system's extender is a `server`, with `changes` to kube-scheduler's defaults."""
    config = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": _NO_RATE_LIMIT | {"kubeconfig": str(box.plane.kubeconfig)},
        "leaderElection": {"leaderElect": False},
    }
    (path := box.plane.home / "stock.json").write_text(json.dumps(config | changes))
    stock = box.plane.process("kube-scheduler", f"--config={path}", "--secure-port=0", name="stock")
    schedulers = {"kube-scheduler": stock} | ({"extender": server} if server else {})
    async with without_gpudecks_admission(box):
        try:
            for process in schedulers.values():
                process.start()
            yield Turn(box, schedulers)
        finally:
            for process in schedulers.values():
                await process.stop()


@asynccontextmanager
async def gpudecks_turn(box: Sandbox, leader: Replica) -> AsyncIterator[Turn]:
    """The replica that serves the webhook has no kube-scheduler, and so never leads."""
    webhook = box.installation.scheduler.process
    try:
        webhook.start()
        await leader.start()
        await leader.until_leading()
        await webhook.until(lambda: _is_admitted(box))
        schedulers = {"kube-scheduler": leader.kube_scheduler, "gpudeck": leader.process}
        yield Turn(box, schedulers, webhook)
    finally:
        await webhook.stop()
        # Told to stop, the leader gives up its Lease.
        await leader.stop(signal.SIGTERM)


async def _is_admitted(box: Sandbox) -> bool:
    """The API server refuses a GPU pod for as long as it cannot reach the webhook."""
    try:
        await box.client.call("POST", PODS, workload.pods("bare", 1)[0], query={"dryRun": "All"})
    except ApiError:
        return False
    return True


def unlimited_replica(box: Sandbox) -> Replica:
    path = box.plane.home / "kube-scheduler.yaml"
    config = yaml.safe_load(path.read_text())
    config["clientConnection"] |= _NO_RATE_LIMIT
    path.write_text(yaml.safe_dump(config))
    replica = Replica("leader", box.plane, box.client, box.installation.kubeconfig)
    replica.process.command.append(f"--lease-seconds={_LEASE_SECONDS}")
    return replica


async def other_extender(box: Sandbox, flags: argparse.Namespace) -> tuple[Process, Json]:
    """The nodes list its resource, a unit to the GiB, and gpushare's count of cards."""
    (port,) = free_ports(1)
    listed = {flags.extender_resource: str(CARDS * CARD_GIB), "aliyun.com/gpu-count": str(CARDS)}
    status = {"status": {"capacity": listed, "allocatable": listed}}
    await each_of(box.client.patch(f"{NODES}/{name}/status", status) for name in box.nodes.sources)
    command = shlex.split(flags.extender.format(port=port, kubeconfig=box.plane.kubeconfig))
    extender = {
        "urlPrefix": f"http://127.0.0.1:{port}{flags.extender_prefix}",
        "filterVerb": "filter",
        "bindVerb": "bind",
        "nodeCacheCapable": True,
    }
    changes = {"extenders": [extender], "percentageOfNodesToScore": 100}
    return Process("extender", command, logs=box.plane.home), changes


async def compare(flags: argparse.Namespace, folder: Path) -> None:
    async with large_sandbox(flags.nodes, folder) as box:
        await box.plane.default_scheduler.stop()
        await box.installation.scheduler.stop(signal.SIGTERM)
        await add_storage(box, set(flags.kind), flags.pods)
        leader = unlimited_replica(box)

        async def run(turn: Turn, kind: str, limits: Json | None, results: Results) -> None:
            pods = workload.pods(kind, flags.pods, limits)
            await turn.run(pods, results, counts_creation=flags.creation)

        stock_by_kind = {kind: Results() for kind in flags.kind}
        for kind, stock in stock_by_kind.items():
            ours = Results(overruled=(overruled := Counter[str]()))
            for _ in range(flags.rounds):
                async with stock_turn(box) as turn:
                    await run(turn, kind, STOCK_LIMITS, stock)
                async with gpudecks_turn(box, leader) as turn:
                    await run(turn, kind, None, ours)
                    overruled += await overruled_nominations(leader)
            report(f"{kind}: stock, at its defaults", stock, stock)
            report(f"{kind}: gpudeck", ours, stock)
        if flags.extender:
            # Last, since gpudeck declines nodes that list another system's resource.
            server, changes = await other_extender(box, flags)
            for kind, stock in stock_by_kind.items():
                other = Results()
                for _ in range(flags.rounds):
                    async with stock_turn(box, server, **changes) as turn:
                        await run(turn, kind, {flags.extender_resource: "4"}, other)
                report(f"{kind}: the other extender", other, stock)


def report(name: str, own: Results, stock: Results) -> None:
    print(name)
    for window, laps, stock_laps in (
        ("without creation", own.without_creation, stock.without_creation),
        ("with creation", own.with_creation, stock.with_creation),
    ):
        if not laps:
            continue
        ratio = statistics.median(
            lap.pods_per_s / theirs.pods_per_s for lap, theirs in zip(laps, stock_laps, strict=True)
        )
        rates = ", ".join(f"{lap.pods_per_s:.0f}" for lap in laps)
        costs = ", ".join(
            f"{process} {statistics.median(lap.cpu_ms_per_pod[process] for lap in laps):.1f}"
            for process in laps[0].cpu_ms_per_pod
        )
        print(f"  {window:<18}{ratio:.2f} of stock; pods/s: {rates}")
        print(f"  {'':<18}ms of CPU for each pod: {costs}", flush=True)
    if own.overruled is not None:
        print(f"  {describe_overruled(own.overruled)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--kind", nargs="+", choices=workload.KINDS, default=["bare"])
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--pods", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--creation",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="also time each contender with the pods' creation counted",
    )
    parser.add_argument("--dir", type=Path, help="keep the logs here")
    parser.add_argument("--extender", help="a command that starts another extender to time")
    parser.add_argument("--extender-prefix", default="")
    parser.add_argument("--extender-resource", default="aliyun.com/gpu-mem")
    flags = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(compare(flags, flags.dir or Path(folder)))


if __name__ == "__main__":
    main()
