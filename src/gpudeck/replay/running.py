"""One policy over one order of arrivals. A pod that does not fit is dropped."""

import heapq
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

import numpy as np

from gpudeck.clock import Clock
from gpudeck.cluster.decide import best_placement
from gpudeck.cluster.state import ClusterState
from gpudeck.model.cards import Card
from gpudeck.model.requests import Ask, CardChoice, Request
from gpudeck.model.settings import Settings
from gpudeck.placement.allocations import Allocation
from gpudeck.placement.engine import Engine
from gpudeck.placement.ledger import Host
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.pack.policy import Pack
from gpudeck.placement.policies import BestFit, Policy, Spread
from gpudeck.placement.table import Bools, Table
from gpudeck.replay.arrivals import Arrival
from gpudeck.replay.fgd import Fgd
from gpudeck.replay.traces import CARD_MILLI, TraceNode, TracePod

PolicyName = Literal["pack", "best-fit", "spread", "fgd"]


@dataclass
class Run:
    allocated_milli: list[int] = field(default_factory=list)
    """After each arrival."""
    nodes: list[str] = field(default_factory=list)
    """Where each pod went. Empty for one that was refused."""
    cards: list[tuple[int, ...]] = field(default_factory=list)


def run(
    nodes: Sequence[TraceNode],
    arrivals: Sequence[Arrival],
    name: PolicyName,
    *,
    trace: Sequence[TracePod],
    seed: int | None,
    spreads_cpu_pods: bool = False,
) -> Run:
    """Ties go to the first node, in an order that `seed` shuffles. Only FGD sees the `trace`."""
    order = list(nodes) if seed is None else random.Random(seed).sample(nodes, len(nodes))
    state = ClusterState(Settings(), Clock())
    ledger, learner = state.ledger, state.learner
    for position, node in enumerate(order):
        cards = tuple(
            Card(f"{position}.{index}", index, node.model, CARD_MILLI)
            for index in range(node.cards)
        )
        ledger.put_host(
            Host(f"{position:07d}", cards, node.cpu_milli, node.memory_mib, pods=len(arrivals))
        )
    policies: dict[str, Policy] = {"pack": learner.pack, "best-fit": BestFit(), "spread": Spread()}
    policy = policies.get(name) or Fgd(trace, ledger.table.models)
    state.engine, result = Engine(ledger, policy), Run()
    leaving: list[tuple[float, int]] = []
    allocated_milli = 0
    for now, arrival in enumerate(arrivals):
        while leaving and leaving[0][0] <= now:
            _, earlier = heapq.heappop(leaving)
            ledger.release(str(earlier))
            allocated_milli -= arrivals[earlier].pod.gpu_milli
            if isinstance(policy, Pack) and (arrivals[earlier].pod.cards or not spreads_cpu_pods):
                policy.demand.left += 1
        pod, table = arrival.pod, ledger.table
        needs = _needs(pod.cpu_milli, pod.memory_mib, pod.cards, pod.card_milli, pod.models)
        roomy = table.with_room_for(needs)
        if spreads_cpu_pods and not pod.cards:
            allocation, indexes = _least_allocated(table, needs, roomy), []
        else:
            if isinstance(policy, Pack):
                policy.demand.observe(needs)
                learner.learn_now()
            placement = best_placement(state, needs, (), roomy)
            allocation = placement.allocation if placement else None
            indexes = (
                [share.index for shares in placement.grant.containers.values() for share in shares]
                if placement
                else []
            )
        if allocation:
            ledger.put(str(now), allocation)
            allocated_milli += pod.gpu_milli
            heapq.heappush(leaving, (arrival.leaves_at, now))
        result.allocated_milli.append(allocated_milli)
        result.nodes.append(order[int(allocation.node)].name if allocation else "")
        result.cards.append(tuple(indexes))
    return result


@lru_cache(maxsize=4096)
def _needs(
    cpu_milli: int, memory_mib: int, cards: int, card_milli: int, models: tuple[str, ...]
) -> PodNeeds:
    asks = (Ask("main", cards, memory_mib=card_milli % CARD_MILLI),) if cards else ()
    return PodNeeds(
        Request(asks, (frozenset({"main"}),), CardChoice(models)), cpu_milli, memory_mib
    )


def _least_allocated(table: Table, needs: PodNeeds, roomy: Bools) -> Allocation | None:
    """kube-scheduler's default scores: the most CPU and memory left, and the two in balance."""
    if not roomy.any():
        return None
    sizes = np.array([(kind.cpu_milli, kind.memory_mib) for kind in table.kinds]).T[
        :, table.kind_id
    ]
    left = np.array(
        [table.free_cpu_milli - needs.cpu_milli, table.free_host_mib - needs.memory_mib]
    ) / np.maximum(1, sizes)
    scores = np.floor(100 * left.mean(axis=0)) + np.floor(100 * (1 - abs(left[0] - left[1]) / 2))
    best = np.where(roomy, scores - table.name_ranks / len(roomy), -np.inf).argmax()
    return needs.on(table.names[best])
