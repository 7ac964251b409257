"""Who gets free room first: teams within their guarantees, and then borrowers by weight.

kube-scheduler tries pods by priority and age, so this order has to be kept as each is placed.
"""

from collections.abc import Callable

from gpudeck.cluster.budgets import Account, Bound, borrower_of, capped
from gpudeck.cluster.contenders import Shape
from gpudeck.cluster.state import ClusterState
from gpudeck.model.reasons import Reason, ReasonCode
from gpudeck.placement.caps import could_afford
from gpudeck.placement.effort import Effort
from gpudeck.placement.engine import Placement
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.transaction import Transaction

FOR_ANOTHER_TEAM = Reason(
    ReasonCode.ROOM_FOR_ANOTHER_TEAM, "the free room goes first to another team's waiting pods"
)
_UNITS_PER_TRIAL = 150
_UNITS_PER_SHAPE = 15


def in_turn(
    state: ClusterState, needs: PodNeeds, best: Placement, place: Callable[[], Placement | None]
) -> Placement | None:
    """What is left for a pod once the waiting pods of teams with a better claim have had theirs.

    `best` is its place without them. They are placed on trial, and `place` then tries it again.
    """
    if (team := borrower_of(state, needs.namespace)) is None:
        return best
    rivals = [
        (other, shape, count)
        for shape, count in state.contenders
        if best.node in shape.nodes
        and (other := borrower_of(state, shape.needs.namespace))
        and other is not team
    ]
    if not rivals or not (account := Account(state, team)).passed_by(best.allocation, "guaranteed"):
        return best
    effort, standing, is_behind = Effort(), account.standing, False
    with Transaction(state.ledger) as transaction:
        for other, shape, count in rivals:
            for _ in range(count):
                if effort.is_spent:
                    return None if is_behind else best
                bound: Bound = (
                    "limit" if Account(state, other).standing < standing else "guaranteed"
                )
                if (theirs := place_waiting(state, shape, effort, bound)) is None:
                    break
                transaction.add(theirs.allocation)
                is_behind = True
        return place() if is_behind else best


def turn_of(state: ClusterState, needs: PodNeeds) -> tuple[bool, float]:
    """Orders waiting pods of different teams, from the best claim."""
    team = borrower_of(state, needs.namespace)
    if team is None or could_afford(state.ledger, capped(state, needs, "guaranteed")):
        return False, 0.0
    return True, Account(state, team).standing


def place_waiting(
    state: ClusterState, shape: Shape, effort: Effort, bound: Bound = "limit"
) -> Placement | None:
    needs, table = shape.needs, state.ledger.table
    if not table.has_gap_for(max(ask.memory_mib for ask in needs.request.asks)):
        return None
    if (needs := capped(state, needs, bound)).caps:
        effort.used += _UNITS_PER_SHAPE
        if not could_afford(state.ledger, needs):
            return None
        effort.used += _UNITS_PER_TRIAL
    return state.engine.place(
        needs, table.mask_of(shape.nodes) & table.with_room_for(needs), effort
    )


def kept_for_reclaims(state: ClusterState, needs: PodNeeds) -> list[str]:
    """The nodes where the pod would take CPU or memory that is kept for another team's pod.

    kube-scheduler knows nothing of reservations, so it offers them all the same.
    """
    nodes = [
        each.allocation.node
        for each in state.reservations.of_preemptors
        if each.is_reclaim
        and not state.teams.are_together(each.allocation.namespace, needs.namespace)
    ]
    if not nodes:
        return []
    table = state.ledger.table
    return table.names_of(table.mask_of(nodes) & ~table.with_room_for(needs))
