"""Policies put a price on each card that a pod could take. They never decide whether it fits."""

from typing import Protocol

import numpy as np

from gpudeck.placement.fit import Fit
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.table import Cards, Floats, Ints


class Policy(Protocol):
    """The cheapest placement wins. Costs are of the order of 1 for a card.

    A node's cost may depend only on that node and `generation`, so that it can be cached.
    """

    @property
    def generation(self) -> int: ...

    def card_costs(self, cards: Cards, needs: PodNeeds, fit: Fit) -> Floats:
        """The cost of putting this part on each card."""

    def node_costs(
        self, cards: Cards, needs: PodNeeds, taken_mib: Ints, of_cards: Floats
    ) -> Floats:
        """The whole cost of each node, whose cheapest cards for the pod cost `of_cards`."""


# Brings sizes down to the order of 1 without making any cost depend on the rest of the cluster.
_LARGE_CARD_MIB = 256 * 1024


class BestFit:
    """The tightest card that is already in use, else the smallest idle one on the fullest node."""

    generation = 0

    def card_costs(self, cards: Cards, needs: PodNeeds, fit: Fit) -> Floats:
        return cards.free_mib / _LARGE_CARD_MIB + cards.idle

    def node_costs(
        self, cards: Cards, needs: PodNeeds, taken_mib: Ints, of_cards: Floats
    ) -> Floats:
        return of_cards + _free_mib_by_node(cards) * (1e-4 / _LARGE_CARD_MIB)


class Spread:
    """The emptiest card, on the emptiest node."""

    generation = 0

    def card_costs(self, cards: Cards, needs: PodNeeds, fit: Fit) -> Floats:
        return 1.0 - cards.free_mib / np.maximum(1, cards.usable_mib)

    def node_costs(
        self, cards: Cards, needs: PodNeeds, taken_mib: Ints, of_cards: Floats
    ) -> Floats:
        usable_mib: Floats = cards.usable_mib.sum(axis=0, dtype=np.float64)
        return of_cards - 1e-4 * _free_mib_by_node(cards) / (usable_mib + 1)


def _free_mib_by_node(cards: Cards) -> Floats:
    free_mib: Floats = (cards.free_mib * cards.in_service).sum(axis=0, dtype=np.float64)
    return free_mib
