"""A gang as a victim: it loses the members beyond its minimum, and otherwise all of them."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from dataclasses import replace
from functools import cache

from gpudeck.cluster.gangs import Gang
from gpudeck.cluster.state import ClusterState
from gpudeck.placement.allocations import Key
from gpudeck.placement.losses import Loss, cost_of
from gpudeck.placement.reservations import GangReservation
from gpudeck.placement.victims import Evictable, VictimRules, VictimSet


def with_gangs(state: ClusterState, rules: VictimRules) -> VictimRules:
    """A member that would take its gang with it is ranked by what all of them hold."""

    @cache
    def is_starting(gang: Gang) -> bool:
        return any(
            uid in state.holds or isinstance(state.reservations.find(uid), GangReservation)
            for uid in gang.waiting
        )

    @cache
    def of_whole(gang: Gang) -> Loss | None:
        if (members := _evictable(rules, _staying(state, rules, gang))) is None:
            return None
        losses = [_loss(state, uid, each) for uid, each in members.items()]
        priority = max((each.priority for each in losses), default=0)
        return Loss(priority, sum(each.capacity_mib for each in losses))

    def evictable(uid: Key) -> Evictable | None:
        pod, gang = rules.evictable(uid), state.gangs.of(uid)
        if pod is None or gang is None:
            return pod
        if is_starting(gang):
            return None
        if not _breaks(state, gang, [uid]):
            return pod
        if (whole := of_whole(gang)) is None:
            return None
        others_mib = whole.capacity_mib - _loss(state, uid, pod).capacity_mib
        return pod._replace(priority=whole.priority, others_mib=others_mib)

    return replace(rules, evictable=evictable)


def breaks_a_gang(state: ClusterState, victims: Collection[Key]) -> bool:
    """Whether some gang would be left running below its minimum."""
    gangs = {gang for uid in victims if (gang := state.gangs.of(uid))}
    return any(gang.bound.keys() - victims and _breaks(state, gang, victims) for gang in gangs)


def _breaks(state: ClusterState, gang: Gang, gone: Iterable[Key]) -> bool:
    """Whether it would be below its minimum without these bound members."""
    minimum = state.gangs.minimum(gang)
    roles = Counter(each.membership.role for uid in gone if (each := gang.bound.get(str(uid))))
    left = state.gangs.present(gang) - roles
    return bool(minimum and minimum.less(left.total(), left).members)


def with_whole_gangs(
    state: ClusterState, rules: VictimRules, found: VictimSet, *, straddles: bool = False
) -> VictimSet | None:
    """Adds the rest of each gang that would break. None if they may not all go.

    With `straddles`, a gang goes whole even if only part of it is on borrowed room.
    """
    if not (gangs := {gang for uid in found.pods if (gang := state.gangs.of(uid))}):
        return found
    victims, chosen = dict.fromkeys(found.victims), chosen_victims(state)
    for gang in gangs:
        staying = [uid for uid in _staying(state, rules, gang) if uid not in chosen]
        if _breaks(state, gang, gang.bound.keys() - {*staying} | {*found.victims}):
            victims |= dict.fromkeys(staying)
    if (pods := _evictable(rules, victims)) is None:
        return None
    drawn = Counter[Hashable]()
    for pod in pods.values():
        drawn.update(dict((pod._replace(borrowed=()) if straddles else pod).draws))
    if not rules.allows(drawn):
        return None
    cost = cost_of(_loss(state, uid, pod) for uid, pod in pods.items())
    return replace(found, victims=tuple(victims), cost=cost)


def chosen_victims(state: ClusterState) -> set[Key]:
    """Those that are chosen already, but not yet evicted."""
    uids = {uid for each in state.reservations.of_preemptors for uid in each.awaited}
    return {uid for uid in uids - state.pods.leaving if uid in state.pods.occupants}


def _staying(state: ClusterState, rules: VictimRules, gang: Gang) -> list[Key]:
    return [
        uid for uid in gang.bound if uid in state.ledger.allocations and not rules.is_leaving(uid)
    ]


def _evictable(rules: VictimRules, uids: Collection[Key]) -> dict[Key, Evictable] | None:
    pods = {uid: pod for uid in uids if (pod := rules.evictable(uid))}
    return pods if len(pods) == len(uids) else None


def _loss(state: ClusterState, uid: Key, pod: Evictable) -> Loss:
    allocation = state.ledger.allocations.get(uid)
    host = allocation and state.ledger.hosts.get(allocation.node)
    held_mib = host.capacity_mib(allocation) if host and allocation else 0
    return Loss(pod.priority, held_mib + pod.extra_mib)
