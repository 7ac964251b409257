"""Preemption by card. kube-scheduler never preempts on a node that only an extender refused."""

import asyncio
from collections.abc import Callable, Hashable, Set
from dataclasses import dataclass

import msgspec

from gpudeck.cluster.preemption import (
    OVERDUE,
    breaking_budgets,
    corrected,
    may_preempt,
    outranks_anyone,
    promised,
    victim_rules,
)
from gpudeck.cluster.state import ClusterState
from gpudeck.kube.client import Client
from gpudeck.kube.errors import KubeError
from gpudeck.kube.events import record_event
from gpudeck.kube.isolation import isolated
from gpudeck.kube.leases import Term
from gpudeck.kube.objects import Pod
from gpudeck.placement.effort import UNITS_PER_PREEMPTION, Effort
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.reservations import DefragReservation, PreemptorReservation
from gpudeck.placement.victims import VictimRules, VictimSearch, VictimSet
from gpudeck.scheduler import metrics
from gpudeck.scheduler.controllers.victim_removal import Evictor, PreemptionPlan
from gpudeck.scheduler.protocol import PreemptionArgs
from gpudeck.serving.loops import Pacer

# kube-scheduler's own candidates, if it has any, follow a refusal within this time.
_GATHER_SECONDS = 0.25
_RETRY_SECONDS = 5.0
_NODES_BETWEEN_PAUSES = 50
_USUAL_GRACE_SECONDS = 30
# Never equals a real generation of the budgets, so the pod is retried without waiting for one.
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
        return self.needs, self.nodes, spec.priority, msgspec.json.encode(spec.affinity)


class Preemptor:
    def __init__(
        self, state: ClusterState, client: Client, term: Term, requeue: Callable[[str], None]
    ) -> None:
        self._requeue = requeue
        self._state = state
        self._client = client
        self._evictor = Evictor(state, client, term)
        self._requests: dict[str, _PreemptionRequest] = {}
        self._blocked: dict[str, tuple[_PreemptionRequest, int]] = {}
        """Pods for which no victims were found, each with the budgets' generation at that time."""
        self._deciding = asyncio.Lock()
        self._plans: asyncio.Queue[tuple[_PreemptionRequest, PreemptionPlan]] = asyncio.Queue()
        state.stopped_waiting.subscribe(self.forget)

    def consider(self, pod: Pod, needs: PodNeeds, nodes: frozenset[str]) -> None:
        """For a pod that filter has just refused."""
        if self._should_preempt(pod) and outranks_anyone(self._state, pod):
            self._requests[pod.metadata.uid] = _PreemptionRequest(pod, needs, self._now_s(), nodes)

    def forget(self, uid: str) -> None:
        self._requests.pop(uid, None)
        self._blocked.pop(uid, None)

    async def correct(self, theirs: PreemptionArgs, needs: PodNeeds) -> dict[str, list[str]]:
        """The one node on which kube-scheduler may evict, with its victims. Or else none."""
        async with self._deciding:
            if not self._should_preempt(theirs.pod, is_kubernetes_own=True):
                return {}
            fresh = _PreemptionRequest(theirs.pod, needs, self._now_s())
            request = self._requests.pop(theirs.pod.metadata.uid, fresh)
            return await self._decide(request, theirs)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._carry_out_plans())
            while True:
                await asyncio.sleep(_GATHER_SECONDS / 2)
                await self._serve_requests()

    def _now_s(self) -> float:
        return self._state.clock.monotonic_s()

    def _should_preempt(self, pod: Pod, *, is_kubernetes_own: bool = False) -> bool:
        """Not while it still waits for earlier victims to go."""
        reservations = self._state.reservations
        if own := reservations.find(pod.metadata.uid):
            if isinstance(own, DefragReservation) or not reservations.is_ready(own):
                return False
            reservations.drop(own)
        return is_kubernetes_own or may_preempt(self._state, pod)

    async def _serve_requests(self) -> None:
        state, now_s = self._state, self._now_s()
        for uid, (request, generation) in list(self._blocked.items()):
            if (
                generation != state.disruption_budgets.generation
                and now_s - request.made_s > _RETRY_SECONDS
            ):
                del self._blocked[uid]
                self._requeue(uid)
        failed_shapes: dict[Hashable, int] = {}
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
        rules = victim_rules(state, request.pod)
        # Another preemptor may yet give up its part of a budget, which no watch would show.
        generation = _RETRY_ANYWAY if promised(state) else state.disruption_budgets.generation
        best, is_own = await self._cheapest(request, rules, theirs, within_budgets=True)
        breaks_budgets = not best and state.settings.disruption_budgets == "best-effort"
        if breaks_budgets:
            rules = breaking_budgets(rules)
            best, is_own = await self._cheapest(request, rules, theirs, within_budgets=False)
        if state.holds.is_settling(uid) or uid in state.holds:
            return {}
        if not (theirs or uid in state.pods.unbound):
            # It is gone, or else the watch has yet to show it.
            self._blocked[uid] = request, _RETRY_ANYWAY
            return {}
        if best is None:
            self._blocked[uid] = request, generation
            return {}
        evicted = best.pods
        known = [state.pods.occupants[each] for each in evicted if each in state.pods.occupants]
        self._reserve(request, best, known)
        metrics.PREEMPTIONS.inc()
        plan = PreemptionPlan(request.pod, best.placement, known if is_own else [], breaks_budgets)
        self._plans.put_nowait((request, plan))
        return {} if is_own or not evicted else {best.placement.node: evicted}

    async def _cheapest(
        self,
        request: _PreemptionRequest,
        rules: VictimRules,
        theirs: PreemptionArgs | None,
        *,
        within_budgets: bool,
    ) -> tuple[VictimSet | None, bool]:
        """Also says whether gpudeck found it, as against adding to kube-scheduler's victims."""
        state, effort, pacer = self._state, Effort(UNITS_PER_PREEMPTION), Pacer()
        search = VictimSearch(state.ledger, request.needs, rules, effort)
        nodes = sorted(request.nodes)
        for start in range(0, len(nodes), _NODES_BETWEEN_PAUSES):
            search.consider(nodes[start : start + _NODES_BETWEEN_PAUSES])
            await pacer.pause_if_due()
        own = next(search.victim_sets(), None)
        picked = theirs.picked(within_budgets=within_budgets) if theirs else {}
        others = (corrected(state, request.needs, rules, *each, effort) for each in picked.items())
        best = min(filter(None, (own, *others)), key=lambda each: each.cost, default=None)
        return best, best is own

    def _reserve(
        self, request: _PreemptionRequest, victim_set: VictimSet, victims: list[Pod]
    ) -> None:
        state = self._state
        for key in victim_set.victims:
            if displaced := state.reservations.by_key.get(key):
                state.reservations.drop(displaced)
                self._requeue(displaced.pod)
        graces_s = (each.spec.termination_grace_period_seconds for each in victims)
        lasts_s = max(graces_s, default=_USUAL_GRACE_SECONDS) + OVERDUE.total_seconds()
        state.reservations.add(
            PreemptorReservation(
                allocation=victim_set.placement.allocation,
                pod=request.pod.metadata.uid,
                expires_s=self._now_s() + lasts_s,
                awaited=[each for each in victim_set.pods if each in state.ledger.allocations],
                priority=request.pod.spec.priority,
            )
        )

    async def _carry_out_plans(self) -> None:
        """One at a time, so that each finds its budgets as the one before left them."""
        while True:
            request, plan = await self._plans.get()
            with isolated(f"evicting pods for {request.pod.full_name}"):
                try:
                    await self._evictor.carry_out(plan)
                except KubeError as error:
                    state, metadata = self._state, request.pod.metadata
                    state.reservations.drop(state.reservations.find(metadata.uid))
                    request.made_s = self._now_s()
                    self._blocked[metadata.uid] = request, _RETRY_ANYWAY
                    message = f"Could not make room on {plan.room.node}: {error}"
                    await record_event(
                        self._client, "Pod", metadata, "PreemptionFailed", message, warning=True
                    )
