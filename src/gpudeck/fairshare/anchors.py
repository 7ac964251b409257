"""Keeps teams from evicting each other in a loop.

A reclaim raises the part of its guarantee that the reclaiming team uses. So a team can reclaim for
ever only if evictions take it below its guarantee again and again. After each such eviction, the
next pod that the team reclaims for is *anchored*. An anchored pod is preempted only by a teammate
of higher priority that is within the guarantee too, and that teammate is then anchored in its turn.
It is reclaimed only if it is wholly borrowed, and if other pods of its team take over its anchor.
A guarantee holds only so many anchored pods, so the evictions come to an end.
"""

from collections import Counter
from collections.abc import Collection, Set

from gpudeck.cluster.state import ClusterState
from gpudeck.fairshare.accounts import Account
from gpudeck.placement.allocations import Key, Reserved


def note_eviction(
    state: ClusterState,
    namespace: str,
    pods: Collection[str],
    victims: Collection[Key],
    going: Set[Key],
    *,
    is_reclaim: bool,
) -> None:
    """Room has been reserved for `pods`. The victims are among the pods that are `going`."""
    teams = state.teams
    allocations = state.ledger.allocations
    if (own_team := teams.of(namespace)) is None:
        return
    teams.anchored = {
        uid: None for uid in teams.anchored if uid in allocations or uid in state.pods.unbound
    }
    is_coming_back = is_reclaim and own_team.name in teams.set_back
    owners = (key.owner if isinstance(key, Reserved) else key for key in victims)
    if is_coming_back or not (is_reclaim or teams.anchored.keys().isdisjoint(owners)):
        teams.set_back.discard(own_team.name)
        teams.anchored |= dict.fromkeys(pods)
    for uid in anchored(state).intersection(victims) if is_reclaim else ():
        heirs = heirs_of(state, uid, going)
        teams.anchored.pop(str(uid), None)
        teams.anchored |= dict.fromkeys(heirs)
    running = {uid: allocations[uid] for uid in victims if uid in state.pods.occupants}
    for team in filter(None, {teams.of(allocation.namespace) for allocation in running.values()}):
        account = Account(state, team)
        account.discount(going)
        if any(
            account.used(position) < team.budgets[position].guaranteed
            for uid, allocation in running.items()
            if allocation.namespace in account.namespaces
            for position in account.costs(uid, allocation)
        ):
            teams.set_back.add(team.name)


def heirs_of(state: ClusterState, uid: Key, going: Set[Key]) -> list[str]:
    """Returns running teammates that can be anchored in a pod's place, for as much or more.

    The result is empty if the team has no such pods.
    """
    allocations = state.ledger.allocations
    if (team := state.teams.of(allocations[uid].namespace)) is None:
        return []
    account = Account(state, team)
    anchors = anchored(state)
    left = Counter(dict(enumerate(budget.guaranteed for budget in team.budgets)))
    for key in anchors - {uid}:
        if allocations[key].namespace in account.namespaces:
            left.subtract(account.costs(key, allocations[key]))
    lacking = Counter(account.costs(uid, allocations[uid]))
    heirs = []
    for key, pod in state.pods.occupants.items():
        if pod.metadata.namespace in account.namespaces and key not in anchors and key not in going:
            costs = Counter(account.costs(key, allocations[key]))
            if costs & lacking and costs <= left:
                heirs.append(str(key))
                left -= costs
                if not (lacking := lacking - costs):
                    return heirs
    return []


def anchored(state: ClusterState) -> set[Key]:
    """Returns the anchored pods, or their reservations until they are bound.

    An anchored pod counts only while it fits its guarantee, which may have been lowered.
    """
    pods = set[Key]()
    accounts: dict[str, tuple[Account, list[int]]] = {}
    for uid in state.teams.anchored:
        key = uid if uid in state.ledger.allocations else Reserved(uid)
        allocation = state.ledger.allocations.get(key)
        if not (allocation and (team := state.teams.of(allocation.namespace))):
            continue
        if team.name not in accounts:
            guarantees = [budget.guaranteed for budget in team.budgets]
            accounts[team.name] = Account(state, team), guarantees
        account, left = accounts[team.name]
        costs = account.costs(key, allocation)
        if costs and all(cost <= left[position] for position, cost in costs.items()):
            pods.add(key)
            for position, cost in costs.items():
                left[position] -= cost
    return pods
