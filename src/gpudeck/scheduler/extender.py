"""Filter, prioritize, preempt and bind.

Each decision runs from start to end with no `await`, so nothing else can change the ledger between
a check and its hold.
"""

import asyncio
import logging
import time
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from gpudeck.cluster.convert import needs_of
from gpudeck.cluster.refusals import Refusal, Refusals
from gpudeck.cluster.state import ClusterState
from gpudeck.delivery.devices import deliverable_resources
from gpudeck.delivery.variables import check_room_for_grant, expects_driver_limit, is_wired
from gpudeck.kube.client import Client
from gpudeck.kube.errors import ApiError, KubeError
from gpudeck.kube.leases import Term
from gpudeck.kube.objects import Pod
from gpudeck.kube.selectors import has_soft_preferences, tolerates
from gpudeck.model import quantities
from gpudeck.model.errors import InputError
from gpudeck.model.settings import Settings
from gpudeck.placement.effort import Effort
from gpudeck.placement.engine import Placement
from gpudeck.placement.holds import HOLD_SECONDS
from gpudeck.placement.policies import PodNeeds
from gpudeck.placement.reasons import refusals
from gpudeck.placement.reservations import Reservation
from gpudeck.scheduler import metrics
from gpudeck.scheduler.binding import Binder
from gpudeck.scheduler.controllers.preemption import Preemptor
from gpudeck.scheduler.controllers.requeue import Requeuer
from gpudeck.scheduler.controllers.reservations import (
    is_awaiting_predecessor,
    steered,
    tend_reservations,
)
from gpudeck.scheduler.protocol import (
    BindingArgs,
    BindingResult,
    ExtenderArgs,
    FilterResult,
    HostPriority,
    PreemptionArgs,
    PreemptionResult,
)

log = logging.getLogger(__name__)

_TOP_SCORE = 10
_SETTLING = "an earlier Binding of this pod is being settled"
_BEING_MOVED = "gpudeck defrag is moving the pod, and its predecessor has not gone yet"
_MISSED_WEBHOOK = (
    "the pod did not pass through gpudeck's webhook, so a grant could not reach its containers; "
    "create it again, in a namespace that gpudeck takes"
)


@dataclass(frozen=True, slots=True)
class _Decision:
    """What filter passed, kept for the bind that follows, which names the pod and no more."""

    pod: Pod
    needs: PodNeeds
    placement: Placement | None
    made_s: float


class Extender:
    def __init__(self, state: ClusterState, client: Client, term: Term) -> None:
        self.state = state
        self._client = client
        self._binder = Binder(state, client, term)
        self._requeuer = Requeuer(state, client)
        self._preemptor = Preemptor(state, client, term)
        self._refusals = Refusals(state.ledger)
        self._decisions: dict[str, _Decision] = {}
        state.on_change = self._requeuer.notice
        state.on_scheduled_or_gone = self._forget
        state.wake = self._requeuer.call

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._requeuer.run())
            tasks.create_task(self._preemptor.run())
            tasks.create_task(tend_reservations(self.state))
            tasks.create_task(self.state.learner.run())
            tasks.create_task(self._binder.resolve_unconfirmed())
            while True:
                await asyncio.sleep(1)
                now_s = time.monotonic()
                self._decisions = {
                    uid: each
                    for uid, each in self._decisions.items()
                    if now_s - each.made_s < HOLD_SECONDS
                }
                self.state.holds.expire(now_s=now_s)
                self.state.heartbeats.expire(now_s=now_s)
                self._requeuer.notice()

    def filter(self, args: ExtenderArgs) -> FilterResult:
        state, pod = self.state, args.pod
        uid = pod.metadata.uid
        if state.holds.is_settling(uid):
            return FilterResult(error=_SETTLING)
        state.holds.withdraw(uid)
        self._decisions.pop(uid, None)
        self._forget(uid)
        try:
            needs = self._needs(pod)
        except InputError as error:
            return _refusal(args, dict.fromkeys(args.names, str(error)))
        known, effort = self._refusals.of_shape(needs), Effort()
        with state.reservations.lifted(uid, needs.workload) as kept:
            if known and not kept and known.nodes == frozenset(args.names):
                return self._refuse(args, needs, known)
            placement, passed = self._choose(args, needs, kept, effort)
            if not passed and kept and is_awaiting_predecessor(state, kept):
                return _refusal(args, dict.fromkeys(args.names, _BEING_MOVED))
            refusal = None if passed else self._refusals.refuse(needs, args.names)
        if refusal:
            if effort.is_spent:
                self._requeuer.search_on()
            return self._refuse(args, needs, refusal)
        self._decisions[uid] = _Decision(pod, needs, placement, time.monotonic())
        return args.passing(passed)

    async def preempt(self, preemption: PreemptionArgs) -> PreemptionResult:
        try:
            needs = self._needs(preemption.pod)
        except InputError:
            return PreemptionResult.of({})
        return PreemptionResult.of(await self._preemptor.correct(preemption, needs))

    def prioritize(self, args: ExtenderArgs) -> list[HostPriority]:
        """By rank, since costs of different kinds are orders of magnitude apart."""
        try:
            needs = self._needs(args.pod)
        except InputError:
            return []
        table = self.state.ledger.table
        costs = self.state.engine.costs(needs, table.mask_of(args.names))
        fitting = np.isfinite(costs)
        distinct, ranks = np.unique(costs[fitting], return_inverse=True)
        last = max(1, distinct.size - 1)
        scores = _TOP_SCORE * (last - ranks) // last
        return list(map(HostPriority, table.names_of(fitting), scores.tolist()))

    async def bind(self, args: BindingArgs) -> BindingResult:
        decision = self._decisions.pop(args.pod_uid, None)
        name = f"{args.pod_namespace}/{args.pod_name}"
        try:
            try:
                await self._bind(
                    decision.pod if decision else await self._fetch(args), args.node, decision
                )
            except ApiError as error:
                if not error.is_conflict:
                    raise
                # Something changed the pod just now. One more look saves it a round of backoff.
                await self._bind(await self._fetch(args), args.node, None)
        except (InputError, KubeError) as error:
            log.info("did not bind %s: %s", name, error, extra={"pod": name, "node": args.node})
            metrics.BINDINGS.labels("failed").inc()
            return BindingResult(str(error))
        log.info("bound %s to %s", name, args.node, extra={"pod": name, "node": args.node})
        metrics.BINDINGS.labels("bound").inc()
        return BindingResult()

    async def _bind(self, pod: Pod, node: str, decision: _Decision | None) -> None:
        state, uid = self.state, pod.metadata.uid
        if state.holds.is_settling(uid):
            raise InputError(_SETTLING)
        pod = state.pods.newest(pod)
        needs = decision.needs if decision and decision.pod is pod else self._needs(pod)
        placement = decision.placement if decision and decision.needs == needs else None
        with state.reservations.lifted(uid, needs.workload) as kept:
            if not (
                placement
                and placement.node == node
                and uid in state.holds
                and state.ledger.is_sound(placement.allocation)
            ):
                state.holds.withdraw(uid)
                placement = self._hold_kept(pod, needs, kept, [node]) if kept else None
                placement = placement or self._hold(pod, needs, [node], Effort())
            if placement is None:
                raise InputError(refusals(state.ledger, needs.request, [node])[node])
        await self._binder.bind(pod, needs.request, placement)

    async def _fetch(self, args: BindingArgs) -> Pod:
        pod = await self._client.get(
            f"/api/v1/namespaces/{args.pod_namespace}/pods/{args.pod_name}", Pod
        )
        if pod.metadata.uid != args.pod_uid:
            raise InputError("the pod was replaced by another of the same name")
        if pod.spec.node_name:
            raise InputError(f"the pod is already bound to {pod.spec.node_name}")
        return pod

    def _needs(self, pod: Pod) -> PodNeeds:
        settings = self.state.settings
        needs = needs_of(pod, settings)
        if not needs.request.asks:
            raise InputError("the pod asks for no card, so it belongs with the default scheduler")
        if settings.webhook and not is_wired(needs.request, pod.containers):
            raise InputError(_MISSED_WEBHOOK)
        check_room_for_grant(pod.metadata.annotations, needs.request)
        has_driver_limit = settings.has_driver_limit(pod.metadata.namespace)
        if not has_driver_limit and expects_driver_limit(pod.containers):
            raise InputError("the pod was prepared for driverLimit, which is off; create it again")
        if settings.delivery == "device-plugin":
            _check_reaches_plugin(pod, needs, settings)
        return needs

    def _forget(self, uid: str) -> None:
        self._requeuer.discard(uid)
        self._preemptor.withdraw(uid)

    def _refuse(self, args: ExtenderArgs, needs: PodNeeds, refusal: Refusal) -> FilterResult:
        self._requeuer.add(args.pod, needs, refusal)
        self._preemptor.consider(args.pod, needs, refusal.nodes)
        return _refusal(args, refusal.reasons)

    def _choose(
        self, args: ExtenderArgs, needs: PodNeeds, kept: Reservation | None, effort: Effort
    ) -> tuple[Placement | None, list[str]]:
        """What is held for the pod, if anything, and the nodes that pass."""
        state, pod = self.state, args.pod
        placement = self._hold_kept(pod, needs, kept, args.names) if kept else None
        if not (placement or (kept and is_awaiting_predecessor(state, kept))):
            if has_soft_preferences(pod.spec):
                # kube-scheduler weighs those, so it needs every choice. Bind then does the holding.
                offered = state.ledger.table.mask_of(args.names)
                return None, state.engine.fitting_nodes(needs, offered, effort)
            if (best := self._best_of_all(needs)) and args.plainly_has(best):
                placement = self._hold(pod, needs, [best], effort)
            placement = placement or self._hold(pod, needs, args.names, effort)
        return placement, [placement.node] if placement else []

    def _hold_kept(
        self, pod: Pod, needs: PodNeeds, kept: Reservation, names: list[str]
    ) -> Placement | None:
        node = kept.allocation.node
        return self._hold(pod, steered(needs, kept), [node], Effort()) if node in names else None

    def _best_of_all(self, needs: PodNeeds) -> str | None:
        """It is usually among those offered, and the rest of the offer need then not be read."""
        state = self.state
        best = state.engine.cheapest_node(
            needs, state.ledger.table.with_room_for(needs.cpu_milli, needs.memory_mib)
        )
        return None if best in state.nodes.soft_taints else best

    def _hold(
        self, pod: Pod, needs: PodNeeds, names: list[str], effort: Effort
    ) -> Placement | None:
        """kube-scheduler scores nothing when one node passes, so we honour soft taints."""
        state = self.state
        offered = state.ledger.table.mask_of(names)
        is_tolerated = cache(partial(tolerates, pod.spec.tolerations))
        shunned = [
            node
            for node, taints in state.nodes.soft_taints.items()
            if not all(map(is_tolerated, taints))
        ]
        placement = (
            state.engine.place(needs, offered & ~state.ledger.table.mask_of(shunned), effort)
            if shunned
            else None
        )
        placement = placement or state.engine.place(needs, offered, effort)
        if placement:
            state.holds.hold(pod.metadata.uid, placement.allocation, now_s=time.monotonic())
        return placement


def _check_reaches_plugin(pod: Pod, needs: PodNeeds, settings: Settings) -> None:
    names = deliverable_resources(settings)
    limits = {container.name: container.limits for container in pod.containers}
    for ask in needs.request.asks:
        if not any(quantities.parse(limits[ask.container].get(name, 0)) for name in names):
            unserved = f"with no webhook, only {', '.join(names)} can be served"
            raise InputError(_MISSED_WEBHOOK if settings.webhook else unserved)


def _refusal(args: ExtenderArgs, reasons: dict[str, str]) -> FilterResult:
    verdict = args.passing([])
    verdict.failed_and_unresolvable_nodes = reasons
    return verdict
