"""Refusals, remembered until the ledger changes.

kube-scheduler tries every waiting pod again whenever any pod leaves, and a new pod queues behind
them all. Most of them are replicas of a few shapes, so each shape is worked out once.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from gpudeck.placement.ledger import Ledger
from gpudeck.placement.policies import PodNeeds
from gpudeck.placement.reasons import refusals

_SHAPES_REMEMBERED = 64


@dataclass(frozen=True, slots=True)
class Refusal:
    nodes: frozenset[str]
    reasons: dict[str, str]
    """By node."""
    distinct_reasons: frozenset[str]


class Refusals:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._revision = -1
        self._by_shape: dict[PodNeeds, Refusal] = {}
        self._last_nodes: frozenset[str] = frozenset()

    def of_shape(self, needs: PodNeeds) -> Refusal | None:
        """The last, if nothing has changed since. It holds for the same nodes."""
        is_current = self._revision == self._ledger.table.revision
        return self._by_shape.get(needs) if is_current else None

    def refuse(self, needs: PodNeeds, nodes: Sequence[str]) -> Refusal:
        revision = self._ledger.table.revision
        if revision != self._revision or len(self._by_shape) == _SHAPES_REMEMBERED:
            self._revision, self._by_shape = revision, {}
        # Most pods are offered the same nodes, and keep one set of them between them.
        if (offered := frozenset(nodes)) != self._last_nodes:
            self._last_nodes = offered
        reasons = refusals(self._ledger, needs.request, nodes)
        refusal = Refusal(self._last_nodes, reasons, frozenset(reasons.values()))
        self._by_shape[needs] = refusal
        return refusal
