"""Finds the pods that have to leave a node for another pod to fit, for preemption and defrag.

Arithmetic on each card ranks the possibilities. The engine then tries the most promising ones on a
copy of the node, so a victim set that is returned really makes room.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import count
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from gpudeck.placement.allocations import Allocation, Key
from gpudeck.placement.caps import Spending, affordable, tight_caps
from gpudeck.placement.effort import Effort
from gpudeck.placement.engine import Engine, Placement
from gpudeck.placement.fit import Part, allowed_cards, parts_of
from gpudeck.placement.ledger import Host, Ledger
from gpudeck.placement.losses import (
    Amount,
    Cost,
    Importance,
    Loss,
    Occupant,
    Weight,
    cheapest_victims,
    cost_of,
)
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.table import Bools
from gpudeck.placement.transaction import Transaction

# The ranking goes by a pod's largest parts. The engine then tries all of the parts.
_PARTS_RANKED = 4
_COPY_UNITS = 150
_PRICE_UNITS = 40
_SETS_COMPARED = 8


class Evictable(NamedTuple):
    """The terms on which a pod or a reservation may be removed."""

    importance: Importance = Importance()
    pdb: str = ""
    """The PodDisruptionBudget that the eviction counts against."""
    borrowed: tuple[tuple[Hashable, int], ...] = ()
    """What the pod takes from each of its team's surpluses, if it may go only as a borrower."""
    weight: Weight = Weight()
    """The pod's weight, apart from its capacity."""
    gang_weight: Weight = Weight()
    """The weight of the other members that would have to go with the pod."""

    @property
    def draws(self) -> tuple[tuple[Hashable, int], ...]:
        return (*self.borrowed, (self.pdb, 1)) if self.pdb else self.borrowed

    def loss(self, capacity_mib: int) -> Loss:
        """Returns the loss of this pod alone."""
        borrowers, team_ranks, _ = self.weight
        return Loss(self.importance, Weight(borrowers, team_ranks, capacity_mib))


@dataclass(frozen=True)
class VictimRules:
    evictable: Callable[[Key], Evictable | None]
    """This returns None for a pod or a reservation that has to stay."""
    allowed: Mapping[Hashable, int]
    """How many more pods each PodDisruptionBudget lets go, and how large each surplus is."""
    is_leaving: Callable[[Key], bool] = lambda key: False
    weighs_capacity: bool = True
    """Whether larger victims cost more. Otherwise only the number of victims counts."""
    frees_host: bool = False
    """Whether the victims also have to free the CPU and memory that the pod needs."""

    def allows(self, drawn: Mapping[Hashable, int]) -> bool:
        return all(amount <= self.allowed.get(key, amount) for key, amount in drawn.items())


@dataclass(frozen=True)
class VictimSet:
    victims: tuple[Key, ...]
    cost: Cost
    placement: Placement
    leaving: tuple[Key, ...] = ()
    """The pods on other nodes that are already going, and that also have to be gone first."""

    @property
    def pods(self) -> list[str]:
        """The victims' UIDs. The other victims are reservations."""
        return [key for key in self.victims if isinstance(key, str)]


class _Option(NamedTuple):
    cost: Cost
    order: int
    node: str
    positions: Set[int]
    likely: Set[Key]
    """The victims that arithmetic suggests."""


class VictimSearch:
    """The ledger may change between calls. That can spoil the ranking, but no result is wrong."""

    def __init__(self, ledger: Ledger, needs: PodNeeds, rules: VictimRules, effort: Effort) -> None:
        self._ledger = ledger
        self._needs = needs
        self._rules = rules
        self._effort = effort
        self._parts = parts_of(needs.request)
        self.nodes: set[str] = set()
        """The nodes on which room might be made."""
        self._options: list[_Option] = []
        self._order = count()
        self._known: dict[Key, Evictable | None] = {}
        """The answers of `rules.evictable` for the node in hand."""

    def consider(self, nodes: Iterable[str]) -> None:
        table = self._ledger.table
        columns = np.array([table.columns[node] for node in nodes if node in table.columns], int)
        usable = allowed_cards(table, self._needs.request.choice, columns)
        usable &= table.in_service[:, columns]
        caps = tight_caps(self._ledger, self._needs)
        cards = table.only(columns)
        spendings = [Spending(cap, cards, table.models) for cap in caps]
        parts = heapq.nlargest(_PARTS_RANKED, self._parts, key=lambda part: part.size)
        wanted = [
            np.broadcast_to(part.wanted_mib(cards.usable_mib), usable.shape) for part in parts
        ]
        suits = [
            affordable(part.among(cards, usable), part, spendings)
            & (wanted_mib <= cards.nominal_mib)
            for part, wanted_mib in zip(parts, wanted, strict=True)
        ]
        has_cards = [
            suit.sum(axis=0) >= part.cards for part, suit in zip(parts, suits, strict=True)
        ]
        short = ~table.with_room_for(self._needs) & self._rules.frees_host
        has_cards += [~spending.is_passed_on(parts, suits) for spending in spendings]
        for at in np.flatnonzero(np.all(has_cards, axis=0)).tolist():
            host = self._ledger.hosts[table.names[columns[at]]]
            self._known = {}
            occupants = self._occupants(host)
            by_part = []
            for part, wanted_mib, suit in zip(parts, wanted, suits, strict=True):
                by_card = {}
                for position in np.flatnonzero(suit[:, at]).tolist():
                    left_mib = host.cards[position].offered_mib - int(wanted_mib[position, at])
                    victims = cheapest_victims(occupants[position], _spare_beside(part, left_mib))
                    if victims is not None:
                        by_card[position] = victims
                by_part.append(by_card)
            self._add_options(host.name, parts, by_part, is_short=bool(short[columns[at]]))

    def victim_sets(self) -> Iterator[VictimSet]:
        """Yields the cheapest set first, for as long as the effort lasts."""
        proven: list[tuple[Cost, int, VictimSet]] = []
        while self._options and not self._effort.is_spent:
            option = heapq.heappop(self._options)
            if victims := self._try(option):
                heapq.heappush(proven, (victims.cost, option.order, victims))
            while proven and not (self._options and self._options[0].cost < proven[0][0]):
                yield heapq.heappop(proven)[2]
        yield from (victim_set for *_, victim_set in sorted(proven))

    def under(self, rules: VictimRules) -> "VictimSearch":
        """Returns a copy with other rules, which has already considered the same nodes."""
        search = VictimSearch(self._ledger, self._needs, rules, self._effort)
        search._options = [*self._options]
        search._order = self._order
        return search

    def cheapest(
        self, nodes: Bools, complete: Callable[[VictimSet], VictimSet | None]
    ) -> VictimSet | None:
        """Returns the cheapest victim set that `complete` accepts.

        Evicting a whole gang raises a set's cost, so up to eight sets are compared. An option that
        works is kept, because it may also serve the next identical pod.
        """
        proven: list[tuple[VictimSet, _Option]] = []
        while self._options and not self._effort.is_spent and len(proven) < _SETS_COMPARED:
            if any(victims.cost <= self._options[0].cost for victims, _ in proven):
                break
            option = heapq.heappop(self._options)
            column = self._ledger.table.columns.get(option.node)
            victims = self._try(option) if column is not None and nodes[column] else None
            if victims := victims and complete(victims):
                proven.append((victims, option))
        for victims, option in proven:
            heapq.heappush(self._options, option._replace(cost=victims.cost))
        return min((victims for victims, _ in proven), key=attrgetter("cost"), default=None)

    def _try(self, option: _Option) -> VictimSet | None:
        """Removes every possible victim from the option's cards, then spares all that it can."""
        if (host := self._ledger.hosts.get(option.node)) is None:
            return None
        allocations = self._ledger.allocations_on(host.name)
        trial = Ledger()
        self._known = {}
        pool = self._pool(host, allocations, option)
        trial.put_host(host)
        for key, allocation in allocations.items():
            if key not in pool and not self._rules.is_leaving(key):
                trial.put(key, allocation)
        engine = Engine(trial)
        here = trial.table.mask_of([host.name])
        self._effort.used += _COPY_UNITS

        def place_beside(spared: Set[Key]) -> Placement | None:
            self._effort.used += _PRICE_UNITS * len(self._parts)
            with Transaction(trial) as transaction:
                for key in spared:
                    transaction.put(key, allocations[key])
                nodes = here
                if self._rules.frees_host:
                    nodes = here & trial.table.with_room_for(self._needs)
                if placement := engine.place(self._needs, nodes, self._effort):
                    transaction.commit()
                    for key in spared:
                        del pool[key]
            return placement

        unlikely = pool.keys() - option.likely
        likely = place_beside(unlikely)
        if (placement := likely or (place_beside(set()) if unlikely else None)) is None:
            return None
        by_loss = sorted(pool, key=lambda key: (pool[key], -_size(allocations[key]), str(key)))
        for key in reversed(by_loss):
            if not self._effort.is_spent:
                placement = place_beside({key}) or placement
            elif not likely:
                # Nobody is evicted merely because there was no time to spare them.
                return None
        if any(part.wants_idle for part in self._parts):
            # A pod that joined the card in the meantime would make the evictions useless.
            charges = tuple(charge._replace(whole=True) for charge in placement.allocation.charges)
            placement = Placement(placement.grant, self._needs.on(host.name, charges))
        return VictimSet(tuple(sorted(pool, key=str)), cost_of(pool.values()), placement)

    def _pool(
        self, host: Host, allocations: Mapping[Key, Allocation], option: _Option
    ) -> dict[Key, Loss]:
        """Returns the possible victims. If not all may go, likely and large ones are preferred."""
        there = {
            key: pod
            for key, allocation in allocations.items()
            if any(
                option.positions & {*charge.positions_in(host.cards)}
                for charge in allocation.charges
            )
            and not self._rules.is_leaving(key)
            and (pod := self._evictable(key))
        }
        likely = option.likely & there.keys()
        first = likely if self._rules.allows(_drawn(there[key] for key in likely)) else ()
        pool = {}
        drawn = Counter[Hashable]()
        keys = sorted(there, key=lambda key: (key not in first, -_size(allocations[key]), str(key)))
        for key in keys:
            if self._rules.allows(after := drawn + _drawn([there[key]])):
                pool[key] = self._loss(host, allocations[key], there[key])
                drawn = after
        return pool

    def _evictable(self, key: Key) -> Evictable | None:
        if key not in self._known:
            pod = self._rules.evictable(key)
            self._known[key] = pod if pod and self._rules.allows(dict(pod.draws)) else None
        return self._known[key]

    def _loss(self, host: Host, allocation: Allocation, pod: Evictable) -> Loss:
        capacity_mib = host.capacity_mib(allocation) if self._rules.weighs_capacity else 0
        loss = pod.loss(capacity_mib)
        if any(pod.gang_weight):
            return Loss(pod.importance, loss.weight.plus(pod.gang_weight))
        return loss

    def _rank(self, victims: Mapping[Key, Loss]) -> tuple[bool, Cost]:
        """Victims that may not all go come last."""
        drawn = _drawn(filter(None, map(self._evictable, victims)))
        return not self._rules.allows(drawn), cost_of(victims.values())

    def _occupants(self, host: Host) -> list[list[Occupant]]:
        """Returns one list of occupants for each card."""
        occupants: list[list[Occupant]] = [[] for _ in host.cards]
        for key, allocation in self._ledger.allocations_on(host.name).items():
            if allocation.charges and not self._rules.is_leaving(key):
                loss = self._loss(host, allocation, pod) if (pod := self._evictable(key)) else None
                for charge in allocation.charges:
                    for position in charge.positions_in(host.cards):
                        card = host.cards[position]
                        taken_mib = charge.memory_mib + host.excess_mib(key, charge, card)
                        mib = card.offered_mib if charge.whole else taken_mib
                        amount = Amount(mib, charge.compute_percent)
                        occupants[position].append(Occupant(key, amount, loss))
        return occupants

    def _add_options(
        self,
        node: str,
        parts: Sequence[Part],
        by_part: list[dict[int, dict[Key, Loss]]],
        *,
        is_short: bool,
    ) -> None:
        if any(len(by_card) < part.cards for part, by_card in zip(parts, by_part, strict=True)):
            return
        self.nodes.add(node)
        every = set(range(len(self._ledger.hosts[node].cards)))
        if [part.cards for part in parts] == [1]:
            # A pod on any card may be the one that has the CPU.
            options = [
                (victims, every if is_short else {position})
                for position, victims in by_part[0].items()
            ]
        else:
            # One victim may free several cards, so each further card is the one that adds least.
            victims = dict[Key, Loss]()
            chosen = set[int]()
            for part, by_card in zip(parts, by_part, strict=True):
                left = dict(by_card)
                for _ in range(part.cards):
                    position = next(iter(left))
                    # Ranking is slow, and a part that needs every card has no choice.
                    if len(by_card) > part.cards:
                        position = min(left, key=lambda at: self._rank(victims | left[at]))
                    victims |= left.pop(position)
                    chosen.add(position)
            options = [(victims, chosen), (victims, every)]
        for victims, positions in options:
            cost = cost_of(victims.values())
            option = _Option(cost, next(self._order), node, positions, victims.keys())
            heapq.heappush(self._options, option)


def _spare_beside(part: Part, left_mib: int) -> Amount:
    """Returns what other pods may take of a card on which the part leaves `left_mib`."""
    memory_mib = 0 if part.whole or part.wants_idle else max(0, left_mib)
    # A part that asks for no compute fits beside any amount of it.
    return Amount(memory_mib, 100 - part.compute_percent if part.compute_percent else 1 << 30)


def _size(allocation: Allocation) -> int:
    return sum(charge.memory_mib for charge in allocation.charges)


def _drawn(victims: Iterable[Evictable]) -> Counter[Hashable]:
    drawn = Counter[Hashable]()
    for victim in victims:
        drawn.update(dict(victim.draws))
    return drawn
