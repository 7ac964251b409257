"""Who gets free room first: teams within their guarantees, and then borrowers by weight.

kube-scheduler tries pods by priority and age, so this order has to be kept as each is placed.
"""

from collections.abc import Callable

from gpudeck.cluster.contenders import Shape
from gpudeck.cluster.state import ClusterState
from gpudeck.fairshare.accounts import Account, Bound, borrower_of, capped
from gpudeck.kube.objects import Pod
from gpudeck.model.reasons import Reason, ReasonCode
from gpudeck.placement.caps import could_afford
from gpudeck.placement.effort import Effort
from gpudeck.placement.engine import Placement
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.reservations import (
    GangReservation,
    GatheredReservation,
    NewNodeReservation,
    PreemptorReservation,
    Reservation,
)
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


def gives_way(state: ClusterState, room: GatheredReservation, pod: Pod, needs: PodNeeds) -> bool:
    """Gathered room is no obstacle to its own waiter, nor to a pod that could evict that."""
    gang = state.gangs.of(room.pod)
    if room.pod == pod.metadata.uid or (gang and gang is state.gangs.of(pod.metadata.uid)):
        return True
    if state.teams.are_together(room.needs.namespace, needs.namespace):
        return room.priority < pod.spec.priority
    is_guaranteed = state.teams.of(needs.namespace) and not turn_of(state, needs)[0]
    return room.is_borrowed and bool(is_guaranteed)


def kept_for_others(state: ClusterState, pod: Pod, needs: PodNeeds) -> list[str]:
    """The nodes where the pod would take CPU or memory that is kept for a pod still to come.

    kube-scheduler knows nothing of reservations, so it offers them all the same.
    """

    def keeps_out(room: Reservation) -> bool:
        if isinstance(room, PreemptorReservation):
            if state.teams.are_together(room.allocation.namespace, needs.namespace):
                return room.is_for_gang and room.priority >= pod.spec.priority
            return room.is_for_gang or room.is_reclaim
        if isinstance(room, GatheredReservation):
            return not gives_way(state, room, pod, needs)
        return isinstance(room, GangReservation | NewNodeReservation)

    nodes = [each.allocation.node for each in state.reservations.by_key.values() if keeps_out(each)]
    if not nodes:
        return []
    table = state.ledger.table
    return table.names_of(table.mask_of(nodes) & ~table.with_room_for(needs))
