"""The leader's holds and reservations, in the form that it shows them to the commands."""

from collections.abc import Iterator

from gpudeck.cluster.state import ClusterState
from gpudeck.model.kept_room import KeptRoom, KeptRooms, Purpose
from gpudeck.placement.allocations import Allocation
from gpudeck.placement.reservations import (
    DefragReservation,
    GangReservation,
    GatheredReservation,
    NewNodeReservation,
    PreemptorReservation,
)

# The Lease is written every few seconds, so the record of a large gang names only this many.
_MOST_CARDS_ON_LEASE = 512
_PURPOSES = {
    GatheredReservation: Purpose.GATHERING,
    PreemptorReservation: Purpose.PREEMPTION,
    GangReservation: Purpose.GANG,
    NewNodeReservation: Purpose.NEW_NODE,
    DefragReservation: Purpose.DEFRAG,
}


def kept_rooms(state: ClusterState) -> Iterator[KeptRoom]:
    for each in state.reservations.by_key.values():
        yield _room(state, each.pod, each.allocation, _PURPOSES[type(each)])
    for uid in state.holds:
        yield _room(state, uid, state.ledger.allocations[uid], Purpose.BINDING)


def record_for_lease(state: ClusterState) -> str:
    """A hold is over before the Lease is read, and defrag's room is on the nodes already."""
    gathered, held, cards = list[KeptRoom](), list[KeptRoom](), 0
    for room in kept_rooms(state):
        cards += max(1, len(room.shares))
        if cards <= _MOST_CARDS_ON_LEASE and room.purpose not in (Purpose.BINDING, Purpose.DEFRAG):
            (gathered if room.purpose == Purpose.GATHERING else held).append(room)
    return KeptRooms(1, tuple(gathered), tuple(held)).encode() if gathered or held else ""


def _room(state: ClusterState, pod: str, allocation: Allocation, purpose: Purpose) -> KeptRoom:
    host = state.ledger.hosts.get(allocation.node)
    indexes = {card.uuid: card.index for card in host.cards} if host else {}
    shares = tuple(each.as_share(indexes) for each in allocation.charges if each.card in indexes)
    on_host = allocation.cpu_milli, allocation.memory_mib
    return KeptRoom(pod, allocation.node, shares, *on_host, purpose)
