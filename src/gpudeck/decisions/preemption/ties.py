"""Lets the search for victims ask the node filters about one pod."""

from collections.abc import Iterable, Mapping, Set

from gpudeck.cluster.state import ClusterState
from gpudeck.kube.objects import Pod
from gpudeck.placement.allocations import Key
from gpudeck.placement.effort import Effort
from gpudeck.placement.transaction import Transaction

_CHECK_UNITS = 40


class PodTies:
    def __init__(self, state: ClusterState, pod: Pod, effort: Effort) -> None:
        self._state = state
        self._pod = pod
        self._effort = effort

    def in_the_way(self, nodes: Iterable[str]) -> Mapping[str, Set[Key]]:
        return self._state.node_filters.in_the_way(self._pod, nodes)

    def allow(self, node: str, without: Iterable[Key]) -> bool:
        ledger = self._state.ledger
        filters = self._state.node_filters
        if not filters.is_tied(self._pod):
            return True
        self._effort.used += _CHECK_UNITS
        with Transaction(ledger) as transaction:
            for key in without:
                transaction.release(key)
            return bool(filters.check(self._pod, ledger.table.mask_of([node])).yes.any())
