"""Pods that do not fit wait in a queue, with room gathered for the oldest or without."""

import heapq
import math
from collections import deque
from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass, field
from functools import partial

from gpudeck.decisions.gang_plans import GangRequest, WaitingMember
from gpudeck.decisions.gathering import Gatherer, Waiter
from gpudeck.kube.objects import Metadata, Pod
from gpudeck.model.gangs import Quorum
from gpudeck.placement.needs import PodNeeds
from gpudeck.replay.arrivals import LIFETIMES, Arrival
from gpudeck.replay.running import ReplayedCluster, needs_of

# How often, in a mean lifetime, the waiters are looked over.
_STEPS_PER_LIFETIME = 500


@dataclass
class QueuedRun:
    allocated_milli: list[int] = field(default_factory=list)
    """After each arrival."""
    started_at: dict[int, int] = field(default_factory=dict)
    """By the time of its arrival, for each pod that started."""


class Queue:
    """As kube-scheduler's: the oldest is tried first, and one that does not fit blocks nobody."""

    def __init__(
        self, cluster: ReplayedCluster, arrivals: Sequence[Arrival], reserve_after: float
    ) -> None:
        """`reserve_after` is in mean lifetimes. 0 gathers no room."""
        self._cluster, self._state = cluster, cluster.state
        self._arrivals = arrivals
        self._lifetime = len(arrivals) / LIFETIMES
        self._gatherer = Gatherer(self._state, reserve_after * self._lifetime or math.inf)
        self._every_node = frozenset(self._state.ledger.hosts)
        self._by_shape: dict[PodNeeds, deque[int]] = {}
        self._waiters: dict[Hashable, Waiter] = {}
        self._leaving: list[tuple[float, int]] = []
        self._result = QueuedRun()

    def run(self) -> QueuedRun:
        period = math.ceil(self._lifetime / _STEPS_PER_LIFETIME)
        for now, arrival in enumerate(self._arrivals):
            freed = set()
            while self._leaving and self._leaving[0][0] <= now:
                earlier = heapq.heappop(self._leaving)[1]
                freed.add(self._cluster.remove(earlier, self._arrivals[earlier].pod))
            if not now % period:
                freed |= self._gather(now)
            self._retry(freed, now)
            self._cluster.observe(arrival.pod)
            if not self._start(now, now):
                self._enqueue(now)
            self._result.allocated_milli.append(self._cluster.allocated_milli)
        return self._result

    def _enqueue(self, number: int) -> None:
        needs = needs_of(self._arrivals[number].pod)
        self._by_shape.setdefault(needs, deque()).append(number)
        if needs.request.asks:
            self._waiters[str(number)] = Waiter(0, number, partial(self._request, number, needs))

    def _request(self, number: int, needs: PodNeeds) -> GangRequest:
        pod = Pod(Metadata(uid=str(number)))
        return GangRequest([WaitingMember(pod, needs, self._every_node)], Quorum(1))

    def _gather(self, now: int) -> set[str]:
        """Returns the nodes whose room is no longer kept."""
        before = self._state.reservations.gathered
        for _ in self._gatherer.step(self._waiters, now):
            pass
        return {
            each.allocation.node for each in before if not self._state.reservations.stands(each)
        }

    def _retry(self, freed: set[str], now: int) -> None:
        """The waiters fitted nowhere before, so only these nodes can take one."""
        for room in self._state.reservations.gathered if freed else ():
            if self._start(number := int(room.pod), now, {*freed, room.allocation.node}):
                self._by_shape[room.needs].remove(number)
                freed.add(room.allocation.node)
        heads = [(alike[0], needs) for needs, alike in self._by_shape.items() if freed and alike]
        heapq.heapify(heads)
        while heads:
            number, needs = heapq.heappop(heads)
            if self._may_fit(number, freed) and self._start(number, now, freed):
                (alike := self._by_shape[needs]).popleft()
                if alike:
                    heapq.heappush(heads, (alike[0], needs))

    def _may_fit(self, number: int, nodes: Set[str]) -> bool:
        """It spares the engine most of the queue."""
        table, pod = self._state.ledger.table, self._arrivals[number].pod
        return any(
            table.free_cpu_milli[column] >= pod.cpu_milli
            and (table.free_mib[:, column] >= pod.card_milli).sum() >= pod.cards
            for column in map(table.columns.__getitem__, nodes)
        )

    def _start(self, number: int, now: int, among: Set[str] | None = None) -> bool:
        reservations, arrival = self._state.reservations, self._arrivals[number]
        with reservations.lifted(str(number), None) as own:
            placed = self._cluster.place(number, arrival.pod, among)
        if placed:
            reservations.drop(own)
            self._waiters.pop(str(number), None)
            self._result.started_at[number] = now
            # A pod's life begins when it starts, or when the cluster has first filled.
            delay = max(now, self._lifetime) - max(number, self._lifetime)
            heapq.heappush(self._leaving, (arrival.leaves_at + delay, number))
        return placed is not None
