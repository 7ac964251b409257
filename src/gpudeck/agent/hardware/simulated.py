"""Cards that exist only in a cluster file."""

from collections.abc import Sequence

from gpudeck.agent.hardware.source import Reading, SourceError, Xid
from gpudeck.model.cards import Card, Inventory


class SimulatedSource:
    """Change its attributes to make things happen to the cards."""

    def __init__(self, cards: Sequence[Card]) -> None:
        inventory = Inventory.of(cards)
        self.cards: list[Reading | SourceError] = [
            _reading(card, [each for each in inventory.slices if each.parent == card.uuid])
            for card in inventory.cards
        ]
        self.xids: list[Xid] = []
        self.cgroups: dict[int, str] = {}
        self.limited: set[int] = set()
        self.driver_limits_mib: dict[tuple[int, str], int] = {}

    def count(self) -> int:
        return len(self.cards)

    def read(self, index: int) -> Reading:
        card = self.cards[index]
        if isinstance(card, SourceError):
            raise card
        return card

    def new_xids(self) -> list[Xid]:
        xids, self.xids = self.xids, []
        return xids

    def cgroup_of(self, pid: int) -> str:
        return self.cgroups.get(pid, "")

    def limited_pids(self) -> set[int]:
        return self.limited

    def driver_limit_mib(self, index: int, container_id: str) -> int | None:
        return self.driver_limits_mib.get((index, container_id))


def _reading(card: Card, slices: Sequence[Card] = (), number: tuple[int, ...] = ()) -> Reading:
    return Reading(
        card.uuid,
        card.index,
        card.model,
        (0, card.index, 0, *number),
        card.memory_mib,
        card.reserved_mib,
        is_in_mig_mode=bool(slices),
        linked_to=frozenset() if card.link_group is None else frozenset({(card.link_group,)}),
        numa_node=card.numa_node,
        utilisation_percent=None if slices or card.parent else 0,
        slices=tuple(_reading(each, number=(n,)) for n, each in enumerate(slices)),
        parent=card.parent,
    )
