"""How many placeholders a pool needs, and whether its autoscaler is overdue."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from gpudeck.autoscaling.placeholders import ZONE_LABEL, Placeholder, Pool
from gpudeck.autoscaling.shape_status import MOST_FAILURES, Cause, Setback
from gpudeck.autoscaling.survey import EmptyNode
from gpudeck.model.durations import format_seconds
from gpudeck.model.settings import Settings


@dataclass
class Demand:
    """In an autoscaler's simulation, each node that has no tenant takes up one placeholder."""

    new: int = 0
    starting: list[EmptyNode] = field(default_factory=list)
    ready: list[EmptyNode] = field(default_factory=list)
    """The nodes in `starting` and in `ready` have pods planned on them."""
    spare: list[EmptyNode] = field(default_factory=list)
    """Older nodes that no waiting pod can use. Each needs a placeholder, or no node is added."""
    useless: list[EmptyNode] = field(default_factory=list)
    """New nodes that no pod can use. They get no placeholder, so that no more are bought."""

    @property
    def placeholders(self) -> int:
        return self.new + len(self.starting) + len(self.ready) + len(self.spare)

    def is_overdue(self, standing: Sequence[Placeholder], asked_before: datetime) -> bool:
        """`standing` has the oldest placeholder first."""
        unanswered = standing[len(self.ready) + len(self.spare) :]
        is_awaited = bool((self.new or self.starting) and unanswered)
        return is_awaited and unanswered[0].asked < asked_before

    def setback(
        self, earlier: Setback | None, settings: Settings, now: datetime, *, zones: int
    ) -> Setback:
        """Returns the setback of a pool that is overdue. The pods could use so many `zones`."""
        timeout_s = settings.node_timeout_seconds
        failures = earlier.failures if earlier else 0
        timeout = format_seconds(timeout_s)
        # The pause is long enough for every other shape and zone to have its turn.
        until = now + timedelta(seconds=timeout_s * len(settings.shapes) * zones)
        if not (bought := self.starting + self.useless):
            cause = "its group may be at its maximum, or out of machines"
            message = f"no node came within {timeout}: {cause}"
            return Setback(Cause.NO_NODE_CAME, message, now, until, failures)
        node = bought[0].name
        problem = bought[0].problem or "no waiting pod fits it"
        message = f"its node {node} took no pod within {timeout}: {problem}"
        is_last = failures + 1 >= MOST_FAILURES
        return Setback(
            Cause.NODE_NOT_USABLE, message, now, None if is_last else until, failures + 1, node
        )


def demand_by_pool(
    empty: Collection[EmptyNode], new: Iterable[Pool], used: Mapping[str, bool]
) -> dict[Pool, Demand]:
    """`used` has the nodes with pods planned on them, and whether the pods need the zone."""
    demands = defaultdict[Pool, Demand](Demand)
    for pool in new:
        demands[pool].new += 1
    # A placeholder without a zone could take the node of one with a zone, which would then buy
    # another. So the placeholders of a shape's existing nodes are of the same kind as its others.
    growing = {pool.shape for pool in demands}
    zonal = {pool.shape for pool in demands if pool.zone}
    zonal |= {node.shape.name for node in empty if used.get(node.name)} - growing
    for node in empty:
        if node.name in used:
            has_zone = node.shape.name in zonal
            demand = demands[Pool(node.shape.name, _zone(node) if has_zone else "")]
            (demand.starting if node.problem else demand.ready).append(node)
    awaiting = {pool for pool, demand in demands.items() if demand.new or demand.starting}
    for node in (node for node in empty if node.name not in used):
        pools = (Pool(node.shape.name, zone) for zone in (_zone(node), ""))
        if awaited := next((demands[pool] for pool in pools if pool in awaiting), None):
            (awaited.useless if node.is_new else awaited.spare).append(node)
    return dict(demands)


def _zone(empty: EmptyNode) -> str:
    return empty.node.metadata.labels.get(ZONE_LABEL, "")
