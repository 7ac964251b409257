"""Cards that exist only in a cluster file."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gpudeck.agent.hardware.source import Process, Reading, SourceError, Xid
from gpudeck.model.cards import Card, Inventory


class Load(NamedTuple):
    """What one simulated process asks of one card."""

    uuid: str
    memory_mib: int
    utilisation_percent: int


class SimulatedSource:
    """Change its attributes to make things happen to the cards."""

    def __init__(self, cards: Sequence[Card]) -> None:
        inventory = Inventory.of(cards)
        self.cards: list[Reading | SourceError] = [
            _reading(card, [part for part in inventory.slices if part.parent == card.uuid])
            for card in inventory.cards
        ]
        self.xids: list[Xid] = []
        self.cgroups: dict[int, str] = {}
        self.loads: dict[int, Load] = {}
        """By PID, in the order in which the processes started."""
        self.limited: set[int] = set()
        self.limiter_sizes: dict[int, int] = {}
        self.driver_limits_mib: dict[tuple[int, str], int] = {}

    def count(self) -> int:
        return len(self.cards)

    def read(self, index: int) -> Reading:
        card = self.cards[index]
        if isinstance(card, SourceError):
            raise card
        slices = card.slices and tuple(map(self._loaded, card.slices))
        return replace(self._loaded(card), slices=slices)

    def new_xids(self) -> list[Xid]:
        xids, self.xids = self.xids, []
        return xids

    def cgroup_of(self, pid: int) -> str:
        return self.cgroups.get(pid, "")

    def limited_pids(self) -> set[int]:
        return self.limited

    def limiter_sizes_mib(self) -> dict[int, int]:
        return self.limiter_sizes

    def driver_limit_mib(self, index: int, container_id: str) -> int | None:
        return self.driver_limits_mib.get((index, container_id))

    def _loaded(self, card: Reading) -> Reading:
        """As on a real card, a process gets no more than the processes before it have left."""
        # The agent reads from another thread, so the loads are copied first.
        for pid, load in self.loads.copy().items():
            if load.uuid == card.uuid:
                left_mib = (card.memory_mib or 0) - card.reserved_mib - card.used_mib
                process = Process(pid, min(load.memory_mib, left_mib), load.utilisation_percent)
                busy_percent = (card.utilisation_percent or 0) + load.utilisation_percent
                card = replace(
                    card,
                    processes=(*(card.processes or ()), process),
                    used_mib=card.used_mib + process.memory_mib,
                    utilisation_percent=min(100, busy_percent),
                )
        return card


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
        slices=tuple(_reading(part, number=(n,)) for n, part in enumerate(slices)),
        parent=card.parent,
    )
