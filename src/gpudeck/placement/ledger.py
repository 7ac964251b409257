"""Who holds what. A node's totals are summed afresh from its claims, so they cannot drift."""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace

from gpudeck.model.cards import Card
from gpudeck.model.grants import Charge
from gpudeck.placement.table import CardUse, HostRoom, NodeKind, Table


@dataclass(frozen=True, slots=True)
class Host:
    name: str
    cards: tuple[Card, ...]
    cpu_milli: int = 0
    memory_mib: int = 0
    pods: int = 0
    closed: str = ""
    """Why the node takes no new GPU pods. Empty while it does."""
    corrections: Mapping[str, tuple[Charge, ...]] = field(default_factory=dict)
    """By UID, what pods really hold where their annotations say otherwise."""
    has_driver_limits: bool = False
    uses_cdi: bool = False

    @property
    def kind(self) -> NodeKind:
        cards = tuple((card.model, card.usable_mib) for card in self.cards)
        # Machines of one type differ by a few MiB, and should still be one kind.
        return NodeKind(cards, self.cpu_milli, -(-self.memory_mib // 1024) * 1024)

    def positions_of(self, charge: Charge) -> range:
        """The cards that bear a charge. One whose card cannot be told is borne by all."""
        for position, card in enumerate(self.cards):
            if charge.card in (card.uuid, card.index):
                return range(position, position + 1)
        has_vanished = isinstance(charge.card, str)
        return range(0 if has_vanished else len(self.cards))

    def capacity_mib(self, allocation: "Allocation") -> int:
        """How much of its cards a claim takes. Half a card's compute counts as half its memory."""
        return sum(
            max(
                charge.memory_mib,
                self.cards[position].offered_mib
                * (100 if charge.whole else charge.compute_percent)
                // 100,
            )
            for charge in allocation.charges
            for position in self.positions_of(charge)
        )


@dataclass(frozen=True, slots=True)
class Allocation:
    """What one pod takes from one node."""

    node: str
    charges: tuple[Charge, ...] = ()
    cpu_milli: int = 0
    memory_mib: int = 0
    workload: str = ""
    priority: int = 0
    is_pod: bool = True


class Ledger:
    def __init__(self) -> None:
        self._hosts: dict[str, Host] = {}
        self._allocations: dict[str, Allocation] = {}
        self._by_node: defaultdict[str, dict[str, Allocation]] = defaultdict(dict)
        self._by_workload: defaultdict[str, dict[str, Allocation]] = defaultdict(dict)
        self._table = Table()
        self._stale: set[str] = set()
        self.closed: dict[str, str] = {}
        """Why each node that takes no new pods does not."""
        self.openings = 0
        """Goes up whenever a card may have gained room."""
        self.host_changes = 0

    @property
    def hosts(self) -> Mapping[str, Host]:
        return self._hosts

    @property
    def allocations(self) -> Mapping[str, Allocation]:
        """By pod UID."""
        return self._allocations

    def allocations_on(self, node: str) -> Mapping[str, Allocation]:
        allocations, host = self._by_node.get(node, {}), self._hosts.get(node)
        if host is None or not host.corrections:
            return allocations
        return {
            uid: replace(allocation, charges=host.corrections.get(uid, allocation.charges))
            for uid, allocation in allocations.items()
        }

    def allocations_of(self, workload: str) -> Mapping[str, Allocation]:
        return self._by_workload.get(workload, {})

    def put_host(self, host: Host) -> None:
        if self._hosts.get(host.name) != host:
            self._hosts[host.name] = host
            self.closed.pop(host.name, None)
            if host.closed:
                self.closed[host.name] = host.closed
            self._stale.add(host.name)
            self.host_changes += 1
            self.openings += 1

    def remove_host(self, node: str) -> None:
        """Its claims stay: the pods may outlive the Node object, and the node may come back."""
        self._hosts.pop(node, None)
        self.closed.pop(node, None)
        self._stale.add(node)

    def put(self, uid: str, allocation: Allocation) -> None:
        if self._allocations.get(uid) == allocation:
            return
        self.release(uid)
        self._allocations[uid] = self._by_node[allocation.node][uid] = allocation
        if allocation.workload and allocation.charges:
            self._by_workload[allocation.workload][uid] = allocation
        self._stale.add(allocation.node)

    def release(self, uid: str) -> None:
        allocation = self._allocations.pop(uid, None)
        if allocation is None:
            return
        for index, key in (
            (self._by_node, allocation.node),
            (self._by_workload, allocation.workload),
        ):
            index[key].pop(uid, None)
            if not index[key]:
                del index[key]
        self._stale.add(allocation.node)
        if allocation.charges:
            self.openings += 1

    def is_sound(self, allocation: Allocation) -> bool:
        """Whether a claim in the ledger is on cards that are all in service and not overbooked."""
        host = self._hosts.get(allocation.node)
        if host is None or host.closed:
            return False
        sound = {
            card.uuid
            for card, use in zip(host.cards, self.uses(host.name), strict=True)
            if not card.fault and use.is_within(card)
        }
        return all(charge.card in sound for charge in allocation.charges)

    def uses(self, node: str) -> list[CardUse]:
        host = self._hosts[node]
        sums = [[0, 0, 0, 0] for _ in host.cards]
        for allocation in self.allocations_on(node).values():
            for charge in allocation.charges:
                for position in host.positions_of(charge):
                    total = sums[position]
                    total[0] += charge.memory_mib
                    total[1] += charge.compute_percent
                    total[2] += 1
                    total[3] += charge.whole
        return [CardUse(mib, compute, pods, bool(whole)) for mib, compute, pods, whole in sums]

    def room(self, node: str, *, without: Container[str] = ()) -> HostRoom:
        host = self._hosts[node]
        allocations = [
            allocation
            for uid, allocation in self.allocations_on(node).items()
            if uid not in without
        ]
        return HostRoom(
            host.cpu_milli - sum(allocation.cpu_milli for allocation in allocations),
            host.memory_mib - sum(allocation.memory_mib for allocation in allocations),
            host.pods - sum(allocation.is_pod for allocation in allocations),
        )

    @property
    def table(self) -> Table:
        """Up to date. Only the nodes that changed since the last look are summed again."""
        for node in self._stale:
            if host := self._hosts.get(node):
                uses, room = self.uses(node), self.room(node)
                self._table.write(
                    node, host.cards, uses, room, kind=host.kind, closed=bool(host.closed)
                )
            else:
                self._table.erase(node)
        self._stale.clear()
        return self._table
