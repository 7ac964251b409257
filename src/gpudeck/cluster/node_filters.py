"""Stands in for those of kube-scheduler's filters and scores that gpudeck knows.

Those are the node's name, labels and taints, and its free CPU, memory and pod slots.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np

from gpudeck.cluster.nodes import Nodes
from gpudeck.kube.objects import Pod
from gpudeck.kube.selectors import node_rules, obstacle, preference_for, soft_taints_against
from gpudeck.model.reasons import Reason, ReasonCode
from gpudeck.placement.effort import UNITS_PER_POD, Effort
from gpudeck.placement.ledger import Ledger
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.table import Bools, Numbering, Table

_SHORTAGES = {
    "pods": Reason(ReasonCode.NODE_FULL, "node has too many pods"),
    "cpu": Reason(ReasonCode.NODE_FULL, "node has too little CPU free"),
    "memory": Reason(ReasonCode.NODE_FULL, "node has too little memory free"),
}
_RULES_REMEMBERED = 256
# Checking one node against this many bytes of selectors and tolerations costs a unit of effort.
_RULE_BYTES_PER_UNIT = 400
_UNKNOWN = -1
_NO_OBSTACLE = 0


class Answers(NamedTuple):
    """Masks over the nodes. The answer is no for a node that is in neither mask."""

    yes: Bools
    unknown: Bools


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


@dataclass
class _Memo:
    """What is known about one set of selectors and tolerations."""

    nodes_version: int
    obstacles: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    """For each column of the table, the number of the obstacle's message, or `_UNKNOWN`."""
    messages: Numbering[str] = field(default_factory=Numbering)


class NodeFilters:
    """Each node is checked only when a caller needs it, and again only after it has changed."""

    def __init__(self, ledger: Ledger, nodes: Nodes) -> None:
        self._ledger = ledger
        self._nodes = nodes
        self._memos: OrderedDict[bytes, _Memo] = OrderedDict()
        self._version = nodes.version
        self._names: dict[bytes, frozenset[str]] = {}
        self._domains: dict[str, dict[str | None, frozenset[str]]] = {}
        self._preferences: dict[bytes, dict[str, tuple[int, int]]] = {}

    def check(self, pod: Pod, among: Bools, effort: Effort | None = None) -> Answers:
        """Says which of some nodes the pod may use. Once the effort is spent, it is unknown."""
        obstacles = self._checked(pod, among, effort).obstacles
        return Answers(among & (obstacles == _NO_OBSTACLE), among & (obstacles == _UNKNOWN))

    def eligible(self, pod: Pod) -> Bools:
        """Returns the nodes that the pod may use, by their names, labels and taints."""
        return self.check(pod, self._everywhere()).yes

    def eligible_names(self, pod: Pod) -> frozenset[str]:
        self._forget_if_outdated()
        if (rules := node_rules(pod.spec)) not in self._names:
            self._names[rules] = frozenset(self._ledger.table.names_of(self.eligible(pod)))
        return self._names[rules]

    def feasible(self, pod: Pod, needs: PodNeeds) -> FeasibleNodes:
        """Returns the eligible nodes that also have the pod's CPU and memory, and a pod slot."""
        table = self._ledger.table
        return FeasibleNodes(table, self.check(pod, table.with_room_for(needs)).yes)

    def why_not(self, pod: Pod, needs: PodNeeds) -> dict[str, Reason]:
        """Returns a reason for each node that is not feasible."""
        table = self._ledger.table
        memo = self._checked(pod, self._everywhere(), None)
        excluded = [Reason(ReasonCode.NODE_EXCLUDED, message) for message in memo.messages]
        numbers = zip(table.names, memo.obstacles.tolist(), strict=True)
        reasons = {name: excluded[number] for name, number in numbers if name and number}
        eligible = memo.obstacles == _NO_OBSTACLE
        for resource, short in reversed(table.shortages(needs).items()):
            reasons |= dict.fromkeys(table.names_of(eligible & short), _SHORTAGES[resource])
        return reasons

    def domains(self, label: str, near: Iterable[str] = ()) -> list[frozenset[str]]:
        """Groups the nodes by a label, such as a rack. With no label, the cluster is one domain.

        If any of the nodes `near` are in a domain, only their domains are returned.
        """
        self._forget_if_outdated()
        if label not in self._domains:
            by_value = defaultdict(set)
            for node in self._nodes:
                by_value[node.metadata.labels.get(label) if label else ""].add(node.metadata.name)
            by_value.pop(None, None)
            self._domains[label] = {value: frozenset(names) for value, names in by_value.items()}
        domains = self._domains[label]
        taken = {self._nodes.label(node, label) for node in near} & domains.keys()
        return [domains[value] for value in (sorted(taken, key=str) if taken else domains)]

    def likely_choice(self, pod: Pod, nodes: Sequence[str], scores: Mapping[str, int]) -> list[str]:
        """Returns the best nodes by node affinity, taints and gpudeck's `scores`.

        The weights are kube-scheduler's. It also scores affinity between pods, topology spread and
        images, which are left out here.
        """
        self._forget_if_outdated()
        if (rules := node_rules(pod.spec)) not in self._preferences:
            self._preferences[rules] = {
                node.metadata.name: (
                    preference_for(pod.spec, node),
                    soft_taints_against(pod.spec, node),
                )
                for node in self._nodes
            }
        liked, tainted = np.array([self._preferences[rules][name] for name in nodes], float).T
        totals = 200 * liked / max(1, liked.max()) - 300 * tainted / max(1, tainted.max())
        totals += [10 * scores.get(name, 0) for name in nodes]
        return list(compress(nodes, totals == totals.max()))

    def _checked(self, pod: Pod, among: Bools, effort: Effort | None) -> _Memo:
        rules = node_rules(pod.spec)
        memo = self._memo_for(rules)
        columns = np.flatnonzero(among & (memo.obstacles == _UNKNOWN))
        if effort:
            units = min(1 + len(rules) // _RULE_BYTES_PER_UNIT, UNITS_PER_POD)
            columns = columns[: max(0, effort.limit - effort.used) // units]
            effort.used += units * columns.size
        names = self._ledger.table.names
        for column in columns.tolist():
            name = names[column]
            why = obstacle(pod.spec, self._nodes.get(name)) if name else "node does not exist"
            memo.obstacles[column] = memo.messages.number(why)
        return memo

    def _memo_for(self, rules: bytes) -> _Memo:
        table = self._ledger.table
        memo = self._memos.pop(rules, None)
        if memo is None or memo.nodes_version < self._nodes.last_removal:
            memo = _Memo(self._nodes.version)
            memo.messages.number("")
        self._memos[rules] = memo
        if len(self._memos) > _RULES_REMEMBERED:
            self._memos.popitem(last=False)
        if added := len(table.names) - len(memo.obstacles):
            memo.obstacles = np.pad(memo.obstacles, (0, added), constant_values=_UNKNOWN)
        if memo.nodes_version != self._nodes.version:
            memo.obstacles[table.mask_of(self._nodes.changed_since(memo.nodes_version))] = _UNKNOWN
            memo.nodes_version = self._nodes.version
        return memo

    def _everywhere(self) -> Bools:
        return np.ones(len(self._ledger.table.names), np.bool_)

    def _forget_if_outdated(self) -> None:
        if self._version != self._nodes.version or len(self._names) > _RULES_REMEMBERED // 8:
            self._version = self._nodes.version
            self._names, self._domains, self._preferences = {}, {}, {}
