"""Packs pods, with the one engine, onto a cluster and the fewest nodes that it could gain."""

import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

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
from gpudeck.placement.engine import Placement
from gpudeck.placement.transaction import Transaction

_LIMITS = {ReasonCode.OVER_TEAM_LIMIT, ReasonCode.NO_TEAM_BUDGET, ReasonCode.OVER_QUOTA}
_ZONES_TRIED = 8


class Lack(Enum):
    SHAPE = auto()
    """No number of new nodes would take it."""
    BUDGET = auto()
    """Its team or its quota allows it no more."""
    NODES = auto()
    """The shapes that it fits may not grow by enough."""


class Unserved(NamedTuple):
    lack: Lack
    shapes: Sequence[str]
    """Those that it fits."""


class Packer:
    """It changes the state that it is given. A pod is a gang of one."""

    def __init__(
        self, state: ClusterState, shapes: Sequence[NodeShape], nodes_left: Mapping[str, int]
    ) -> None:
        self.new_nodes: dict[str, Pool] = {}
        """The imagined nodes that have been given pods."""
        self._state = state
        self._shapes = {each.name: each for each in shapes}
        self._left = dict(nodes_left)
        self._starting: list[str] = []
        self._spares: defaultdict[Pool, list[str]] = defaultdict(list)
        self._numbers = itertools.count()
        self._pods_on: defaultdict[str, list[Pod]] = defaultdict(list)
        self._has_exclusive_pods = False
        self._pools: dict[Hashable, list[Pool]] = {}
        self._unserved: dict[Hashable, Unserved] = {}

    def expect(self, node: Node, shape: str) -> None:
        """Takes a node that is starting to be as its shape says."""
        machine = self._shapes[shape].machine.named(node.metadata.name)
        self._put(replace(machine, labels=node.metadata.labels))
        self._starting.append(machine.name)

    def cost_rank(self, request: GangRequest) -> int:
        """Returns the position of the costliest shape that any of the pods needs."""
        names = list(self._shapes)
        pools = (self._pools_for(alike[0]) for alike in request.by_signature.values())
        return max((names.index(each[0].shape) for each in pools if each), default=0)

    def place(
        self, request: GangRequest, *, without: Set[str] = frozenset()
    ) -> dict[str, Placement] | Unserved:
        """By UID. `without` are shapes that may not grow for it."""
        firsts = [alike[0] for alike in request.by_signature.values()]
        kinds = tuple(
            (_kind(first), first.nodes, first.role, len(rest))
            for first, *rest in request.by_signature.values()
        )
        key = kinds, request.needed.members, request.topology, *request.near, *without
        if key in self._unserved:
            return self._unserved[key]
        fitting = {
            pool for each in firsts if each.needs.request.asks for pool in self._pools_for(each)
        }
        pools = sorted(fitting, key=lambda each: (list(self._shapes).index(each.shape), each.zone))
        growing = [
            each for each in pools if each.shape not in without and self._left[each.shape] > 0
        ]
        is_single = len(request.members) == 1 and not request.topology
        placements = (self._place_pod if is_single else self._place_gang)(request, growing)
        if not placements:
            shapes = list(dict.fromkeys(each.shape for each in pools))
            self._unserved[key] = Unserved(self._lack(request, pools), shapes)
            return self._unserved[key]
        for member in request.members:
            if placement := placements.get(member.uid):
                self._take(member.pod, placement)
        return placements

    def _place_pod(self, request: GangRequest, pools: list[Pool]) -> dict[str, Placement]:
        state, (member,) = self._state, request.members
        pod, barred = member.pod, self._barred(member.pod)
        tiers = itertools.chain(
            [member.nodes.difference(self._starting) if self._starting else member.nodes],
            (self._suiting(pod, each) for each in (self._starting, self.new_nodes)),
            (self._suiting(pod, self._spare(each, 1)) for each in pools),
        )
        needs = capped(state, member.needs)
        for names in tiers:
            table = state.ledger.table
            nodes = table.mask_of(names) & ~table.mask_of(barred) & table.with_room_for(needs)
            if nodes.any() and (found := best_placement(state, needs, pod.spec.tolerations, nodes)):
                return {member.uid: found}
        return {}

    def _place_gang(self, request: GangRequest, pools: list[Pool]) -> dict[str, Placement]:
        """It is offered as few nodes as will do, or it would leave those that have come unused."""
        members, promised = request.needed.members, [*self._starting, *self.new_nodes]
        by_pool = [self._spare(each, min(members, self._left[each.shape])) for each in pools]
        by_shape = dict(zip((each.shape for each in pools), by_pool, strict=True))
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

    def _lack(self, request: GangRequest, pools: list[Pool]) -> Lack:
        if not pools:
            return Lack.SHAPE
        spares = [name for each in pools for name in self._spare(each, request.needed.members)]
        plan = self._plan(request, spares, counts=True)
        if plan.is_whole:
            return Lack.NODES
        return Lack.BUDGET if any(each.code in _LIMITS for each in plan.reasons) else Lack.SHAPE

    def _take(self, pod: Pod, placement: Placement) -> None:
        with Transaction(self._state.ledger) as transaction:
            transaction.add(placement.allocation)
            transaction.commit()
        self._pods_on[node := placement.node].append(pod)
        self._has_exclusive_pods |= keeps_apart(pod)
        for pool, spares in self._spares.items():
            if node in spares:
                spares.remove(node)
                self.new_nodes[node] = pool
                self._left[pool.shape] -= 1

    def _pools_for(self, member: WaitingMember) -> list[Pool]:
        """Those of which one empty node would take it, whatever its limits. The cheapest first."""
        if (key := _kind(member)) not in self._pools:
            zones = ["", *values_named(member.pod.spec, ZONE_LABEL)[:_ZONES_TRIED]]
            by_shape = (self._pools_of(shape, zones, member) for shape in self._shapes.values())
            self._pools[key] = [pool for pools in by_shape for pool in itertools.islice(pools, 1)]
        return self._pools[key]

    def _pools_of(
        self, shape: NodeShape, zones: list[str], member: WaitingMember
    ) -> Iterator[Pool]:
        for zone in zones[:1] if ZONE_LABEL in shape.machine.labels else zones:
            names = self._suiting(member.pod, self._spare(pool := Pool(shape.name, zone), 1))
            table = self._state.ledger.table
            nodes = table.mask_of(names) & table.with_room_for(member.needs)
            if self._state.engine.place(member.needs, nodes):
                yield pool

    def _spare(self, pool: Pool, count: int) -> list[str]:
        """Imagined nodes that are still empty."""
        shape, spares = self._shapes[pool.shape], self._spares[pool]
        labels = pool_labels(shape, pool.zone)
        while len(spares) < count:
            # No real node has such a name, and it sorts last, which is how the engine breaks ties.
            spares.append(f"~{next(self._numbers):06}")
            self._put(replace(shape.machine.named(spares[-1]), labels=labels))
        return spares[:count]

    def _put(self, machine: SimulatedNode) -> None:
        self._state.nodes.put_host(node_of(machine), open_host(machine))

    def _suiting(self, pod: Pod, names: Collection[str]) -> list[str]:
        table = self._state.ledger.table
        suits = self._state.node_filters.check(pod, table.mask_of(names)).yes
        return [name for name in names if suits[table.columns[name]]]

    def _barred(self, pod: Pod) -> set[str]:
        """The nodes that it may not share with the pods that have been packed."""
        if not (self._has_exclusive_pods or keeps_apart(pod)):
            return set()
        return {
            node
            for node, others in self._pods_on.items()
            if any(shares_host_port(pod, each) or any(repelling_keys(pod, each)) for each in others)
        }


def _kind(member: WaitingMember) -> Hashable:
    """Pods of one kind fit the same nodes, whichever workloads they are of."""
    return replace(member.needs, workload=None), node_rules(member.pod.spec)
