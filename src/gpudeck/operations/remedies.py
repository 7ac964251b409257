"""What others could do for a waiting pod: raise its limits, or give up their room."""

from collections.abc import Iterator, Set
from dataclasses import replace

from gpudeck.cluster.budgets import Account
from gpudeck.cluster.decide import best_placement
from gpudeck.cluster.preemption import (
    Attempt,
    attempts,
    by_priority,
    by_reclaim,
    may_preempt,
    outranks_anyone,
)
from gpudeck.cluster.state import ClusterState
from gpudeck.cluster.victim_sets import first_to_succeed
from gpudeck.kube.objects import Pod
from gpudeck.model.reasons import ReasonCode
from gpudeck.model.teams import CARD, Unit, format_amount
from gpudeck.model.wording import listed
from gpudeck.placement.caps import tight_caps
from gpudeck.placement.effort import UNITS_PER_PREEMPTION, Effort
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.table import Bools
from gpudeck.placement.victims import VictimSearch, VictimSet


def higher_limits(state: ClusterState, pod: Pod, needs: PodNeeds, nodes: Bools) -> Iterator[str]:
    """`needs` has the pod's caps."""
    team = state.teams.of(needs.namespace)
    for cap in tight_caps(state.ledger, needs):
        others = replace(
            needs, caps=tuple(each for each in needs.caps if each.reason != cap.reason)
        )
        found = best_placement(state, others, pod.spec.tolerations, nodes)
        if found and team and cap.reason.code == ReasonCode.OVER_TEAM_LIMIT:
            for position, excess in (
                Account(state, team).passed_by(found.allocation, "limit").items()
            ):
                budget = team.budgets[position]
                # Rounded up to what is shown, so that the figure is enough.
                excess += -excess % (CARD // 1000) if budget.unit == Unit.CARDS else 0
                yield (
                    f"Free {format_amount(excess, budget.unit)} of {budget.title} in team "
                    f"{team.name}, or have its limit raised by that"
                )
        elif found and team and cap.reason.code == ReasonCode.NO_TEAM_BUDGET:
            models = {model for model, _ in state.ledger.held("", found.allocation)}
            yield (
                f"Have team {team.name} given a budget for {listed(sorted(models & cap.models))}"
            )
        elif found and cap.reason.code == ReasonCode.OVER_QUOTA:
            yield "End other pods of its namespace, or have the quota raised"


def evictions(state: ClusterState, pod: Pod, needs: PodNeeds, nodes: Set[str]) -> Iterator[str]:
    reclaim = by_reclaim(state, pod, needs, nodes)
    if not (reclaim or outranks_anyone(state, pod)):
        return
    if not may_preempt(state, pod):
        why = "it has preemptionPolicy: Never" if state.settings.preemption else "that is off"
        whom = "borrowers" if reclaim else "pods of lower priority"
        yield f"It does not preempt {whom}, since {why}"
        return
    for attempt in attempts(state, pod, needs, nodes):
        if found := _victim_set(state, attempt):
            how = "reclaimed from borrowers" if attempt.is_reclaim else "made"
            yield f"Wait: room is being {how} for it on {found.placement.node}"
            return
    if found := _victim_set(state, by_priority(state, pod, needs, nodes).breaking_budgets()):
        victims = [state.pods.occupants[uid] for uid in found.pods]
        budgets = sorted(
            {state.disruption_budgets.covering(each.metadata) for each in victims} - {""}
        )
        yield (
            f"Ease the disruption budget {listed(budgets)}, which keeps it from preempting "
            f"{listed([each.full_name for each in victims])}"
        )
    elif reclaim:
        yield (
            "It is within its team's guarantee, but no borrowers' pods would make room for it "
            "and leave their own teams' guarantees met"
        )


def _victim_set(state: ClusterState, attempt: Attempt) -> VictimSet | None:
    search = VictimSearch(state.ledger, attempt.needs, attempt.rules, Effort(UNITS_PER_PREEMPTION))
    search.consider(sorted(attempt.nodes))
    return first_to_succeed(state, attempt, search)
