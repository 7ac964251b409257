"""Which pods have to leave a node for another to fit. Preemption and defrag both ask this.

Arithmetic on each card's memory ranks the possibilities. The engine then tries the most promising
on a copy of the node, so a clearing that is returned really makes room.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from gpudeck.placement.engine import Engine, Placement
from gpudeck.placement.fit import Part, allowed_cards, parts_of
from gpudeck.placement.ledger import Claim, Host, Ledger
from gpudeck.placement.policies import Applicant

Cost = tuple[int, ...]
"""The victims' priorities from the highest down, so that low ones win, and then few."""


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


@dataclass(frozen=True)
class Clearing:
    victims: tuple[str, ...]
    cost: Cost
    placement: Placement


class Search:
    """The ledger may change between calls. Only the ranking then goes stale."""

    def __init__(self, ledger: Ledger, applicant: Applicant, terms: Terms) -> None:
        self._ledger = ledger
        self._applicant = applicant
        self._terms = terms
        self._options: list[tuple[Cost, int, str, frozenset[int]]] = []
        self._order = count()

    def consider(self, nodes: Iterable[str]) -> None:
        table, request = self._ledger.table, self._applicant.request
        usable = allowed_cards(table, request.choice) & table.in_service
        parts = parts_of(request)
        wanted = [
            np.broadcast_to(part.wanted_mib(table.usable_mib), usable.shape) for part in parts
        ]
        for node in nodes:
            if (column := table.columns.get(node)) is None:
                continue
            loads = self._loads(self._ledger.hosts[node])
            by_part = []
            for part, wanted_mib in zip(parts, wanted, strict=True):
                suit = usable[:, column] & (wanted_mib[:, column] <= table.nominal_mib[:, column])
                needs = {
                    position: loads[position].victims_for(part, int(wanted_mib[position, column]))
                    for position in np.flatnonzero(suit).tolist()
                }
                by_part.append({key: each for key, each in needs.items() if each is not None})
            self._add_options(node, parts, by_part)

    def clearings(self, *, most_trials: int) -> Iterator[Clearing]:
        """The cheapest first."""
        proven: list[tuple[Cost, int, Clearing]] = []
        for trial in range(most_trials):
            if not self._options:
                break
            _, _, node, positions = heapq.heappop(self._options)
            if found := self.on_cards(node, positions):
                heapq.heappush(proven, (found.cost, trial, found))
            while proven and not (self._options and self._options[0][0] < proven[0][0]):
                yield heapq.heappop(proven)[2]
        yield from (clearing for *_, clearing in sorted(proven))

    def on_cards(self, node: str, positions: Set[int]) -> Clearing | None:
        """Takes all that may go off these cards, and then spares each pod that can be spared."""
        if (host := self._ledger.hosts.get(node)) is None:
            return None
        claims, trial = self._ledger.claims_on(node), Ledger()
        pool = self._pool(host, claims, positions)
        trial.put_host(host)
        for uid, claim in claims.items():
            if uid not in pool and not self._terms.is_leaving(uid):
                trial.put(uid, claim)
        engine, here = Engine(trial), trial.table.mask_of([node])
        if (placement := engine.place(self._applicant, here)) is None:
            return None
        for uid in sorted(pool, key=lambda uid: (-pool[uid].priority, _size(claims[uid]), uid)):
            trial.put(uid, claims[uid])
            if still := engine.place(self._applicant, here):
                placement = still
                del pool[uid]
            else:
                trial.release(uid)
        return Clearing(tuple(sorted(pool)), _cost(pool), placement)

    def _pool(
        self, host: Host, claims: Mapping[str, Claim], positions: Set[int]
    ) -> dict[str, Expendable]:
        """Where a budget lets only some go, those that free the most."""
        pool, spent = {}, Counter[str]()
        for uid in sorted(claims, key=lambda uid: (-_size(claims[uid]), uid)):
            is_there = any(positions & {*host.positions_of(each)} for each in claims[uid].charges)
            if is_there and not self._terms.is_leaving(uid) and (pod := self._expendable(uid)):
                spent[pod.budget] += 1
                if not pod.budget or spent[pod.budget] <= self._terms.budgets[pod.budget]:
                    pool[uid] = pod
        return pool

    def _expendable(self, uid: str) -> Expendable | None:
        pod = self._terms.expendable(uid)
        return None if pod is None or self._terms.budgets.get(pod.budget, 1) < 1 else pod

    def _loads(self, host: Host) -> list["_Load"]:
        loads = [_Load(card.offered_mib, []) for card in host.cards]
        for uid, claim in self._ledger.claims_on(host.name).items():
            if claim.charges and not self._terms.is_leaving(uid):
                pod = self._expendable(uid)
                for charge in claim.charges:
                    for load in (loads[position] for position in host.positions_of(charge)):
                        mib = load.offered_mib if charge.whole else charge.memory_mib
                        load.pods.append((uid, pod, mib))
        return loads

    def _add_options(
        self, node: str, parts: tuple[Part, ...], by_part: list[dict[int, dict[str, Expendable]]]
    ) -> None:
        if any(len(needs) < part.cards for part, needs in zip(parts, by_part, strict=True)):
            return
        if [part.cards for part in parts] == [1]:
            options = [(victims, {position}) for position, victims in by_part[0].items()]
        else:
            # Each next card is the one that adds least, since one victim may free several.
            victims, chosen = dict[str, Expendable](), set[int]()
            for part, needs in zip(parts, by_part, strict=True):
                left = dict(needs)
                for _ in range(part.cards):
                    position = min(left, key=lambda each: _cost(victims | left[each]))
                    victims |= left.pop(position)
                    chosen.add(position)
            options = [(victims, chosen), (victims, {each for needs in by_part for each in needs})]
        for victims, positions in options:
            option = _cost(victims), next(self._order), node, frozenset(positions)
            heapq.heappush(self._options, option)


class _Load(NamedTuple):
    offered_mib: int
    pods: list[tuple[str, Expendable | None, int]]

    def victims_for(self, part: Part, wanted_mib: int) -> dict[str, Expendable] | None:
        """By memory alone. None if those that have to stay leave too little."""
        spare_mib = 0 if part.whole else max(0, self.offered_mib - wanted_mib)
        spare_mib -= sum(mib for _, pod, mib in self.pods if pod is None)
        if spare_mib < 0:
            return None
        victims = {}
        for _, mib, uid, pod in sorted(
            (-pod.priority, mib, uid, pod) for uid, pod, mib in self.pods if pod is not None
        ):
            if mib <= spare_mib:
                spare_mib -= mib
            else:
                victims[uid] = pod
        return victims


def _cost(victims: Mapping[str, Expendable]) -> Cost:
    return tuple(sorted((each.priority for each in victims.values()), reverse=True))


def _size(claim: Claim) -> int:
    return sum(charge.memory_mib for charge in claim.charges)
