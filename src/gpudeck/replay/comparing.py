"""Several policies over the same arrivals, seed by seed, on all of the machine's cores."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from multiprocessing import get_context
from typing import Literal

from gpudeck.replay import arrivals, running
from gpudeck.replay.running import PolicyName, Run
from gpudeck.replay.scoring import Score, mean_of, score
from gpudeck.replay.traces import CARD_MILLI, TraceNode, TracePod

Protocol = Literal["paper", "departures", "in-order"]


@dataclass(frozen=True)
class Experiment:
    nodes: Sequence[TraceNode]
    pods: Sequence[TracePod]
    protocol: Protocol
    spreads_cpu_pods: bool = False

    @property
    def capacity_milli(self) -> int:
        return CARD_MILLI * sum(node.cards for node in self.nodes)

    def arrivals(self, seed: int) -> list[arrivals.Arrival]:
        if self.protocol == "in-order":
            return list(map(arrivals.Arrival, self.pods))
        draw = arrivals.inflated if self.protocol == "paper" else arrivals.departing
        return draw(self.pods, self.capacity_milli, seed)

    def run(self, policy: PolicyName, seed: int) -> tuple[Score, Run]:
        coming, shuffle = self.arrivals(seed), None if self.protocol == "in-order" else seed
        run = running.run(
            self.nodes,
            coming,
            policy,
            trace=self.pods,
            seed=shuffle,
            spreads_cpu_pods=self.spreads_cpu_pods,
        )
        return score(coming, run, self.capacity_milli, self.protocol), run


def compare(
    experiment: Experiment,
    policies: Sequence[PolicyName],
    seeds: Sequence[int],
    on_progress: Callable[[], object],
) -> tuple[dict[PolicyName, Score], Run]:
    """Each policy's mean, and the first policy's run under the first seed."""
    jobs = [(policy, seed) for policy in policies for seed in seeds]
    if len(jobs) == 1:
        results = [experiment.run(*jobs[0])]
    else:
        # The runs are the parallelism. Threads inside numpy would only fight over the same cores.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        pool = ProcessPoolExecutor(
            min(len(jobs), os.cpu_count() or 1), mp_context=get_context("spawn")
        )
        try:
            futures = [pool.submit(experiment.run, *job) for job in jobs]
            for future in as_completed(futures):
                future.result()
                on_progress()
        finally:
            pool.shutdown(cancel_futures=True)
        results = [future.result() for future in futures]
    scores = {
        policy: mean_of(
            [result[0] for job, result in zip(jobs, results, strict=True) if job[0] == policy]
        )
        for policy in policies
    }
    return scores, results[0][1]
