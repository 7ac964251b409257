"""The ways in which room may be made for a pod, and whom each may evict."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Set
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import chain
from typing import NamedTuple

from gpudeck.cluster.domains import domain_of
from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.preemption.gangs import chosen_victims, with_gangs
from gpudeck.fairshare.accounts import capped
from gpudeck.fairshare.borrowers import Borrowers, short_of_host_room, within_guarantee
from gpudeck.fairshare.order import gives_way, kept_for_others
from gpudeck.kube.objects import Pod
from gpudeck.kube.selectors import requires_affinity_to
from gpudeck.placement.allocations import Key
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.reservations import GatheredReservation, PreemptorReservation
from gpudeck.placement.victims import Evictable, VictimRules

# A pod that is still there this long after its grace period may never go.
OVERDUE = timedelta(seconds=60)
# Below any pod's priority, since taking a reservation's room evicts nobody.
_OF_A_RESERVATION = -(1 << 40)
# Added to a priority, so that any other pod goes before one whose budget would be broken.
_PROTECTED = 1 << 40


class Attempt(NamedTuple):
    needs: PodNeeds
    """With the caps that the pod would have once its victims are gone."""
    nodes: Set[str]
    rules: VictimRules
    is_reclaim: bool = False
    """Whether the victims are other teams' borrowers, and not pods of lower priority."""
    breaks_budgets: bool = False

    def breaking_budgets(self) -> "Attempt":
        def evictable(uid: Key) -> Evictable | None:
            if (pod := self.rules.evictable(uid)) is None:
                return None
            is_protected = self.rules.allowed.get(pod.budget, 1) < 1
            return pod._replace(priority=pod.priority + _PROTECTED * is_protected, budget="")

        return self._replace(rules=replace(self.rules, evictable=evictable), breaks_budgets=True)


def may_preempt(state: ClusterState, pod: Pod) -> bool:
    return state.settings.preemption and pod.spec.preemption_policy != "Never"


def outranks_anyone(state: ClusterState, pod: Pod) -> bool:
    """Priority counts only within a team, and among the pods of no team."""
    reserved, gathered = state.reservations.of_preemptors, state.reservations.gathered
    others = chain(
        state.pods.priorities.items(),
        ((each.priority, [each.allocation.namespace]) for each in reserved),
        ((each.priority, [each.needs.namespace]) for each in gathered),
    )
    return any(
        priority < pod.spec.priority
        and any(state.teams.are_together(each, pod.metadata.namespace) for each in namespaces)
        for priority, namespaces in others
    )


def attempts(state: ClusterState, pod: Pod, needs: PodNeeds, nodes: Set[str]) -> Iterator[Attempt]:
    """In the order in which to try them. `nodes` suit the pod in all but their cards."""
    if may_preempt(state, pod) and (reclaim := by_reclaim(state, pod, needs, nodes)):
        yield reclaim
        # A guarantee would be worth little if a borrower's own budget could void it.
        yield reclaim.breaking_budgets()
    yield (preemption := by_priority(state, pod, needs, nodes))
    if state.settings.disruption_budgets == "best-effort":
        yield preemption.breaking_budgets()


def by_reclaim(state: ClusterState, pod: Pod, needs: PodNeeds, nodes: Set[str]) -> Attempt | None:
    """None unless the pod is within its team's guarantee, and some team borrows."""
    if not (within := within_guarantee(state, needs)):
        return None
    gathered, borrowers = _gathered_room(state, pod, needs), Borrowers(state)
    if not (borrowers.names or any(each.pod != pod.metadata.uid for each in gathered.values())):
        return None

    def evictable(uid: Key) -> Evictable | None:
        if uid in gathered:
            return Evictable(_OF_A_RESERVATION)
        other = _removable(state, pod, uid)
        if other is None or state.teams.are_together(other.metadata.namespace, needs.namespace):
            return None
        return borrowers.evictable(uid, other)

    # One victim may free the room of several pods, so those that are chosen already count as gone.
    chosen, is_leaving = chosen_victims(state), _is_leaving(state)
    rules = VictimRules(
        evictable,
        {**_allowed(state), **borrowers.surpluses},
        lambda uid: uid in chosen or is_leaving(uid),
        frees_host=True,
    )
    short, domain = short_of_host_room(state, pod, needs), domain_of(state, pod)
    usable = {*nodes, *(short if domain is None else short & domain)}
    return Attempt(within, usable, with_gangs(state, rules), is_reclaim=True)


def by_priority(state: ClusterState, pod: Pod, needs: PodNeeds, nodes: Set[str]) -> Attempt:
    gathered = _gathered_room(state, pod, needs)

    def evictable(uid: Key) -> Evictable | None:
        if uid in gathered:
            return Evictable(_OF_A_RESERVATION)
        allocation = state.ledger.allocations.get(uid)
        is_own = allocation and state.teams.are_together(allocation.namespace, needs.namespace)
        if not (is_own and may_preempt(state, pod)):
            return None
        if reservation := state.reservations.by_key.get(uid):
            is_lower = (
                isinstance(reservation, PreemptorReservation)
                and reservation.priority < pod.spec.priority
            )
            return Evictable(_OF_A_RESERVATION) if is_lower else None
        other = _removable(state, pod, uid)
        if other is None or other.spec.priority >= pod.spec.priority:
            return None
        return Evictable(other.spec.priority, state.disruption_budgets.covering(other.metadata))

    rules = with_gangs(state, VictimRules(evictable, _allowed(state), _is_leaving(state)))
    outranks = outranks_anyone(state, pod)
    own = own_pods(state, needs) if outranks else ()
    gone = (uid for uid in own if rules.is_leaving(uid) or evictable(uid))
    usable = {*nodes}.difference(kept_for_others(state, pod, needs)) if outranks else set()
    return Attempt(capped(state, needs, without=gone), usable, rules)


def own_pods(state: ClusterState, needs: PodNeeds) -> list[Key]:
    """The occupants of its team. None for a pod of no team."""
    if (team := state.teams.of(needs.namespace)) is None:
        return []
    members = state.teams.members[team.name]
    return [uid for uid, each in state.pods.occupants.items() if each.metadata.namespace in members]


def _gathered_room(
    state: ClusterState, pod: Pod, needs: PodNeeds
) -> dict[Key, GatheredReservation]:
    """That which the pod may take."""
    gathered = state.reservations.gathered
    return {each.key: each for each in gathered if gives_way(state, each, pod, needs)}


def _removable(state: ClusterState, pod: Pod, uid: Key) -> Pod | None:
    other = state.pods.occupants.get(uid) if uid in state.ledger.allocations else None
    if (gang := state.gangs.of(uid)) and gang is state.gangs.of(pod.metadata.uid):
        return None
    # The pod could not run without one that it has to be near.
    if other is None or other.is_leaving or requires_affinity_to(pod.spec, other.metadata.labels):
        return None
    return other


def _is_leaving(state: ClusterState) -> Callable[[Key], bool]:
    now = state.clock.now()

    def is_leaving(uid: Key) -> bool:
        due = (other := state.pods.occupants.get(uid)) and other.metadata.deletion_timestamp
        return bool(due and now < datetime.fromisoformat(due) + OVERDUE)

    return is_leaving


def _allowed(state: ClusterState) -> dict[Hashable, int]:
    spent = promised(state)
    return {name: pods - spent[name] for name, pods in state.disruption_budgets.allowed.items()}


def promised(state: ClusterState) -> Counter[str]:
    """By disruption budget, the victims that are chosen already."""
    victims = (state.pods.occupants[uid].metadata for uid in chosen_victims(state))
    return Counter(filter(None, map(state.disruption_budgets.covering, victims)))
