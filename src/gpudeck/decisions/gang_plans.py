"""Where a gang's members would go. They are placed on trial, so the ledger is left as it was."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.placing import best_placement, in_reservation
from gpudeck.fairshare.accounts import Bound, capped
from gpudeck.kube.footprints import rules_of
from gpudeck.kube.objects import Pod
from gpudeck.model.gangs import Quorum
from gpudeck.model.reasons import Reason, ReasonCode
from gpudeck.model.requests import NodeThenCard
from gpudeck.placement.allocations import Allocation, Key, Reserved
from gpudeck.placement.closeness import copies_by_node, link_groups, roomiest
from gpudeck.placement.effort import UNITS_PER_POD, Effort
from gpudeck.placement.engine import Placement
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.reasons import Refusal
from gpudeck.placement.table import Bools, Ints
from gpudeck.placement.transaction import Transaction

DOMAINS_TRIED = 8
_ORDERS_TRIED = 3
_UNITS_PER_MEMBER = 600
_NO_NODE = Reason(
    ReasonCode.NODE_FULL, "no node that it may use has its CPU, memory and other resources free"
)


@dataclass(frozen=True)
class WaitingMember:
    pod: Pod
    needs: PodNeeds
    nodes: frozenset[str]
    """The nodes that would suit the pod if they were empty."""
    role: str = ""
    ties: Hashable = None
    """The pod's signature in the node filters."""

    @property
    def uid(self) -> str:
        return self.pod.metadata.uid

    @cached_property
    def signature(self) -> Hashable:
        """Members with the same signature are interchangeable."""
        return self.needs, self.nodes, self.role, self.ties


@dataclass(frozen=True)
class GangRequest:
    members: Sequence[WaitingMember]
    """Among identical members, the earlier ones are placed first."""
    needed: Quorum
    topology: str = ""
    near: Sequence[Allocation] = ()
    """The allocations of the members that are already bound."""

    @cached_property
    def by_signature(self) -> dict[Hashable, list[WaitingMember]]:
        groups: dict[Hashable, list[WaitingMember]] = {}
        for member in self.members:
            groups.setdefault(member.signature, []).append(member)
        return groups

    @property
    def has_enough_members(self) -> bool:
        roles = Counter(member.role for member in self.members)
        return not self.needed.less(len(self.members), roles).members

    @cached_property
    def largest_first(self) -> list[WaitingMember]:
        groups = sorted(
            self.by_signature.values(), key=lambda alike: _size(alike[0].needs), reverse=True
        )
        return [member for alike in groups for member in alike]

    @cached_property
    def placing_order(self) -> list[WaitingMember]:
        """A member that has to be near some other kind of pod comes after the other members."""
        return sorted(self.largest_first, key=_follows_others)


@dataclass
class GangPlan:
    missing: Quorum
    placements: dict[str, Placement] = field(default_factory=dict)
    """The placement of each member that found room, by UID."""
    blocked: WaitingMember | None = None
    """The first member that found no room."""
    reasons: Counter[Reason] = field(default_factory=Counter)
    """Why the blocked member found no room."""

    @property
    def is_whole(self) -> bool:
        return not self.missing.members


def plan_gang(
    state: ClusterState, request: GangRequest, *, bound: Bound = "limit", counts: bool = False
) -> GangPlan:
    """With `counts`, a gang that plainly does not fit is planned too, to see how much fits."""
    best = GangPlan(request.needed)
    effort = effort_for(request, _UNITS_PER_MEMBER)
    room = room_by_domain(state, request)
    # The tightest domain is tried first, which keeps the large domains for large gangs.
    roomy = (domain for domain in room if room[domain] >= request.needed.members)
    tried = sorted(roomy, key=room.__getitem__)
    if counts and not tried:
        tried = [max(room, key=room.__getitem__, default=frozenset())]
    for domain in tried[: DOMAINS_TRIED - 1] + tried[DOMAINS_TRIED - 1 :][-1:]:
        order = sorted(request.placing_order, key=lambda member: not _reserved(state, member))
        for number in range(_ORDERS_TRIED):
            with Transaction(state.ledger) as transaction:
                trial = Trial(state, request, domain, transaction, effort, bound)
                plan = trial.run(order, follows_reservations=not number)
            if plan.is_whole:
                return plan
            best = plan if len(plan.placements) > len(best.placements) or not best.blocked else best
            is_uniform = len(request.by_signature) == 1 and not _reserved(state, order[0])
            if effort.is_spent or is_uniform or plan.blocked is None:
                break
            # Other members may have taken the only room that the blocked member can use.
            order.sort(key=partial(_differs, plan.blocked))
    return best


def effort_for(request: GangRequest, units_per_member: int) -> Effort:
    return Effort(2 * UNITS_PER_POD + units_per_member * request.needed.members)


def room_by_domain(state: ClusterState, request: GangRequest) -> dict[frozenset[str], int]:
    """Returns a quick upper bound on how many of the members each topology domain could take."""
    near = (allocation.node for allocation in request.near)
    domains = state.node_filters.domains(request.topology, near)
    with Transaction(state.ledger) as transaction:
        _lift_reservations(state, request, transaction)
        table = state.ledger.table
        numbers: Ints = np.zeros(len(table.names), np.int64)
        for number, domain in enumerate(domains, 1):
            numbers[table.columns_of(domain)] = number
        usable, spare = np.zeros((2, len(domains) + 1), np.int64)
        for first, *others in request.by_signature.values():
            copies = copies_by_node(table, first.needs) * table.mask_of(first.nodes)
            by_domain = np.bincount(numbers, copies, len(domains) + 1).astype(np.int64)
            usable += np.minimum(by_domain, 1 + len(others))
            spare += by_domain
    room = np.where(usable >= request.needed.members, spare, usable)
    return dict(zip(domains, room[1:].tolist(), strict=True))


class Trial:
    """Places members one after another in a transaction, each close to the members before it."""

    def __init__(
        self,
        state: ClusterState,
        request: GangRequest,
        domain: frozenset[str],
        transaction: Transaction,
        effort: Effort,
        bound: Bound,
    ) -> None:
        _lift_reservations(state, request, transaction)
        self._state = state
        self._request = request
        self._transaction = transaction
        self._effort = effort
        self._bound = bound
        self._domain = state.ledger.table.mask_of(domain)
        self._nodes: dict[Hashable, Bools] = {}
        self._placed: dict[str, WaitingMember] = {}
        self._used: dict[str, set[int]] = {}
        """For each node, the positions of the cards that the gang has there."""
        self._wanted = 1
        """How many members like the one in hand are still to be placed."""
        for allocation in request.near:
            self._note(allocation)

    def run(
        self,
        order: Sequence[WaitingMember],
        *,
        follows_reservations: bool = False,
        make_room: Callable[[WaitingMember], Placement | None] = lambda member: None,
    ) -> GangPlan:
        plan = GangPlan(self._request.needed)
        unplaceable = set[Hashable]()
        left = {signature: len(alike) for signature, alike in self._request.by_signature.items()}
        for member in order:
            if member.signature in unplaceable or not plan.missing.wants(member.role):
                continue
            self._wanted = min(left[member.signature], plan.missing.members)
            placement = self._in_reservation(member) if follows_reservations else None
            placement = placement or self.place(member) or make_room(member)
            if placement is None:
                unplaceable.add(member.signature)
                if plan.blocked is None:
                    plan.blocked = member
                    plan.reasons = self._why_not(member)
                continue
            self._take(member, placement.allocation)
            left[member.signature] -= 1
            plan.placements[member.uid] = placement
            plan.missing = plan.missing.less(1, {member.role: 1})
        return plan

    def nodes_for(self, member: WaitingMember) -> Bools:
        if member.signature not in self._nodes:
            self._nodes[member.signature] = self._domain & self._state.ledger.table.mask_of(
                member.nodes
            )
        return self._nodes[member.signature]

    def place(self, member: WaitingMember, only: str = "") -> Placement | None:
        state = self._state
        table = state.ledger.table
        if self._effort.is_spent:
            return None
        needs = capped(state, member.needs, self._bound)
        nodes = self.nodes_for(member) & table.with_room_for(needs)
        nodes &= table.mask_of([only]) if only else True
        nodes = self._suiting(member, nodes)
        place = partial(best_placement, state, needs, member.pod.spec.tolerations)
        if _spreads(needs):
            return place(nodes, self._effort)
        found = place(nodes & table.mask_of(self._used), self._effort)
        if found is None and (found := place(nodes, self._effort)) and self._wanted > 1:
            among = roomiest(copies_by_node(table, needs), nodes & self._like(found), self._wanted)
            found = place(among, self._effort) or found
        return found and (self._in_one_link_group(needs, found.node) or found)

    def makes_do_with(self, plan: GangPlan, spared: Mapping[Key, Allocation]) -> bool:
        """Puts some victims back for good, if the members that they displace can go elsewhere."""
        ledger = self._state.ledger
        nodes = {allocation.node for allocation in spared.values()}
        moved = {}
        with Transaction(ledger) as attempt:
            for key, allocation in spared.items():
                attempt.put(key, allocation)
            displaced = []
            for uid, placement in plan.placements.items():
                if placement.node in nodes and not self._has_room(placement.allocation):
                    attempt.release(_key_of(uid))
                    displaced.append(uid)
            # Placing one member again also shows whether the team would be within its limit.
            for uid in displaced or [next(iter(plan.placements))]:
                attempt.release(_key_of(uid))
                if (found := self.place(self._placed[uid])) is None:
                    return False
                attempt.put(_key_of(uid), found.allocation)
                moved[uid] = found
            if not self.is_consistent():
                return False
            attempt.commit(into=self._transaction)
        plan.placements |= moved
        return True

    def is_consistent(self) -> bool:
        """A later victim may be the pod that an earlier member had to be near."""
        state = self._state
        for uid, member in self._placed.items():
            if state.node_filters.is_tied(member.pod):
                with Transaction(state.ledger) as lifted:
                    node = state.ledger.allocations[_key_of(uid)].node
                    lifted.release(_key_of(uid))
                    if not self._suiting(member, state.ledger.table.mask_of([node])).any():
                        return False
        return True

    def _has_room(self, allocation: Allocation) -> bool:
        ledger = self._state.ledger
        is_overbooked = ledger.room(allocation.node).is_overbooked_for(allocation)
        return ledger.is_sound(allocation) and not is_overbooked

    def _suiting(self, member: WaitingMember, nodes: Bools) -> Bools:
        filters = self._state.node_filters
        return filters.check(member.pod, nodes).yes if filters.is_tied(member.pod) else nodes

    def _in_reservation(self, member: WaitingMember) -> Placement | None:
        state = self._state
        table = state.ledger.table
        if (reservation := state.reservations.find(member.uid)) is None:
            return None
        nodes = self.nodes_for(member) & table.with_room_for(member.needs)
        if not self._suiting(member, nodes & table.mask_of([reservation.allocation.node])).any():
            return None
        return in_reservation(state, capped(state, member.needs, self._bound), reservation)

    def _like(self, best: Placement) -> Bools:
        """Closeness does not outweigh the model that the policy chose, or a soft taint."""
        table = self._state.ledger.table
        tainted = self._state.nodes.soft_taints
        alike = ~table.mask_of(() if best.node in tainted else tainted)
        for position in self._positions(best.allocation)[:1]:
            model = table.model_id[position, table.columns[best.node]]
            alike &= (table.present & (table.model_id == model)).any(axis=0)
        return alike

    def _in_one_link_group(self, needs: PodNeeds, node: str) -> Placement | None:
        ledger = self._state.ledger
        used = self._used.get(node, set())
        if self._wanted == 1 and not used:
            return None
        for positions in link_groups(ledger.table, node, needs, used, self._wanted):
            uuids = (ledger.hosts[node].cards[position].uuid for position in positions)
            here = ledger.table.mask_of([node])
            if placement := self._state.engine.place(needs.on_cards(uuids), here, self._effort):
                return placement
        return None

    def _take(self, member: WaitingMember, allocation: Allocation) -> None:
        self._transaction.put(_key_of(member.uid), allocation)
        self._placed[member.uid] = member
        self._note(allocation)

    def _note(self, allocation: Allocation) -> None:
        self._used.setdefault(allocation.node, set()).update(self._positions(allocation))

    def _positions(self, allocation: Allocation) -> list[int]:
        host = self._state.ledger.hosts.get(allocation.node)
        cards = host.cards if host else ()
        return [at for charge in allocation.charges for at in charge.positions_in(cards)]

    def _why_not(self, member: WaitingMember) -> Counter[Reason]:
        table = self._state.ledger.table
        needs = capped(self._state, member.needs, self._bound)
        nodes = self.nodes_for(member) & table.with_room_for(needs) & table.present.any(axis=0)
        if not (needs.request.asks and nodes.any()):
            return Counter([_NO_NODE])
        if not (suiting := self._suiting(member, nodes)).any():
            reasons = self._state.node_filters.why_not(member.pod, needs)
            return Counter(reasons[node] for node in table.names_of(nodes))
        return Refusal(self._state.ledger, needs, table.names_of(suiting)).counts


def _lift_reservations(state: ClusterState, request: GangRequest, transaction: Transaction) -> None:
    for member in request.members:
        if _reserved(state, member):
            transaction.release(Reserved(member.uid))


def _key_of(member: str) -> Reserved:
    return Reserved(f"trial/{member}")


def _follows_others(member: WaitingMember) -> bool:
    return not all(
        term.selects(member.pod.metadata.labels) for term in rules_of(member.pod).affinity
    )


def _reserved(state: ClusterState, member: WaitingMember) -> bool:
    return state.reservations.find(member.uid) is not None


def _differs(one: WaitingMember, other: WaitingMember) -> bool:
    return one.signature != other.signature


def _spreads(needs: PodNeeds) -> bool:
    policy = needs.request.policy
    return policy.spreads_nodes if isinstance(policy, NodeThenCard) else policy == "spread"


def _size(needs: PodNeeds) -> tuple[int, ...]:
    asks = needs.request.asks
    whole = sum(ask.cards for ask in asks if ask.whole)
    shares = sum(ask.cards * (ask.memory_mib + ask.memory_percent) for ask in asks)
    return whole, shares, needs.cpu_milli, needs.memory_mib
