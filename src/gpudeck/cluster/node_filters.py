"""Stands in for kube-scheduler's filters and scores, for the commands and for gangs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np

from gpudeck.cluster.state import ClusterState
from gpudeck.kube.affinity import anti_affinity_terms, may_name
from gpudeck.kube.objects import Pod
from gpudeck.kube.selectors import (
    node_rules,
    obstacle,
    preference_for,
    soft_taints_against,
    unchecked,
)
from gpudeck.model.reasons import Reason, ReasonCode
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.table import Bools, Table

_SHORTAGES = {
    "pods": Reason(ReasonCode.NODE_FULL, "node has too many pods"),
    "cpu": Reason(ReasonCode.NODE_FULL, "node has too little CPU free"),
    "memory": Reason(ReasonCode.NODE_FULL, "node has too little memory free"),
}
_RULES_REMEMBERED = 64


class _Eligibility(NamedTuple):
    nodes: Bools
    names: frozenset[str]
    obstacles: dict[str, Reason]


@dataclass
class FeasibleNodes:
    """The `Candidates` that kube-scheduler would send."""

    table: Table
    nodes: Bools

    @cached_property
    def names(self) -> Sequence[str]:
        return self.table.names_of(self.nodes)

    def mask(self, table: Table) -> Bools:
        return self.nodes

    def surely_has(self, node: str) -> bool:
        return bool(self.nodes[self.table.columns[node]])


class KubeFilters:
    def __init__(self, state: ClusterState) -> None:
        self._ledger = state.ledger
        self._nodes = state.nodes
        self._version = state.nodes.version
        self._preferences: dict[bytes, dict[str, tuple[int, int]]] = {}
        self._eligibility: dict[bytes, _Eligibility] = {}

    def eligible(self, pod: Pod) -> Bools:
        """By name, labels, affinity and taints."""
        return self._eligibility_of(pod).nodes

    def eligible_names(self, pod: Pod) -> frozenset[str]:
        return self._eligibility_of(pod).names

    def feasible(self, pod: Pod, needs: PodNeeds) -> FeasibleNodes:
        """Those that also have the CPU, the memory and a pod's slot."""
        table = self._ledger.table
        return FeasibleNodes(table, self.eligible(pod) & table.with_room_for(needs))

    def why_not(self, pod: Pod, needs: PodNeeds) -> dict[str, Reason]:
        """For each node that is not feasible."""
        (eligible, _, obstacles), table = self._eligibility_of(pod), self._ledger.table
        reasons = dict(obstacles)
        for resource, short in reversed(table.shortages(needs).items()):
            reasons |= dict.fromkeys(table.names_of(eligible & short), _SHORTAGES[resource])
        return reasons

    def likely_choice(self, pod: Pod, nodes: Sequence[str], own: Mapping[str, int]) -> list[str]:
        """The best by node affinity, taints and our `own` scores, at kube-scheduler's weights.

        It also scores affinity between pods, topology spread and images, which are left out.
        """
        if (key := node_rules(pod.spec)) not in self._preferences:
            self._preferences[key] = {
                node.metadata.name: (
                    preference_for(pod.spec, node),
                    soft_taints_against(pod.spec, node),
                )
                for node in self._nodes
            }
        liked, tainted = np.array([self._preferences[key][name] for name in nodes], float).T
        totals = 200 * liked / max(1, liked.max()) - 300 * tainted / max(1, tainted.max())
        totals += [10 * own.get(name, 0) for name in nodes]
        return list(compress(nodes, totals == totals.max()))

    def _eligibility_of(self, pod: Pod) -> _Eligibility:
        if self._version != self._nodes.version or len(self._eligibility) > _RULES_REMEMBERED:
            self._version, self._eligibility, self._preferences = self._nodes.version, {}, {}
        key = node_rules(pod.spec)
        if key not in self._eligibility:
            found = {node.metadata.name: obstacle(pod.spec, node) for node in self._nodes}
            names = frozenset(name for name, why in found.items() if not why)
            self._eligibility[key] = _Eligibility(
                self._ledger.table.mask_of(names),
                names,
                {name: Reason(ReasonCode.NODE_EXCLUDED, why) for name, why in found.items() if why},
            )
        return self._eligibility[key]


def has_only_known_rules(state: ClusterState, pod: Pod) -> bool:
    """Whether kube-scheduler would accept it on any node that `KubeFilters` finds feasible."""
    others = state.pods.with_affinity.values()
    return not unchecked(pod.spec) and not any(
        may_name(each, term, pod) for each in others for term in anti_affinity_terms(each)
    )
