"""Preemption by card. kube-scheduler never preempts on a node that only an extender refused."""

import asyncio
from collections.abc import Callable, Hashable, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial

from gpudeck.cluster.convert import checked_needs
from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.preemption.gangs import breaks_a_gang
from gpudeck.decisions.preemption.rules import (
    Attempt,
    attempts,
    may_preempt,
    outranks_anyone,
    promised,
)
from gpudeck.decisions.preemption.victim_sets import awaited, corrected, first_to_succeed
from gpudeck.fairshare.borrowers import Borrowers, within_guarantee
from gpudeck.kube.fit_errors import lacks_only_host_room
from gpudeck.kube.isolation import isolated
from gpudeck.kube.objects import Pod
from gpudeck.kube.selectors import node_rules, unchecked
from gpudeck.model.errors import InputError
from gpudeck.placement.effort import UNITS_PER_PREEMPTION, Effort
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.reservations import (
    DefragReservation,
    GangReservation,
    GatheredReservation,
    NewNodeReservation,
    PreemptorReservation,
    Reservation,
)
from gpudeck.placement.victims import VictimSearch, VictimSet
from gpudeck.scheduler import metrics
from gpudeck.scheduler.actions.evict import (
    Evictor,
    PreemptionPlan,
    displace,
    gone_by_s,
)
from gpudeck.scheduler.extender.protocol import PreemptionArgs
from gpudeck.serving.loops import Pacer

# kube-scheduler's own candidates, if it has any, follow a refusal within this time.
_GATHER_SECONDS = 0.25
_RETRY_SECONDS = 5.0
_RETRY_PERIOD_SECONDS = 0.5
_NODES_BETWEEN_PAUSES = 50
# Never equals a real outlook, so the pod is retried without waiting for that to change.
_RETRY_ANYWAY = -1


@dataclass
class _PreemptionRequest:
    pod: Pod
    needs: PodNeeds
    made_s: float
    nodes: Set[str] = frozenset()
    """Those that suit the pod in all but their cards."""

    @property
    def shape(self) -> Hashable:
        spec = self.pod.spec
        rules = node_rules(spec), *unchecked(spec), lacks_only_host_room(self.pod.why_unscheduled)
        return self.needs, self.nodes, spec.priority, spec.preemption_policy, rules


class Preemptor:
    def __init__(
        self, state: ClusterState, evictor: Evictor, requeue: Callable[[str], None]
    ) -> None:
        self._requeue = requeue
        self._state = state
        self._evictor = evictor
        self._requests: dict[str, _PreemptionRequest] = {}
        self._blocked: dict[str, tuple[_PreemptionRequest, Hashable]] = {}
        """Pods for which no victims were found, each with its `_outlook` at that time."""
        self._deciding = asyncio.Lock()
        self._plans: asyncio.Queue[tuple[_PreemptionRequest, PreemptionPlan]] = asyncio.Queue()
        self._limit_changes = -1
        state.stopped_waiting.subscribe(self.forget)
        state.refused.subscribe(self._consider_short_of_host_room)

    def consider(self, pod: Pod, needs: PodNeeds, nodes: frozenset[str]) -> None:
        """For a pod that filter has just refused."""
        state = self._state
        if self._should_preempt(pod) and (
            outranks_anyone(state, pod) or within_guarantee(state, needs)
        ):
            self._requests[pod.metadata.uid] = _PreemptionRequest(pod, needs, self._now_s(), nodes)

    def forget(self, uid: str) -> None:
        self._requests.pop(uid, None)
        self._blocked.pop(uid, None)

    async def correct(self, theirs: PreemptionArgs, needs: PodNeeds) -> dict[str, list[str]]:
        """The nodes on which kube-scheduler may evict, each with its victims."""
        if not needs.request.asks:
            return self._without_gangs(theirs)
        async with self._deciding:
            if not self._should_preempt(theirs.pod, is_kubernetes_own=True):
                return {}
            fresh = _PreemptionRequest(theirs.pod, needs, self._now_s())
            request = self._requests.pop(theirs.pod.metadata.uid, fresh)
            return await self._decide(request, theirs)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._carry_out_plans())
            tasks.create_task(self._retry_blocked())
            while True:
                await asyncio.sleep(_GATHER_SECONDS / 2)
                await self._serve_requests()

    def _without_gangs(self, theirs: PreemptionArgs) -> dict[str, list[str]]:
        """A pod that wants no card preempts as it does in Kubernetes, but breaks no gang."""
        state = self._state
        picked = {} if state.gangs.holds_back(theirs.pod) else theirs.picked(within_budgets=False)
        return {node: uids for node, uids in picked.items() if not breaks_a_gang(state, uids)}

    def _now_s(self) -> float:
        return self._state.clock.monotonic_s()

    def _consider_short_of_host_room(self, pod: Pod) -> None:
        state, uid = self._state, pod.metadata.uid
        if (
            state.teams.of(pod.metadata.namespace)
            and may_preempt(state, pod)
            and not (uid in self._requests or uid in state.holds or self._made_room(uid))
            and not state.gangs.holds_back(pod)
            and lacks_only_host_room(pod.why_unscheduled)
        ):
            with suppress(InputError):
                needs = checked_needs(pod, state.settings)
                if needs.request.asks and within_guarantee(state, needs):
                    self._requests[uid] = _PreemptionRequest(pod, needs, self._now_s())

    def _outlook(self, needs: PodNeeds, borrowers: Callable[[], Borrowers]) -> Hashable:
        """It changes when victims might be found where none were."""
        state = self._state
        may_reclaim = within_guarantee(state, needs)
        return state.disruption_budgets.generation, may_reclaim and (
            state.limit_changes,
            borrowers().names,
        )

    async def _retry_blocked(self) -> None:
        state, pacer = self._state, Pacer()
        while True:
            if self._limit_changes != state.limit_changes:
                self._limit_changes = state.limit_changes
                for pod in list(state.pods.unbound.values()) if state.teams.by_name else ():
                    await pacer.pause_if_due()
                    with isolated(f"making room for {pod.full_name}"):
                        self._consider_short_of_host_room(pod)
            outlook = cache(partial(self._outlook, borrowers=cache(partial(Borrowers, state))))
            with isolated("retrying preemptions"):
                for uid, (request, earlier) in list(self._blocked.items()):
                    if self._now_s() - request.made_s > _RETRY_SECONDS and earlier != outlook(
                        request.needs
                    ):
                        del self._blocked[uid]
                        self._requeue(uid)
            await asyncio.sleep(_RETRY_PERIOD_SECONDS)

    def _should_preempt(self, pod: Pod, *, is_kubernetes_own: bool = False) -> bool:
        """Not while it still waits for earlier victims to go, or for the rest of its gang."""
        reservations = self._state.reservations
        if self._state.gangs.holds_back(pod):
            return False
        if own := self._made_room(pod.metadata.uid):
            if isinstance(own, DefragReservation) or not reservations.is_ready(own):
                return False
            reservations.drop(own)
        return is_kubernetes_own or may_preempt(self._state, pod)

    def _made_room(self, uid: str) -> Reservation | None:
        """Gathered room or a new node may never come, so neither is a reason not to preempt."""
        own = self._state.reservations.find(uid)
        return None if isinstance(own, GatheredReservation | NewNodeReservation) else own

    async def _serve_requests(self) -> None:
        now_s = self._now_s()
        failed_shapes: dict[Hashable, Hashable] = {}
        pacer = Pacer()
        for request in sorted(self._requests.values(), key=lambda each: -each.pod.spec.priority):
            await pacer.pause_if_due()
            async with self._deciding:
                uid = request.pod.metadata.uid
                if (
                    self._requests.get(uid) is not request
                    or now_s - request.made_s < _GATHER_SECONDS
                ):
                    continue
                del self._requests[uid]
                request.pod = self._state.pods.newest(request.pod)
                # The replicas of one workload would each search the whole cluster in vain.
                if request.shape in failed_shapes:
                    self._blocked[uid] = request, failed_shapes[request.shape]
                    continue
                with isolated(f"making room for {request.pod.full_name}"):
                    await self._decide(request, None)
                if uid in self._blocked:
                    failed_shapes[request.shape] = self._blocked[uid][1]

    async def _decide(
        self, request: _PreemptionRequest, theirs: PreemptionArgs | None
    ) -> dict[str, list[str]]:
        state, uid = self._state, request.pod.metadata.uid
        borrowers = cache(partial(Borrowers, state))
        # Another preemptor may yet give up its part of a budget, which no watch would show. And a
        # borrower that is being bound can be evicted in a moment.
        is_unsettled = (
            promised(state)
            or state.reservations.of_kind(GangReservation)
            or (within_guarantee(state, request.needs) and borrowers().is_unsettled)
        )
        outlook = _RETRY_ANYWAY if is_unsettled else self._outlook(request.needs, borrowers)
        for attempt in attempts(state, request.pod, request.needs, request.nodes):
            best, is_own = await self._cheapest(attempt, None if attempt.is_reclaim else theirs)
            if best:
                break
        if state.holds.is_settling(uid) or uid in state.holds:
            return {}
        if not (theirs or uid in state.pods.unbound):
            # It is gone, or else the watch has yet to show it.
            self._blocked[uid] = request, _RETRY_ANYWAY
            return {}
        if best is None:
            self._blocked[uid] = request, outlook
            return {}
        evicted = best.pods
        known = [state.pods.occupants[each] for each in evicted if each in state.pods.occupants]
        self._reserve(request, attempt, best, known)
        metrics.PREEMPTIONS.inc()
        team = state.teams.of(request.needs.namespace) if attempt.is_reclaim else None
        indexes = sorted({each.index for each in best.placement.grant.shares})
        plan = PreemptionPlan(
            request.pod,
            f"card {', '.join(map(str, indexes))} of {best.placement.node}",
            known if is_own else [],
            attempt.breaks_budgets,
            team.name if team else "",
        )
        self._plans.put_nowait((request, plan))
        return {} if is_own or not evicted else {best.placement.node: evicted}

    async def _cheapest(
        self, attempt: Attempt, theirs: PreemptionArgs | None
    ) -> tuple[VictimSet | None, bool]:
        """Also says whether gpudeck found it, as against adding to kube-scheduler's victims."""
        state, effort, pacer = self._state, Effort(UNITS_PER_PREEMPTION), Pacer()
        search = VictimSearch(state.ledger, attempt.needs, attempt.rules, effort)
        nodes = sorted(attempt.nodes)
        for start in range(0, len(nodes), _NODES_BETWEEN_PAUSES):
            search.consider(nodes[start : start + _NODES_BETWEEN_PAUSES])
            await pacer.pause_if_due()
        own = first_to_succeed(state, attempt, search)
        picked = theirs.picked(within_budgets=not attempt.breaks_budgets) if theirs else {}
        others = (corrected(state, attempt, *each, effort) for each in picked.items())
        best = min(filter(None, (own, *others)), key=lambda each: each.cost, default=None)
        return best, best is own

    def _reserve(
        self,
        request: _PreemptionRequest,
        attempt: Attempt,
        victim_set: VictimSet,
        victims: list[Pod],
    ) -> None:
        state = self._state
        displace(state, victim_set.victims, self._requeue)
        state.reservations.add(
            PreemptorReservation(
                allocation=victim_set.placement.allocation,
                pod=request.pod.metadata.uid,
                expires_s=gone_by_s(state, victims),
                awaited=awaited(state, attempt, victim_set),
                priority=request.pod.spec.priority,
                is_reclaim=attempt.is_reclaim,
            )
        )

    async def _carry_out_plans(self) -> None:
        while True:
            request, plan = await self._plans.get()
            with isolated(f"evicting pods for {request.pod.full_name}"):
                if not await self._evictor.carry_out(plan):
                    request.made_s = self._now_s()
                    self._blocked[request.pod.metadata.uid] = request, _RETRY_ANYWAY
