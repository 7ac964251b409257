"""One look at the cluster: which nodes to ask for, and what to tell the pods that wait."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta

from msgspec.structs import replace

from gpudeck.autoscaling.demand import Demand, demand_by_pool
from gpudeck.autoscaling.node_plan import NodePlan
from gpudeck.autoscaling.placeholders import ZONE_LABEL, Placeholder, Pool
from gpudeck.autoscaling.shape_status import ShapeReport, ShapeStatus
from gpudeck.autoscaling.survey import ShapeNodes, measure, survey
from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.queue import Queue
from gpudeck.model.kept_room import Purpose

# A pod that is due to be gone within about the time that a node takes to start counts as gone.
_LEAVING_SOON = timedelta(minutes=2)


class Review:
    """A review changes nothing in the cluster. `run` fills in its attributes."""

    def __init__(
        self,
        state: ClusterState,
        queue: Queue,
        standing: Sequence[Placeholder],
        statuses: Mapping[str, ShapeStatus],
    ) -> None:
        self.statuses = dict(statuses)
        """The status of each shape, including what this review has learnt."""
        self.nodes = {shape.name: ShapeNodes() for shape in state.settings.shapes}
        self.standing = defaultdict[Pool, list[Placeholder]](list)
        """The placeholders of each pool, with the oldest first."""
        self.demands: dict[Pool, Demand] = {}
        self.plan: NodePlan
        self.has_paused = False
        """Whether the review has paused a shape, which outdates every result but `statuses`."""
        self._state = state
        self._now = state.clock.now()
        self._queue = queue
        self._asked_before = self._now - timedelta(seconds=state.settings.node_timeout_seconds)
        for placeholder in sorted(standing):
            self.standing[placeholder.pool].append(placeholder)

    def run(self) -> Iterator[None]:
        """Yields wherever the caller may pause."""
        # 1. The existing nodes show what a shape really is, and whether the shape works again.
        scratch = self._scratch_copy()
        new_since = dict.fromkeys(self.nodes, self._asked_before)
        for pool, (oldest, *_) in self.standing.items():
            new_since[pool.shape] = min(new_since[pool.shape], oldest.asked)
        yield from survey(scratch, self.nodes, new_since)
        self._learn(scratch)
        self._release_leaving(scratch)

        # 2. The entries that the cycle has left are packed onto those nodes, and onto new ones.
        self.plan = plan = NodePlan(scratch, self.nodes, self.statuses, self._now)
        yield from plan.pack(self._state, self._queue, self._ordered())

        # 3. Each node that is planned on, and has no tenant yet, needs a placeholder.
        self.demands = demand_by_pool(
            plan.empty.values(), plan.packer.new_nodes.values(), plan.used
        )

        # 4. A shape whose nodes are overdue is not asked for again for a while.
        overdue = {
            pool.shape: demand
            for pool, demand in self.demands.items()
            if demand.is_overdue(self.standing[pool], self._asked_before)
        }
        for shape, demand in overdue.items():
            self._pause(shape, demand)

    def answered(self, pool: Pool) -> int:
        """Returns how many of a pool's placeholders have got a node that now has a tenant."""
        standing = self.standing[pool]
        return sum(
            node.metadata.created >= standing[0].asked
            and pool.zone in ("", node.metadata.labels.get(ZONE_LABEL))
            for node, _ in (self.nodes[pool.shape].unlabelled if standing else ())
        )

    def reports(self, placeholders: Counter[Pool]) -> list[ShapeReport]:
        return [
            ShapeReport(
                shape.name,
                self.nodes[shape.name].count,
                shape.max_nodes,
                sum(count for pool, count in placeholders.items() if pool.shape == shape.name),
                self.statuses[shape.name].pause(self._now) is not None,
            )
            for shape in self._state.settings.shapes
        ]

    def _ordered(self) -> Counter[Pool]:
        """Returns how many of each pool's placeholders have no node yet."""
        ordered = Counter(
            {pool: len(self.standing[pool]) - self.answered(pool) for pool in self.standing}
        )
        for shape, nodes in self.nodes.items():
            for empty in nodes.empty:
                zonal = Pool(shape, empty.node.metadata.labels.get(ZONE_LABEL, ""))
                ordered[zonal if ordered[zonal] > 0 else Pool(shape)] -= 1
        return +ordered

    def _scratch_copy(self) -> ClusterState:
        scratch = self._state.scratch_copy()
        for room in self._state.reservations:
            # New nodes are shared out afresh. Gathered room is lifted only for its own entry.
            if room.purpose == Purpose.NEW_NODE:
                scratch.ledger.release(room.key)
            elif not room.terms.is_firm:
                scratch.reservations.add(room)
        return scratch

    def _release_leaving(self, scratch: ClusterState) -> None:
        pods = self._state.pods
        for uid in pods.leaving:
            due = datetime.fromisoformat(pods.occupants[uid].metadata.deletion_timestamp or "")
            if abs(due - self._now) < _LEAVING_SOON:
                scratch.ledger.release(uid)

    def _learn(self, scratch: ClusterState) -> None:
        waiting = {str(name) for name, gang in scratch.gangs.by_name.items() if gang.waiting}
        for shape, nodes in self.nodes.items():
            # A later gang of the same name starts afresh.
            unfinished = self.statuses[shape].unfinished_gangs.items()
            status = replace(
                self.statuses[shape],
                unfinished_gangs={gang: times for gang, times in unfinished if gang in waiting},
            )
            if nodes.largest:
                status = replace(status, measured=measure(scratch.ledger, nodes.largest))
            if (setback := status.setback) and any(
                node.metadata.name == setback.node or node.metadata.created > setback.at
                for node in nodes.occupied
            ):
                status = replace(status, setback=None)
            self.statuses[shape] = status

    def _pause(self, shape: str, demand: Demand) -> None:
        status = self.statuses[shape]
        self.has_paused = True
        unfinished = Counter(status.unfinished_gangs)
        gangs = {gang for node in demand.ready for gang in self.plan.gangs_on[node.name]}
        unfinished.update(gangs - {""})
        setback = demand.setback(status.setback, self._state.settings, self._now)
        self.statuses[shape] = replace(status, setback=setback, unfinished_gangs=dict(unfinished))
