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
    """Each node of a pool that has no tenant takes up one placeholder in a simulation."""

    new: int = 0
    starting: list[EmptyNode] = field(default_factory=list)
    ready: list[EmptyNode] = field(default_factory=list)
    """These two have pods planned on them."""
    spare: list[EmptyNode] = field(default_factory=list)
    """Older nodes that no waiting pod can use. Each needs a placeholder, or no node is added."""
    useless: list[EmptyNode] = field(default_factory=list)
    """New nodes that none can use. They get none, so no more is bought before the deadline."""

    @property
    def placeholders(self) -> int:
        return self.new + len(self.starting) + len(self.ready) + len(self.spare)

    def is_overdue(self, standing: Sequence[Placeholder], asked_before: datetime) -> bool:
        """`standing` is from the oldest."""
        unanswered = standing[len(self.ready) + len(self.spare) :]
        return bool(
            (self.new or self.starting) and unanswered and unanswered[0].asked < asked_before
        )

    def setback(self, earlier: Setback | None, settings: Settings, now: datetime) -> Setback:
        """For a pool that is overdue."""
        timeout_s, failures = settings.node_timeout_seconds, earlier.failures if earlier else 0
        limit = format_seconds(timeout_s)
        # Long enough for every other shape to have its turn.
        until = now + timedelta(seconds=timeout_s * len(settings.shapes))
        if not (bought := self.starting + self.useless):
            message = (
                f"no node came within {limit}: its group may be at its maximum, or out of machines"
            )
            return Setback(Cause.NO_NODE_CAME, message, now, until, failures)
        node, problem = bought[0].name, bought[0].problem or "no waiting pod fits it"
        message = f"its node {node} took no pod within {limit}: {problem}"
        is_last = failures + 1 >= MOST_FAILURES
        return Setback(
            Cause.NODE_NOT_USABLE, message, now, None if is_last else until, failures + 1, node
        )


def demand_by_pool(
    empty: Collection[EmptyNode], new: Iterable[Pool], used: Mapping[str, bool]
) -> dict[Pool, Demand]:
    """`used` has the nodes with pods planned on them, and whether those pods need its zone."""
    demands = defaultdict[Pool, Demand](Demand)
    for pool in new:
        demands[pool].new += 1
    for each in empty:
        if each.name in used:
            demand = demands[Pool(each.shape.name, _zone(each) if used[each.name] else "")]
            (demand.starting if each.problem else demand.ready).append(each)
    awaiting = {pool for pool, each in demands.items() if each.new or each.starting}
    for each in empty:
        pools = [
            pool for zone in ("", _zone(each)) if (pool := Pool(each.shape.name, zone)) in awaiting
        ]
        if pools and each.name not in used:
            (demands[pools[0]].useless if each.is_new else demands[pools[0]].spare).append(each)
    return dict(demands)


def _zone(empty: EmptyNode) -> str:
    return empty.node.metadata.labels.get(ZONE_LABEL, "")
