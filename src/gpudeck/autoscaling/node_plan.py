"""Which node each waiting pod is to get, what is kept for it meanwhile, and what it is told."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from datetime import datetime
from functools import cache

from msgspec.structs import replace

from gpudeck.autoscaling import notices
from gpudeck.autoscaling.notices import Notice, NoticeReason, not_asked
from gpudeck.autoscaling.packing import Lack, Packer, Unserved
from gpudeck.autoscaling.placeholders import ZONE_LABEL
from gpudeck.autoscaling.shape_status import MOST_FAILURES, ShapeStatus
from gpudeck.autoscaling.survey import ShapeNodes
from gpudeck.autoscaling.waiters import Waiter
from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.gang_plans import WaitingMember
from gpudeck.fairshare.order import turn_of
from gpudeck.kube.isolation import isolated
from gpudeck.kube.selectors import values_named
from gpudeck.placement.allocations import Allocation
from gpudeck.placement.engine import Placement

_SHAPES_NAMED = 4


class NodePlan:
    def __init__(
        self,
        scratch: ClusterState,
        nodes: Mapping[str, ShapeNodes],
        statuses: Mapping[str, ShapeStatus],
        now: datetime,
    ) -> None:
        """It changes `scratch`. The mappings are by shape."""
        self.notices: dict[str, Notice | None] = {}
        """By UID. None leaves a pod's notice as it is."""
        self.kept: dict[str, Allocation] = {}
        """By UID, the room to reserve."""
        self.served: set[str] = set()
        """The pods for which an empty node is ready, so that they should be bound at once."""
        self.used: dict[str, bool] = {}
        """The empty nodes that have been given pods, and whether those need the node's zone."""
        self.gangs_on = defaultdict[str, set[str]](set)
        """By empty node."""
        self.empty = {each.name: each for of_shape in nodes.values() for each in of_shape.empty}
        self._scratch, self._statuses = scratch, statuses
        self._pauses = {
            name: pause for name, each in statuses.items() if (pause := each.pause(now))
        }
        shapes = [statuses[each.name].corrected(each) for each in scratch.settings.shapes]
        left = {each.name: each.max_nodes - nodes[each.name].count for each in shapes}
        self.packer = Packer(scratch, shapes, left | dict.fromkeys(self._pauses, 0))
        for each in self.empty.values():
            if each.is_new and each.problem and each.shape.name not in self._pauses:
                self.packer.expect(each.node, each.shape.name)

    def pack(self, waiters: Sequence[Waiter]) -> Iterator[None]:
        """It yields where a caller may pause."""
        borrows = cache(lambda needs: turn_of(self._scratch, needs)[0])
        queue: list[tuple[tuple[object, ...], Waiter]] = []
        for waiter in waiters:
            with isolated("finding the shapes that a pod fits"):
                first = waiter.request.largest_first[0]
                dearness = self.packer.dearness(waiter.request)
                claim = borrows(first.needs), -first.pod.spec.priority, not waiter.has_first_nodes
                age = first.pod.metadata.created, first.pod.full_name
                queue.append(((*claim, -dearness, *age), waiter))
            yield
        for _, waiter in sorted(queue, key=lambda each: each[0]):
            with isolated("packing a pod onto new nodes"):
                uids = (each.uid for each in waiter.request.members)
                self.notices |= dict.fromkeys(uids, self._place(waiter))
            yield

    def _place(self, waiter: Waiter) -> Notice | None:
        reservations, members = self._scratch.reservations, waiter.request.members
        for member in members:
            reservations.drop(reservations.find(member.uid))
        exhausted = {name for name, each in self._statuses.items() if each.has_failed(waiter.gang)}
        placed = self.packer.place(waiter.request, without=exhausted)
        if isinstance(placed, Unserved):
            return self._why_not(placed, exhausted)
        awaited = {self._awaited_shape(each.node) for each in placed.values()} - {""}
        for member in (each for each in members if each.uid in placed):
            self._take(waiter, member, placed[member.uid], waits=bool(awaited))
        if awaited:
            return notices.requested(sorted(awaited), is_gang=bool(waiter.gang))
        if any(each.node in self.empty for each in placed.values()):
            self.served.update(placed)
        return None

    def _awaited_shape(self, node: str) -> str:
        """Empty if the node takes pods already."""
        if pool := self.packer.new_nodes.get(node):
            return pool.shape
        return empty.shape.name if (empty := self.empty.get(node)) and empty.problem else ""

    def _take(
        self, waiter: Waiter, member: WaitingMember, placement: Placement, *, waits: bool
    ) -> None:
        """A gang that `waits` for some of its nodes keeps the room that it has on the others."""
        empty = self.empty.get(node := placement.node)
        if node not in self.packer.new_nodes and (waits or (empty and empty.is_new)):
            self.kept[member.uid] = _uncharged(placement, by_index=bool(empty and empty.problem))
        if empty:
            is_open = ZONE_LABEL not in empty.shape.machine.labels
            needs_zone = is_open and bool(values_named(member.pod.spec, ZONE_LABEL))
            self.used[node] = self.used.get(node, False) or needs_zone
            self.gangs_on[node].add(waiter.gang)

    def _why_not(self, unserved: Unserved, exhausted: Set[str]) -> Notice:
        if unserved.lack == Lack.BUDGET:
            return notices.OVER_LIMIT
        if unserved.lack == Lack.NODES:
            reasons = [
                f"the shape {each} {self._why_closed(each, exhausted)}" for each in unserved.shapes
            ]
            return not_asked(NoticeReason.NO_NODE_AVAILABLE, "; and ".join(reasons[:_SHAPES_NAMED]))
        overstated = [
            f"; {shape.name} overstates its nodes, which have {measured}"
            for shape in self._scratch.settings.shapes
            if (measured := self._statuses[shape.name].measured) and measured.lacks_cards_of(shape)
        ]
        why = "it fits no shape" + "".join(overstated[:_SHAPES_NAMED])
        return not_asked(NoticeReason.NO_SHAPE_FITS, why)

    def _why_closed(self, shape: str, exhausted: Set[str]) -> str:
        if shape in self._pauses:
            return str(self._pauses[shape])
        if shape in exhausted:
            return f"gave its gang only some of its nodes, {MOST_FAILURES} times"
        return "would pass its maxNodes"


def _uncharged(placement: Placement, *, by_index: bool) -> Allocation:
    """A node that is starting has not told its cards' UUIDs."""
    indexes = {share.uuid: share.index for share in placement.grant.shares}
    charges = tuple(
        each._replace(card=indexes[str(each.card)]) if by_index else each
        for each in placement.allocation.charges
    )
    return replace(placement.allocation, charges=charges, namespace="", quota_use=None)
