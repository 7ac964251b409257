"""Which node each waiting pod is to get, what is kept for it meanwhile, and what it is told."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace as replace_fields
from datetime import datetime
from functools import cache
from operator import itemgetter
from typing import NamedTuple

from msgspec.structs import replace

from gpudeck.autoscaling import notices
from gpudeck.autoscaling.notices import Notice, NoticeReason, has_notice, not_asked
from gpudeck.autoscaling.packing import Lack, Packer, Unserved
from gpudeck.autoscaling.placeholders import ZONE_LABEL
from gpudeck.autoscaling.shape_status import MOST_FAILURES, ShapeStatus
from gpudeck.autoscaling.survey import ShapeNodes
from gpudeck.cluster.convert import workload_of
from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.entries import Certainty, Entry
from gpudeck.decisions.gang_plans import GangRequest, WaitingMember
from gpudeck.decisions.gang_requests import why_incomplete
from gpudeck.decisions.queue import Queue
from gpudeck.kube.fit_errors import fit_error_of
from gpudeck.kube.isolation import isolated
from gpudeck.kube.selectors import values_named
from gpudeck.model.kept_room import Purpose
from gpudeck.placement.allocations import Allocation
from gpudeck.placement.engine import Placement

_SHAPES_NAMED = 4


class _Leftover(NamedTuple):
    request: GangRequest
    gang: str
    """This is empty for a lone pod."""


class NodePlan:
    def __init__(
        self,
        scratch: ClusterState,
        nodes: Mapping[str, ShapeNodes],
        statuses: Mapping[str, ShapeStatus],
        now: datetime,
    ) -> None:
        """The plan changes `scratch`. Both mappings are by the name of a shape."""
        self.notices: dict[str, Notice | None] = {}
        """What each pod is told, by UID. None leaves a pod's notice as it is."""
        self.kept: dict[str, Allocation] = {}
        """By UID, the room to reserve."""
        self.served: set[str] = set()
        """The pods for which an empty node is ready, so that they should be bound at once."""
        self.used: dict[str, bool] = {}
        """The empty nodes that have been given pods, and whether those need the node's zone."""
        self.gangs_on = defaultdict[str, set[str]](set)
        """The gangs that are planned on each empty node."""
        self.empty = {each.name: each for of_shape in nodes.values() for each in of_shape.empty}
        self._with_empty = cache(lambda nodes, eligible: nodes.union(eligible & self.empty.keys()))
        self._scratch = scratch
        self._statuses = statuses
        self._pauses = {
            name: pause for name, each in statuses.items() if (pause := each.pause(now))
        }
        shapes = [statuses[each.name].corrected(each) for each in scratch.settings.shapes]
        left = {each.name: each.max_nodes - nodes[each.name].count for each in shapes}
        self.packer = Packer(scratch, shapes, left | dict.fromkeys(self._pauses, 0))
        for each in self.empty.values():
            if each.is_new and each.problem and each.shape.name not in self._pauses:
                self.packer.expect(each.node, each.shape.name)

    def pack(self, state: ClusterState, queue: Queue) -> Iterator[None]:
        """Packs the entries that a new node could help. Yields wherever the caller may pause."""
        given_up = {
            workload_of(pod) or uid
            for uid, pod in state.pods.unbound.items()
            if has_notice(pod, NoticeReason.NODE_DID_NOT_HELP)
        }
        self.notices = dict.fromkeys(uid for uid in state.pods.unbound if uid in state.holds)
        leftovers = []
        for turn in queue.in_order():
            entry = turn.entry
            with isolated("finding the shapes that a pod fits"):
                if entry.has_firm_room(state):
                    self.notices |= dict.fromkeys(entry.pods)
                elif request := self._request(state, entry, given_up):
                    purposes = {room.purpose for room in entry.reservations(state)}
                    has_nodes = entry.gang and Purpose.NEW_NODE in purposes
                    # Among entries of equal precedence, packing the costliest first saves nodes.
                    packing = not has_nodes, -self.packer.cost_rank(request)
                    gang = str(entry.gang or "")
                    leftovers.append(((turn.rank.precedence, packing), _Leftover(request, gang)))
            yield
        for _, leftover in sorted(leftovers, key=itemgetter(0)):
            with isolated("packing a pod onto new nodes"):
                uids = (member.uid for member in leftover.request.members)
                self.notices |= dict.fromkeys(uids, self._place(leftover))
            yield

    def _request(
        self, state: ClusterState, entry: Entry, given_up: Set[object]
    ) -> GangRequest | None:
        gang = state.gangs.of(entry.first.uid)
        if entry.gang and (gang is None or why_incomplete(gang, state.gangs.progress(gang))):
            return None
        is_untried = not (entry.first.offered or entry.first.is_turned_away)
        request = entry.request(state, Certainty.LIKELY if is_untried else Certainty.SURE)
        members = []
        for member in request.members:
            error = fit_error_of(member.pod)
            is_refused = error.summary and not error.fails_before_nodes
            is_there = member.uid in state.pods.unbound
            if is_refused and is_there and (member.needs.workload or member.uid) not in given_up:
                # An empty node counts whatever kube-scheduler says, as a new one would be the same.
                eligible = state.node_filters.eligible_names(member.pod)
                members.append(
                    replace_fields(member, nodes=self._with_empty(member.nodes, eligible))
                )
        request = replace_fields(request, members=members)
        return request if members and request.has_enough_members else None

    def _place(self, leftover: _Leftover) -> Notice | None:
        reservations, members = self._scratch.reservations, leftover.request.members
        for member in members:
            reservations.drop(reservations.find(member.uid))
        exhausted = {
            name for name, each in self._statuses.items() if each.has_failed(leftover.gang)
        }
        placed = self.packer.place(leftover.request, without=exhausted)
        if isinstance(placed, Unserved):
            return self._why_not(placed, exhausted)
        awaited = {self._awaited_shape(each.node) for each in placed.values()} - {""}
        for member in (each for each in members if each.uid in placed):
            self._take(leftover, member, placed[member.uid], waits=bool(awaited))
        if awaited:
            return notices.requested(sorted(awaited), is_gang=bool(leftover.gang))
        if any(each.node in self.empty for each in placed.values()):
            self.served.update(placed)
        return None

    def _awaited_shape(self, node: str) -> str:
        """Returns the shape of a node that has yet to come or to start, and otherwise nothing."""
        if pool := self.packer.new_nodes.get(node):
            return pool.shape
        return empty.shape.name if (empty := self.empty.get(node)) and empty.problem else ""

    def _take(
        self, leftover: _Leftover, member: WaitingMember, placement: Placement, *, waits: bool
    ) -> None:
        """A gang that `waits` for some of its nodes keeps the room that it has on the others."""
        empty = self.empty.get(node := placement.node)
        if node not in self.packer.new_nodes and (waits or (empty and empty.is_new)):
            self.kept[member.uid] = _uncharged(placement, by_index=bool(empty and empty.problem))
        if empty:
            is_open = ZONE_LABEL not in empty.shape.machine.labels
            needs_zone = is_open and bool(values_named(member.pod.spec, ZONE_LABEL))
            self.used[node] = self.used.get(node, False) or needs_zone
            self.gangs_on[node].add(leftover.gang)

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
