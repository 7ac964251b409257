"""Carries out a preemption, but only once it is known that every victim may go."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpudeck.cluster.gangs import Gang
from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.preemption.rules import OVERDUE
from gpudeck.kube.client import Client
from gpudeck.kube.disruption_budgets import SEVERAL, DisruptionBudget
from gpudeck.kube.errors import ApiError, KubeError
from gpudeck.kube.events import record_event
from gpudeck.kube.evictions import evict, preempt
from gpudeck.kube.leases import Term
from gpudeck.kube.objects import Pod
from gpudeck.kube.paths import DISRUPTION_BUDGETS, path_to
from gpudeck.model.wording import listed
from gpudeck.placement.allocations import Key
from gpudeck.scheduler import metrics

_USUAL_GRACE_SECONDS = 30


class PreemptionPlan(NamedTuple):
    pod: Pod
    where: str
    victims: list[Pod]
    """None of those that kube-scheduler removes itself."""
    breaks_budgets: bool
    reclaiming_team: str
    """Empty if the victims go by priority."""


def displace(state: ClusterState, victims: Iterable[Key], requeue: Callable[[str], None]) -> None:
    """Drops those victims that are reservations."""
    for key in victims:
        if displaced := state.reservations.by_key.get(key):
            state.reservations.drop(displaced)
            requeue(displaced.pod)


def gone_by_s(state: ClusterState, victims: Iterable[Pod]) -> float:
    graces_s = (each.spec.termination_grace_period_seconds for each in victims)
    lasts_s = max(graces_s, default=_USUAL_GRACE_SECONDS) + OVERDUE.total_seconds()
    return state.clock.monotonic_s() + lasts_s


class Evictor:
    def __init__(self, state: ClusterState, client: Client, term: Term) -> None:
        self._state = state
        self._client = client
        self._term = term
        self._turn = asyncio.Lock()

    async def carry_out(self, plan: PreemptionPlan) -> bool:
        """One at a time, so that each finds its budgets as the one before left them."""
        try:
            async with self._turn:
                await self._carry_out(plan)
        except KubeError as error:
            self._state.reservations.drop(self._state.reservations.find(plan.pod.metadata.uid))
            message = f"Could not make room on {plan.where}: {error}"
            await record_event(
                self._client, "Pod", plan.pod.metadata, "PreemptionFailed", message, warning=True
            )
            return False
        return True

    async def _carry_out(self, plan: PreemptionPlan) -> None:
        pod, where, gone = plan.pod, plan.where, list[Pod]()
        gangs = {
            each.metadata.uid: self._state.gangs.of(each.metadata.uid) for each in plan.victims
        }
        broken = set[Gang | None]()
        for victim in plan.victims:
            await self._remove(plan, victim, dry_run=True)
        if not plan.breaks_budgets:
            await self._check_budgets(plan.victims)
        try:
            for victim in plan.victims:
                # A gang that has lost a member goes whole, even if its room is no longer wanted.
                is_wanted = self._state.reservations.find(pod.metadata.uid) or (
                    gangs[victim.metadata.uid] in broken
                )
                if not (self._term.holds() and is_wanted):
                    continue
                await self._remove(plan, victim, dry_run=False)
                gone.append(victim)
                broken |= {gangs[victim.metadata.uid]} - {None}
                metrics.EVICTIONS.labels("reclaimed" if plan.reclaiming_team else "preempted").inc()
        finally:
            # The Events come last, so that others have less time to use up a budget.
            message = (
                f"Preempted by {pod.full_name}, of priority {pod.spec.priority}, which needs room "
                f"on {where}."
            )
            if plan.reclaiming_team:
                message = (
                    f"It ran on borrowed room, and team {plan.reclaiming_team} needs {where} back "
                    "for its guarantee."
                )
            if plan.breaks_budgets:
                message += " No room could be made within the disruption budgets."
            reason = "Reclaimed" if plan.reclaiming_team else "Preempted"
            for victim in gone:
                await record_event(self._client, "Pod", victim.metadata, reason, message)
        names = listed([each.full_name for each in gone], most=8) or "other pods"
        message = f"Room on {where} is kept for it, and it waits for {names} to go."
        await record_event(self._client, "Pod", pod.metadata, "Preempting", message)

    async def _check_budgets(self, victims: list[Pod]) -> None:
        """A dry run shows that a budget lets one pod go, but not that it lets them all go."""
        wanted = Counter(self._state.disruption_budgets.covering(each.metadata) for each in victims)
        for name, pods in wanted.items():
            if pods > 1 and name not in ("", SEVERAL):
                budget = await self._client.find(
                    path_to(DISRUPTION_BUDGETS, *name.split("/")), DisruptionBudget
                )
                if budget and budget.allowed < pods:
                    raise KubeError(f"the disruption budget {name} does not let {pods} pods go")

    async def _remove(self, plan: PreemptionPlan, victim: Pod, *, dry_run: bool) -> None:
        try:
            if plan.breaks_budgets:
                why = "gpudeck is making room for another pod"
                await preempt(self._client, victim, why, dry_run=dry_run)
            else:
                await evict(self._client, victim, dry_run=dry_run)
        except ApiError as error:
            if not error.is_not_found:
                raise
