"""What others could do for a waiting pod: raise its limits, or give up their room."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from gpudeck.decisions.entries import Certainty, Entry, QueuedPod
from gpudeck.decisions.placing import best_placement
from gpudeck.decisions.preemption.rules import (
    by_priority,
    by_reclaim,
    may_preempt,
    outranks_anyone,
)
from gpudeck.decisions.preemption.search import RoomSearch, preemptions
from gpudeck.decisions.preemption.victim_sets import completed
from gpudeck.fairshare.accounts import Account
from gpudeck.model.quantities import format_mib
from gpudeck.model.reasons import ReasonCode
from gpudeck.model.teams import CARD, Unit, format_amount
from gpudeck.model.wording import listed
from gpudeck.operations.defrag.planner import DefragPlanner
from gpudeck.operations.defrag.report import described
from gpudeck.operations.explain.diagnosis.waiter import Waiter
from gpudeck.placement.allocations import Allocation
from gpudeck.placement.caps import tight_caps
from gpudeck.placement.engine import Engine
from gpudeck.placement.ledger import Ledger
from gpudeck.snapshots.digest import is_alias

_MOST_MOVES = 8
# On a larger cluster, moves are sought only on the nodes that lack least.
_NODES_SEARCHED = 256


def higher_limits(waiter: Waiter) -> Iterator[str]:
    state, pod, needs, nodes = waiter.state, waiter.pod, waiter.needs, waiter.feasible
    team = state.teams.of(needs.namespace)
    for cap in tight_caps(state.ledger, needs):
        others = replace(
            needs, caps=tuple(each for each in needs.caps if each.reason != cap.reason)
        )
        found = best_placement(state, others, pod.spec.tolerations, nodes)
        if found and team and cap.reason.code == ReasonCode.OVER_TEAM_LIMIT:
            yield _higher_limit(Account(state, team), found.allocation)
        elif found and team and cap.reason.code == ReasonCode.NO_TEAM_BUDGET:
            models = {model for model, _ in state.ledger.held("", found.allocation)}
            yield (
                f"Have team {team.name} given a budget for {listed(sorted(models & cap.models))}"
            )
        elif found and cap.reason.code == ReasonCode.OVER_QUOTA:
            yield "End other pods of its namespace, or have the quota raised"


def _higher_limit(account: Account, allocation: Allocation) -> str:
    """Of every budget that it would pass, since raising one of several would not do."""
    amounts, could_free = [], True
    for position, excess in account.passed_by(allocation, "limit").items():
        budget = account.team.budgets[position]
        could_free &= excess <= account.used(position)
        # Rounded up to what is shown, so that the figure is enough.
        shown = excess + (-excess % (CARD // 1000) if budget.unit == Unit.CARDS else 0)
        amounts.append(f"{format_amount(shown, budget.unit)} of {budget.title}")
    amount, name = " and ".join(amounts), account.team.name
    if could_free:
        return f"Free {amount} in team {name}, or have its limit raised by that"
    return f"Have the limit of team {name} raised by {amount}"


def excesses_in_the_way(waiter: Waiter) -> Iterator[str]:
    """Names a node on which the pod would fit, if the pods there kept within their shares."""
    ledger = waiter.state.ledger
    for node in ledger.table.names_of(waiter.feasible):
        if not (host := ledger.hosts[node]).excesses:
            continue
        trial = Ledger()
        trial.put_host(replace(host, excesses=()))
        for key, allocation in ledger.allocations_on(node).items():
            trial.put(key, allocation)
        if found := Engine(trial).place(waiter.needs, trial.table.mask_of([node])):
            uuids = {share.uuid for share in found.grant.shares}
            uses = zip(host.cards, ledger.uses(node), strict=True)
            excess_mib = sum(use.excess_mib for card, use in uses if card.uuid in uuids)
            yield (
                f"Have the pods on {node} keep within their shares: they use "
                f"{format_mib(excess_mib)} more than they were granted of the cards that it needs"
            )
            return


def moves(waiter: Waiter) -> Iterator[str]:
    planner = DefragPlanner(waiter.now, most_nodes=_NODES_SEARCHED)
    for stage in planner.stages_for([waiter.pod], most_moves=_MOST_MOVES):
        gain = described(waiter.now, stage)
        steps = [f"{each.namespace}/{each.name} to {each.target}" for each in gain.moves]
        yield f"Move {listed(steps, most=_MOST_MOVES)}, as `gpudeck defrag` would"


def evictions(waiter: Waiter) -> Iterator[str]:
    state = waiter.state
    pod = waiter.pod
    reclaim = by_reclaim(state, pod, waiter.needs)
    if not (reclaim or outranks_anyone(state, pod)):
        return
    if not may_preempt(state, pod):
        why = "it has preemptionPolicy: Never" if state.settings.preemption else "that is off"
        whom = "borrowers" if reclaim else "pods of lower priority"
        yield f"It does not preempt {whom}, since {why}"
        return
    table = state.ledger.table
    offered = frozenset(table.names_of(waiter.feasible))
    barred = frozenset(table.names_of(~waiter.in_domain))
    queued = QueuedPod(pod, waiter.needs, offered, barred)
    request = Entry(queued).request(state, Certainty.SURE)
    for search in preemptions(state, request):
        if room := search.run():
            how = "reclaimed from borrowers" if search.attempt.is_reclaim else "made"
            yield f"Wait: room is being {how} for it on {listed(room.nodes)}"
            return
    lenient = by_priority(state, pod, waiter.needs).breaking_pdbs()
    if room := RoomSearch(state, request, lenient, partial(completed, state)).run():
        victims = [state.pods.occupants[uid] for uid in room.victims]
        pdbs = sorted({state.disruption_budgets.covering(pod.metadata) for pod in victims} - {""})
        names = [pod.full_name for pod in map(waiter.now.pod, room.victims) if pod]
        if len(names) < len(victims) or any(map(is_alias, pdbs)):
            yield "Have other namespaces ease the disruption budgets that keep it from preempting"
        else:
            yield (
                f"Ease the disruption budget {listed(pdbs)}, which keeps it from preempting "
                f"{listed(names)}"
            )
    elif reclaim and reclaim.nodes is None:
        yield (
            "It is within its team's guarantee, but no borrowers' pods would make room for it "
            "and leave their own teams' guarantees met"
        )
