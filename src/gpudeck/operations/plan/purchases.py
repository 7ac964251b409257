"""The nodes that the pods which `plan` could not place would need, by the leader's packing."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from gpudeck.autoscaling.packing import Packer, Unserved
from gpudeck.autoscaling.survey import measured_shapes
from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.gang_plans import GangRequest


class NewNodes(msgspec.Struct, omit_defaults=True):
    shape: str
    count: int
    zone: str = ""


def needed_nodes(
    state: ClusterState, unplaced: Sequence[GangRequest]
) -> tuple[list[NewNodes], dict[str, str]]:
    """Returns the new nodes, and each pod's shape by UID. The shape is empty on an old node."""
    shapes = measured_shapes(state)
    left = {shape.name: count for shape, count in shapes}
    packer = Packer(state.scratch_copy(), [shape for shape, _ in shapes], left)
    served = {}
    for request in sorted(unplaced, key=packer.cost_rank, reverse=True):
        if not isinstance(placed := packer.place(request), Unserved):
            for uid, placement in placed.items():
                served[uid] = pool.shape if (pool := packer.new_nodes.get(placement.node)) else ""
    counts = Counter(packer.new_nodes.values())
    pools = sorted(counts, key=lambda pool: (list(left).index(pool.shape), pool.zone))
    return [NewNodes(pool.shape, counts[pool], pool.zone) for pool in pools], served
