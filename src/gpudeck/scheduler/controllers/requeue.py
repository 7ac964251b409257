"""Requeues waiting pods when the ledger has room for them, and no more of them than fit.

kube-scheduler retries a pod when it sees another leave. If it sees that before we do, we refuse
the pod again, and it would then sleep for five minutes.
"""

import asyncio
import heapq
import logging
from collections import defaultdict
from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain

from gpudeck.cluster.contenders import Shape
from gpudeck.cluster.convert import needs_of
from gpudeck.cluster.state import ClusterState
from gpudeck.fairshare.accounts import capped
from gpudeck.fairshare.order import place_waiting, turn_of
from gpudeck.kube.client import Client
from gpudeck.kube.errors import KubeError
from gpudeck.kube.isolation import isolated
from gpudeck.kube.objects import Node, Pod
from gpudeck.kube.selectors import node_rules, obstacle
from gpudeck.model.errors import InputError
from gpudeck.model.reasons import Reason
from gpudeck.placement.effort import UNITS_PER_POD, Effort
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.reasons import Refusal
from gpudeck.placement.refusals import Unschedulable
from gpudeck.placement.transaction import Transaction
from gpudeck.scheduler.actions.touch import AT_ONCE, touch
from gpudeck.serving.loops import Pacer

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.2
# A requeued pod counts as having its room for this long, since kube-scheduler may reject it itself.
_REQUEUED_SECONDS = 2.0
# Borrowers leave it that room for this long, since it may be far down kube-scheduler's queue.
_CLAIM_SECONDS = 10.0
# A changed node is looked at twice, since we may see the change before kube-scheduler does.
_SECOND_OFFER_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class _Waiter:
    pod: Pod
    shape: Shape
    reasons: Set[Reason]
    """Empty if kube-scheduler has only refused it itself."""


class Requeuer:
    def __init__(self, state: ClusterState, client: Client) -> None:
        self._state = state
        self._client = client
        self._waiters: dict[str, _Waiter] = {}
        self._by_shape: dict[Shape, dict[str, _Waiter]] = {}
        self._requeued: dict[str, tuple[_Waiter, float]] = {}
        """Those that have not come back to filter yet, each with the time that it was requeued."""
        self._openings = state.ledger.openings
        self._changes = state.ledger.host_changes, state.limit_changes
        self._due = asyncio.Event()
        self._due_again: list[Node] = []
        self._forced: set[str] = set()
        state.nodes.changed.clear()
        state.changed.subscribe(self._on_change)
        state.stopped_waiting.subscribe(self.forget)

    def add(self, pod: Pod, needs: PodNeeds, refused: Unschedulable) -> None:
        self._put(_Waiter(pod, Shape(needs, refused.nodes), refused.refusal.counts.keys()))
        if refused.is_cut_short or refused.is_yielding:
            # The search goes on in this loop, where it delays no other pod.
            self._due.set()

    def forget(self, uid: str) -> None:
        self._requeued.pop(uid, None)
        self._state.contenders.remove(uid)
        if waiter := self._waiters.pop(uid, None):
            del (alike := self._by_shape[waiter.shape])[uid]
            if not alike:
                del self._by_shape[waiter.shape]

    def requeue(self, uid: str) -> None:
        """Has kube-scheduler try the pod again, whether or not it fits."""
        self._forced.add(uid)
        self._due.set()

    def _on_change(self) -> None:
        if self._state.ledger.openings != self._openings or self._state.nodes.changed:
            self._due.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as touches:
            while True:
                await self._due.wait()
                self._due.clear()
                with isolated("requeueing pods"):
                    for pod in await self._choose():
                        touches.create_task(self._touch(pod))
                await asyncio.sleep(_PAUSE_SECONDS)

    async def _choose(self) -> list[Pod]:
        self._openings, pacer = self._state.ledger.openings, Pacer()
        await self._offer_changed_nodes(pacer)
        with_room = self._as_many_as_fit(await self._shapes_that_fit(pacer))
        for waiter in with_room:
            self.forget(uid := waiter.pod.metadata.uid)
            self._requeued[uid] = waiter, (now_s := self._state.clock.monotonic_s())
            if waiter.reasons:
                self._state.contenders.put(uid, waiter.shape, lapses_s=now_s + _CLAIM_SECONDS)
        unbound = self._state.pods.unbound
        forced = [self._forced.pop() for _ in range(min(AT_ONCE, len(self._forced)))]
        others = [] if with_room else [each.pod for each in await self._with_stale_reasons(pacer)]
        others += [unbound[uid] for uid in forced if uid in unbound]
        for pod in others:
            self.forget(pod.metadata.uid)
        if others or self._requeued or self._forced:
            self._due.set()
        return [*(each.pod for each in with_room), *others]

    def _put(self, waiter: _Waiter) -> None:
        self.forget(uid := waiter.pod.metadata.uid)
        self._waiters[uid] = self._by_shape.setdefault(waiter.shape, {})[uid] = waiter
        if waiter.reasons:
            self._state.contenders.put(uid, waiter.shape)

    async def _offer_changed_nodes(self, pacer: Pacer) -> None:
        """Before 1.32, kube-scheduler ignores a node's change for pods whose resources it lacks.

        That covers pods that it turned away itself, and so never brought to the extender.
        """
        state = self._state
        fresh = list(state.nodes.changed.values())
        state.nodes.changed.clear()
        if fresh:
            asyncio.get_running_loop().call_later(_SECOND_OFFER_SECONDS, self._offer_again, fresh)
        changed = [
            node
            for node in fresh + self._due_again
            if (host := state.ledger.hosts.get(node.metadata.name)) and host.cards
        ]
        self._due_again = []
        if not changed:
            return
        eligible_for: dict[bytes, frozenset[str]] = {}
        joined = cache(lambda old, new: old if new <= old else old | new)
        pods = {uid: pod for uid, pod in state.pods.unbound.items() if pod.why_unscheduled}
        for uid, pod in (pods | {uid: each.pod for uid, each in self._waiters.items()}).items():
            await pacer.pause_if_due()
            if (key := node_rules(pod.spec)) not in eligible_for:
                eligible_for[key] = await _eligible_nodes(pod, changed, pacer)
            eligible = eligible_for[key]
            if waiter := self._waiters.get(uid):
                if (nodes := joined(waiter.shape.nodes, eligible)) != waiter.shape.nodes:
                    self._put(replace(waiter, shape=waiter.shape._replace(nodes=nodes)))
            elif (
                eligible
                and uid in state.pods.unbound
                and not (uid in state.holds or uid in self._requeued)
            ):
                with isolated(f"offering nodes to {pod.full_name}"), suppress(InputError):
                    if (needs := needs_of(pod, state.settings)).request.asks:
                        self._put(_Waiter(pod, Shape(needs, eligible), frozenset()))

    def _offer_again(self, nodes: list[Node]) -> None:
        self._due_again += nodes
        self._due.set()

    async def _shapes_that_fit(self, pacer: Pacer) -> list[Shape]:
        fitting = []
        for shape in list(self._by_shape):
            await pacer.pause_if_due()
            with isolated("placing a waiting pod"):
                if place_waiting(self._state, shape, effort := Effort()):
                    fitting.append(shape)
                elif effort.is_spent:
                    self._due.set()
        return fitting

    def _as_many_as_fit(self, shapes: list[Shape]) -> list[_Waiter]:
        """Each is placed on trial, after the pods that are requeued already."""
        now_s = self._state.clock.monotonic_s()
        self._requeued = {
            uid: each for uid, each in self._requeued.items() if now_s - each[1] < _REQUEUED_SECONDS
        }
        queue = [
            waiter
            for shape in shapes
            for waiter in heapq.nsmallest(
                AT_ONCE, self._by_shape.get(shape, {}).values(), key=_queue_order
            )
        ]
        if not queue:
            return []
        chosen, full, effort = list[_Waiter](), set[Shape](), Effort(2 * UNITS_PER_POD)
        earlier = [waiter for waiter, _ in self._requeued.values()]
        with Transaction(self._state.ledger) as transaction:
            for waiter in chain(earlier, self._in_turns(queue, full)):
                if waiter.shape in full:
                    continue
                if (placement := place_waiting(self._state, waiter.shape, effort)) is None:
                    full.add(waiter.shape)
                else:
                    transaction.add(placement.allocation)
                    if waiter.pod.metadata.uid not in self._requeued:
                        chosen.append(waiter)
                if len(chosen) == AT_ONCE or effort.is_spent:
                    break
        return chosen

    def _in_turns(self, waiters: list[_Waiter], full: Set[Shape]) -> Iterator[_Waiter]:
        """From the team with the best claim at that moment, its pod that is first in the queue."""
        by_team = defaultdict(list)
        for waiter in sorted(waiters, key=_queue_order)[::-1]:
            by_team[self._state.teams.of(waiter.shape.needs.namespace)].append(waiter)

        def entry(number: int) -> tuple[object, tuple[int, str], int]:
            first = queues[number][-1]
            return turn_of(self._state, first.shape.needs), _queue_order(first), number

        queues = list(by_team.values())
        heap = sorted(map(entry, range(len(queues))))
        while heap:
            queue = queues[number := heapq.heappop(heap)[-1]]
            yield queue.pop()
            while queue and queue[-1].shape in full:
                queue.pop()
            if queue:
                heapq.heappush(heap, entry(number))

    async def _with_stale_reasons(self, pacer: Pacer) -> list[_Waiter]:
        """Those whose reason is no longer true, since a node, a card or a limit has changed."""
        ledger, stale = self._state.ledger, list[_Waiter]()
        if (changes := (ledger.host_changes, self._state.limit_changes)) == self._changes:
            return []
        for shape in list(self._by_shape):
            await pacer.pause_if_due()
            with isolated("finding a waiting pod's reason"):
                true = Refusal(ledger, capped(self._state, shape.needs), shape.nodes).counts.keys()
                stale += (
                    each for each in self._by_shape.get(shape, {}).values() if each.reasons != true
                )
            if len(stale) > AT_ONCE:
                return stale[:AT_ONCE]
        self._changes = changes
        return stale

    async def _touch(self, pod: Pod) -> None:
        try:
            await touch(self._client, pod)
        except KubeError as error:
            log.warning("cannot requeue %s: %s", pod.path, error)
            await asyncio.sleep(1)
            self.requeue(pod.metadata.uid)


def _queue_order(waiter: _Waiter) -> tuple[int, str]:
    return -waiter.pod.spec.priority, waiter.pod.metadata.creation_timestamp or ""


async def _eligible_nodes(pod: Pod, nodes: list[Node], pacer: Pacer) -> frozenset[str]:
    eligible = set()
    for node in nodes:
        await pacer.pause_if_due()
        if not obstacle(pod.spec, node):
            eligible.add(node.metadata.name)
    return frozenset(eligible)
