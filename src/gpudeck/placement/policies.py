"""Policies put a price on each card that a pod could take. They never decide whether it fits."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gpudeck.model.requests import Request
from gpudeck.placement.fit import Fit
from gpudeck.placement.table import Floats, Table


@dataclass(frozen=True, slots=True)
class Applicant:
    """A pod that is looking for cards."""

    request: Request
    cpu_milli: int = 0
    memory_mib: int = 0
    workload: str = ""
    """The same for all replicas of one workload."""


class Policy(Protocol):
    """The cheapest placement wins. Costs are of the order of 1 for a card."""

    def card_costs(self, table: Table, fit: Fit) -> Floats:
        """The cost of putting this part on each card."""

    def node_costs(self, table: Table, applicant: Applicant) -> Floats:
        """The cost of choosing each node, on top of that of its cards."""


# Brings sizes down to the order of 1 without making any cost depend on the rest of the cluster.
_LARGE_CARD_MIB = 256 * 1024


class BestFit:
    """The tightest card that is already in use, else the smallest idle one on the fullest node."""

    def card_costs(self, table: Table, fit: Fit) -> Floats:
        return table.free_mib / _LARGE_CARD_MIB + table.idle

    def node_costs(self, table: Table, applicant: Applicant) -> Floats:
        return _free_mib_by_node(table) * (1e-4 / _LARGE_CARD_MIB)


class Spread:
    """The emptiest card, on the emptiest node."""

    def card_costs(self, table: Table, fit: Fit) -> Floats:
        return 1.0 - table.free_mib / np.maximum(1, table.usable_mib)

    def node_costs(self, table: Table, applicant: Applicant) -> Floats:
        usable_mib: Floats = table.usable_mib.sum(axis=0, dtype=np.float64)
        return -1e-4 * _free_mib_by_node(table) / (usable_mib + 1)


def _free_mib_by_node(table: Table) -> Floats:
    free_mib: Floats = (table.free_mib * table.in_service).sum(axis=0, dtype=np.float64)
    return free_mib
