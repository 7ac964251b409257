"""Sends a scaled-down trace through a real control plane, beside what `replay` predicts.

Pods arrive one at a time, by the paper's protocol, and one that is refused is deleted. Each trace
runs with takeCpuPods and without, when the default scheduler places the pods that want no card.

    python -m benchmarks.live_trace openb_node_list_gpu_node.csv openb_pod_list_cpu250.csv
"""

import argparse
import asyncio
import logging
import tempfile
from collections.abc import Sequence, Set
from pathlib import Path
from typing import Any

import uvloop

from benchmarks.live_cluster import PODS
from gpudeck.kube.objects import Pod
from gpudeck.kube.watching import Watch
from gpudeck.model.clusters import parse_cluster
from gpudeck.replay import running, traces
from gpudeck.replay.arrivals import Arrival, inflated
from gpudeck.sandbox.running import sandbox

_MIB_PER_MILLI = 16


class Verdicts:
    """Whether each pod was bound, as soon as a scheduler has bound or refused it."""

    def __init__(self) -> None:
        self.awaited: dict[str, asyncio.Future[bool]] = {}

    def put(self, item: Pod) -> None:
        is_judged = item.spec.node_name or "nodes are available" in item.why_unscheduled
        if is_judged and (verdict := self.awaited.pop(item.metadata.name, None)):
            verdict.set_result(bool(item.spec.node_name))

    def delete(self, item: Pod) -> None:
        """Only refused pods are."""

    def keep_only(self, uids: Set[str], *, version: int) -> None:
        """The cluster starts empty."""


def as_node(position: int, node: traces.TraceNode) -> dict[str, Any]:
    memory = f"{traces.CARD_MILLI * _MIB_PER_MILLI}Mi"
    return {
        "name": f"node-{position:04d}",
        "cpu": f"{node.cpu_milli}m",
        "memory": f"{node.memory_mib}Mi",
        "cards": [{"model": node.model, "memory": memory, "count": node.cards}],
    }


def as_pod(name: str, pod: traces.TracePod) -> dict[str, Any]:
    limits, models = {}, {"gpudeck.io/models": ",".join(pod.models)} if pod.models else {}
    if pod.cards and pod.card_milli < traces.CARD_MILLI:
        limits = {"gpudeck.io/memory": f"{pod.card_milli * _MIB_PER_MILLI}Mi"}
    elif pod.cards:
        limits = {"gpudeck.io/gpu": str(pod.cards)}
    requests = {"cpu": f"{pod.cpu_milli}m", "memory": f"{pod.memory_mib}Mi"}
    main = {"name": "main", "image": "none", "resources": {"limits": limits, "requests": requests}}
    return {"metadata": {"name": name, "annotations": models}, "spec": {"containers": [main]}}


async def allocated_live(
    nodes: Sequence[traces.TraceNode], coming: Sequence[Arrival], *, takes_cpu_pods: bool
) -> int:
    """In thousandths of a card."""
    described = [as_node(*numbered) for numbered in enumerate(nodes)]
    cluster = parse_cluster({"nodes": described, "settings": {"takeCpuPods": takes_cpu_pods}})
    allocated_milli, verdicts = 0, Verdicts()
    with tempfile.TemporaryDirectory() as folder:
        async with sandbox(cluster, Path(folder), runs_pods=False, check_period_s=3600) as box:
            watching = asyncio.create_task(Watch(box.client, PODS, Pod, verdicts).run())
            for number, arrival in enumerate(coming):
                name = f"pod-{number}"
                verdict = verdicts.awaited[name] = asyncio.get_running_loop().create_future()
                await box.client.create(PODS, as_pod(name, arrival.pod))
                async with asyncio.timeout(60):
                    is_bound = await verdict
                if is_bound:
                    allocated_milli += arrival.pod.gpu_milli
                else:
                    await box.client.call("DELETE", f"{PODS}/{name}")
            watching.cancel()
    return allocated_milli


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("nodes", type=Path)
    parser.add_argument("pods", type=Path, nargs="+")
    parser.add_argument("--every", type=int, default=10, help="keep every such node")
    parser.add_argument("--seed", type=int, default=42)
    flags = parser.parse_args()
    logging.disable(logging.WARNING)
    nodes = traces.parse_nodes(flags.nodes.read_text(), str(flags.nodes))[:: flags.every]
    capacity_milli = traces.CARD_MILLI * sum(traced.cards for traced in nodes)
    for path in flags.pods:
        coming = inflated(
            traces.parse_pods(path.read_text(), str(path)), capacity_milli, flags.seed
        )
        for takes in (False, True):
            replayed = running.ReplayedCluster(
                nodes, "pack", trace=(), seed=None, spreads_cpu_pods=not takes
            )
            predicted_milli = running.run(replayed, coming).allocated_milli[-1]
            live_milli = uvloop.run(allocated_live(nodes, coming, takes_cpu_pods=takes))
            print(
                f"{path.stem}, {len(coming):,} pods on {len(nodes)} nodes, takeCpuPods={takes}: "
                f"{100 * live_milli / capacity_milli:.2f}% allocated live, "
                f"{100 * predicted_milli / capacity_milli:.2f}% in replay",
                flush=True,
            )


if __name__ == "__main__":
    main()
