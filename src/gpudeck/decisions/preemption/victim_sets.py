"""Completes a set of victims: for a team's limit, for gangs, and beside kube-scheduler's own."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import islice

from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.preemption.gangs import breaks_a_gang, with_whole_gangs
from gpudeck.decisions.preemption.rules import Attempt, own_pods
from gpudeck.fairshare.accounts import Account
from gpudeck.placement.allocations import Allocation, Key
from gpudeck.placement.effort import Effort
from gpudeck.placement.losses import Loss, cost_of
from gpudeck.placement.victims import VictimRules, VictimSearch, VictimSet

_SETS_TRIED = 8


def first_to_succeed(
    state: ClusterState, attempt: Attempt, search: VictimSearch
) -> VictimSet | None:
    """Or a later one, if whole gangs make the first dearer than it looked."""
    best = None
    for found in islice(search.victim_sets(), _SETS_TRIED):
        if whole := completed(state, attempt, found):
            best = min(best or whole, whole, key=lambda each: each.cost)
            if best.cost <= found.cost:
                break
    return best


def completed(state: ClusterState, attempt: Attempt, found: VictimSet) -> VictimSet | None:
    """With all the other pods that would have to go too. None if those may not."""
    within = _within_limit(state, attempt, found)
    # A gang that is partly on borrowed room would otherwise keep that from its owner for good.
    straddles = attempt.is_reclaim and attempt.breaks_budgets
    return within and with_whole_gangs(state, attempt.rules, within, straddles=straddles)


def _within_limit(state: ClusterState, attempt: Attempt, found: VictimSet) -> VictimSet | None:
    """Adds the team's own pods, on any node, that have to go for its limit to hold."""
    if attempt.is_reclaim or (team := state.teams.of(attempt.needs.namespace)) is None:
        return found
    rules, allocations = attempt.rules, state.ledger.allocations
    if not (account := Account(state, team)).passed_by(found.placement.allocation, "limit"):
        return found
    own = set(own_pods(state, attempt.needs))
    gone = {*filter(rules.is_leaving, own), *found.victims}
    account.discount(gone & (own | state.reservations.by_key.keys()))
    if not (excess := Counter(account.passed_by(found.placement.allocation, "limit"))):
        return found
    pool = {uid: each for uid in own - gone if (each := rules.evictable(uid))}
    frees = {uid: Counter(account.costs(uid, allocations[uid])) for uid in pool}

    def order(uid: Key) -> tuple[int, int, bool, int, str]:
        """The lowest priority, and then the smallest that is enough alone, or else the largest."""
        is_enough = excess <= frees[uid]
        return (
            pool[uid].priority,
            pool[uid].others_mib,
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
        others += own_pods(state, attempt.needs)
    victims = [uid for uid in found.pods if uid in ledger.allocations]
    return [*victims, *filter(attempt.rules.is_leaving, others)]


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
    # kube-scheduler evicts on one node only, so neither a limit nor a gang may call for others.
    is_all = _within_limit(state, attempt, found) == found and not breaks_a_gang(state, victims)
    return found if is_all else None
