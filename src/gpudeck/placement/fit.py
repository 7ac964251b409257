"""Which cards could take each part of a request, for every card of the cluster at once."""

from dataclasses import dataclass

import numpy as np

from gpudeck.model.lifetimes import Stages, peak
from gpudeck.model.requests import Ask, CardChoice, Request
from gpudeck.placement.table import Bools, Ints, Table


@dataclass(frozen=True, slots=True)
class Part:
    """Asks that go on the same cards: one container's, or those of all tied containers."""

    asks: tuple[Ask, ...]
    stages: Stages

    @property
    def cards(self) -> int:
        return self.asks[0].cards

    @property
    def whole(self) -> bool:
        return any(ask.whole or ask.alone for ask in self.asks)

    @property
    def compute_percent(self) -> int:
        return peak({ask.container: ask.compute_percent for ask in self.asks}, self.stages)

    def wanted_mib(self, usable_mib: Ints) -> Ints:
        """The most that its shares want at once, on cards of these sizes."""
        most_mib = np.zeros_like(usable_mib)
        for stage in self.stages:
            alive = (share_mib(ask, usable_mib) for ask in self.asks if ask.container in stage)
            most_mib = np.maximum(most_mib, sum(alive))
        return most_mib


@dataclass(frozen=True, slots=True)
class Fit:
    """One part against every card."""

    part: Part
    fits: Bools
    taken_mib: Ints
    alone: Bools
    """Where the part would keep everything else off the card."""


def parts_of(request: Request) -> list[Part]:
    groups: list[tuple[Ask, ...]] = [(ask,) for ask in request.asks if not ask.tied]
    if tied := tuple(ask for ask in request.asks if ask.tied):
        groups.append(tied)
    return [Part(asks, request.stages) for asks in groups]


def share_mib(ask: Ask, usable_mib: Ints) -> Ints | int:
    if ask.memory_percent:
        # Rounded down, so that percentages that add up to 100 fit together.
        return np.maximum(1, usable_mib * ask.memory_percent // 100)
    return ask.memory_mib


def allowed_cards(table: Table, choice: CardChoice) -> Bools:
    allowed = table.present
    if table.models and choice.minds_models:
        by_model = np.array([choice.allows_model(model) for model in table.models])
        allowed = allowed & by_model[table.model_id]
    if choice.cards:
        allowed = allowed & _named(table, choice.cards)
    if choice.not_cards:
        allowed = allowed & ~_named(table, choice.not_cards)
    return allowed


def fit_part(table: Table, part: Part, open_cards: Bools) -> Fit:
    wanted_mib = part.wanted_mib(table.usable_mib)
    # A request written for the card's nominal size is forgiven the driver's reserve, and no more.
    alone = table.present if part.whole else wanted_mib > table.offered_mib
    fits = alone & table.idle & (wanted_mib <= table.nominal_mib)
    if not part.whole:
        shares = wanted_mib <= table.free_mib
        if compute_percent := part.compute_percent:
            shares &= compute_percent <= table.free_compute
        fits |= shares
    return Fit(part, fits & open_cards, np.where(alone, table.offered_mib, wanted_mib), alone)


def _named(table: Table, names: frozenset[int | str]) -> Bools:
    named = np.isin(table.index, [name for name in names if isinstance(name, int)])
    for name in names:
        if isinstance(name, str) and (cell := table.cell_of(name)):
            named[cell] = True
    return named
