"""Where a gang's members would go. They are placed on trial, so the ledger is left as it was."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from gpudeck.cluster.domains import domains
from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.placing import best_placement, in_reservation
from gpudeck.fairshare.accounts import Bound, capped
from gpudeck.fairshare.order import FOR_ANOTHER_TEAM, in_turn
from gpudeck.kube.affinity import repelling_keys, shares_host_port
from gpudeck.kube.objects import Pod
from gpudeck.model.gangs import Quorum
from gpudeck.model.reasons import Reason, ReasonCode
from gpudeck.model.requests import NodeThenCard
from gpudeck.placement.allocations import Allocation, Reserved
from gpudeck.placement.closeness import copies_by_node, link_groups, roomiest
from gpudeck.placement.effort import UNITS_PER_POD, Effort
from gpudeck.placement.engine import Placement
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.reasons import Refusal
from gpudeck.placement.table import Bools, Ints
from gpudeck.placement.transaction import Transaction

DOMAINS_TRIED = 8
# Work that is done for each pair of shapes, or over the cluster for each shape, stops at this many.
MOST_SHAPES = 64
_ORDERS_TRIED = 3
_UNITS_PER_MEMBER = 600
_NO_NODE = Reason(ReasonCode.NODE_FULL, "no node that it may use has its CPU and memory free")


@dataclass(frozen=True)
class WaitingMember:
    pod: Pod
    needs: PodNeeds
    nodes: frozenset[str]
    """Those that suit it in all but CPU, memory and cards."""
    role: str = ""

    @property
    def uid(self) -> str:
        return self.pod.metadata.uid

    @cached_property
    def shape(self) -> Hashable:
        return self.needs, self.nodes, self.role


@dataclass(frozen=True)
class GangRequest:
    members: Sequence[WaitingMember]
    """Of members that are alike, the first are preferred."""
    needed: Quorum
    topology: str = ""
    near: Sequence[Allocation] = ()
    """Those of the members that are bound."""

    @cached_property
    def shapes(self) -> dict[Hashable, list[WaitingMember]]:
        by_shape: dict[Hashable, list[WaitingMember]] = {}
        for member in self.members:
            by_shape.setdefault(member.shape, []).append(member)
        return by_shape

    @property
    def has_enough_members(self) -> bool:
        roles = Counter(each.role for each in self.members)
        return not self.needed.less(len(self.members), roles).members

    @cached_property
    def largest_first(self) -> list[WaitingMember]:
        shapes = sorted(self.shapes.values(), key=lambda alike: _size(alike[0].needs), reverse=True)
        return [member for alike in shapes for member in alike]


@dataclass
class GangPlan:
    missing: Quorum
    placements: dict[str, Placement] = field(default_factory=dict)
    """By UID."""
    blocked: WaitingMember | None = None
    """The first member that found no room."""
    reasons: Counter[Reason] = field(default_factory=Counter)
    """Why it found none."""

    @property
    def is_whole(self) -> bool:
        return not self.missing.members


def plan_gang(state: ClusterState, request: GangRequest, *, counts: bool = False) -> GangPlan:
    """With `counts`, a gang that plainly does not fit is planned too, to see how much does."""
    best, effort = GangPlan(request.needed), effort_for(request, _UNITS_PER_MEMBER)
    room = room_by_domain(state, request)
    # The tightest first, which keeps the large domains for large gangs.
    roomy = (each for each in room if room[each] >= request.needed.members)
    tried = sorted(roomy, key=room.__getitem__)
    if counts and not tried:
        tried = [max(room, key=room.__getitem__, default=frozenset())]
    for domain in tried[: DOMAINS_TRIED - 1] + tried[DOMAINS_TRIED - 1 :][-1:]:
        order = sorted(request.largest_first, key=lambda each: not _reserved(state, each))
        for number in range(_ORDERS_TRIED):
            with Transaction(state.ledger) as transaction:
                trial = Trial(state, request, domain, transaction, effort)
                plan = trial.run(order, follows_reservations=not number)
            if plan.is_whole:
                return plan
            best = plan if len(plan.placements) > len(best.placements) or not best.blocked else best
            is_uniform = len(request.shapes) == 1 and not _reserved(state, order[0])
            if effort.is_spent or is_uniform or plan.blocked is None:
                break
            # Others may have taken the only room that this one can use.
            order.sort(key=partial(_differs, plan.blocked))
    return best


def effort_for(request: GangRequest, units_per_member: int) -> Effort:
    return Effort(2 * UNITS_PER_POD + units_per_member * request.needed.members)


def room_by_domain(state: ClusterState, request: GangRequest) -> dict[frozenset[str], int]:
    """At most how many such members each domain could take. Quick, and seldom far too high."""
    near = (each.node for each in request.near)
    every = domains(state, request.topology, near)
    with Transaction(state.ledger) as transaction:
        _lift_reservations(state, request, transaction)
        table = state.ledger.table
        numbers: Ints = np.zeros(len(table.names), np.int64)
        for number, domain in enumerate(every, 1):
            numbers[table.columns_of(domain)] = number
        usable, spare = np.zeros((2, len(every) + 1), np.int64)
        for first, *others in request.shapes.values():
            copies = copies_by_node(table, first.needs) * table.mask_of(first.nodes)
            by_domain = np.bincount(numbers, copies, len(every) + 1).astype(np.int64)
            usable += np.minimum(by_domain, 1 + len(others))
            spare += by_domain
    room = np.where(usable >= request.needed.members, spare, usable)
    return dict(zip(every, room[1:].tolist(), strict=True))


class Trial:
    """Places members one after another in a transaction, each close to those before it."""

    def __init__(
        self,
        state: ClusterState,
        request: GangRequest,
        domain: frozenset[str],
        transaction: Transaction,
        effort: Effort,
        bound: Bound = "limit",
    ) -> None:
        _lift_reservations(state, request, transaction)
        self._state = state
        self._request = request
        self._transaction = transaction
        self._effort = effort
        self._bound = bound
        self._domain = state.ledger.table.mask_of(domain)
        self._nodes: dict[Hashable, Bools] = {}
        self._domains: dict[str, dict[str, frozenset[str]]] = {}
        self._used: dict[str, set[int]] = {}
        """By node, the positions of the gang's cards."""
        self._wanted = 1
        """How many more like the member in hand are to be placed."""
        self._is_yielding = False
        for allocation in request.near:
            self._note(allocation)

    def run(
        self,
        order: Sequence[WaitingMember],
        *,
        follows_reservations: bool = False,
        make_room: Callable[[WaitingMember], Placement | None] | None = None,
    ) -> GangPlan:
        plan, full = GangPlan(self._request.needed), set[Hashable]()
        left = {shape: len(alike) for shape, alike in self._request.shapes.items()}
        for member in order:
            if member.shape in full or not plan.missing.wants(member.role):
                continue
            self._wanted = min(left[member.shape], plan.missing.members)
            placement = self._in_reservation(member) if follows_reservations else None
            if make_room:
                placement = self.place(member) or make_room(member)
            else:
                placement = placement or self._in_turn(member)
            if placement is None:
                full.add(member.shape)
                if plan.blocked is None:
                    plan.blocked, plan.reasons = member, self._why_not(member)
                continue
            self._take(member, placement.allocation)
            left[member.shape] -= 1
            plan.placements[member.uid] = placement
            plan.missing = plan.missing.less(1, {member.role: 1})
        return plan

    def nodes_for(self, member: WaitingMember) -> Bools:
        if member.shape not in self._nodes:
            self._nodes[member.shape] = self._domain & self._state.ledger.table.mask_of(
                member.nodes
            )
        return self._nodes[member.shape]

    def place(self, member: WaitingMember, only: str = "") -> Placement | None:
        state, table = self._state, self._state.ledger.table
        if self._effort.is_spent:
            return None
        needs = capped(state, member.needs, self._bound)
        nodes = self.nodes_for(member) & table.with_room_for(needs)
        nodes &= table.mask_of([only]) if only else True
        place = partial(best_placement, state, needs, member.pod.spec.tolerations)
        if _spreads(needs):
            return place(nodes, self._effort)
        found = place(nodes & table.mask_of(self._used), self._effort)
        if found is None and (found := place(nodes, self._effort)) and self._wanted > 1:
            among = roomiest(copies_by_node(table, needs), nodes & self._like(found), self._wanted)
            found = place(among, self._effort) or found
        return found and (self._in_one_link_group(needs, found.node) or found)

    def _in_turn(self, member: WaitingMember) -> Placement | None:
        if (best := self.place(member)) is None:
            return None
        placement = in_turn(self._state, member.needs, best, partial(self.place, member))
        self._is_yielding = placement is None
        return placement

    def _in_reservation(self, member: WaitingMember) -> Placement | None:
        state, table = self._state, self._state.ledger.table
        if (reservation := state.reservations.find(member.uid)) is None:
            return None
        nodes = self.nodes_for(member) & table.with_room_for(member.needs)
        if not (nodes & table.mask_of([reservation.allocation.node])).any():
            return None
        return in_reservation(state, capped(state, member.needs), reservation)

    def _like(self, best: Placement) -> Bools:
        """Closeness does not outweigh the model that the policy chose, or a soft taint."""
        table, tainted = self._state.ledger.table, self._state.nodes.soft_taints
        alike = ~table.mask_of(() if best.node in tainted else tainted)
        for position in self._positions(best.allocation)[:1]:
            model = table.model_id[position, table.columns[best.node]]
            alike &= (table.present & (table.model_id == model)).any(axis=0)
        return alike

    def _in_one_link_group(self, needs: PodNeeds, node: str) -> Placement | None:
        ledger, used = self._state.ledger, self._used.get(node, set())
        if self._wanted == 1 and not used:
            return None
        for positions in link_groups(ledger.table, node, needs, used, self._wanted):
            uuids = (ledger.hosts[node].cards[each].uuid for each in positions)
            here = ledger.table.mask_of([node])
            if placement := self._state.engine.place(needs.on_cards(uuids), here, self._effort):
                return placement
        return None

    def _take(self, member: WaitingMember, allocation: Allocation) -> None:
        state, shapes = self._state, self._request.shapes
        self._transaction.add(allocation)
        self._note(allocation)
        # kube-scheduler checks these too, but only once the room is reserved.
        for other, *_ in shapes.values() if len(shapes) <= MOST_SHAPES else ():
            barred = {allocation.node} if shares_host_port(member.pod, other.pod) else set()
            for key in repelling_keys(member.pod, other.pod):
                if state.nodes.label(allocation.node, key) is not None:
                    barred |= self._domain_around(allocation.node, key)
            if barred:
                self.nodes_for(other)[state.ledger.table.columns_of(barred)] = False

    def _domain_around(self, node: str, key: str) -> frozenset[str]:
        if key not in self._domains:
            self._domains[key] = {n: each for each in domains(self._state, key) for n in each}
        return self._domains[key][node]

    def _note(self, allocation: Allocation) -> None:
        self._used.setdefault(allocation.node, set()).update(self._positions(allocation))

    def _positions(self, allocation: Allocation) -> list[int]:
        host = self._state.ledger.hosts.get(allocation.node)
        cards = host.cards if host else ()
        return [each for charge in allocation.charges for each in charge.positions_in(cards)]

    def _why_not(self, member: WaitingMember) -> Counter[Reason]:
        table, needs = self._state.ledger.table, capped(self._state, member.needs, self._bound)
        if self._is_yielding:
            return Counter([FOR_ANOTHER_TEAM])
        nodes = self.nodes_for(member) & table.with_room_for(needs) & table.present.any(axis=0)
        if not (needs.request.asks and nodes.any()):
            return Counter([_NO_NODE])
        return Refusal(self._state.ledger, needs, table.names_of(nodes)).counts


def _lift_reservations(state: ClusterState, request: GangRequest, transaction: Transaction) -> None:
    for member in request.members:
        if _reserved(state, member):
            transaction.release(Reserved(member.uid))


def _reserved(state: ClusterState, member: WaitingMember) -> bool:
    return state.reservations.find(member.uid) is not None


def _differs(one: WaitingMember, other: WaitingMember) -> bool:
    return one.shape != other.shape


def _spreads(needs: PodNeeds) -> bool:
    policy = needs.request.policy
    return policy.spreads_nodes if isinstance(policy, NodeThenCard) else policy == "spread"


def _size(needs: PodNeeds) -> tuple[int, ...]:
    asks = needs.request.asks
    whole = sum(ask.cards for ask in asks if ask.whole)
    shares = sum(ask.cards * (ask.memory_mib + ask.memory_percent) for ask in asks)
    return whole, shares, needs.cpu_milli, needs.memory_mib
