"""Packs pods onto a cluster and onto as few new nodes as possible."""

import itertools
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from gpudeck.autoscaling.notices import NoticeReason
from gpudeck.autoscaling.placeholders import ZONE_LABEL, Pool, pool_labels
from gpudeck.cluster.described import node_of, open_host
from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.gang_plans import GangPlan, GangRequest, WaitingMember, plan_gang
from gpudeck.decisions.placing import best_placement
from gpudeck.fairshare.accounts import capped
from gpudeck.kube.affinity import keeps_apart, repelling_keys, shares_host_port
from gpudeck.kube.objects import Node, Pod
from gpudeck.kube.selectors import node_rules, values_named
from gpudeck.model.reasons import ReasonCode
from gpudeck.model.shapes import NodeShape
from gpudeck.model.simulated_nodes import SimulatedNode
from gpudeck.placement.allocations import Reserved
from gpudeck.placement.engine import Placement

_CAP_CODES = {ReasonCode.OVER_TEAM_LIMIT, ReasonCode.NO_TEAM_BUDGET, ReasonCode.OVER_QUOTA}
_ZONES_TRIED = 8


class Unserved(NamedTuple):
    reason: NoticeReason
    shapes: Sequence[str]
    """The shapes that the pods fit."""


class Packer:
    """A packer changes the state that it is given. A lone pod is a gang of one."""

    def __init__(
        self, state: ClusterState, shapes: Sequence[NodeShape], nodes_left: Mapping[str, int]
    ) -> None:
        self.new_nodes: dict[str, Pool] = {}
        """The imagined nodes that have been given pods."""
        self.shapes = {shape.name: shape for shape in shapes}
        """The cheapest shape is first."""
        self._state = state
        self._left = dict(nodes_left)
        self._starting: list[str] = []
        self._spares: defaultdict[Pool, list[str]] = defaultdict(list)
        self._numbers = itertools.count()
        self._pool_by_node: dict[str, Pool] = {}
        self._node_by_pod: dict[str, str] = {}
        self._pod_counts = Counter[str]()
        self._pods: dict[str, Pod] = {}
        self._has_exclusive_pods = False
        self._pools: dict[Hashable, list[Pool]] = {}
        self._unserved: dict[Hashable, Unserved] = {}

    def expect(self, node: Node, shape: str) -> None:
        """Assumes that a starting node will turn out as its shape says."""
        machine = self.shapes[shape].machine.named(node.metadata.name)
        self._put(replace(machine, labels=node.metadata.labels))
        self._starting.append(machine.name)

    def cost_rank(self, request: GangRequest) -> int:
        """Returns the position of the costliest shape that any of the pods needs."""
        names = list(self.shapes)
        pools = (self._pools_for(alike[0]) for alike in request.by_signature.values())
        return max((names.index(fitting[0].shape) for fitting in pools if fitting), default=0)

    def place(
        self,
        request: GangRequest,
        *,
        without: Set[str] = frozenset(),
        preferred: Sequence[str] = (),
    ) -> dict[str, Placement] | Unserved:
        """Returns the placements by UID. The shapes in `without` may not grow for these pods.

        A new node is of the first `preferred` shape that fits, or else of the cheapest that fits.
        """
        firsts = [alike[0] for alike in request.by_signature.values()]
        signatures = tuple(
            (_signature(first), first.nodes, first.role, len(rest))
            for first, *rest in request.by_signature.values()
        )
        key = signatures, request.needed.members, request.topology, *request.near, *without
        if key in self._unserved:
            return self._unserved[key]
        fitting = {
            pool for first in firsts if first.needs.request.asks for pool in self._pools_for(first)
        }
        order = [*preferred, *self.shapes]
        pools = sorted(fitting, key=lambda pool: (order.index(pool.shape), pool.zone))
        growing = [
            pool for pool in pools if pool.shape not in without and self._left[pool.shape] > 0
        ]
        is_single = len(request.members) == 1 and not request.topology
        placements = (self._place_pod if is_single else self._place_gang)(request, growing)
        if not placements:
            shapes = list(dict.fromkeys(pool.shape for pool in pools))
            self._unserved[key] = Unserved(self._why_unserved(request, pools), shapes)
            return self._unserved[key]
        for member in request.members:
            self._pods[member.uid] = member.pod
            self._has_exclusive_pods |= keeps_apart(member.pod)
        self.put_back(placements)
        return placements

    def put_back(self, placements: Mapping[str, Placement]) -> None:
        """Takes room that `place` has found, and that is still free."""
        for uid, placement in placements.items():
            self._state.ledger.put(_key(uid), placement.allocation)
            self._node_by_pod[uid] = node = placement.node
            self._pod_counts[node] += 1
            if (pool := self._pool_by_node.get(node)) and node not in self.new_nodes:
                self._spares[pool].remove(node)
                self.new_nodes[node] = pool
                self._left[pool.shape] -= 1

    def remove(self, uids: Iterable[str]) -> None:
        """Frees the room of those pods that have any, and gives up the nodes left empty."""
        self._unserved.clear()
        for uid in filter(self._node_by_pod.__contains__, uids):
            self._state.ledger.release(_key(uid))
            self._pod_counts[node := self._node_by_pod.pop(uid)] -= 1
            if not self._pod_counts[node] and (pool := self.new_nodes.pop(node, None)):
                insort(self._spares[pool], node)
                self._left[pool.shape] += 1

    def _place_pod(self, request: GangRequest, pools: list[Pool]) -> dict[str, Placement]:
        state = self._state
        (member,) = request.members
        pod = member.pod
        barred = self._barred(pod)
        tiers = itertools.chain(
            [member.nodes.difference(self._starting) if self._starting else member.nodes],
            (self._suiting(pod, names) for names in (self._starting, self.new_nodes)),
            (self._suiting(pod, self._spare(pool, 1)) for pool in pools),
        )
        needs = capped(state, member.needs)
        for names in tiers:
            table = state.ledger.table
            nodes = table.mask_of(names) & ~table.mask_of(barred) & table.with_room_for(needs)
            if nodes.any() and (best := best_placement(state, needs, pod.spec.tolerations, nodes)):
                return {member.uid: best}
        return {}

    def _place_gang(self, request: GangRequest, pools: list[Pool]) -> dict[str, Placement]:
        """A gang is offered as few nodes as will do, so that it uses the nodes that have come."""
        members = request.needed.members
        promised = [*self._starting, *self.new_nodes]
        by_pool = [self._spare(pool, min(members, self._left[pool.shape])) for pool in pools]
        by_shape = dict(zip((pool.shape for pool in pools), by_pool, strict=True))
        together = [list(itertools.chain(*by_shape.values()))] if len(by_shape) > 1 else []
        for spares in [*by_pool, *together] or [[]]:
            if placements := self._on_fewest(request, promised + spares):
                return placements
        return {}

    def _on_fewest(self, request: GangRequest, nodes: list[str]) -> dict[str, Placement]:
        plan = cache(lambda count: self._plan(request, nodes[:count]))
        if not plan(len(nodes)).is_whole:
            return {}
        fewest = bisect_left(range(len(nodes)), True, key=lambda count: plan(count).is_whole)
        return dict(plan(fewest).placements)

    def _plan(self, request: GangRequest, more: Sequence[str], *, counts: bool = False) -> GangPlan:
        nodes = {}
        for signature, (first, *_) in request.by_signature.items():
            suiting = first.nodes.difference(self._starting).union(self._suiting(first.pod, more))
            nodes[signature] = suiting - self._barred(first.pod)
        members = [replace(member, nodes=nodes[member.signature]) for member in request.members]
        return plan_gang(self._state, replace(request, members=members), counts=counts)

    def _why_unserved(self, request: GangRequest, pools: list[Pool]) -> NoticeReason:
        if not pools:
            return NoticeReason.NO_SHAPE_FITS
        spares = [name for pool in pools for name in self._spare(pool, request.needed.members)]
        plan = self._plan(request, spares, counts=True)
        if plan.is_whole:
            return NoticeReason.NO_NODE_AVAILABLE
        is_capped = any(reason.code in _CAP_CODES for reason in plan.reasons)
        return NoticeReason.OVER_LIMIT if is_capped else NoticeReason.NO_SHAPE_FITS

    def _pools_for(self, member: WaitingMember) -> list[Pool]:
        """Returns the pools in which one empty node would take the pod, with the cheapest first."""
        if (key := _signature(member)) not in self._pools:
            zones = ["", *values_named(member.pod.spec, ZONE_LABEL)[:_ZONES_TRIED]]
            pools = (self._pool_of(shape, zones, member) for shape in self.shapes.values())
            self._pools[key] = list(filter(None, pools))
        return self._pools[key]

    def _pool_of(self, shape: NodeShape, zones: list[str], member: WaitingMember) -> Pool | None:
        for zone in zones[:1] if ZONE_LABEL in shape.machine.labels else zones:
            names = self._suiting(member.pod, self._spare(pool := Pool(shape.name, zone), 1))
            table = self._state.ledger.table
            nodes = table.mask_of(names) & table.with_room_for(member.needs)
            if self._state.engine.place(member.needs, nodes):
                return pool
        return None

    def _spare(self, pool: Pool, count: int) -> list[str]:
        """Returns imagined nodes that are still empty, and creates more if they are needed."""
        shape = self.shapes[pool.shape]
        spares = self._spares[pool]
        labels = pool_labels(shape, pool.zone)
        while len(spares) < count:
            # No real node has such a name. It sorts last, so real nodes win the engine's ties.
            spares.append(f"~{next(self._numbers):06}")
            self._pool_by_node[spares[-1]] = pool
            self._put(replace(shape.machine.named(spares[-1]), labels=labels))
        return spares[:count]

    def _put(self, machine: SimulatedNode) -> None:
        self._state.nodes.put_host(node_of(machine), open_host(machine))

    def _suiting(self, pod: Pod, names: Collection[str]) -> list[str]:
        table = self._state.ledger.table
        suits = self._state.node_filters.check(pod, table.mask_of(names)).yes
        return [name for name in names if suits[table.columns[name]]]

    def _barred(self, pod: Pod) -> set[str]:
        """Returns the nodes where a pod that has been packed keeps this pod out."""
        if not (self._has_exclusive_pods or keeps_apart(pod)):
            return set()
        return {
            node
            for uid, node in self._node_by_pod.items()
            if shares_host_port(pod, self._pods[uid]) or any(repelling_keys(pod, self._pods[uid]))
        }


def _key(uid: str) -> Reserved:
    return Reserved(f"packed-{uid}")


def _signature(member: WaitingMember) -> Hashable:
    """Pods with one signature fit the same nodes, whichever workloads they belong to."""
    return replace(member.needs, workload=None), node_rules(member.pod.spec)
