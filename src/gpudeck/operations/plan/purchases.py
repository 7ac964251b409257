"""The nodes that the pods which `plan` could not place would need, by the leader's packing."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from gpudeck.autoscaling.headroom import Headroom
from gpudeck.autoscaling.packing import Packer
from gpudeck.autoscaling.savings import Packed, lower_price
from gpudeck.autoscaling.survey import measured_shapes
from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.gang_members import GangRequest


class NewNodes(msgspec.Struct, omit_defaults=True):
    shape: str
    count: int
    zone: str = ""
    price: float | None = None
    """What all of these nodes cost for an hour, if the shapes have prices."""


def needed_nodes(
    state: ClusterState, unplaced: Sequence[GangRequest]
) -> tuple[list[NewNodes], dict[str, str]]:
    """Returns the new nodes, and each pod's shape by UID. The shape is empty on an old node."""
    shapes = measured_shapes(state)
    left = {shape.name: count for shape, count in shapes}
    packer = Packer(state.scratch_copy(), [shape for shape, _ in shapes], Headroom(left))
    costliest_first = sorted(unplaced, key=packer.cost_rank, reverse=True)
    entries = [Packed(request, packer.place(request)) for request in costliest_first]
    list(lower_price(packer, entries, Counter()))
    served = {
        uid: pool.shape if (pool := packer.new_nodes.get(placement.node)) else ""
        for entry in entries
        for uid, placement in entry.placements.items()
    }
    counts = Counter(packer.new_nodes.values())
    pools = sorted(counts, key=lambda pool: (list(left).index(pool.shape), pool.zone))
    new_nodes = []
    for pool in pools:
        price = packer.shapes[pool.shape].price
        total = None if price is None else float(counts[pool] * price)
        new_nodes.append(NewNodes(pool.shape, counts[pool], pool.zone, total))
    return new_nodes, served
