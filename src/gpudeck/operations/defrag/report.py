"""A plan of moves, as `gpudeck defrag -o json` prints it."""

import msgspec

from gpudeck.operations.defrag.planner import Stage, moved_pod
from gpudeck.placement.allocations import Allocation
from gpudeck.snapshots.snapshot import Snapshot


class Spot(msgspec.Struct):
    node: str
    cards: list[int]

    def __str__(self) -> str:
        return f"{self.node} card {', '.join(map(str, self.cards))}"


class PlannedMove(msgspec.Struct):
    namespace: str
    name: str
    source: Spot = msgspec.field(name="from")
    target: Spot = msgspec.field(name="to")


class PlannedGain(msgspec.Struct, rename="camel", omit_defaults=True):
    moves: list[PlannedMove]
    room: Spot
    pod: str | None
    """The waiting pod that fits after the moves, or None if they free a whole card or node."""
    empties_node: bool = False

    def __str__(self) -> str:
        if self.empties_node:
            return f"{self.room.node} has no GPU pods"
        return f"{self.pod} fits on {self.room}" if self.pod else f"{self.room} is wholly free"


def described(snapshot: Snapshot, stage: Stage) -> PlannedGain:
    def spot(allocation: Allocation) -> Spot:
        host = snapshot.state.ledger.hosts[allocation.node]
        uuids = {charge.card for charge in allocation.charges}
        indexes = sorted(card.index for card in host.cards if card.uuid in uuids)
        return Spot(host.name, indexes)

    moves = []
    for move in stage.gain.moves:
        pod = moved_pod(snapshot, move).metadata
        spots = spot(move.source), spot(move.target.allocation)
        moves.append(PlannedMove(pod.namespace, pod.name, *spots))
    waiter = stage.waiter.full_name if stage.waiter else None
    return PlannedGain(moves, spot(stage.gain.room.allocation), waiter, stage.empties_node)
