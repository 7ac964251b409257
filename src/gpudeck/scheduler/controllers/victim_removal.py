"""Carries out a preemption, but only once it is known that every victim may go."""

from collections import Counter
from typing import NamedTuple

from gpudeck.cluster.state import ClusterState
from gpudeck.kube.client import Client
from gpudeck.kube.disruption_budgets import SEVERAL, DisruptionBudget
from gpudeck.kube.errors import ApiError, KubeError
from gpudeck.kube.events import record_event
from gpudeck.kube.evictions import evict, preempt
from gpudeck.kube.leases import Term
from gpudeck.kube.objects import Pod
from gpudeck.kube.paths import DISRUPTION_BUDGETS, path_to
from gpudeck.placement.engine import Placement
from gpudeck.scheduler import metrics


class PreemptionPlan(NamedTuple):
    pod: Pod
    room: Placement
    victims: list[Pod]
    """None of those that kube-scheduler removes itself."""
    breaks_budgets: bool
    reclaiming_team: str
    """Empty if the victims go by priority."""


class Evictor:
    def __init__(self, state: ClusterState, client: Client, term: Term) -> None:
        self._state = state
        self._client = client
        self._term = term

    async def carry_out(self, plan: PreemptionPlan) -> None:
        pod, gone = plan.pod, list[Pod]()
        indexes = sorted({each.index for each in plan.room.grant.shares})
        where = f"card {', '.join(map(str, indexes))} of {plan.room.node}"
        for victim in plan.victims:
            await self._remove(plan, victim, dry_run=True)
        if not plan.breaks_budgets:
            await self._check_budgets(plan.victims)
        try:
            for victim in plan.victims:
                if not (self._term.holds() and self._state.reservations.find(pod.metadata.uid)):
                    return
                await self._remove(plan, victim, dry_run=False)
                gone.append(victim)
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
        names = ", ".join(each.full_name for each in gone) or "other pods"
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
            await (preempt if plan.breaks_budgets else evict)(self._client, victim, dry_run=dry_run)
        except ApiError as error:
            if not error.is_not_found:
                raise
