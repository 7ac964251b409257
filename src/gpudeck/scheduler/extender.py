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

from gpudeck.cluster.convert import applicant_of
from gpudeck.cluster.refusals import Refusal, Refusals
from gpudeck.cluster.state import View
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
from gpudeck.placement.policies import Applicant
from gpudeck.placement.reasons import refusals
from gpudeck.placement.reservations import Reservation
from gpudeck.scheduler import metrics
from gpudeck.scheduler.binding import Binder
from gpudeck.scheduler.controllers.preemption import Preemptor
from gpudeck.scheduler.controllers.requeue import Waker
from gpudeck.scheduler.controllers.reservations import (
    is_awaiting_predecessor,
    steered,
    tend_reservations,
)
from gpudeck.scheduler.protocol import (
    BindOrder,
    BindResult,
    Candidates,
    Offer,
    Preemption,
    Score,
    Verdict,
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
    applicant: Applicant
    placement: Placement | None
    made_s: float


class Extender:
    def __init__(self, view: View, client: Client, term: Term) -> None:
        self.view = view
        self._client = client
        self._binder = Binder(view, client, term)
        self._waker = Waker(view, client)
        self._preemptor = Preemptor(view, client, term)
        self._refusals = Refusals(view.ledger)
        self._decisions: dict[str, _Decision] = {}
        view.on_change = self._waker.notice
        view.on_scheduled_or_gone = self._forget
        view.wake = self._waker.call

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._waker.run())
            tasks.create_task(self._preemptor.run())
            tasks.create_task(tend_reservations(self.view))
            tasks.create_task(self.view.learner.run())
            tasks.create_task(self._binder.settle_doubts())
            while True:
                await asyncio.sleep(1)
                now_s = time.monotonic()
                self._decisions = {
                    uid: each
                    for uid, each in self._decisions.items()
                    if now_s - each.made_s < HOLD_SECONDS
                }
                self.view.holds.expire(now_s=now_s)
                self.view.heartbeats.expire(now_s=now_s)
                self._waker.notice()

    def filter(self, offer: Offer) -> Verdict:
        view, pod = self.view, offer.pod
        uid = pod.metadata.uid
        if view.holds.is_settling(uid):
            return Verdict(error=_SETTLING)
        view.holds.withdraw(uid)
        self._decisions.pop(uid, None)
        self._forget(uid)
        try:
            applicant = self._applicant(pod)
        except InputError as error:
            return _refusal(offer, dict.fromkeys(offer.names, str(error)))
        known, effort = self._refusals.of_shape(applicant), Effort()
        with view.reservations.lifted(uid, applicant.workload) as kept:
            if known and not kept and known.nodes == frozenset(offer.names):
                return self._refuse(offer, applicant, known)
            placement, passed = self._choose(offer, applicant, kept, effort)
            if not passed and kept and is_awaiting_predecessor(view, kept):
                return _refusal(offer, dict.fromkeys(offer.names, _BEING_MOVED))
            refusal = None if passed else self._refusals.refuse(applicant, offer.names)
        if refusal:
            if effort.is_spent:
                self._waker.search_on()
            return self._refuse(offer, applicant, refusal)
        self._decisions[uid] = _Decision(pod, applicant, placement, time.monotonic())
        return offer.passing(passed)

    async def preempt(self, preemption: Preemption) -> Candidates:
        try:
            applicant = self._applicant(preemption.pod)
        except InputError:
            return Candidates.of({})
        return Candidates.of(await self._preemptor.correct(preemption, applicant))

    def prioritize(self, offer: Offer) -> list[Score]:
        """By rank, since costs of different kinds are orders of magnitude apart."""
        try:
            applicant = self._applicant(offer.pod)
        except InputError:
            return []
        table = self.view.ledger.table
        costs = self.view.engine.costs(applicant, table.mask_of(offer.names))
        fitting = np.isfinite(costs)
        distinct, ranks = np.unique(costs[fitting], return_inverse=True)
        last = max(1, distinct.size - 1)
        scores = _TOP_SCORE * (last - ranks) // last
        return list(map(Score, table.names_of(fitting), scores.tolist()))

    async def bind(self, order: BindOrder) -> BindResult:
        decision = self._decisions.pop(order.pod_uid, None)
        name = f"{order.pod_namespace}/{order.pod_name}"
        try:
            try:
                await self._bind(
                    decision.pod if decision else await self._fetch(order), order.node, decision
                )
            except ApiError as error:
                if not error.is_conflict:
                    raise
                # Something changed the pod just now. One more look saves it a round of backoff.
                await self._bind(await self._fetch(order), order.node, None)
        except (InputError, KubeError) as error:
            log.info("did not bind %s: %s", name, error, extra={"pod": name, "node": order.node})
            metrics.BINDINGS.labels("failed").inc()
            return BindResult(str(error))
        log.info("bound %s to %s", name, order.node, extra={"pod": name, "node": order.node})
        metrics.BINDINGS.labels("bound").inc()
        return BindResult()

    async def _bind(self, pod: Pod, node: str, decision: _Decision | None) -> None:
        view, uid = self.view, pod.metadata.uid
        if view.holds.is_settling(uid):
            raise InputError(_SETTLING)
        pod = view.pods.newest(pod)
        applicant = decision.applicant if decision and decision.pod is pod else self._applicant(pod)
        placement = decision.placement if decision and decision.applicant == applicant else None
        with view.reservations.lifted(uid, applicant.workload) as kept:
            if not (
                placement
                and placement.node == node
                and uid in view.holds
                and view.ledger.is_sound(placement.claim)
            ):
                view.holds.withdraw(uid)
                placement = self._hold_kept(pod, applicant, kept, [node]) if kept else None
                placement = placement or self._hold(pod, applicant, [node], Effort())
            if placement is None:
                raise InputError(refusals(view.ledger, applicant.request, [node])[node])
        await self._binder.bind(pod, applicant.request, placement)

    async def _fetch(self, order: BindOrder) -> Pod:
        pod = await self._client.get(
            f"/api/v1/namespaces/{order.pod_namespace}/pods/{order.pod_name}", Pod
        )
        if pod.metadata.uid != order.pod_uid:
            raise InputError("the pod was replaced by another of the same name")
        if pod.spec.node_name:
            raise InputError(f"the pod is already bound to {pod.spec.node_name}")
        return pod

    def _applicant(self, pod: Pod) -> Applicant:
        settings = self.view.settings
        applicant = applicant_of(pod, settings)
        if not applicant.request.asks:
            raise InputError("the pod asks for no card, so it belongs with the default scheduler")
        if settings.webhook and not is_wired(applicant.request, pod.containers):
            raise InputError(_MISSED_WEBHOOK)
        check_room_for_grant(pod.metadata.annotations, applicant.request)
        has_driver_limit = settings.has_driver_limit(pod.metadata.namespace)
        if not has_driver_limit and expects_driver_limit(pod.containers):
            raise InputError("the pod was prepared for driverLimit, which is off; create it again")
        if settings.delivery == "device-plugin":
            _check_reaches_plugin(pod, applicant, settings)
        return applicant

    def _forget(self, uid: str) -> None:
        self._waker.discard(uid)
        self._preemptor.withdraw(uid)

    def _refuse(self, offer: Offer, applicant: Applicant, refusal: Refusal) -> Verdict:
        self._waker.add(offer.pod, applicant, refusal)
        self._preemptor.consider(offer.pod, applicant, refusal.nodes)
        return _refusal(offer, refusal.reasons)

    def _choose(
        self, offer: Offer, applicant: Applicant, kept: Reservation | None, effort: Effort
    ) -> tuple[Placement | None, list[str]]:
        """What is held for the pod, if anything, and the nodes that pass."""
        view, pod = self.view, offer.pod
        placement = self._hold_kept(pod, applicant, kept, offer.names) if kept else None
        if not (placement or (kept and is_awaiting_predecessor(view, kept))):
            if has_soft_preferences(pod.spec):
                # kube-scheduler weighs those, so it needs every choice. Bind then does the holding.
                offered = view.ledger.table.mask_of(offer.names)
                return None, view.engine.fitting_nodes(applicant, offered, effort)
            if (best := self._best_of_all(applicant)) and offer.plainly_has(best):
                placement = self._hold(pod, applicant, [best], effort)
            placement = placement or self._hold(pod, applicant, offer.names, effort)
        return placement, [placement.node] if placement else []

    def _hold_kept(
        self, pod: Pod, applicant: Applicant, kept: Reservation, names: list[str]
    ) -> Placement | None:
        node = kept.claim.node
        return (
            self._hold(pod, steered(applicant, kept), [node], Effort()) if node in names else None
        )

    def _best_of_all(self, applicant: Applicant) -> str | None:
        """It is usually among those offered, and the rest of the offer need then not be read."""
        view = self.view
        best = view.engine.cheapest_node(
            applicant, view.ledger.table.with_room_for(applicant.cpu_milli, applicant.memory_mib)
        )
        return None if best in view.nodes.soft_taints else best

    def _hold(
        self, pod: Pod, applicant: Applicant, names: list[str], effort: Effort
    ) -> Placement | None:
        """kube-scheduler scores nothing when one node passes, so we honour soft taints."""
        view = self.view
        offered = view.ledger.table.mask_of(names)
        is_tolerated = cache(partial(tolerates, pod.spec.tolerations))
        shunned = [
            node
            for node, taints in view.nodes.soft_taints.items()
            if not all(map(is_tolerated, taints))
        ]
        placement = (
            view.engine.place(applicant, offered & ~view.ledger.table.mask_of(shunned), effort)
            if shunned
            else None
        )
        placement = placement or view.engine.place(applicant, offered, effort)
        if placement:
            view.holds.hold(pod.metadata.uid, placement.claim, now_s=time.monotonic())
        return placement


def _check_reaches_plugin(pod: Pod, applicant: Applicant, settings: Settings) -> None:
    names = deliverable_resources(settings)
    limits = {container.name: container.limits for container in pod.containers}
    for ask in applicant.request.asks:
        if not any(quantities.parse(limits[ask.container].get(name, 0)) for name in names):
            unserved = f"with no webhook, only {', '.join(names)} can be served"
            raise InputError(_MISSED_WEBHOOK if settings.webhook else unserved)


def _refusal(offer: Offer, reasons: dict[str, str]) -> Verdict:
    verdict = offer.passing([])
    verdict.failed_and_unresolvable_nodes = reasons
    return verdict
