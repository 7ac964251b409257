"""Refusals, cached until the ledger changes.

Most waiting pods are replicas, so the refusal of identical pods is worked out once.
"""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

from gpudeck.placement.caps import tight_caps
from gpudeck.placement.ledger import Ledger
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.reasons import Refusal

_REFUSALS_CACHED = 64


class Unschedulable(NamedTuple):
    nodes: frozenset[str]
    """The nodes that suit the pod in everything but their cards."""
    refusal: Refusal
    is_cut_short: bool = False
    """Whether the search ran out of effort, so that a longer search may yet find room."""


@lru_cache(maxsize=16)
def shared(nodes: frozenset[str]) -> frozenset[str]:
    """Lets pods with the same nodes share one set, which saves memory and comparisons."""
    return nodes


class RefusalCache:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._revision = -1
        self._refusals: dict[Hashable, Unschedulable] = {}

    def get(self, needs: PodNeeds) -> Unschedulable | None:
        """The caller has to check that the refusal is about the same nodes."""
        is_current = self._revision == self._ledger.table.revision
        return self._refusals.get(self._key(needs)) if is_current else None

    def refuse(self, needs: PodNeeds, nodes: Sequence[str]) -> Unschedulable:
        revision = self._ledger.table.revision
        if revision != self._revision or len(self._refusals) == _REFUSALS_CACHED:
            self._revision = revision
            self._refusals = {}
        refused = Unschedulable(shared(frozenset(nodes)), Refusal(self._ledger, needs, nodes))
        self._refusals[self._key(needs)] = refused
        return refused

    def _key(self, needs: PodNeeds) -> Hashable:
        return needs.request, tight_caps(self._ledger, needs)
