"""Which nodes the pods that `plan` could not place would need, by the leader's own packing."""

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
    """Also, by UID, the shape that each pod would get. That of a gang's member may be empty."""
    shapes = measured_shapes(state)
    left = {shape.name: count for shape, count in shapes}
    packer, served = Packer(state.scratch_copy(), [shape for shape, _ in shapes], left), {}
    for request in sorted(unplaced, key=packer.cost_rank, reverse=True):
        if not isinstance(placed := packer.place(request), Unserved):
            for uid, each in placed.items():
                served[uid] = pool.shape if (pool := packer.new_nodes.get(each.node)) else ""
    counts = Counter(packer.new_nodes.values())
    pools = sorted(counts, key=lambda pool: (list(left).index(pool.shape), pool.zone))
    return [NewNodes(pool.shape, counts[pool], pool.zone) for pool in pools], served
