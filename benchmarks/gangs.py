"""How long a large gang takes to start, on a real control plane.

The same pods without the gang's annotations are the baseline.

    python -m benchmarks.gangs --members 256
"""

import argparse
import asyncio
import logging
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import uvloop

from benchmarks.live_cluster import PODS, each_of, watched_bindings
from gpudeck.kube.objects import Object
from gpudeck.kube.watching import list_all
from gpudeck.model.clusters import parse_cluster
from gpudeck.sandbox.running import Sandbox, sandbox
from tests.builders import cards, gang, node, pod

_CARDS = 8


async def lap(box: Sandbox, pods: list[dict[str, Any]]) -> tuple[float, float, float]:
    """Seconds to the last Binding: from the first pod's creation, the last's, and the first's."""
    async with watched_bindings(box.client) as bindings:
        began_s = time.perf_counter()
        await each_of(box.client.create(PODS, member) for member in pods)
        created_s = time.perf_counter()
        first_s, last_s = await bindings.until(1), await bindings.until(len(pods))
    while await list_all(box.client, PODS, Object):
        await box.client.call("DELETE", PODS, {"gracePeriodSeconds": 0})
    await asyncio.sleep(3)
    return last_s - began_s, last_s - created_s, last_s - first_s


async def measure(flags: argparse.Namespace, folder: Path) -> None:
    nodes = node("gpu", cards(count=_CARDS), count=-(-flags.members // _CARDS) + 8)
    cluster = parse_cluster({"nodes": [nodes]})
    async with sandbox(cluster, folder, runs_pods=False, check_period_s=3600) as box:
        ways = {
            "alone": [pod(f"pod-{number}", 1) for number in range(flags.members)],
            "as a gang": gang("job", flags.members, 1),
        }
        laps = [[await lap(box, pods) for pods in ways.values()] for _ in range(flags.rounds)]
    for name, own in zip(ways, zip(*laps, strict=True), strict=True):
        whole_s, after_s, spread_s = map(statistics.median, zip(*own, strict=True))
        print(
            f"{flags.members} pods {name}: all bound {whole_s:.1f} s after the first was created, "
            f"{after_s:.1f} s after the last, and {spread_s:.1f} s after the first was bound"
        )
    ratios = (f"{together[0] / alone[0]:.2f}" for alone, together in laps)
    print(f"The gang's time over that of the pods alone, by round: {', '.join(ratios)}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--members", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(measure(parser.parse_args(), Path(folder)))


if __name__ == "__main__":
    main()
