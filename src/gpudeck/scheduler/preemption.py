"""Preemption by card. kube-scheduler never preempts on a node that only an extender refused."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from gpudeck.kube.client import Client
from gpudeck.kube.errors import ApiError, KubeError
from gpudeck.kube.events import record_event
from gpudeck.kube.evictions import evict
from gpudeck.kube.leases import Term
from gpudeck.kube.objects import Pod
from gpudeck.placement.clearing import Clearing, Search
from gpudeck.placement.policies import Applicant
from gpudeck.placement.reservations import Reservation
from gpudeck.scheduler import metrics
from gpudeck.scheduler.victims import (
    MOST_TRIALS,
    OVERDUE,
    corrected,
    may_preempt,
    outranks_anyone,
    terms_for,
)
from gpudeck.scheduler.view import View

log = logging.getLogger(__name__)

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
    nodes: Sequence[str]
    """Those that suit the pod in all but their cards."""
    made_s: float = field(default_factory=time.monotonic)


class Preemptor:
    def __init__(self, view: View, client: Client, term: Term) -> None:
        self._view = view
        self._client = client
        self._term = term
        self._pleas: dict[str, _Plea] = {}
        self._thwarted: dict[str, tuple[_Plea, int]] = {}
        """Each with the budgets' easings at the time, since the next may let it through."""
        self._deciding = asyncio.Lock()
        self._chores: asyncio.Queue[tuple[_Plea, Clearing, list[Pod]]] = asyncio.Queue()

    def consider(self, pod: Pod, applicant: Applicant, nodes: Sequence[str]) -> None:
        """For a pod that filter has just refused."""
        if self._has_cause(pod) and outranks_anyone(self._view, pod):
            self._pleas[pod.metadata.uid] = _Plea(pod, applicant, nodes)

    def withdraw(self, uid: str) -> None:
        self._pleas.pop(uid, None)
        self._thwarted.pop(uid, None)

    async def correct(
        self, pod: Pod, applicant: Applicant, picked: Mapping[str, Sequence[str]]
    ) -> dict[str, list[str]]:
        """The one node on which kube-scheduler may evict, with its victims. Or else none."""
        async with self._deciding:
            if not self._has_cause(pod, is_kubernetes_own=True):
                return {}
            plea = self._pleas.pop(pod.metadata.uid, None) or _Plea(pod, applicant, ())
            return await self._decide(plea, picked)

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
        hopeless: list[_Plea] = []
        for plea in sorted(self._pleas.values(), key=lambda each: -each.pod.spec.priority):
            async with self._deciding:
                uid = plea.pod.metadata.uid
                if self._pleas.get(uid) is not plea or now_s - plea.made_s < _GATHER_SECONDS:
                    continue
                del self._pleas[uid]
                # The replicas of one workload would each search the whole cluster in vain.
                if any(_are_alike(plea, other) for other in hopeless):
                    self._thwarted[uid] = plea, view.budgets.easings
                    continue
                await self._decide(plea, {})
                if uid in self._thwarted:
                    hopeless.append(plea)

    async def _decide(
        self, plea: _Plea, picked: Mapping[str, Sequence[str]]
    ) -> dict[str, list[str]]:
        view, uid = self._view, plea.pod.metadata.uid
        terms, easings = terms_for(view, plea.pod, now=datetime.now(UTC)), view.budgets.easings
        search = Search(view.ledger, plea.applicant, terms)
        for start in range(0, len(plea.nodes), _NODES_BETWEEN_PAUSES):
            search.consider(plea.nodes[start : start + _NODES_BETWEEN_PAUSES])
            await asyncio.sleep(0)
        if view.holds.is_settling(uid) or uid in view.holds:
            return {}
        if not (picked or uid in view.pods.unbound):
            # It is gone, or else the watch has yet to show it.
            self._thwarted[uid] = plea, _REGARDLESS
            return {}
        own = next(search.clearings(most_trials=MOST_TRIALS), None)
        theirs = (corrected(view, plea.applicant, terms, *each) for each in picked.items())
        best = min(filter(None, (own, *theirs)), key=lambda each: each.cost, default=None)
        if best is None:
            self._thwarted[uid] = plea, easings
            return {}
        evicted = [each for each in best.victims if each not in view.reservations.by_key]
        known = [view.pods.occupants[each] for each in evicted if each in view.pods.occupants]
        self._reserve(plea, best, known)
        metrics.PREEMPTIONS.inc()
        self._chores.put_nowait((plea, best, known if best is own else []))
        return {} if best is own or not evicted else {best.placement.node: evicted}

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
        while True:
            plea, clearing, victims = await self._chores.get()
            try:
                await self._evict(plea.pod, clearing, victims)
            except KubeError as error:
                view, uid = self._view, plea.pod.metadata.uid
                news = f"Could not make room on {clearing.placement.node}: {error}"
                await record_event(
                    self._client, "Pod", plea.pod.metadata, "PreemptionFailed", news, warning=True
                )
                view.reservations.drop(view.reservations.key_for(uid))
                self._thwarted[uid] = _Plea(plea.pod, plea.applicant, ()), _REGARDLESS

    async def _evict(self, pod: Pod, clearing: Clearing, victims: list[Pod]) -> None:
        indexes = sorted({each.index for each in clearing.placement.grant.shares})
        where = f"card {', '.join(map(str, indexes))} of {clearing.placement.node}"
        # A dry run of each comes first, so that none goes for room that cannot be completed.
        for dry_run in (True, False):
            for victim in victims:
                if not (self._term.holds() and self._view.reservations.key_for(pod.metadata.uid)):
                    return
                try:
                    await evict(self._client, victim, dry_run=dry_run)
                except ApiError as error:
                    if not error.is_not_found:
                        raise
                if not dry_run:
                    metrics.EVICTIONS.labels("preempted").inc()
                    news = (
                        f"Preempted by {pod.full_name}, of priority {pod.spec.priority}, which "
                        f"needs its room on {where}."
                    )
                    await record_event(self._client, "Pod", victim.metadata, "Preempted", news)
        names = ", ".join(each.full_name for each in victims) or "other pods"
        news = f"Room on {where} is kept for it, and it waits for {names} to go."
        await record_event(self._client, "Pod", pod.metadata, "Preempting", news)


def _are_alike(first: _Plea, second: _Plea) -> bool:
    return (
        first.applicant == second.applicant
        and first.pod.spec.priority == second.pod.spec.priority
        and first.pod.spec.affinity == second.pod.spec.affinity
        and first.nodes == second.nodes
    )
