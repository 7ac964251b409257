"""The waiting pods and gangs that a new node could help."""

from collections.abc import Callable, Hashable, Iterator, Set
from contextlib import suppress
from typing import NamedTuple

from gpudeck.autoscaling.notices import NoticeReason, has_notice
from gpudeck.cluster.convert import checked_needs, workload_of
from gpudeck.cluster.domains import domain_of
from gpudeck.cluster.gangs import Gang
from gpudeck.cluster.node_filters import KubeFilters
from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.gang_plans import GangRequest, WaitingMember
from gpudeck.decisions.gang_requests import (
    is_turned_away,
    request_of,
    waiting_member,
    why_incomplete,
)
from gpudeck.kube.fit_errors import fails_before_nodes
from gpudeck.kube.isolation import isolated
from gpudeck.kube.objects import Pod
from gpudeck.kube.selectors import node_rules, unchecked
from gpudeck.model.errors import InputError
from gpudeck.model.gangs import Quorum
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.reservations import GatheredReservation, NewNodeReservation

# Room that a pod has no certain claim to, so that it still counts as waiting.
TENTATIVE = GatheredReservation | NewNodeReservation


class Waiter(NamedTuple):
    request: GangRequest
    gang: str = ""
    has_first_nodes: bool = False
    """Whether it is a gang for which room is kept already."""


class Waiters:
    def __init__(
        self,
        state: ClusterState,
        filters: KubeFilters,
        barred_nodes: Callable[[str], frozenset[str]],
        empty: Set[str],
    ) -> None:
        """`barred_nodes` are a gang's member's, by UID. `empty` are the nodes with no tenant."""
        self.found: list[Waiter] = []
        self.busy: set[str] = set()
        """The pods that are being placed, or for which room is being made."""
        self._state = state
        self._filters = filters
        self._barred_nodes = barred_nodes
        self._empty = frozenset(empty)
        self._nodes: dict[Hashable, frozenset[str]] = {}
        self._given_up = {
            workload_of(pod) or uid
            for uid, pod in state.pods.unbound.items()
            if has_notice(pod, NoticeReason.NODE_DID_NOT_HELP)
        }

    def find(self) -> Iterator[None]:
        """Fills `found` and `busy`. It yields where a caller may pause."""
        state, seen = self._state, set[Gang]()
        for uid in list(state.pods.unbound):
            found = None
            with isolated("reading a waiting pod"), suppress(InputError):
                pod, gang = state.pods.unbound.get(uid), state.gangs.of(uid)
                if pod and not (gang and state.gangs.holds_back(pod)):
                    found = self._single(pod, gang)
                elif gang and gang not in seen:
                    seen.add(gang)
                    found = self._whole(gang)
            if found:
                self.found.append(found)
            yield

    def _single(self, pod: Pod, gang: Gang | None) -> Waiter | None:
        state = self._state
        if self._is_busy(pod):
            self.busy.add(pod.metadata.uid)
            return None
        if not (
            self._is_refused(pod) and (needs := checked_needs(pod, state.settings)).request.asks
        ):
            return None
        nodes = self._nodes_for(pod, needs, state.contenders.nodes_of(pod.metadata.uid))
        member = WaitingMember(pod, needs, nodes)
        if gang and domain_of(state, pod) is not None:
            request = request_of(state, gang, [member])
            return Waiter(GangRequest([member], Quorum(1), request.topology, request.near))
        return Waiter(GangRequest([member], Quorum(1)))

    def _whole(self, gang: Gang) -> Waiter | None:
        state, members = self._state, []
        pods = [state.pods.unbound[uid] for uid in gang.waiting]
        if any(map(self._is_busy, pods)):
            self.busy.update(gang.waiting)
            return None
        if why_incomplete(gang, state.gangs.progress(gang)):
            return None
        for pod in filter(self._is_refused, pods):
            needs, barred = checked_needs(pod, state.settings), self._barred_nodes(pod.metadata.uid)
            member = waiting_member(state, self._filters, pod, needs, barred)
            offered = frozenset() if is_turned_away(pod) else member.nodes
            members.append(
                WaitingMember(pod, needs, self._nodes_for(pod, needs, offered), member.role)
            )
        request = request_of(state, gang, members)
        if not (members and request.has_enough_members):
            return None
        rooms = map(state.reservations.find, gang.waiting)
        return Waiter(
            request, str(gang.name), any(isinstance(each, NewNodeReservation) for each in rooms)
        )

    def _is_busy(self, pod: Pod) -> bool:
        room = self._state.reservations.find(uid := pod.metadata.uid, workload_of(pod))
        return uid in self._state.holds or not isinstance(room, TENTATIVE | None)

    def _is_refused(self, pod: Pod) -> bool:
        """And for something that a node could change."""
        return (
            bool(pod.why_unscheduled)
            and not (pod.spec.scheduling_gates or pod.is_leaving)
            and not fails_before_nodes(pod.why_unscheduled)
            and (workload_of(pod) or pod.metadata.uid) not in self._given_up
        )

    def _nodes_for(self, pod: Pod, needs: PodNeeds, offered: frozenset[str]) -> frozenset[str]:
        """Those that kube-scheduler `offered`, and those that it is likely to.

        An empty node counts whatever kube-scheduler says, since a new one would be no different.
        """
        has_other_needs = bool(unchecked(pod.spec))
        key = node_rules(pod.spec), needs.cpu_milli, needs.memory_mib, has_other_needs, offered
        if key not in self._nodes:
            table = self._state.ledger.table
            # Pods that are leaving may yet free their CPU and memory.
            full = () if has_other_needs else table.names_of(~table.with_room_for(needs))
            self._nodes[key] = self._filters.eligible_names(pod) & offered.union(self._empty, full)
        return self._nodes[key]
