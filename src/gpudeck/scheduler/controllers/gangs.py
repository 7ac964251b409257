"""Holds back the members of each gang until all of it fits, and then starts it."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpudeck.cluster.convert import checked_needs
from gpudeck.cluster.gangs import Gang
from gpudeck.cluster.node_filters import KubeFilters
from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.gang_plans import GangRequest, WaitingMember, plan_gang
from gpudeck.decisions.gang_requests import (
    BEING_EVICTED,
    MAKING_ROOM,
    MEMBER_REFUSED,
    STARTING,
    barred_nodes,
    is_turned_away,
    may_yet_pass,
    request_of,
    waiting_member,
    why_incomplete,
    why_unplanned,
)
from gpudeck.decisions.placing import Candidates
from gpudeck.decisions.preemption.gangs import chosen_victims
from gpudeck.fairshare.order import turn_of
from gpudeck.kube.client import Client
from gpudeck.kube.errors import KubeError
from gpudeck.kube.events import record_event
from gpudeck.kube.isolation import isolated
from gpudeck.kube.leases import Term
from gpudeck.kube.objects import Pod
from gpudeck.model.errors import InputError
from gpudeck.model.gangs import GangName
from gpudeck.model.reasons import Reason, ReasonCode
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.reservations import GangReservation
from gpudeck.scheduler import metrics
from gpudeck.scheduler.actions.bind import Binder
from gpudeck.scheduler.actions.evict import Evictor
from gpudeck.scheduler.actions.start_gang import GangStart, reserve
from gpudeck.scheduler.controllers.gang_preemption import GangPreemption, find_preemption
from gpudeck.scheduler.controllers.gang_rollback import roll_back
from gpudeck.serving.loops import Pacer

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.05
# No event shows that another team's claim has lapsed, or that it has begun to borrow.
_REPLAN_SECONDS = 5.0
_LONGEST_BACKOFF_SECONDS = 60.0
# Of the time that a search took, so that a gang which never fits takes little from other pods.
_REST_FACTOR = 5


class _Answer(NamedTuple):
    """What filter learnt of a member, and what it said."""

    needs: PodNeeds
    barred: frozenset[str]
    reason: Reason


@dataclass
class _Waiting:
    reason: Reason = STARTING
    unplaced: GangRequest | None = None
    """Set while room is all that it lacks."""
    outlook: Hashable = None
    """When it was last planned. The same outlook would give the same plan."""
    plans_after_s: float = -math.inf
    preempts_after_s: float = -math.inf
    failures: int = 0
    half_bound_since_s: float = math.inf
    start: GangStart | None = None
    preemption: GangPreemption | None = None
    is_busy: bool = False


class GangController:
    def __init__(
        self,
        state: ClusterState,
        client: Client,
        term: Term,
        binder: Binder,
        evictor: Evictor,
        requeue: Callable[[str], None],
    ) -> None:
        self._state = state
        self._client = client
        self._term = term
        self._binder = binder
        self._evictor = evictor
        self._requeue = requeue
        self._filters = KubeFilters(state)
        self._waiting: dict[GangName, _Waiting] = {}
        self._answers: dict[str, _Answer] = {}
        self._due = asyncio.Event()
        self._jobs: asyncio.Queue[Coroutine[Any, Any, None]] = asyncio.Queue()
        state.changed.subscribe(self._on_change)
        state.stopped_waiting.subscribe(self._forget)
        self._reserve_for_half_bound()

    def filter(self, pod: Pod, needs: PodNeeds, candidates: Candidates) -> str | Reason | None:
        """The member's node, or why it waits. None for a pod that is placed by itself."""
        state, uid = self._state, pod.metadata.uid
        if (gang := state.gangs.named_by(pod)) is None:
            return None
        waiting, before = self._waiting.get(gang.name, _Waiting()), self._answers.pop(uid, None)
        if (start := self._start_of(uid)) and (node := start.node_for(uid, candidates)):
            return node
        if not (waiting.is_busy or self._is_held(gang)):
            return None
        reason = why_incomplete(gang, state.gangs.progress(gang)) or waiting.reason
        barred = barred_nodes(state, pod, needs, candidates)
        self._answers[uid] = _Answer(needs, barred, reason)
        if before is None or before.barred != barred:
            state.gangs.changed.add(gang.name)
            self._due.set()
        return reason

    def bind(self, uid: str, node: str) -> Awaitable[None] | None:
        """None unless the pod is being started with its gang."""
        start = self._start_of(uid)
        return start.bind(uid, node) if start else None

    def unplaced(self) -> Iterator[tuple[GangName, GangRequest]]:
        """The gangs that lack nothing but room."""
        return ((name, each.unplaced) for name, each in self._waiting.items() if each.unplaced)

    def barred_nodes(self, uid: str) -> frozenset[str]:
        """Those that kube-scheduler is known to refuse a member, however much room they have."""
        return self._answers[uid].barred if uid in self._answers else frozenset()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                pacer = Pacer()
                for name in self._in_turn():
                    with isolated(f"placing the gang {name}"):
                        await self._reconcile(name, self._waiting[name])
                    while not self._jobs.empty():
                        tasks.create_task(self._jobs.get_nowait())
                    await pacer.pause_if_due()
                await asyncio.sleep(_PAUSE_SECONDS)
                await self._due.wait()
                self._due.clear()

    def _on_change(self) -> None:
        if self._waiting or self._state.gangs.changed:
            self._due.set()

    def _forget(self, uid: str) -> None:
        self._answers.pop(uid, None)

    def _start_of(self, uid: str) -> GangStart | None:
        waiting = (gang := self._state.gangs.of(uid)) and self._waiting.get(gang.name)
        return waiting.start if waiting and waiting.start and uid in waiting.start else None

    def _is_held(self, gang: Gang) -> bool:
        return self._state.gangs.progress(gang).holds_back or self._is_being_evicted(gang)

    def _is_being_evicted(self, gang: Gang) -> bool:
        """The first replacements would otherwise join members that are about to go."""
        return not gang.bound.keys().isdisjoint(chosen_victims(self._state))

    def _in_turn(self) -> list[GangName]:
        """As pods are taken: by their teams' claims, and then by priority and age."""
        state = self._state
        while state.gangs.changed:
            self._waiting.setdefault(state.gangs.changed.pop(), _Waiting()).outlook = None
        return sorted(self._waiting, key=self._turn)

    def _turn(self, name: GangName) -> tuple[tuple[bool, float], int, str]:
        state = self._state
        with isolated(f"finding the turn of the gang {name}"):
            if (gang := state.gangs.by_name.get(name)) and gang.waiting:
                # A launcher borrows nothing, so it says nothing of the gang's claim.
                answers = filter(None, map(self._answers.get, gang.waiting))
                needs = next((each.needs for each in answers if each.needs.request.asks), None)
                claim = turn_of(state, needs) if needs else (False, 0.0)
                pod = state.pods.unbound[next(iter(gang.waiting))]
                return claim, -pod.spec.priority, pod.metadata.creation_timestamp or ""
        return (False, 0.0), 0, ""

    async def _reconcile(self, name: GangName, waiting: _Waiting) -> None:
        state, now_s = self._state, self._state.clock.monotonic_s()
        gang = state.gangs.by_name.get(name) or Gang(name)
        progress = state.gangs.progress(gang)
        since_s = min(waiting.half_bound_since_s, now_s) if progress.half_bound else math.inf
        waiting.half_bound_since_s = since_s
        is_overdue = now_s - since_s >= state.settings.gang_timeout_seconds
        if waiting.start:
            waiting.start.review(gang)
        if waiting.start and is_overdue:
            waiting.start.abandon("it has been half bound for too long")
        if waiting.is_busy:
            return None
        if not (gang.waiting and self._is_held(gang)):
            return self._release(gang, waiting)
        if is_overdue:
            return self._run(waiting, self._roll_back(gang, waiting))
        if now_s < waiting.plans_after_s:
            return None
        # Until the watch shows what became of a Binding, the gang's progress is not known.
        if not gang.waiting.keys().isdisjoint(state.holds):
            return None
        if waiting.preemption and waiting.preemption.is_under_way:
            return None
        if waiting.outlook != (outlook := self._outlook()) or waiting.preemption:
            waiting.outlook = outlook
            waiting.reason = await self._advance(gang, waiting)
            for uid in gang.waiting.keys() & self._answers.keys() if not waiting.start else ():
                if self._answers[uid].reason != waiting.reason:
                    self._answers[uid] = self._answers[uid]._replace(reason=waiting.reason)
                    self._requeue(uid)
        return None

    def _outlook(self) -> Hashable:
        state, ledger = self._state, self._state.ledger
        period = state.clock.monotonic_s() // _REPLAN_SECONDS
        return ledger.openings, ledger.releases, state.nodes.version, period

    async def _advance(self, gang: Gang, waiting: _Waiting) -> Reason:
        """Starts the gang, or makes room for it, or says why it waits."""
        state = self._state
        request = await self._request(gang)
        began_s, progress = state.clock.monotonic_s(), state.gangs.progress(gang)
        obstacle = self._obstacle(gang, request)
        plan = None if obstacle else plan_gang(state, request)
        if waiting.preemption:
            waiting.preemption.end()
        waiting.preemption = waiting.unplaced = None
        if plan and plan.is_whole:
            self._unreserve(gang)
            waiting.start = GangStart(
                state, self._client, self._binder, request, plan.placements, progress.half_bound
            )
            self._run(waiting, self._start(gang, waiting, waiting.start))
            return STARTING
        waiting.plans_after_s = self._rested_s(began_s)
        if not progress.half_bound:
            self._unreserve(gang)
        if plan is None:
            return obstacle or STARTING
        reason = why_unplanned(plan)
        if reason.code == ReasonCode.ROOM_FOR_ANOTHER_TEAM:
            return reason
        if began_s >= waiting.preempts_after_s:
            waiting.preemption = await find_preemption(state, request, self._requeue)
            waiting.preempts_after_s = self._rested_s(began_s)
        if waiting.preemption:
            self._run(waiting, self._evict(waiting, waiting.preemption))
            return MAKING_ROOM
        waiting.unplaced = request
        return reason

    def _obstacle(self, gang: Gang, request: GangRequest) -> Reason | None:
        """What keeps it from being planned."""
        state = self._state
        if self._is_being_evicted(gang):
            return BEING_EVICTED
        if reason := why_incomplete(gang, state.gangs.progress(gang)):
            return reason
        if not request.needed.members:
            return STARTING
        if request.has_enough_members:
            return None
        pods = (state.pods.unbound[uid] for uid in gang.waiting)
        return MEMBER_REFUSED if any(map(is_turned_away, pods)) else STARTING

    async def _request(self, gang: Gang) -> GangRequest:
        members, pacer = [], Pacer()
        if not why_incomplete(gang, progress := self._state.gangs.progress(gang)):
            for member in self._members(gang, trusts_all=bool(progress.half_bound)):
                members.append(member)
                await pacer.pause_if_due()
        return request_of(self._state, gang, members)

    def _members(self, gang: Gang, *, trusts_all: bool) -> Iterator[WaitingMember]:
        """Only those that kube-scheduler is known to pass, once they have room."""
        state = self._state
        for uid in [*gang.waiting]:
            if (pod := state.pods.unbound.get(uid)) is None or uid not in gang.waiting:
                continue
            answer = self._answers.get(uid)
            if trusts_all or (may_yet_pass(state, gang, pod) if is_turned_away(pod) else answer):
                with suppress(InputError):
                    needs = answer.needs if answer else checked_needs(pod, state.settings)
                    barred = answer.barred if answer else frozenset()
                    yield waiting_member(state, self._filters, pod, needs, barred)

    def _reserve_for_half_bound(self) -> None:
        """A new leader does this before it serves, or other pods would take the room."""
        state = self._state
        for gang in state.gangs.by_name.values():
            with isolated(f"reserving for the gang {gang.name}"):
                if state.gangs.progress(gang).half_bound:
                    request = request_of(state, gang, self._members(gang, trusts_all=True))
                    for uid, placement in plan_gang(state, request).placements.items():
                        reserve(state, uid, placement)

    def _release(self, gang: Gang, waiting: _Waiting) -> None:
        del self._waiting[gang.name]
        self._unreserve(gang)
        if waiting.preemption:
            waiting.preemption.end()
        for uid in gang.waiting.keys() & self._answers.keys():
            del self._answers[uid]
            self._requeue(uid)

    def _unreserve(self, gang: Gang) -> None:
        """Also for members that have left the gang, by being deleted or relabelled."""
        state = self._state
        for each in state.reservations.of_kind(GangReservation):
            if state.gangs.of(each.pod) in (gang, None):
                state.reservations.drop(each)
                state.changed.emit()

    def _rested_s(self, began_s: float) -> float:
        return began_s + (1 + _REST_FACTOR) * (self._state.clock.monotonic_s() - began_s)

    def _back_off(self, waiting: _Waiting) -> None:
        backoff_s = min(_LONGEST_BACKOFF_SECONDS, 2.0 ** min(waiting.failures, 10))
        waiting.plans_after_s = self._state.clock.monotonic_s() + backoff_s
        waiting.failures += 1

    def _run(self, waiting: _Waiting, job: Coroutine[Any, Any, None]) -> None:
        """Beside the loop, which leaves the gang alone meanwhile."""

        async def run() -> None:
            with isolated("working on a gang"):
                await job
            waiting.is_busy, waiting.start, waiting.outlook = False, None, None
            self._state.changed.emit()

        waiting.is_busy = True
        self._jobs.put_nowait(run())

    async def _start(self, gang: Gang, waiting: _Waiting, start: GangStart) -> None:
        is_whole = await start.run()
        waiting.start = None
        metrics.GANG_STARTS.labels("bound" if is_whole else "failed").inc()
        if is_whole:
            log.info("started the gang %s", gang.name)
            return
        if start.has_sent or start.attempt in gang.bound_attempts:
            waiting.plans_after_s = self._state.clock.monotonic_s() + 1
        else:
            self._unreserve(gang)
            self._back_off(waiting)
        message = f"The pod waits, since {start.failure}"
        await record_event(
            self._client, "Pod", start.first.metadata, "GangNotStarted", message, warning=True
        )

    async def _evict(self, waiting: _Waiting, preemption: GangPreemption) -> None:
        if not await self._evictor.carry_out(preemption.plan):
            preemption.end()
            waiting.preempts_after_s = self._state.clock.monotonic_s() + _REPLAN_SECONDS

    async def _roll_back(self, gang: Gang, waiting: _Waiting) -> None:
        try:
            if await roll_back(self._state, self._client, self._term, gang):
                self._unreserve(gang)
                self._back_off(waiting)
        except KubeError as error:
            log.warning("cannot roll back the gang %s: %s", gang.name, error)
        # The watch gets a moment to show the result.
        await asyncio.sleep(1)
