"""Which pods have to leave a node for another to fit. Preemption and defrag both ask this.

Arithmetic on each card ranks the possibilities. The engine then tries the most promising on a copy
of the node, so a clearing that is returned really makes room.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from gpudeck.placement.effort import Effort
from gpudeck.placement.engine import Engine, Placement
from gpudeck.placement.fit import Part, allowed_cards, parts_of
from gpudeck.placement.ledger import Claim, Host, Ledger
from gpudeck.placement.losses import Amount, Cost, Loss, Occupant, cheapest_victims, cost_of
from gpudeck.placement.policies import Applicant

# The ranking goes by a pod's largest parts. The engine then tries them all.
_PARTS_RANKED = 4
_COPY_UNITS = 150
_PRICE_UNITS = 40


class Expendable(NamedTuple):
    priority: int = 0
    budget: str = ""
    """The disruption budget that it counts against."""


@dataclass(frozen=True)
class Terms:
    expendable: Callable[[str], Expendable | None]
    """By UID. None for a pod that has to stay."""
    budgets: Mapping[str, int]
    """How many more pods each lets go."""
    is_leaving: Callable[[str], bool] = lambda uid: False
    minds_capacity: bool = True
    """Not for pods that only move, of which the fewest are best."""


@dataclass(frozen=True)
class Clearing:
    victims: tuple[str, ...]
    cost: Cost
    placement: Placement


class _Option(NamedTuple):
    cost: Cost
    order: int
    node: str
    positions: Set[int]
    likely: Set[str]
    """The victims that arithmetic suggests."""


class Search:
    """The ledger may change between calls. Only the ranking then goes stale."""

    def __init__(self, ledger: Ledger, applicant: Applicant, terms: Terms, effort: Effort) -> None:
        self._ledger = ledger
        self._applicant = applicant
        self._terms = terms
        self._effort = effort
        self._parts = parts_of(applicant.request)
        self._options: list[_Option] = []
        self._order = count()

    def consider(self, nodes: Iterable[str]) -> None:
        table = self._ledger.table
        columns = np.array([table.columns[each] for each in nodes if each in table.columns], int)
        usable = allowed_cards(table, self._applicant.request.choice, columns)
        usable &= table.in_service[:, columns]
        parts = heapq.nlargest(_PARTS_RANKED, self._parts, key=lambda part: part.size)
        wanted = [
            np.broadcast_to(part.wanted_mib(table.usable_mib[:, columns]), usable.shape)
            for part in parts
        ]
        suits = [usable & (each <= table.nominal_mib[:, columns]) for each in wanted]
        has_cards = [
            suit.sum(axis=0) >= part.cards for part, suit in zip(parts, suits, strict=True)
        ]
        for at in np.flatnonzero(np.all(has_cards, axis=0)).tolist():
            host = self._ledger.hosts[table.names[columns[at]]]
            occupants, by_part = self._occupants(host), []
            for part, wanted_mib, suit in zip(parts, wanted, suits, strict=True):
                needs = {}
                for position in np.flatnonzero(suit[:, at]).tolist():
                    left_mib = host.cards[position].offered_mib - int(wanted_mib[position, at])
                    victims = cheapest_victims(occupants[position], _spare_beside(part, left_mib))
                    if victims is not None:
                        needs[position] = victims
                by_part.append(needs)
            self._add_options(host.name, parts, by_part)

    def clearings(self) -> Iterator[Clearing]:
        """The cheapest first, for as long as the effort lasts."""
        proven: list[tuple[Cost, int, Clearing]] = []
        while self._options and not self._effort.is_spent:
            option = heapq.heappop(self._options)
            if found := self._try(option):
                heapq.heappush(proven, (found.cost, option.order, found))
            while proven and not (self._options and self._options[0].cost < proven[0][0]):
                yield heapq.heappop(proven)[2]
        yield from (clearing for *_, clearing in sorted(proven))

    def _try(self, option: _Option) -> Clearing | None:
        """Takes all that may go off its cards, and then spares each pod that can be spared."""
        if (host := self._ledger.hosts.get(option.node)) is None:
            return None
        claims, trial = self._ledger.claims_on(host.name), Ledger()
        pool = self._pool(host, claims, option)
        trial.put_host(host)
        for uid, claim in claims.items():
            if uid not in pool and not self._terms.is_leaving(uid):
                trial.put(uid, claim)
        engine, here = Engine(trial), trial.table.mask_of([host.name])
        self._effort.used += _COPY_UNITS

        def place_beside(spared: Set[str]) -> Placement | None:
            for uid in spared:
                trial.put(uid, claims[uid])
            self._effort.used += _PRICE_UNITS * len(self._parts)
            found = engine.place(self._applicant, here, self._effort)
            for uid in spared:
                if found:
                    del pool[uid]
                else:
                    trial.release(uid)
            return found

        unlikely = pool.keys() - option.likely
        likely = place_beside(unlikely)
        if (placement := likely or (place_beside(set()) if unlikely else None)) is None:
            return None
        for uid in sorted(pool, key=lambda uid: (pool[uid], -_size(claims[uid]), uid))[::-1]:
            if not self._effort.is_spent:
                placement = place_beside({uid}) or placement
            elif not likely:
                # Nobody is evicted merely because there was no time to spare them.
                return None
        return Clearing(tuple(sorted(pool)), cost_of(pool.values()), placement)

    def _pool(self, host: Host, claims: Mapping[str, Claim], option: _Option) -> dict[str, Loss]:
        """Where a budget lets only some go, the likely victims, or else the largest."""
        there = {
            uid: pod
            for uid, claim in claims.items()
            if any(option.positions & {*host.positions_of(each)} for each in claim.charges)
            and not self._terms.is_leaving(uid)
            and (pod := self._expendable(uid))
        }
        budgets = self._terms.budgets
        likely = Counter(there[uid].budget for uid in option.likely if uid in there)
        first = option.likely if all(n <= budgets.get(key, n) for key, n in likely.items()) else ()
        pool, spent = {}, Counter[str]()
        for uid in sorted(there, key=lambda uid: (uid not in first, -_size(claims[uid]), uid)):
            spent[budget := there[uid].budget] += 1
            if not budget or spent[budget] <= budgets[budget]:
                pool[uid] = self._loss(host, claims[uid], there[uid])
        return pool

    def _expendable(self, uid: str) -> Expendable | None:
        pod = self._terms.expendable(uid)
        return None if pod is None or self._terms.budgets.get(pod.budget, 1) < 1 else pod

    def _loss(self, host: Host, claim: Claim, pod: Expendable) -> Loss:
        return Loss(pod.priority, host.capacity_mib(claim) if self._terms.minds_capacity else 0)

    def _occupants(self, host: Host) -> list[list[Occupant]]:
        """Of each card."""
        occupants: list[list[Occupant]] = [[] for _ in host.cards]
        for uid, claim in self._ledger.claims_on(host.name).items():
            if claim.charges and not self._terms.is_leaving(uid):
                loss = self._loss(host, claim, pod) if (pod := self._expendable(uid)) else None
                for charge in claim.charges:
                    for position in host.positions_of(charge):
                        offered_mib = host.cards[position].offered_mib
                        mib = offered_mib if charge.whole else charge.memory_mib
                        amount = Amount(mib, charge.compute_percent)
                        occupants[position].append(Occupant(uid, amount, loss))
        return occupants

    def _add_options(
        self, node: str, parts: Sequence[Part], by_part: list[dict[int, dict[str, Loss]]]
    ) -> None:
        if any(len(needs) < part.cards for part, needs in zip(parts, by_part, strict=True)):
            return
        if [part.cards for part in parts] == [1]:
            options = [(victims, {position}) for position, victims in by_part[0].items()]
        else:
            # Each next card is the one that adds least, since one victim may free several.
            victims, chosen = dict[str, Loss](), set[int]()
            for part, needs in zip(parts, by_part, strict=True):
                left = dict(needs)
                for _ in range(part.cards):
                    position = min(left, key=lambda each: cost_of((victims | left[each]).values()))
                    victims |= left.pop(position)
                    chosen.add(position)
            every = set(range(len(self._ledger.hosts[node].cards)))
            options = [(victims, chosen), (victims, every)]
        for victims, positions in options:
            cost = cost_of(victims.values())
            option = _Option(cost, next(self._order), node, positions, victims.keys())
            heapq.heappush(self._options, option)


def _spare_beside(part: Part, left_mib: int) -> Amount:
    """What other pods may take of a card on which the part leaves this much."""
    memory_mib = 0 if part.whole else max(0, left_mib)
    # A part that asks for no compute fits beside any amount of it.
    return Amount(memory_mib, 100 - part.compute_percent if part.compute_percent else 1 << 30)


def _size(claim: Claim) -> int:
    return sum(charge.memory_mib for charge in claim.charges)
