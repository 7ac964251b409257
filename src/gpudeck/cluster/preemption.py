"""The ways in which room may be made for a pod, and whom each may evict."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import chain, islice
from typing import NamedTuple

from gpudeck.cluster.budgets import Account, capped
from gpudeck.cluster.lending import kept_for_reclaims
from gpudeck.cluster.reclaim import Borrowers, short_of_host_room, within_guarantee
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
_SETS_TRIED = 8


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
    reserved = state.reservations.of_preemptors
    others = chain(
        state.pods.priorities.items(),
        ((each.priority, [each.allocation.namespace]) for each in reserved),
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
    if not (within := within_guarantee(state, needs)) or not (borrowers := Borrowers(state)).names:
        return None

    def evictable(uid: Key) -> Evictable | None:
        other = _removable(state, pod, uid)
        if other is None or state.teams.are_together(other.metadata.namespace, needs.namespace):
            return None
        return borrowers.evictable(uid, other)

    # One victim may free the room of several pods, so those that are chosen already count as gone.
    chosen, is_leaving = _chosen(state), _is_leaving(state)
    rules = VictimRules(
        evictable,
        {**_allowed(state), **borrowers.surpluses},
        lambda uid: uid in chosen or is_leaving(uid),
        frees_host=True,
    )
    return Attempt(within, {*nodes, *short_of_host_room(state, pod, needs)}, rules, is_reclaim=True)


def by_priority(state: ClusterState, pod: Pod, needs: PodNeeds, nodes: Set[str]) -> Attempt:
    def evictable(uid: Key) -> Evictable | None:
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

    rules = VictimRules(evictable, _allowed(state), _is_leaving(state))
    outranks = outranks_anyone(state, pod)
    own = _own_pods(state, needs) if outranks else ()
    gone = (uid for uid in own if rules.is_leaving(uid) or evictable(uid))
    usable = {*nodes}.difference(kept_for_reclaims(state, needs)) if outranks else set()
    return Attempt(capped(state, needs, without=gone), usable, rules)


def first_to_succeed(
    state: ClusterState, attempt: Attempt, search: VictimSearch
) -> VictimSet | None:
    found = islice(search.victim_sets(), _SETS_TRIED)
    return next(filter(None, (_within_limit(state, attempt, each) for each in found)), None)


def _within_limit(state: ClusterState, attempt: Attempt, found: VictimSet) -> VictimSet | None:
    """Adds the team's own pods, on any node, that have to go for its limit to hold."""
    if attempt.is_reclaim or (team := state.teams.of(attempt.needs.namespace)) is None:
        return found
    rules, allocations = attempt.rules, state.ledger.allocations
    own = set(_own_pods(state, attempt.needs))
    account, gone = Account(state, team), {*filter(rules.is_leaving, own), *found.victims}
    account.discount(gone & (own | state.reservations.by_key.keys()))
    if not (excess := Counter(account.passed_by(found.placement.allocation, "limit"))):
        return found
    pool = {uid: each for uid in own - gone if (each := rules.evictable(uid))}
    frees = {uid: Counter(account.costs(uid, allocations[uid])) for uid in pool}

    def order(uid: Key) -> tuple[int, bool, int, str]:
        """The lowest priority, and then the smallest that is enough alone, or else the largest."""
        is_enough = excess <= frees[uid]
        return (
            pool[uid].priority,
            not is_enough,
            frees[uid].total() * (1 if is_enough else -1),
            str(uid),
        )

    drawn = Counter[Hashable](
        each.budget for uid in found.victims if (each := rules.evictable(uid))
    )
    added, freed = list[Key](), Counter[int]()
    for uid in sorted(pool, key=order):
        if (excess - freed) & frees[uid] and rules.allows(
            after := drawn + Counter([pool[uid].budget])
        ):
            added.append(uid)
            drawn, freed = after, freed + frees[uid]
    if not excess <= freed:
        return None
    for uid in added[::-1]:
        if excess <= freed - frees[uid]:
            added.remove(uid)
            freed -= frees[uid]
    return replace(found, victims=(*found.victims, *added))


def awaited(state: ClusterState, attempt: Attempt, found: VictimSet) -> list[Key]:
    """The victims, and the pods that are leaving already with the CPU or the budget it needs."""
    ledger, room, others = state.ledger, found.placement.allocation, list[Key]()
    if attempt.is_reclaim:
        is_short = room.node not in ledger.table.names_of(ledger.table.with_room_for(attempt.needs))
        others += ledger.allocations_on(room.node) if is_short else ()
    elif (team := state.teams.of(room.namespace)) and Account(state, team).passed_by(room, "limit"):
        others += _own_pods(state, attempt.needs)
    victims = [uid for uid in found.pods if uid in ledger.allocations]
    return [*victims, *filter(attempt.rules.is_leaving, others)]


def _own_pods(state: ClusterState, needs: PodNeeds) -> list[Key]:
    """The occupants of its team. None for a pod of no team."""
    if (team := state.teams.of(needs.namespace)) is None:
        return []
    members = state.teams.members[team.name]
    return [uid for uid, each in state.pods.occupants.items() if each.metadata.namespace in members]


def _removable(state: ClusterState, pod: Pod, uid: Key) -> Pod | None:
    other = state.pods.occupants.get(uid)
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


def _chosen(state: ClusterState) -> set[Key]:
    """The victims that are chosen already, but not yet evicted."""
    uids = {uid for each in state.reservations.of_preemptors for uid in each.awaited}
    return {uid for uid in uids - state.pods.leaving if uid in state.pods.occupants}


def promised(state: ClusterState) -> Counter[str]:
    """By disruption budget, the victims that are chosen already."""
    victims = (state.pods.occupants[uid].metadata for uid in _chosen(state))
    return Counter(filter(None, map(state.disruption_budgets.covering, victims)))


def corrected(
    state: ClusterState,
    attempt: Attempt,
    node: str,
    picked: Sequence[str],
    effort: Effort,
) -> VictimSet | None:
    """Adds victims for cards to those that kube-scheduler `picked` for CPU, memory or the like."""
    needs, rules = attempt.needs, attempt.rules
    allocations, host = state.ledger.allocations_on(node), state.ledger.hosts.get(node)
    if host is None or effort.is_spent:
        return None
    # kube-scheduler may know of a pod that our watch has not shown yet.
    allocations = {**dict.fromkeys(picked, Allocation(node)), **allocations}
    holders = (allocations[uid].namespace for uid in picked if allocations[uid].charges)
    if not all(state.teams.are_together(each, needs.namespace) for each in holders):
        return None
    spent = Counter(each.budget for uid in picked if (each := rules.evictable(uid)))
    left: dict[Hashable, int] = {
        key: rules.allowed[key] - pods for key, pods in spent.items() if key
    }
    if min(left.values(), default=0) < 0:
        return None
    without_them = VictimRules(
        rules.evictable,
        {**rules.allowed, **left},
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
    found = replace(found, victims=tuple(victims), cost=cost_of(losses))
    # kube-scheduler evicts on one node only, so the team's limit may call for nobody else.
    return found if _within_limit(state, attempt, found) == found else None
