"""The cluster as the watches show it. It does no I/O itself."""

from collections import Counter
from collections.abc import Callable, Iterator, Set
from dataclasses import replace
from typing import Generic, ParamSpec

from gpudeck.clock import Clock
from gpudeck.cluster.contenders import Contenders
from gpudeck.cluster.convert import (
    allocation_of,
    expectations_of,
    host_of,
    is_cpu_pod,
    is_probe,
    may_be_ours,
    may_move,
    occupant_of,
    offered_by_others,
)
from gpudeck.cluster.foreign_claims import ForeignClaims
from gpudeck.cluster.gangs import Gangs
from gpudeck.cluster.heartbeats import Heartbeats
from gpudeck.cluster.learning import Learner
from gpudeck.cluster.quotas import Quotas
from gpudeck.cluster.teams import Teams
from gpudeck.dialects.rivals import names_any_card
from gpudeck.kube.affinity import affinity_terms, anti_affinity_terms
from gpudeck.kube.disruption_budgets import DisruptionBudgets
from gpudeck.kube.objects import Metadata, Node, Pod, PodSpec, Taint
from gpudeck.kube.selectors import outage
from gpudeck.model.expectations import Expectation
from gpudeck.model.grants import GRANT_ANNOTATION, is_being_resized
from gpudeck.model.reasons import Reason, ReasonCode
from gpudeck.model.resizes import RESIZE_ANNOTATION
from gpudeck.model.settings import Settings
from gpudeck.model.workloads import WorkloadId
from gpudeck.placement.allocations import Key
from gpudeck.placement.engine import Engine
from gpudeck.placement.growths import Growths
from gpudeck.placement.holds import Holds
from gpudeck.placement.ledger import Host, Ledger
from gpudeck.placement.refusals import RefusalCache
from gpudeck.placement.reservations import Reservations

AGENT_IS_SILENT = Reason(ReasonCode.AGENT_SILENT, "gpudeck's agent on the node is silent")

P = ParamSpec("P")


class Event(Generic[P]):
    def __init__(self) -> None:
        self._handlers: list[Callable[P, None]] = []

    def subscribe(self, handler: Callable[P, None]) -> None:
        self._handlers.append(handler)

    def emit(self, *args: P.args, **kwargs: P.kwargs) -> None:
        for handler in self._handlers:
            handler(*args, **kwargs)


class ClusterState:
    """Each kind of object has an observer here, which one watch feeds."""

    def __init__(
        self, settings: Settings, clock: Clock, *, checks_heartbeats: bool = False
    ) -> None:
        self.settings = settings
        self.clock = clock
        self.nodes = _Nodes(self)
        self.pods = _Pods(self)
        self.disruption_budgets = DisruptionBudgets()
        self.heartbeats = Heartbeats(clock, self.nodes.review)
        self.foreign_claims = ForeignClaims(self.nodes.review)
        self._checks_heartbeats = checks_heartbeats

        self.ledger = Ledger()
        self.holds = Holds(self.ledger)
        self.growths = Growths(self.ledger)
        self.reservations = Reservations(self.ledger)
        self.refusals = RefusalCache(self.ledger)
        self.learner = Learner(self.ledger, settings)
        self.engine = Engine(self.ledger, self.learner.pack)
        self.teams = Teams(self._limits_changed)
        self.quotas = Quotas(self.ledger, settings, self._limits_changed)
        self.contenders = Contenders()
        self.gangs = Gangs(settings)
        self.greedy_workloads: dict[WorkloadId, float] = {}
        """When a pod of each workload was last blamed for taking a neighbour's share."""
        self.limit_changes = 0
        """Goes up whenever a team, a namespace's team or a quota changes."""

        self.changed = Event[[]]()
        """The ledger or a node may have changed."""
        self.stopped_waiting = Event[[str]]()
        """The pod of this UID is bound or gone."""
        self.refused = Event[[Pod]]()
        """kube-scheduler has found no node for the pod, perhaps without calling the extender."""

    def scratch_copy(self) -> "ClusterState":
        """One whose ledger and nodes may be changed. It shares the pods, gangs and teams."""
        twin = ClusterState(self.settings, self.clock)
        twin.pods, twin.gangs, twin.teams = self.pods, self.gangs, self.teams
        twin.ledger = ledger = self.ledger.copy()
        twin.holds, twin.reservations = Holds(ledger), Reservations(ledger)
        twin.refusals, twin.quotas = RefusalCache(ledger), self.quotas.over(ledger)
        twin.engine = Engine(ledger, self.learner.pack)
        twin.nodes.copy_from(self.nodes)
        return twin

    def promised_keys(self) -> tuple[Key, ...]:
        """The ledger's entries for room that no pod has been seen to have yet."""
        return (*self.holds, *self.growths.keys(), *self.reservations.by_key)

    def is_silent(self, node: str) -> bool:
        return self._checks_heartbeats and not self.heartbeats.is_alive(node)

    def _limits_changed(self) -> None:
        self.limit_changes += 1
        self.ledger.openings += 1
        self.changed.emit()


class _Nodes:
    def __init__(self, state: ClusterState) -> None:
        self.soft_taints: dict[str, list[Taint]] = {}
        """Only for the nodes that have any."""
        self.changed: dict[str, Node] = {}
        """Those that may suit other pods than before. The requeue controller empties it."""
        self.expected: dict[str, tuple[Expectation, ...]] = {}
        """Only for the nodes that have any."""
        self.outages: dict[str, str] = {}
        """Why Kubernetes keeps new pods off a node. Only for the nodes that it does."""
        self.offered: Set[str] = frozenset()
        """The resources of other systems that any node has room for."""
        self.version = 0
        """Goes up whenever a node may have come to suit other pods."""
        self._offers: dict[str, frozenset[str]] = {}
        self._nodes_offering = Counter[str]()
        self._state = state
        self._known: dict[str, tuple[Node, Host]] = {}

    def put(self, item: Node) -> None:
        name, metadata = item.metadata.name, item.metadata
        self.expected.pop(name, None)
        if expected := expectations_of(item):
            self.expected[name] = expected
        self._set_offer(name, offered_by_others(item, self._state.settings))
        kept = Metadata(
            name,
            uid=metadata.uid,
            labels=metadata.labels,
            creation_timestamp=metadata.creation_timestamp,
        )
        self.put_host(Node(kept, item.spec), host_of(item, self._state.settings))

    def put_host(self, node: Node, host: Host) -> None:
        """For a node whose annotations have been read already."""
        if self._known.get(name := host.name) == (node, host):
            return
        self._known[name] = node, host
        self.soft_taints.pop(name, None)
        if soft := [taint for taint in node.spec.taints if taint.effect == "PreferNoSchedule"]:
            self.soft_taints[name] = soft
        self.outages.pop(name, None)
        if why := outage(node):
            self.outages[name] = why
        self.version += 1
        self.review(name)

    def copy_from(self, other: "_Nodes") -> None:
        self._known, self.soft_taints = other._known.copy(), other.soft_taints.copy()

    def __iter__(self) -> Iterator[Node]:
        return (node for node, _ in self._known.values())

    def label(self, name: str, key: str) -> str | None:
        return self._known[name][0].metadata.labels.get(key) if name in self._known else None

    def get(self, name: str) -> Node:
        """Only its name, labels, age and spec."""
        return self._known[name][0]

    def review(self, name: str) -> None:
        if name in self._known:
            self.changed[name], host = self._known[name]
            if host.cards and not host.closed and self._state.is_silent(name):
                host = replace(host, closed=AGENT_IS_SILENT)
            if excesses := self._state.heartbeats.excesses.get(name):
                host = replace(host, excesses=excesses)
            self._state.ledger.put_host(self._state.foreign_claims.applied_to(host))
            self._state.changed.emit()

    def delete(self, item: Node) -> None:
        self._remove(item.metadata.name)

    def keep_only(self, uids: Set[str], *, version: int) -> None:
        for name in [
            name for name, (node, _) in self._known.items() if node.metadata.uid not in uids
        ]:
            self._remove(name)

    def _remove(self, name: str) -> None:
        for by_name in (self._known, self.changed, self.soft_taints, self.expected, self.outages):
            by_name.pop(name, None)
        self._set_offer(name, frozenset())
        self.version += 1
        self._state.ledger.remove_host(name)

    def _set_offer(self, name: str, resources: frozenset[str]) -> None:
        if (before := self._offers.pop(name, frozenset())) != resources:
            self._nodes_offering += Counter(resources)
            self._nodes_offering -= Counter(before)
            # Replaced and never changed, since the webhook's thread reads it.
            self.offered = frozenset(self._nodes_offering)
        if resources:
            self._offers[name] = resources


class _Pods:
    def __init__(self, state: ClusterState) -> None:
        self.unbound: dict[str, Pod] = {}
        """The pods that wait for this scheduler, by UID."""
        self.occupants: dict[Key, Pod] = {}
        """Those that hold cards or are in a gang, cut down to what preemption needs."""
        self.priorities: dict[int, Counter[str]] = {}
        """The number of occupants of each priority, by namespace."""
        self.leaving: set[Key] = set()
        """The occupants that are being deleted."""
        self.pinned: set[Key] = set()
        """The occupants that defrag may not move."""
        self.with_affinity: dict[Key, Pod] = {}
        """The bound pods that have to be near others or away from them, cut down to that."""
        self.resizing: dict[Key, Pod] = {}
        """The bound pods that ask for another size, or are on their way to one."""
        self._state = state

    def put(self, item: Pod) -> None:
        state, uid = self._state, item.metadata.uid
        is_uncounted = uid not in state.ledger.allocations or uid in state.holds
        if is_uncounted and (self._is_new_gpu_pod(item) or self._is_beside_cards(item)):
            state.learner.see(item)
        if item.is_finished:
            self.delete(item)
            return
        was_member = state.gangs.of(uid) is not None
        state.gangs.put(item)
        if item.spec.node_name:
            self._stop_waiting(uid)
            allocation = allocation_of(item, state.settings)
            state.holds.saw_bound(uid, allocation)
            state.growths.saw(uid, version=item.metadata.version)
            annotations = item.metadata.annotations
            self.resizing.pop(uid, None)
            if RESIZE_ANNOTATION in annotations or is_being_resized(
                annotations.get(GRANT_ANNOTATION, "")
            ):
                self.resizing[uid] = item
            # Evicting a mirror pod would not stop the static pod that it shows.
            if (allocation.charges or was_member or state.gangs.of(uid)) and not item.is_mirror:
                is_pinned = not may_move(item, state.settings) or state.gangs.of(uid) is not None
                self.occupy(uid, occupant_of(item), is_pinned=is_pinned)
            if affinity_terms(item) or anti_affinity_terms(item):
                metadata = Metadata(namespace=item.metadata.namespace)
                self.with_affinity[uid] = Pod(metadata, PodSpec(affinity=item.spec.affinity))
        else:
            if may_be_ours(item, state.settings):
                self.unbound[uid] = item
            state.holds.saw_unbound(uid, version=item.metadata.version)
            if uid in self.unbound and item.why_unscheduled:
                state.refused.emit(item)
        state.changed.emit()

    def delete(self, item: Pod) -> None:
        self._state.learner.pack.demand.left += self._is_beside_cards(item)
        self._stop_waiting(item.metadata.uid)
        self._vacate(item.metadata.uid)
        self._state.gangs.remove(item.metadata.uid)
        self._state.holds.saw_gone(item.metadata.uid)
        self._state.changed.emit()

    def keep_only(self, uids: Set[str], *, version: int) -> None:
        for uid in self.unbound.keys() - uids:
            self._stop_waiting(uid)
        for key in (
            self.occupants.keys() | self.with_affinity.keys() | self.resizing.keys()
        ) - uids:
            self._vacate(key)
        self._state.gangs.keep_only(uids)
        self._state.holds.saw_only(uids, version=version)
        self._state.learner.end_of_list()
        self._state.changed.emit()

    def waiting(self) -> Iterator[Pod]:
        """The unbound pods that count as waiting for cards."""
        for pod in self.unbound.values():
            if not (pod.spec.scheduling_gates or is_cpu_pod(pod, self._state.settings)):
                yield pod

    def newest(self, pod: Pod) -> Pod:
        """kube-scheduler's watch may be ahead of ours or behind it."""
        known = self.unbound.get(pod.metadata.uid)
        return known if known and known.metadata.version > pod.metadata.version else pod

    def occupy(self, uid: str, occupant: Pod, *, is_pinned: bool) -> None:
        if uid not in self.occupants:
            if (priority := occupant.spec.priority) not in self.priorities:
                self.priorities[priority] = Counter()
            self.priorities[priority][occupant.metadata.namespace] += 1
        self.occupants[uid] = occupant
        (self.pinned.add if is_pinned else self.pinned.discard)(uid)
        if occupant.is_leaving:
            self.leaving.add(uid)

    def _is_new_gpu_pod(self, pod: Pod) -> bool:
        settings = self._state.settings
        return (
            pod.metadata.uid not in self.unbound
            and (bool(pod.spec.node_name) or may_be_ours(pod, settings))
            and names_any_card(pod.containers, settings)
            and not is_probe(pod)
        )

    def _is_beside_cards(self, pod: Pod) -> bool:
        """Of the pods that want no card, the policy learns only from those that it has placed."""
        host = self._state.ledger.hosts.get(pod.spec.node_name)
        return bool(host and host.cards) and is_cpu_pod(pod, self._state.settings)

    def _stop_waiting(self, uid: str) -> None:
        self.unbound.pop(uid, None)
        self._state.contenders.remove(uid)
        self._state.reservations.drop(self._state.reservations.find(uid))
        self._state.stopped_waiting.emit(uid)

    def _vacate(self, uid: Key) -> None:
        self._state.growths.end(uid)
        self.resizing.pop(uid, None)
        self.leaving.discard(uid)
        self.pinned.discard(uid)
        self.with_affinity.pop(uid, None)
        if occupant := self.occupants.pop(uid, None):
            by_namespace = self.priorities[occupant.spec.priority]
            by_namespace[namespace := occupant.metadata.namespace] -= 1
            if not by_namespace[namespace]:
                del by_namespace[namespace]
            if not by_namespace:
                del self.priorities[occupant.spec.priority]
            self._state.learner.pack.demand.left += not is_probe(occupant)
