"""What sampleNodes costs in packing, on a trace, by the paper's protocol.

Each GPU pod is offered the next 100 nodes that have its CPU and memory, as kube-scheduler goes
round. Nodes of one kind are next to each other, as a pool's are, so a sample has few kinds.

    python -m benchmarks.sampling openb_node_list_gpu_node.csv openb_pod_list_default.csv
"""

import argparse
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from gpudeck.decisions.sampling import SAMPLE_NODES, decide_from_sample
from gpudeck.kube.objects import Pod
from gpudeck.placement.engine import Placement
from gpudeck.replay import running, traces
from gpudeck.replay.comparing import Experiment
from gpudeck.replay.scoring import score


class SampledCluster(running.ReplayedCluster):
    def __init__(self, nodes: Sequence[traces.TraceNode]) -> None:
        super().__init__(nodes, "pack", trace=(), seed=None)
        self.placed = self.nominated = self._start = 0

    def place(
        self, number: int, pod: traces.TracePod, among: Iterable[str] | None = None
    ) -> tuple[str, tuple[int, ...]] | None:
        table, needs = self.state.ledger.table, running.needs_of(pod)
        suited = table.with_room_for(needs)
        if not (pod.cards and suited.any()):
            return super().place(number, pod)
        turn = (table.name_ranks - self._start) % len(suited)
        columns = np.flatnonzero(suited)
        columns = columns[turn[columns].argsort()[:SAMPLE_NODES]]
        self._start = int(table.name_ranks[columns[-1]]) + 1
        sample = np.isin(np.arange(len(suited)), columns)
        decision = decide_from_sample(self.state, Pod(), needs, sample, suited)
        if not isinstance(decision, Placement):
            return None
        self.placed += 1
        self.nominated += not sample[table.columns[decision.node]]
        return super().place(number, pod, [decision.node])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("nodes", type=Path)
    parser.add_argument("pods", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    flags = parser.parse_args()
    nodes = traces.parse_nodes(flags.nodes.read_text(), str(flags.nodes))
    nodes.sort(key=lambda traced: (traced.model, traced.cards, traced.cpu_milli, traced.memory_mib))
    for path in flags.pods:
        experiment = Experiment(nodes, traces.parse_pods(path.read_text(), str(path)), "paper")
        rows = []
        for seed in range(flags.seeds):
            coming, sampled = experiment.arrivals(seed), SampledCluster(nodes)
            runs = (
                running.run(replayed, coming)
                for replayed in (
                    running.ReplayedCluster(nodes, "pack", trace=(), seed=None),
                    sampled,
                )
            )
            scores = (
                score(coming, finished, experiment.capacity_milli, "paper") for finished in runs
            )
            percents = [result.allocated_percent for result in scores]
            rows.append([*percents, 100 * sampled.nominated / sampled.placed])
        every, some, nominated = map(statistics.mean, zip(*rows, strict=True))
        print(
            f"{path.stem}: {every:.2f}% allocated with every node, {some:.2f}% with samples; "
            f"{nominated:.1f}% of GPU pods nominated",
            flush=True,
        )


if __name__ == "__main__":
    main()
