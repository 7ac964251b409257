"""The rules that depend on a node alone: its name, labels and taints, and the pod's volumes."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from gpudeck.cluster.nodes import Nodes
from gpudeck.cluster.volumes import Mounts, Reach, Volumes
from gpudeck.kube.objects import Node, Pod, PodSpec
from gpudeck.kube.selectors import (
    is_selected,
    node_rules,
    obstacle,
    preference_for,
    soft_taints_against,
    tolerates_taints,
)
from gpudeck.placement.effort import UNITS_PER_POD, Effort
from gpudeck.placement.ledger import Ledger
from gpudeck.placement.table import Bools, Ints, Numbering

_RULES_REMEMBERED = 256
# Checking one node against this many bytes of selectors and tolerations costs a unit of effort.
_RULE_BYTES_PER_UNIT = 400
_UNEXAMINED = -1
_NO_OBSTACLE = 0
_OUT_OF_REACH = "node cannot reach one of the pod's volumes"


class Answers(NamedTuple):
    """Masks over the nodes. The answer is no for a node that is in neither mask."""

    yes: Bools
    unexamined: Bools
    """The effort was spent before these nodes were checked."""


@dataclass
class _Memo:
    """What is known about one set of selectors, tolerations and volumes."""

    nodes_version: int
    obstacles: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    """For each column of the table, the number of the obstacle's message, or `_UNEXAMINED`."""
    messages: Numbering[str] = field(default_factory=Numbering)


class NodeRules:
    """Each node is checked only when a caller needs it, and again only after it has changed."""

    def __init__(self, ledger: Ledger, nodes: Nodes, volumes: Volumes) -> None:
        self._ledger = ledger
        self._nodes = nodes
        self._volumes = volumes
        self._memos: OrderedDict[Hashable, _Memo] = OrderedDict()
        self._version = nodes.version
        self._names: dict[Hashable, frozenset[str]] = {}
        self._domains: dict[str, dict[str | None, frozenset[str]]] = {}
        self._domain_numbers: dict[str, Ints] = {}
        self._preferences: dict[bytes, dict[str, tuple[int, int]]] = {}

    def signature(self, pod: Pod) -> Hashable:
        """Pods with the same signature are eligible for the same nodes."""
        return _signature(node_rules(pod.spec), self._volumes.mounts_of(pod))

    def check(self, pod: Pod, among: Bools, effort: Effort | None = None) -> Answers:
        obstacles = self._eligibility(pod, among, effort).obstacles
        return Answers(among & (obstacles == _NO_OBSTACLE), among & (obstacles == _UNEXAMINED))

    def eligible_names(self, pod: Pod) -> frozenset[str]:
        self._forget_if_outdated()
        if (signature := self.signature(pod)) not in self._names:
            eligible = self.check(pod, self._ledger.table.every_column).yes
            self._names[signature] = frozenset(self._ledger.table.names_of(eligible))
        return self._names[signature]

    def obstacles(self, pod: Pod) -> dict[str, Bools]:
        """Returns the nodes that each obstacle keeps the pod off, by the obstacle's message."""
        memo = self._eligibility(pod, self._ledger.table.every_column, None)
        return {text: memo.obstacles == number for number, text in enumerate(memo.messages) if text}

    def counted_by_spread(self, spec: PodSpec, *, by_affinity: bool, by_taints: bool) -> Bools:
        """Returns the nodes whose pods a topology spread constraint counts, given its policies."""

        def why_not(node: Node) -> str:
            is_left_out = (by_affinity and not is_selected(spec, node)) or (
                by_taints and not tolerates_taints(spec, node)
            )
            return "node is left out" if is_left_out else ""

        memo = self._memo_for((node_rules(spec), by_affinity, by_taints))
        self._examine(memo, np.flatnonzero(memo.obstacles == _UNEXAMINED), why_not)
        return np.asarray(memo.obstacles == _NO_OBSTACLE)

    def domains(self, label: str, near: Iterable[str] = ()) -> list[frozenset[str]]:
        """Groups the nodes by a label, such as a rack. With no label, the cluster is one domain.

        If any of the nodes `near` are in a domain, only their domains are returned.
        """
        domains = self._by_value(label)
        taken = {self._nodes.label(node, label) for node in near} & domains.keys()
        return [domains[value] for value in (sorted(taken, key=str) if taken else domains)]

    def domain_numbers(self, label: str) -> Ints:
        """Numbers each column's domain from 1. A node that lacks the label has the number 0."""
        self._forget_if_outdated()
        names = self._ledger.table.names
        if len(self._domain_numbers.get(label, ())) != len(names) or not names:
            values = Numbering[str | None]()
            values.number(None)
            numbers = [values.number(self._nodes.label(name, label)) for name in names]
            self._domain_numbers[label] = np.array(numbers, np.int64)
        return self._domain_numbers[label]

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

    def _by_value(self, label: str) -> Mapping[str | None, frozenset[str]]:
        self._forget_if_outdated()
        if label not in self._domains:
            by_value = defaultdict(set)
            for node in self._nodes:
                by_value[node.metadata.labels.get(label) if label else ""].add(node.metadata.name)
            by_value.pop(None, None)
            self._domains[label] = {value: frozenset(names) for value, names in by_value.items()}
        return self._domains[label]

    def _may_reach(self, reach: Reach) -> Bools:
        """Looks nodes up by label, so that a local volume does not cost a pass over every node."""
        table = self._ledger.table
        nodes = ~table.every_column
        for selector in reach.node_affinity or [()]:
            if not (named := [part for part in selector if part.operator == "In"]):
                return table.every_column
            by_value = self._by_value(named[0].key)
            nodes |= table.mask_of(
                node for value in named[0].values for node in by_value.get(value, ())
            )
        return nodes

    def _eligibility(self, pod: Pod, among: Bools, effort: Effort | None) -> _Memo:
        rules = node_rules(pod.spec)
        mounts = self._volumes.mounts_of(pod)
        memo = self._memo_for(_signature(rules, mounts))
        for reach in mounts.reaches if (memo.obstacles == _UNEXAMINED).any() else ():
            memo.obstacles[~self._may_reach(reach)] = memo.messages.number(_OUT_OF_REACH)
        columns = np.flatnonzero(among & (memo.obstacles == _UNEXAMINED))
        if effort:
            units = min(1 + len(rules) // _RULE_BYTES_PER_UNIT, UNITS_PER_POD)
            columns = columns[: max(0, effort.limit - effort.used) // units]
            effort.used += units * columns.size
        self._examine(memo, columns, partial(_obstacle, pod.spec, mounts))
        return memo

    def _examine(self, memo: _Memo, columns: Ints, why_not: Callable[[Node], str]) -> None:
        names = self._ledger.table.names
        for column in columns.tolist():
            name = names[column]
            why = why_not(self._nodes.get(name)) if name else "node does not exist"
            memo.obstacles[column] = memo.messages.number(why)

    def _memo_for(self, signature: Hashable) -> _Memo:
        table = self._ledger.table
        memo = self._memos.pop(signature, None)
        if memo is None or memo.nodes_version < self._nodes.last_removal:
            memo = _Memo(self._nodes.version)
            memo.messages.number("")
        self._memos[signature] = memo
        if len(self._memos) > _RULES_REMEMBERED:
            self._memos.popitem(last=False)
        if added := len(table.names) - len(memo.obstacles):
            memo.obstacles = np.pad(memo.obstacles, (0, added), constant_values=_UNEXAMINED)
        if memo.nodes_version != self._nodes.version:
            changed = table.mask_of(self._nodes.changed_since(memo.nodes_version))
            memo.obstacles[changed] = _UNEXAMINED
            memo.nodes_version = self._nodes.version
        return memo

    def _forget_if_outdated(self) -> None:
        is_outdated = self._version != self._nodes.version
        self._version = self._nodes.version
        for cached in (self._names, self._domains, self._domain_numbers, self._preferences):
            if is_outdated or len(cached) > _RULES_REMEMBERED // 8:
                cached.clear()


def _signature(rules: bytes, mounts: Mounts) -> Hashable:
    return rules, mounts.reaches, mounts.problem


def _obstacle(spec: PodSpec, mounts: Mounts, node: Node) -> str:
    if why := mounts.problem or obstacle(spec, node):
        return why
    is_reached = all(reach.includes(node.metadata.labels) for reach in mounts.reaches)
    return "" if is_reached else _OUT_OF_REACH
