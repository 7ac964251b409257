"""A snapshot of which only some namespaces were listed. The leader's digest gives the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from gpudeck.clock import Clock
from gpudeck.cluster.convert import bare_spec
from gpudeck.cluster.digest import Answer, DigestNode, is_alias
from gpudeck.cluster.snapshot import Snapshot
from gpudeck.cluster.state import ClusterState
from gpudeck.cluster.team_objects import TeamObject
from gpudeck.cluster.team_reports import TeamReport, team_reports
from gpudeck.kube.objects import Metadata, Node, Pod, PodStatus
from gpudeck.model.grants import Charge
from gpudeck.model.kept_room import KeptRoom, Purpose
from gpudeck.model.reasons import Reason, ReasonCode
from gpudeck.model.usage import Usage
from gpudeck.placement.allocations import Allocation, Key
from gpudeck.placement.ledger import Host

_NO_STATUS = PodStatus()
_CODES = {each.value: each for each in ReasonCode}


@dataclass(kw_only=True)
class PartialSnapshot(Snapshot):
    """`nodes` is filled from the digest, which also gives the teams if `teams` is None."""

    has_digest = True
    answer: Answer
    names: dict[str, str]
    """By alias, for the objects that the user may read. The others go by their aliases."""
    listed: set[str]
    """The namespaces whose pods are all in `pods`."""
    list_namespace: Callable[[str], list[Pod]] | None = None
    """For a user who may read the others. It blocks, and is called at most once for each."""
    _others: dict[str, list[Pod]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        nodes = sorted(self.answer.digest.nodes, key=lambda each: each.name)
        self.nodes = [Node(Metadata(each.name, labels=each.labels), each.spec) for each in nodes]
        self.answer.digest.nodes = nodes

    def pod(self, uid: Key) -> Pod | None:
        if uid not in self._by_uid and (allocation := self.state.ledger.allocations.get(uid)):
            self.other_pods_in(allocation.namespace)
        return super().pod(uid)

    def other_pods_in(self, namespace: str) -> Sequence[Pod]:
        if not (self.list_namespace and self._may_read(namespace)) or namespace in self.listed:
            return ()
        if namespace not in self._others:
            pods = self.list_namespace(namespace)
            self._others[namespace] = [
                each for each in pods if each.metadata.uid not in self._by_uid
            ]
            self._by_uid.update((each.metadata.uid, each) for each in self._others[namespace])
        return self._others[namespace]

    def team_reports(self) -> list[TeamReport]:
        own = self.answer.own.team
        # Only the leader knows which pods wait in the team's other namespaces.
        if self.only_namespace:
            return [own] if own else []
        return [each for each in team_reports(self.state) if not is_alias(each.name)]

    def usage_on(self, node: str) -> Usage | None:
        return super().usage_on(node) or self.answer.own.usage.get(node)

    @cached_property
    def kept_rooms(self) -> list[KeptRoom]:
        bound = self.state.ledger.allocations
        kept = self.answer.digest.kept
        return [each for each in kept if each.purpose == Purpose.DEFRAG or each.pod not in bound]

    def _with_nodes(self) -> ClusterState:
        # The leader has closed the nodes whose agents are silent.
        state, digest = ClusterState(self.settings, Clock()), self.answer.digest
        for lease in self.heartbeats or ():
            state.heartbeats.put(lease)
        state.nodes.offered = frozenset(digest.offered)
        budgets = [self._name(alias) for alias, _ in digest.disruption_budgets]
        for name, (_, allowed) in zip(budgets[1:], digest.disruption_budgets[1:], strict=True):
            if name:
                state.disruption_budgets.allowed[name] = allowed
        for node, each in zip(self.nodes, digest.nodes, strict=True):
            state.nodes.put_host(node, _host_of(each))
            self._put_pods(state, each, budgets)
        for team in digest.teams if self.teams is None else ():
            spec = replace(team.spec, namespaces=tuple(map(self._name, team.spec.namespaces)))
            state.teams.put(TeamObject(Metadata(self._name(team.alias), uid=team.alias), spec))
        return state

    def _put_pods(self, state: ClusterState, node: DigestNode, budgets: Sequence[str]) -> None:
        namespaces = self._namespaces
        uuids: dict[int | None, str] = {at: card.uuid for at, card in enumerate(node.cards)}
        for each in node.pods:
            if (namespace := namespaces[each.namespace]) in self.listed:
                continue
            allocation = Allocation(
                node.name,
                tuple([Charge(uuids.get(charge[0]), *charge[1:]) for charge in each.charges]),
                each.cpu_milli,
                each.memory_mib,
                namespace,
                f"{namespace}/{each.workload}" if each.workload else "",
                each.priority,
                is_granted=each.is_granted,
            )
            state.ledger.swap(each.uid, allocation)
            if each.is_occupant:
                own = Metadata("", namespace, each.uid, deletion_timestamp=each.deletion_timestamp)
                is_pinned = each.is_pinned or not self._may_read(namespace)
                state.pods.occupy(
                    Pod(own, bare_spec(each.priority), _NO_STATUS), is_pinned=is_pinned
                )
                state.disruption_budgets.assigned[each.uid] = budgets[each.disruption_budget]

    @cached_property
    def _namespaces(self) -> list[str]:
        return list(map(self._name, self.answer.digest.namespaces))

    def _name(self, alias: str) -> str:
        return self.names.get(alias, alias)

    def _may_read(self, namespace: str) -> bool:
        return bool(self.list_namespace and namespace and not is_alias(namespace))


def _host_of(node: DigestNode) -> Host:
    closed = None
    if node.closed:
        # A newer leader may know more codes.
        closed = Reason(_CODES.get(node.closed[0], ReasonCode.NODE_NOT_SET_UP), node.closed[1])
    return Host(node.name, node.cards, node.cpu_milli, node.memory_mib, node.pod_slots, closed)
