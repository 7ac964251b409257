"""The whole cluster as arrays, so that one numpy operation looks at every card."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpudeck.model.cards import IDLE_FOREIGN_MIB, Card

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Floats = NDArray[np.float64]


class CardUse(NamedTuple):
    memory_mib: int = 0
    compute_percent: int = 0
    pods: int = 0
    whole: bool = False

    def free_mib(self, card: Card) -> int:
        return 0 if self.whole else max(0, card.offered_mib - self.memory_mib)

    def is_within(self, card: Card) -> bool:
        shared_whole = self.whole and self.pods > 1
        return (
            self.memory_mib <= card.offered_mib and self.compute_percent <= 100 and not shared_whole
        )

    def leaves_idle(self, card: Card) -> bool:
        return not self.pods and card.foreign_mib <= IDLE_FOREIGN_MIB and card.offered_mib > 0


class HostRoom(NamedTuple):
    cpu_milli: int = 0
    memory_mib: int = 0
    pods: int = 0


class Table:
    """Card arrays are indexed [position on the node, node]; node arrays by node.

    Nodes lie along the last axis, so that "the best card of each node" is a few passes over
    contiguous memory. A node with fewer cards than the widest is padded with absent ones.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        """Each column's node, or "" for a spare column."""
        self.columns: dict[str, int] = {}
        self.models: list[str] = []
        self._model_ids: dict[str, int] = {}
        self._uuids: list[tuple[str, ...]] = []
        self._spare: list[int] = []
        self._name_ranks: Ints | None = None
        self._cells_by_uuid: dict[str, tuple[int, int]] | None = None
        self._sizes: Ints = np.zeros((8, 1, 0), np.int64)
        self._flags: Bools = np.zeros((3, 1, 0), np.bool_)
        self._hosts: Ints = np.zeros((3, 0), np.int64)
        self._name_views()

    def _name_views(self) -> None:
        self.index: Ints = self._sizes[0]
        self.model_id: Ints = self._sizes[1]
        self.total_mib: Ints = self._sizes[2]
        self.usable_mib: Ints = self._sizes[3]
        self.offered_mib: Ints = self._sizes[4]
        self.nominal_mib: Ints = self._sizes[5]
        """What is offered, plus the driver's reserve."""
        self.free_mib: Ints = self._sizes[6]
        self.free_compute: Ints = self._sizes[7]
        self.present: Bools = self._flags[0]
        self.in_service: Bools = self._flags[1]
        self.idle: Bools = self._flags[2]
        self.free_cpu_milli: Ints = self._hosts[0]
        self.free_host_mib: Ints = self._hosts[1]
        self.free_pods: Ints = self._hosts[2]

    def write(
        self,
        node: str,
        cards: Sequence[Card],
        uses: Sequence[CardUse],
        room: HostRoom,
        *,
        closed: bool,
    ) -> None:
        column = self.columns.get(node)
        if column is None:
            column = self._add(node)
        if len(cards) > self._sizes.shape[1]:
            self._grow(width=len(cards), length=len(self.names))
        self._clear(column, tuple(card.uuid for card in cards))
        self._hosts[:, column] = room
        if not cards:
            return
        sizes, flags = [], []
        for card, use in zip(cards, uses, strict=True):
            nominal_mib = card.memory_mib - card.foreign_mib
            sizes.append((
                card.index, self._model_id(card.model), card.memory_mib, card.usable_mib,
                card.offered_mib, nominal_mib, use.free_mib(card), 100 - use.compute_percent,
            ))  # fmt: skip
            flags.append((True, not (closed or card.fault), use.leaves_idle(card)))
        self._sizes[:, : len(cards), column] = np.array(sizes).T
        self._flags[:, : len(cards), column] = np.array(flags).T

    def erase(self, node: str) -> None:
        column = self.columns.pop(node, None)
        if column is not None:
            self._clear(column, ())
            self._hosts[:, column] = 0
            self.names[column] = ""
            self._spare.append(column)

    def mask_of(self, nodes: Iterable[str]) -> Bools:
        """Nodes that the table does not know are left out."""
        mask = np.zeros(len(self.names) + 1, np.bool_)
        column_of = self.columns.get
        mask[[column_of(node, -1) for node in nodes]] = True
        return mask[:-1]

    def cell_of(self, uuid: str) -> tuple[int, int] | None:
        """`uuid` is in lower case."""
        if self._cells_by_uuid is None:
            self._cells_by_uuid = {
                each.lower(): (position, column)
                for column, uuids in enumerate(self._uuids)
                for position, each in enumerate(uuids)
            }
        return self._cells_by_uuid.get(uuid)

    @property
    def name_ranks(self) -> Ints:
        """Breaks ties between nodes, so that no result depends on the order they were seen in."""
        if self._name_ranks is None:
            self._name_ranks = np.argsort(np.argsort(np.array(self.names))).astype(np.int64)
        return self._name_ranks

    def _model_id(self, model: str) -> int:
        if model not in self._model_ids:
            self._model_ids[model] = len(self.models)
            self.models.append(model)
        return self._model_ids[model]

    def _clear(self, column: int, uuids: tuple[str, ...]) -> None:
        self._sizes[:, :, column] = 0
        self._flags[:, :, column] = False
        if self._uuids[column] != uuids:
            self._uuids[column] = uuids
            self._cells_by_uuid = None

    def _add(self, node: str) -> int:
        if not self._spare:
            length = len(self.names)
            self._grow(width=self._sizes.shape[1], length=length + 1 + length // 8)
        column = self.columns[node] = self._spare.pop()
        self.names[column] = node
        self._name_ranks = None
        return column

    def _grow(self, *, width: int, length: int) -> None:
        def padded(array: NDArray[Any], *shape: int) -> NDArray[Any]:
            return np.pad(
                array,
                [
                    (0, 0),
                    *((0, new - old) for new, old in zip(shape, array.shape[1:], strict=True)),
                ],
            )

        added = range(len(self.names), length)
        self._spare += reversed(added)
        self.names += [""] * len(added)
        self._uuids += [()] * len(added)
        self._sizes = padded(self._sizes, width, length)
        self._flags = padded(self._flags, width, length)
        self._hosts = padded(self._hosts, length)
        self._name_views()
