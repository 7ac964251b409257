"""Compares the nodes that gpudeck finds feasible with those that a real kube-scheduler passes.

GPUDECK_KUBERNETES_VERSION=1.31 python -m benchmarks.node_filters --pods 10000

With --scores, it compares how the two score nodes for pods with soft preferences.
"""

import argparse
import math
import tempfile
from pathlib import Path

import uvloop

from tests.comparison.mismatches import Comparison
from tests.comparison.real_scheduler import real_scheduler
from tests.comparison.samples import CHOOSY_PER_SAMPLE, PROBES_PER_SAMPLE
from tests.comparison.scores import ScoreComparison

_MOST_TOLD = 20


async def compare(comparison: Comparison | ScoreComparison, seeds: range, folder: Path) -> None:
    async with real_scheduler(folder) as scheduler:
        for seed in seeds:
            await comparison.run(scheduler, seed)
            print(f"{comparison.pods:,} pods, {len(comparison.mismatches)} mismatches", flush=True)


def report_rules(comparison: Comparison) -> None:
    print(f"{comparison.pods:,} pods, of which {comparison.unknown:,} have an unknown rule")
    print(f"Of {comparison.pairs:,} pairs of a pod and a node, the only rule that refuses is:")
    for rule, pairs in comparison.decisive.most_common():
        print(f"{pairs:8,} {rule}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--pods", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0, help="each sample has the next seed")
    parser.add_argument("--scores", action="store_true")
    flags = parser.parse_args()
    comparison = ScoreComparison() if flags.scores else Comparison()
    samples = math.ceil(flags.pods / (CHOOSY_PER_SAMPLE if flags.scores else PROBES_PER_SAMPLE))
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(compare(comparison, range(flags.seed, flags.seed + samples), Path(folder)))
    if isinstance(comparison, Comparison):
        report_rules(comparison)
    print(
        f"Mismatches: {len(comparison.mismatches)}", *comparison.mismatches[:_MOST_TOLD], sep="\n"
    )
    raise SystemExit(bool(comparison.mismatches))


if __name__ == "__main__":
    main()
