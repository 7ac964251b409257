"""Stands in for kube-scheduler's own filters, for the commands that have no kube-scheduler."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from gpudeck.cluster.snapshot import Snapshot
from gpudeck.kube.objects import Pod
from gpudeck.kube.selectors import node_rules, obstacle
from gpudeck.model.reasons import Reason, ReasonCode
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.table import Bools, Table

_SHORTAGES = {
    "pods": Reason(ReasonCode.NODE_FULL, "node has too many pods"),
    "cpu": Reason(ReasonCode.NODE_FULL, "node has too little CPU free"),
    "memory": Reason(ReasonCode.NODE_FULL, "node has too little memory free"),
}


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
    def __init__(self, snapshot: Snapshot) -> None:
        self._ledger = snapshot.state.ledger
        self._nodes = snapshot.nodes
        self._eligibility: dict[bytes, tuple[Bools, dict[str, Reason]]] = {}

    def eligible(self, pod: Pod) -> Bools:
        """By name, labels, affinity and taints."""
        return self._eligibility_of(pod)[0]

    def feasible(self, pod: Pod, needs: PodNeeds) -> FeasibleNodes:
        """Those that also have the CPU, the memory and a pod's slot."""
        table = self._ledger.table
        return FeasibleNodes(table, self.eligible(pod) & table.with_room_for(needs))

    def why_not(self, pod: Pod, needs: PodNeeds) -> dict[str, Reason]:
        """For each node that is not feasible."""
        (eligible, obstacles), table = self._eligibility_of(pod), self._ledger.table
        reasons = dict(obstacles)
        for resource, short in reversed(table.shortages(needs).items()):
            reasons |= dict.fromkeys(table.names_of(eligible & short), _SHORTAGES[resource])
        return reasons

    def _eligibility_of(self, pod: Pod) -> tuple[Bools, dict[str, Reason]]:
        key = node_rules(pod.spec)
        if key not in self._eligibility:
            found = {node.metadata.name: obstacle(pod.spec, node) for node in self._nodes}
            self._eligibility[key] = (
                self._ledger.table.mask_of(name for name, why in found.items() if not why),
                {name: Reason(ReasonCode.NODE_EXCLUDED, why) for name, why in found.items() if why},
            )
        return self._eligibility[key]
