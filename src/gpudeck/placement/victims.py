"""Finds the pods that have to leave a node for another pod to fit, for preemption and defrag.

Arithmetic on each card ranks the possibilities. The engine then tries the most promising ones on a
copy of the node, so a victim set that is returned really makes room.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from itertools import count, filterfalse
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
    Loss,
    Occupant,
    cheapest_victims,
    cost_of,
)
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.table import Bools
from gpudeck.placement.transaction import Transaction
from gpudeck.placement.victim_rules import Evictable, Ties, VictimRules, VictimSet

# The ranking goes by a pod's largest parts. The engine then tries all of the parts.
_PARTS_RANKED = 4
_COPY_UNITS = 150
_PRICE_UNITS = 40
_SETS_COMPARED = 8


class _Option(NamedTuple):
    cost: Cost
    order: int
    node: str
    positions: Set[int]
    likely: Set[Key]
    """The victims that arithmetic suggests."""


class VictimSearch:
    """The ledger may change between calls. That can spoil the ranking, but no result is wrong."""

    def __init__(
        self,
        ledger: Ledger,
        needs: PodNeeds,
        rules: VictimRules,
        effort: Effort,
        ties: Ties | None = None,
    ) -> None:
        """With `ties`, the victims have to free all that the pod needs, and not only its cards."""
        self._ties = ties
        self._ledger = ledger
        self._needs = needs
        self._rules = rules
        self._effort = effort
        self._parts = parts_of(needs.request)
        self.nodes: set[str] = set()
        """The nodes on which room might be made."""
        self._options: list[_Option] = []
        self._deferred: dict[str, list[_Option]] = {}
        """The options on the nodes that `cheapest` was told to leave for later."""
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
        has_cards += [~spending.is_passed_on(parts, suits) for spending in spendings]
        possible = np.flatnonzero(np.all(has_cards, axis=0)).tolist()
        hosts = [self._ledger.hosts[table.names[columns[at]]] for at in possible]
        blocked = self._ties.in_the_way(host.name for host in hosts) if self._ties else {}
        for at, host in zip(possible, hosts, strict=True):
            self._known = {}
            if (in_the_way := self._losses(blocked.get(host.name, ()))) is None:
                continue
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
            self._add_options(host.name, parts, by_part, in_the_way)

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
        search = VictimSearch(self._ledger, self._needs, rules, self._effort, self._ties)
        search._options = [*self._options]
        search._order = self._order
        return search

    def cheapest(
        self, nodes: Bools, complete: Callable[[VictimSet], VictimSet | None], later: Bools
    ) -> VictimSet | None:
        """Returns the cheapest victim set that `complete` accepts.

        Evicting a whole gang raises a set's cost, so up to eight sets are compared. An option that
        works is kept, because it may also serve the next identical pod. So is an option on one
        of the nodes that are for `later`, without being tried.
        """
        columns = self._ledger.table.columns
        is_for_later = later.tolist()
        reopened = (node for node in [*self._deferred] if not is_for_later[columns[node]])
        next_reopened = next(reopened, None)
        proven: list[tuple[VictimSet, _Option]] = []
        while not self._effort.is_spent and len(proven) < _SETS_COMPARED:
            # The deferred nodes are in order of cost, so only the first can be the cheapest.
            if next_reopened and not (
                self._options and self._options[0] < self._deferred[next_reopened][0]
            ):
                for option in self._deferred.pop(next_reopened):
                    heapq.heappush(self._options, option)
                next_reopened = next(reopened, None)
            if not self._options or any(found.cost <= self._options[0].cost for found, _ in proven):
                break
            option = heapq.heappop(self._options)
            if (column := columns.get(option.node)) is None or not nodes[column]:
                continue
            if is_for_later[column]:
                self._deferred.setdefault(option.node, []).append(option)
            elif victims := (victims := self._try(option)) and complete(victims):
                proven.append((victims, option))
        for victims, option in proven:
            heapq.heappush(self._options, option._replace(cost=victims.cost))
        return min((victims for victims, _ in proven), key=attrgetter("cost"), default=None)

    def _try(self, option: _Option) -> VictimSet | None:
        """Removes every possible victim from the option's cards, then spares all that it can."""
        if (host := self._ledger.hosts.get(option.node)) is None:
            return None
        self._known = {}
        ties = self._ties
        in_the_way = ties.in_the_way([host.name]).get(host.name) if ties else None
        if self._losses(in_the_way or ()) is None:
            return None
        there = self._ledger.allocations_on(host.name)
        allocations = {**{key: self._ledger.allocations[key] for key in in_the_way or ()}, **there}
        leaving = set(filter(self._rules.is_leaving, allocations))
        # A pod on any card, or on none, may be the one that has the CPU or the port.
        is_any_useful = in_the_way is not None or bool(self._shortfall(host.name))
        pool = self._pool(host, allocations, option, is_any_useful=is_any_useful)
        if ties and in_the_way is not None and not ties.allow(host.name, leaving | pool.keys()):
            # Not all pods may go, and the one whose volume is in the way may have been left out.
            left_out = (key for key, *_ in self._host_victims(host.name) if key not in pool)
            choices = ({*option.likely, key} for key in left_out)
            enough = (keys for keys in choices if ties.allow(host.name, leaving | keys))
            option = option._replace(likely=next(enough, option.likely))
            pool = self._pool(host, allocations, option, is_any_useful=True)
        trial = Ledger()
        trial.put_host(host)
        for key, allocation in there.items():
            if key not in pool and key not in leaving:
                trial.put(key, allocation)
        engine = Engine(trial)
        here = trial.table.mask_of([host.name])
        self._effort.used += _COPY_UNITS

        def place_beside(spared: Set[Key]) -> Placement | None:
            self._effort.used += _PRICE_UNITS * len(self._parts)
            with Transaction(trial) as transaction:
                for key in spared:
                    transaction.put(key, allocations[key])
                nodes = here & trial.table.with_room_for(self._needs) if ties else here
                if not (placement := engine.place(self._needs, nodes, self._effort)):
                    return None
                if ties and not ties.allow(host.name, leaving | pool.keys() - spared):
                    return None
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
        elsewhere = tuple(leaving - there.keys())
        return VictimSet(tuple(sorted(pool, key=str)), cost_of(pool.values()), placement, elsewhere)

    def _pool(
        self,
        host: Host,
        allocations: Mapping[Key, Allocation],
        option: _Option,
        *,
        is_any_useful: bool,
    ) -> dict[Key, Loss]:
        """Returns the possible victims. If not all may go, likely and large ones are preferred."""
        there = {
            key: pod
            for key, allocation in allocations.items()
            if (
                is_any_useful
                or any(
                    option.positions & {*charge.positions_in(host.cards)}
                    for charge in allocation.charges
                )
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
                pool[key] = self._loss(allocations[key], there[key])
                drawn = after
        return pool

    def _evictable(self, key: Key) -> Evictable | None:
        if key not in self._known:
            pod = self._rules.evictable(key)
            self._known[key] = pod if pod and self._rules.allows(dict(pod.draws)) else None
        return self._known[key]

    def _losses(self, keys: Iterable[Key]) -> dict[Key, Loss] | None:
        """Returns None if one of the pods has to stay. A pod that is leaving is no loss."""
        losses = {}
        for key in filterfalse(self._rules.is_leaving, keys):
            if (pod := self._evictable(key)) is None:
                return None
            losses[key] = self._loss(self._ledger.allocations[key], pod)
        return losses

    def _shortfall(self, node: str) -> dict[str, int]:
        """Returns what the node lacks beside cards, even once its leaving pods have gone."""
        if self._ties is None or self._ledger.room(node).holds(self._needs):
            return {}
        leaving = set(filter(self._rules.is_leaving, self._ledger.allocations_on(node)))
        return self._ledger.room(node, without=leaving).shortfall(self._needs)

    def _host_victims(self, node: str) -> list[tuple[Key, Loss, dict[str, int]]]:
        """Returns the node's possible victims, cheapest first, with what each frees of the host."""
        there = self._ledger.allocations_on(node)
        losses = self._losses(filter(self._evictable, there)) or {}
        return [
            (key, losses[key], there[key].on_host) for key in sorted(losses, key=losses.__getitem__)
        ]

    def _loss(self, allocation: Allocation, pod: Evictable) -> Loss:
        host = self._ledger.hosts[allocation.node]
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
                loss = self._loss(allocation, pod) if (pod := self._evictable(key)) else None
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
        in_the_way: Mapping[Key, Loss],
    ) -> None:
        if any(len(by_card) < part.cards for part, by_card in zip(parts, by_part, strict=True)):
            return
        every = set(range(len(self._ledger.hosts[node].cards)))
        if [part.cards for part in parts] == [1]:
            options = [(victims, {position}) for position, victims in by_part[0].items()]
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
        shortfall = self._shortfall(node)
        host_victims = self._host_victims(node) if shortfall else []
        for for_cards, positions in options:
            likely = {**for_cards, **in_the_way}
            if _make_up(shortfall, likely, host_victims):
                self.nodes.add(node)
                cost = cost_of(likely.values())
                option = _Option(cost, next(self._order), node, positions, likely.keys())
                heapq.heappush(self._options, option)


def _make_up(
    shortfall: Mapping[str, int],
    victims: dict[Key, Loss],
    host_victims: Sequence[tuple[Key, Loss, Mapping[str, int]]],
) -> bool:
    """Adds to the victims until they free the shortfall. Returns whether that was possible."""
    lacking = dict(shortfall)
    for key, loss, frees in sorted(host_victims, key=lambda victim: victim[0] not in victims):
        if not lacking.keys().isdisjoint(frees):
            victims[key] = loss
            left = {name: amount - frees.get(name, 0) for name, amount in lacking.items()}
            lacking = {name: amount for name, amount in left.items() if amount > 0}
    return not lacking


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
