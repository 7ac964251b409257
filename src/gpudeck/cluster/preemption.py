"""Whom a pod may preempt, and how the victims that kube-scheduler picks have to be corrected."""

from collections import ChainMap, Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from gpudeck.cluster.state import ClusterState
from gpudeck.kube.objects import Pod
from gpudeck.kube.selectors import requires_affinity_to
from gpudeck.placement.allocations import Allocation, Key
from gpudeck.placement.effort import Effort
from gpudeck.placement.losses import Loss, cost_of
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.reservations import PreemptorReservation
from gpudeck.placement.victims import Evictable, VictimRules, VictimSearch, VictimSet

# A pod that is still there this long after its grace period may never go.
OVERDUE = timedelta(seconds=60)
# Below any pod's priority, since taking a reservation's room evicts nobody.
_OF_A_RESERVATION = -(1 << 40)
# Added to a priority, so that any other pod goes before one whose budget would be broken.
_PROTECTED = 1 << 40


def may_preempt(state: ClusterState, pod: Pod) -> bool:
    return state.settings.preemption and pod.spec.preemption_policy != "Never"


def outranks_anyone(state: ClusterState, pod: Pod) -> bool:
    reserved = (each.priority for each in state.reservations.of_preemptors)
    priorities = (*state.pods.priorities, *reserved)
    return any(each < pod.spec.priority for each in priorities)


def victim_rules(state: ClusterState, pod: Pod) -> VictimRules:
    now = state.clock.now()

    def evictable(uid: Key) -> Evictable | None:
        if not may_preempt(state, pod):
            return None
        if reservation := state.reservations.by_key.get(uid):
            is_lower = (
                isinstance(reservation, PreemptorReservation)
                and reservation.priority < pod.spec.priority
            )
            return Evictable(_OF_A_RESERVATION) if is_lower else None
        other = state.pods.occupants.get(uid)
        if other is None or other.spec.priority >= pod.spec.priority or other.is_leaving:
            return None
        # The pod could not run without one that it has to be near.
        if requires_affinity_to(pod.spec, other.metadata.labels):
            return None
        return Evictable(other.spec.priority, state.disruption_budgets.covering(other.metadata))

    def is_leaving(uid: Key) -> bool:
        due = (other := state.pods.occupants.get(uid)) and other.metadata.deletion_timestamp
        return bool(due and now < datetime.fromisoformat(due) + OVERDUE)

    allowed = state.disruption_budgets.allowed
    left = {key: allowed[key] - pods for key, pods in promised(state).items()}
    return VictimRules(evictable, ChainMap(left, allowed), is_leaving)


def promised(state: ClusterState) -> Counter[str]:
    """By disruption budget, the victims that are chosen already but not yet evicted."""
    uids = {uid for each in state.reservations.of_preemptors for uid in each.awaited}
    victims = (pod for uid in uids if (pod := state.pods.occupants.get(uid)) and not pod.is_leaving)
    return Counter(
        filter(None, (state.disruption_budgets.covering(pod.metadata) for pod in victims))
    )


def breaking_budgets(rules: VictimRules) -> VictimRules:
    def evictable(uid: Key) -> Evictable | None:
        if (pod := rules.evictable(uid)) is None:
            return None
        return Evictable(pod.priority + _PROTECTED * (rules.budgets.get(pod.budget, 1) < 1))

    return replace(rules, evictable=evictable)


def corrected(
    state: ClusterState,
    needs: PodNeeds,
    rules: VictimRules,
    node: str,
    picked: Sequence[str],
    effort: Effort,
) -> VictimSet | None:
    """Adds victims for cards to those that kube-scheduler `picked` for CPU, memory or the like."""
    allocations, host = state.ledger.allocations_on(node), state.ledger.hosts.get(node)
    if host is None or effort.is_spent:
        return None
    # kube-scheduler may know of a pod that our watch has not shown yet.
    allocations = {**dict.fromkeys(picked, Allocation(node)), **allocations}
    spent = Counter(each.budget for uid in picked if (each := rules.evictable(uid)))
    left = {key: rules.budgets[key] - pods for key, pods in spent.items() if key}
    if min(left.values(), default=0) < 0:
        return None
    without_them = VictimRules(
        rules.evictable,
        {**rules.budgets, **left},
        lambda uid: uid in picked or rules.is_leaving(uid),
    )
    search = VictimSearch(state.ledger, needs, without_them, effort)
    search.consider([node])
    if (found := next(search.victim_sets(), None)) is None:
        return None

    def has_room_without(victims: Sequence[Key]) -> bool:
        room = state.ledger.room(node, without=victims)
        on_host = needs.cpu_milli, needs.memory_mib, 1
        return all(has >= wanted for has, wanted in zip(room, on_host, strict=True))

    victims: list[Key] = [*picked, *found.victims]
    # Those that go for their cards may free enough CPU too. If a spared pod was in the way for some
    # other reason as well, kube-scheduler picks it again.
    if found.victims and not has_room_without([]):
        for uid in [uid for uid in picked if not allocations[uid].charges]:
            if has_room_without([each for each in victims if each != uid]):
                victims.remove(uid)
    losses = (
        Loss(
            (rules.evictable(uid) or allocations[uid]).priority, host.capacity_mib(allocations[uid])
        )
        for uid in victims
    )
    return replace(found, victims=tuple(victims), cost=cost_of(losses))
