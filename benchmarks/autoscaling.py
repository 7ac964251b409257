"""Node-hours and waiting times of a cluster that grows and shrinks with a trace's GPU pods.

python -m benchmarks.autoscaling openb_pod_list_default.csv

Each pod arrives at its creation_time, and runs for as long as it did in the trace. Placing, packing
onto new nodes and emptying nodes are gpudeck's own code. The autoscaler is a model.
"""

import argparse
import csv
import heapq
import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gpudeck.autoscaling.headroom import Headroom
from gpudeck.autoscaling.packing import Packer
from gpudeck.clock import Clock
from gpudeck.cluster.described import node_of, open_host
from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.gang_members import GangRequest, WaitingMember
from gpudeck.decisions.placing import best_placement
from gpudeck.kube.objects import Metadata, Pod
from gpudeck.model.gangs import Quorum
from gpudeck.model.settings import Settings
from gpudeck.placement.moves import MovablePod, Mover
from gpudeck.placement.transaction import Transaction
from gpudeck.replay.running import needs_of
from gpudeck.replay.traces import CARD_MILLI, TracePod, parse_pods

# The most common node of the openb cluster.
CARDS, CPU_MILLI, MEMORY_MIB = 8, 96_000, 384 * 1024
BOOT_SECONDS, UNNEEDED_SECONDS, HOUR = 300, 600, 3600
MOVES_PER_HOUR = 20
_SHAPE = {
    "name": "gpu",
    "labels": {"pool": "gpu"},
    "cpu": f"{CPU_MILLI}m",
    "memory": f"{MEMORY_MIB}Mi",
    "cards": [{"model": "G2", "memory": f"{CARD_MILLI}Mi", "count": CARDS}],
    "maxNodes": 5000,
}


class Job(NamedTuple):
    arrives_s: int
    lasts_s: int
    pod: TracePod


@dataclass
class Result:
    node_seconds: float = 0
    nodes_added: int = 0
    moves: int = 0
    waits_s: list[int] = field(default_factory=list)


class Replay:
    def __init__(self, jobs: Sequence[Job], *, defrags: bool) -> None:
        self._jobs, self._defrags, self._result = jobs, defrags, Result()
        self._state = ClusterState(Settings.from_mapping({"nodeShapes": [_SHAPE]}), Clock())
        (self._shape,) = self._state.settings.shapes
        self._events = [(job.arrives_s, "arrives", str(n)) for n, job in enumerate(jobs)]
        self._waiting: list[str] = []
        self._booting: set[str] = set()
        self._empty_since_s: dict[str, int] = {}

    def run(self) -> Result:
        ledger, before_s, defragged_s = self._state.ledger, 0, 0
        heapq.heapify(self._events)
        while self._events:
            now_s = self._events[0][0]
            self._result.node_seconds += (now_s - before_s) * (
                len(ledger.hosts) + len(self._booting)
            )
            before_s = now_s
            while self._events and self._events[0][0] == now_s:
                self._handle(*heapq.heappop(self._events)[1:])
            self._waiting = [each for each in self._waiting if not self._start(each, now_s)]
            if self._waiting:
                self._grow(now_s)
            if self._defrags and now_s >= defragged_s + HOUR and ledger.allocations:
                defragged_s = now_s
                self._defrag()
                heapq.heappush(self._events, (now_s + HOUR, "looks", ""))
            self._shrink(now_s)
        return self._result

    def _handle(self, what: str, name: str) -> None:
        state = self._state
        if what == "arrives":
            state.learner.pack.demand.observe(needs_of(self._jobs[int(name)].pod))
            state.learner.learn_now()
            self._waiting.append(name)
        elif what == "leaves":
            state.ledger.release(name)
            state.learner.pack.demand.left += 1
        elif what == "boots":
            self._booting.remove(name)
            node = self._shape.machine.named(name)
            state.nodes.put_host(node_of(node), open_host(node))

    def _start(self, name: str, now_s: int) -> bool:
        job, ledger = self._jobs[int(name)], self._state.ledger
        needs = needs_of(job.pod)
        if placed := best_placement(self._state, needs, None, ledger.table.with_room_for(needs)):
            ledger.put(name, placed.allocation)
            self._result.waits_s.append(now_s - job.arrives_s)
            heapq.heappush(self._events, (now_s + job.lasts_s, "leaves", name))
        return placed is not None

    def _grow(self, now_s: int) -> None:
        packer = Packer(
            self._state.scratch_copy(), [self._shape], Headroom({"gpu": self._shape.max_nodes})
        )
        for name in self._booting:
            packer.imagined.expect(node_of(self._shape.machine.named(name)), "gpu")
        for name in self._waiting:
            needs = needs_of(self._jobs[int(name)].pod)
            member = WaitingMember(Pod(Metadata(uid=name)), needs, frozenset())
            packer.place(GangRequest([member], Quorum(1)))
        for _ in packer.new_nodes:
            self._result.nodes_added += 1
            self._booting.add(name := f"{self._result.nodes_added:06}")
            heapq.heappush(self._events, (now_s + BOOT_SECONDS, "boots", name))

    def _defrag(self) -> None:
        state, ledger, table = self._state, self._state.ledger, self._state.ledger.table

        def movable(name: str) -> MovablePod:
            needs = needs_of(self._jobs[int(name)].pod)
            nodes = partial(table.with_room_for, needs)
            return MovablePod(needs, nodes, partial(best_placement, state, needs, None), nodes)

        least_used = sorted(
            ledger.hosts, key=lambda node: -table.free_mib[:, table.columns[node]].sum()
        )
        with Transaction(ledger) as trial:
            mover = Mover(ledger, trial, ledger.allocations.keys(), movable)
            gains = list(mover.empty_nodes(least_used, most_moves=MOVES_PER_HOUR))
        for move in (move for gain in gains for move in gain.moves):
            ledger.put(move.uid, move.target.allocation)
            self._result.moves += 1

    def _shrink(self, now_s: int) -> None:
        state = self._state
        empty = [node for node in state.ledger.hosts if not state.ledger.allocations_on(node)]
        if not self._empty_since_s.keys() >= {*empty}:
            heapq.heappush(self._events, (now_s + UNNEEDED_SECONDS, "looks", ""))
        self._empty_since_s = {node: self._empty_since_s.get(node, now_s) for node in empty}
        for node, since_s in self._empty_since_s.items():
            if now_s - since_s >= UNNEEDED_SECONDS:
                state.nodes.delete(state.nodes.get(node))


def read_jobs(path: Path) -> tuple[list[Job], int]:
    """Also how many GPU pods are left out, for being larger than a node."""
    text = path.read_text()
    jobs = []
    for pod, row in zip(
        parse_pods(text, str(path)), csv.DictReader(text.splitlines()), strict=True
    ):
        lasts_s = int(row["deletion_time"]) - int(
            float(row["scheduled_time"] or row["creation_time"])
        )
        if pod.cards:
            jobs.append(Job(int(row["creation_time"]), max(1, lasts_s), replace(pod, models=())))
    fitting = [
        each
        for each in jobs
        if each.pod.cpu_milli <= CPU_MILLI and each.pod.memory_mib <= MEMORY_MIB
    ]
    return fitting, len(jobs) - len(fitting)


def lower_bound_s(jobs: Sequence[Job]) -> float:
    """With pods that start at once, and could be split among nodes and moved at any moment."""
    steps = sorted(
        (at_s, sign * pod.gpu_milli, sign * pod.cpu_milli, sign * pod.memory_mib)
        for arrives_s, lasts_s, pod in jobs
        for at_s, sign in ((arrives_s, 1), (arrives_s + lasts_s, -1))
    )
    total_s, used = 0.0, [0, 0, 0]
    for (at_s, *change), (next_s, *_) in itertools.pairwise(steps):
        used = [each + more for each, more in zip(used, change, strict=True)]
        sizes = CARDS * CARD_MILLI, CPU_MILLI, MEMORY_MIB
        nodes = max(math.ceil(each / size) for each, size in zip(used, sizes, strict=True))
        total_s += nodes * (next_s - at_s)
    return total_s


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("pods", type=Path, help="a trace in the openb format, with its times")
    jobs, left_out = read_jobs(parser.parse_args().pods)
    bound_s = lower_bound_s(jobs)
    print(f"{len(jobs):,} pods; {left_out} that are larger than a node are left out")
    print(f"Lower bound: {bound_s / HOUR:,.0f} node-hours")
    whole = [each._replace(pod=replace(each.pod, card_milli=CARD_MILLI)) for each in jobs]
    for (name, own), defrags in itertools.product(
        (("Whole cards", whole), ("gpudeck", jobs)), (False, True)
    ):
        result = Replay(own, defrags=defrags).run()
        waits_s = result.waits_s
        assert len(waits_s) == len(jobs)
        print(
            f"{name}{', with defrag' * defrags}: {result.node_seconds / HOUR:,.0f} node-hours "
            f"({result.node_seconds / bound_s:.2f} of the bound), "
            f"{result.nodes_added:,} nodes added, "
            f"{result.moves:,} moves; {sum(map(bool, waits_s)) / len(jobs):.1%} of pods waited, "
            f"{statistics.mean(waits_s):.1f} s on average and {max(waits_s)} s at most",
            flush=True,
        )


if __name__ == "__main__":
    main()
