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

    def capacity_mib(self, claim: "Claim") -> int:
        """How much of its cards a claim takes. Half a card's compute counts as half its memory."""
        return sum(
            max(
                charge.memory_mib,
                self.cards[position].offered_mib
                * (100 if charge.whole else charge.compute_percent)
                // 100,
            )
            for charge in claim.charges
            for position in self.positions_of(charge)
        )


@dataclass(frozen=True, slots=True)
class Claim:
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
        self._claims: dict[str, Claim] = {}
        self._by_node: defaultdict[str, dict[str, Claim]] = defaultdict(dict)
        self._by_workload: defaultdict[str, dict[str, Claim]] = defaultdict(dict)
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
    def claims(self) -> Mapping[str, Claim]:
        """By pod UID."""
        return self._claims

    def claims_on(self, node: str) -> Mapping[str, Claim]:
        claims, host = self._by_node.get(node, {}), self._hosts.get(node)
        if host is None or not host.corrections:
            return claims
        return {
            uid: replace(claim, charges=host.corrections.get(uid, claim.charges))
            for uid, claim in claims.items()
        }

    def claims_of(self, workload: str) -> Mapping[str, Claim]:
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

    def put(self, uid: str, claim: Claim) -> None:
        if self._claims.get(uid) == claim:
            return
        self.release(uid)
        self._claims[uid] = self._by_node[claim.node][uid] = claim
        if claim.workload and claim.charges:
            self._by_workload[claim.workload][uid] = claim
        self._stale.add(claim.node)

    def release(self, uid: str) -> None:
        claim = self._claims.pop(uid, None)
        if claim is None:
            return
        for index, key in ((self._by_node, claim.node), (self._by_workload, claim.workload)):
            index[key].pop(uid, None)
            if not index[key]:
                del index[key]
        self._stale.add(claim.node)
        if claim.charges:
            self.openings += 1

    def is_sound(self, claim: Claim) -> bool:
        """Whether a claim in the ledger is on cards that are all in service and not overbooked."""
        host = self._hosts.get(claim.node)
        if host is None or host.closed:
            return False
        sound = {
            card.uuid
            for card, use in zip(host.cards, self.uses(host.name), strict=True)
            if not card.fault and use.is_within(card)
        }
        return all(charge.card in sound for charge in claim.charges)

    def uses(self, node: str) -> list[CardUse]:
        host = self._hosts[node]
        sums = [[0, 0, 0, 0] for _ in host.cards]
        for claim in self.claims_on(node).values():
            for charge in claim.charges:
                for position in host.positions_of(charge):
                    total = sums[position]
                    total[0] += charge.memory_mib
                    total[1] += charge.compute_percent
                    total[2] += 1
                    total[3] += charge.whole
        return [CardUse(mib, compute, pods, bool(whole)) for mib, compute, pods, whole in sums]

    def room(self, node: str, *, without: Container[str] = ()) -> HostRoom:
        host = self._hosts[node]
        claims = [claim for uid, claim in self.claims_on(node).items() if uid not in without]
        return HostRoom(
            host.cpu_milli - sum(claim.cpu_milli for claim in claims),
            host.memory_mib - sum(claim.memory_mib for claim in claims),
            host.pods - sum(claim.is_pod for claim in claims),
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
