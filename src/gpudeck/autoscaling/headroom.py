"""How many more nodes each pool may get."""

from collections import Counter
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field

from gpudeck.autoscaling.placeholders import Pool


@dataclass(frozen=True)
class Headroom:
    by_shape: Mapping[str, int]
    """Each shape's maxNodes, less the nodes that exist."""
    paused: Set[Pool] = frozenset()
    """A paused pool that has no zone stands for the whole shape."""
    coming: Counter[Pool] = field(default_factory=Counter)
    """The nodes that an autoscaler may have launched, and that have not registered yet."""

    def left(self, pool: Pool, planned: Counter[Pool]) -> int:
        """`planned` has the new nodes of the plan so far."""
        if pool in self.paused or Pool(pool.shape) in self.paused:
            return 0
        most = self.by_shape[pool.shape]
        anywhere = Pool(pool.shape)
        zonal = {other for other in planned | self.coming if other.shape == pool.shape} - {anywhere}
        in_zones = sum(planned[other] for other in zonal)
        left = most - in_zones - planned[anywhere]
        if not (pool.zone or in_zones):
            return left
        # A node that is coming in another zone does not take up a zone's placeholder. And a
        # placeholder without a zone may move to a node that was launched for a zone, so that the
        # autoscaler launches a node there again. Such a placeholder therefore counts twice.
        most -= sum(max(planned[other], self.coming[other]) for other in zonal - {pool})
        if pool.zone:
            most -= max(planned[anywhere], self.coming[anywhere]) + planned[anywhere]
        else:
            most = min(most // 2, most - self.coming[anywhere])
        return min(left, max(most, self.coming[pool]) - planned[pool])

    def allows(self, more: Iterable[Pool], planned: Counter[Pool]) -> bool:
        planned = planned.copy()
        for pool in more:
            if self.left(pool, planned) <= 0:
                return False
            planned[pool] += 1
        return True
