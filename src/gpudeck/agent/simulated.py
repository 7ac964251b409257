"""Cards that exist only in a cluster file."""

from collections.abc import Sequence

from gpudeck.agent.source import Reading
from gpudeck.model.cards import Card


class SimulatedSource:
    def __init__(self, cards: Sequence[Card]) -> None:
        self._cards = cards

    def count(self) -> int:
        return len(self._cards)

    def read(self, index: int) -> Reading:
        card = self._cards[index]
        return Reading(
            card.uuid, index, card.model, (0, index, 0), card.memory_mib, card.reserved_mib
        )
