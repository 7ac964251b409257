"""Refusals, cached until the ledger changes.

kube-scheduler tries every waiting pod again whenever any pod leaves, and a new pod queues behind
them all. Most of them are replicas of a few shapes, so each shape is worked out once.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from gpudeck.placement.caps import tight_caps
from gpudeck.placement.ledger import Ledger
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.reasons import Refusal

_SHAPES_CACHED = 64


class Unschedulable(NamedTuple):
    nodes: frozenset[str]
    """Those that suit the pod in all but their cards."""
    refusal: Refusal
    is_cut_short: bool = False
    """Whether the search ran out of effort, so that a longer one may yet find room."""
    is_yielding: bool = False
    """Whether there is room, which another team's pods get first."""


class RefusalCache:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._revision = -1
        self._by_shape: dict[Hashable, Unschedulable] = {}
        self._last_nodes: frozenset[str] = frozenset()

    def get(self, needs: PodNeeds) -> Unschedulable | None:
        """It holds only for the same nodes."""
        is_current = self._revision == self._ledger.table.revision
        return self._by_shape.get(self._shape(needs)) if is_current else None

    def refuse(self, needs: PodNeeds, nodes: Sequence[str]) -> Unschedulable:
        revision = self._ledger.table.revision
        if revision != self._revision or len(self._by_shape) == _SHAPES_CACHED:
            self._revision, self._by_shape = revision, {}
        # Most waiting pods have the same candidates. Sharing one set of them saves memory.
        if (candidates := frozenset(nodes)) != self._last_nodes:
            self._last_nodes = candidates
        refusal = Refusal(self._ledger, needs, nodes)
        self._by_shape[self._shape(needs)] = refused = Unschedulable(self._last_nodes, refusal)
        return refused

    def _shape(self, needs: PodNeeds) -> Hashable:
        return needs.request, tight_caps(self._ledger, needs)
