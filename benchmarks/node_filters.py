"""Compares the nodes that gpudeck finds feasible with those that a real kube-scheduler passes.

GPUDECK_KUBERNETES_VERSION=1.31 python -m benchmarks.node_filters --pods 10000
"""

import argparse
import math
import tempfile
from pathlib import Path

import uvloop

from tests.comparison.mismatches import Comparison
from tests.comparison.real_scheduler import real_scheduler
from tests.comparison.samples import PROBES_PER_SAMPLE

_MOST_TOLD = 20


async def compare(seeds: range, folder: Path) -> Comparison:
    comparison = Comparison()
    async with real_scheduler(folder) as scheduler:
        for seed in seeds:
            await comparison.run(scheduler, seed)
            print(f"{comparison.pods:,} pods, {len(comparison.mismatches)} mismatches", flush=True)
    return comparison


def report(comparison: Comparison) -> None:
    print(f"{comparison.pods:,} pods, of which {comparison.unknown:,} have an unknown rule")
    print(f"Of {comparison.pairs:,} pairs of a pod and a node, the only rule that refuses is:")
    for rule, pairs in comparison.decisive.most_common():
        print(f"{pairs:8,} {rule}")
    print(
        f"Mismatches: {len(comparison.mismatches)}", *comparison.mismatches[:_MOST_TOLD], sep="\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--pods", type=int, default=10_000)
    parser.add_argument(
        "--seed", type=int, default=0, help=f"each {PROBES_PER_SAMPLE} pods have the next seed"
    )
    flags = parser.parse_args()
    seeds = range(flags.seed, flags.seed + math.ceil(flags.pods / PROBES_PER_SAMPLE))
    with tempfile.TemporaryDirectory() as folder:
        comparison = uvloop.run(compare(seeds, Path(folder)))
    report(comparison)
    raise SystemExit(bool(comparison.mismatches))


if __name__ == "__main__":
    main()
