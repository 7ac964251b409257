"""Preemption by card. kube-scheduler never preempts on a node that only an extender refused."""

import asyncio
import time
from collections.abc import Hashable, Set
from dataclasses import dataclass, field
from datetime import UTC, datetime

import msgspec

from gpudeck.cluster.preemption import (
    OVERDUE,
    breaking_budgets,
    corrected,
    may_preempt,
    outranks_anyone,
    promised,
    terms_for,
)
from gpudeck.cluster.state import View
from gpudeck.kube.client import Client
from gpudeck.kube.errors import KubeError
from gpudeck.kube.events import record_event
from gpudeck.kube.isolation import isolated
from gpudeck.kube.leases import Term
from gpudeck.kube.objects import Pod
from gpudeck.placement.effort import UNITS_PER_PREEMPTION, Effort
from gpudeck.placement.policies import Applicant
from gpudeck.placement.reservations import Reservation
from gpudeck.placement.victims import Clearing, Search, Terms
from gpudeck.scheduler import metrics
from gpudeck.scheduler.controllers.victim_removal import Evictor, Order
from gpudeck.scheduler.protocol import Preemption
from gpudeck.serving.loops import Pacer

# kube-scheduler's own candidates, if it has any, follow a refusal within this time.
_GATHER_SECONDS = 0.25
_RETRY_SECONDS = 5.0
_NODES_BETWEEN_PAUSES = 50
_USUAL_GRACE_SECONDS = 30
# As a count of easings, it has a pod tried again without waiting for one.
_REGARDLESS = -1


@dataclass
class _Plea:
    pod: Pod
    applicant: Applicant
    nodes: Set[str] = frozenset()
    """Those that suit the pod in all but their cards."""
    made_s: float = field(default_factory=time.monotonic)

    @property
    def shape(self) -> Hashable:
        spec = self.pod.spec
        return self.applicant, self.nodes, spec.priority, msgspec.json.encode(spec.affinity)


class Preemptor:
    def __init__(self, view: View, client: Client, term: Term) -> None:
        self._view = view
        self._client = client
        self._evictor = Evictor(view, client, term)
        self._pleas: dict[str, _Plea] = {}
        self._thwarted: dict[str, tuple[_Plea, int]] = {}
        """Each with the budgets' easings at the time, since the next may let it through."""
        self._deciding = asyncio.Lock()
        self._chores: asyncio.Queue[tuple[_Plea, Order]] = asyncio.Queue()

    def consider(self, pod: Pod, applicant: Applicant, nodes: frozenset[str]) -> None:
        """For a pod that filter has just refused."""
        if self._has_cause(pod) and outranks_anyone(self._view, pod):
            self._pleas[pod.metadata.uid] = _Plea(pod, applicant, nodes)

    def withdraw(self, uid: str) -> None:
        self._pleas.pop(uid, None)
        self._thwarted.pop(uid, None)

    async def correct(self, theirs: Preemption, applicant: Applicant) -> dict[str, list[str]]:
        """The one node on which kube-scheduler may evict, with its victims. Or else none."""
        async with self._deciding:
            if not self._has_cause(theirs.pod, is_kubernetes_own=True):
                return {}
            plea = self._pleas.pop(theirs.pod.metadata.uid, None) or _Plea(theirs.pod, applicant)
            return await self._decide(plea, theirs)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._do_chores())
            while True:
                await asyncio.sleep(_GATHER_SECONDS / 2)
                await self._hear_pleas()

    def _has_cause(self, pod: Pod, *, is_kubernetes_own: bool = False) -> bool:
        """Not while it still waits for earlier victims to go."""
        reservations = self._view.reservations
        if key := reservations.key_for(pod.metadata.uid):
            if reservations.by_key[key].priority is None or not reservations.is_ready(key):
                return False
            reservations.drop(key)
        return is_kubernetes_own or may_preempt(self._view, pod)

    async def _hear_pleas(self) -> None:
        view, now_s = self._view, time.monotonic()
        for uid, (plea, easings) in list(self._thwarted.items()):
            if easings != view.budgets.easings and now_s - plea.made_s > _RETRY_SECONDS:
                del self._thwarted[uid]
                view.wake(uid)
        hopeless: dict[Hashable, int] = {}
        pacer = Pacer()
        for plea in sorted(self._pleas.values(), key=lambda each: -each.pod.spec.priority):
            await pacer.pause_if_due()
            async with self._deciding:
                uid = plea.pod.metadata.uid
                if self._pleas.get(uid) is not plea or now_s - plea.made_s < _GATHER_SECONDS:
                    continue
                del self._pleas[uid]
                # The replicas of one workload would each search the whole cluster in vain.
                if plea.shape in hopeless:
                    self._thwarted[uid] = plea, hopeless[plea.shape]
                    continue
                with isolated(f"making room for {plea.pod.full_name}"):
                    await self._decide(plea, None)
                if uid in self._thwarted:
                    hopeless[plea.shape] = self._thwarted[uid][1]

    async def _decide(self, plea: _Plea, theirs: Preemption | None) -> dict[str, list[str]]:
        view, uid = self._view, plea.pod.metadata.uid
        terms = terms_for(view, plea.pod, now=datetime.now(UTC))
        # Another preemptor may yet give up its part of a budget, which no watch would show.
        easings = _REGARDLESS if promised(view) else view.budgets.easings
        best, is_own = await self._cheapest(plea, terms, theirs, within_budgets=True)
        breaks_budgets = not best and view.settings.disruption_budgets == "best-effort"
        if breaks_budgets:
            terms = breaking_budgets(terms)
            best, is_own = await self._cheapest(plea, terms, theirs, within_budgets=False)
        if view.holds.is_settling(uid) or uid in view.holds:
            return {}
        if not (theirs or uid in view.pods.unbound):
            # It is gone, or else the watch has yet to show it.
            self._thwarted[uid] = plea, _REGARDLESS
            return {}
        if best is None:
            self._thwarted[uid] = plea, easings
            return {}
        evicted = [each for each in best.victims if each not in view.reservations.by_key]
        known = [view.pods.occupants[each] for each in evicted if each in view.pods.occupants]
        self._reserve(plea, best, known)
        metrics.PREEMPTIONS.inc()
        order = Order(plea.pod, best.placement, known if is_own else [], breaks_budgets)
        self._chores.put_nowait((plea, order))
        return {} if is_own or not evicted else {best.placement.node: evicted}

    async def _cheapest(
        self, plea: _Plea, terms: Terms, theirs: Preemption | None, *, within_budgets: bool
    ) -> tuple[Clearing | None, bool]:
        """And whether it is our own, as against one of kube-scheduler's that we corrected."""
        view, effort, pacer = self._view, Effort(UNITS_PER_PREEMPTION), Pacer()
        search, nodes = Search(view.ledger, plea.applicant, terms, effort), sorted(plea.nodes)
        for start in range(0, len(nodes), _NODES_BETWEEN_PAUSES):
            search.consider(nodes[start : start + _NODES_BETWEEN_PAUSES])
            await pacer.pause_if_due()
        own = next(search.clearings(), None)
        picked = theirs.picked(within_budgets=within_budgets) if theirs else {}
        others = (corrected(view, plea.applicant, terms, *each, effort) for each in picked.items())
        best = min(filter(None, (own, *others)), key=lambda each: each.cost, default=None)
        return best, best is own

    def _reserve(self, plea: _Plea, clearing: Clearing, victims: list[Pod]) -> None:
        view = self._view
        for key in clearing.victims:
            if displaced := view.reservations.by_key.get(key):
                view.reservations.drop(key)
                view.wake(displaced.pod)
        graces_s = (each.spec.termination_grace_period_seconds for each in victims)
        lasts_s = max(graces_s, default=_USUAL_GRACE_SECONDS) + OVERDUE.total_seconds()
        view.reservations.keep(
            Reservation(
                clearing.placement.claim,
                plea.pod.metadata.uid,
                time.monotonic() + lasts_s,
                awaited=[each for each in clearing.victims if each in view.ledger.claims],
                priority=plea.pod.spec.priority,
            )
        )

    async def _do_chores(self) -> None:
        """One at a time, so that each finds its budgets as the one before left them."""
        while True:
            plea, order = await self._chores.get()
            with isolated(f"evicting pods for {plea.pod.full_name}"):
                try:
                    await self._evictor.carry_out(order)
                except KubeError as error:
                    view, metadata = self._view, plea.pod.metadata
                    view.reservations.drop(view.reservations.key_for(metadata.uid))
                    self._thwarted[metadata.uid] = _Plea(plea.pod, plea.applicant), _REGARDLESS
                    news = f"Could not make room on {order.room.node}: {error}"
                    await record_event(
                        self._client, "Pod", metadata, "PreemptionFailed", news, warning=True
                    )
