"""Finds a guarantee that is unmet although evicting borrowers would meet it.

The checker names an entry only if it has found such victims itself. It tries the pods on the
entry's own nodes, and the rest of their gangs.
"""

from itertools import combinations

from tests.faults.cluster import Team
from tests.faults.room import entries_of, holder_of, place, use_of, use_with
from tests.faults.timelines import NEVER

# This bounds the search on a node with many small pods.
_MOST_VICTIMS_ON_A_NODE = 4


def unmet_guarantees(cluster, pods):
    """Returns a line for each entry that should be running, once the cluster has come to rest."""
    present = [pod for pod in pods if pod.ended is NEVER]
    running = entries_of(pod for pod in present if pod.node)
    holdings = {entry: [holder_of(pod) for pod in entry.pods] for entry in running}
    lines = []
    for entry in entries_of(pod for pod in present if pod.deleted is NEVER):
        first = entry.pods[0]
        is_waiting = len(entry.pods) == first.gang_size and not any(pod.node for pod in entry.pods)
        if not (is_waiting and entry.namespace in cluster.teams and cluster.may_preempt(entry)):
            continue
        _, most_use = use_with(cluster, entry, _holders(holdings))
        if most_use > cluster.teams[entry.namespace].guaranteed:
            continue
        if (victims := _victims_for(cluster, entry, holdings)) is not None:
            names = sorted(pod.name for victim in victims for pod in victim.pods)
            lines.append(
                f"{first.describe()} is within its team's guarantee, and would fit without "
                f"{names}, but it {first.log[-1][2]}"
            )
    return lines


def _holders(holdings, *, without=()):
    return [holder for entry in holdings if entry not in without for holder in holdings[entry]]


def _victims_for(cluster, entry, holdings):
    """Returns borrowers whose eviction would let the entry start, or None if it finds none."""
    victims = ()
    placed = []
    for pod in entry.pods:
        for node_name, more in _choices(cluster, entry, holdings, victims):
            holders = _holders(holdings, without=victims + more) + placed
            if room := place(cluster, pod, node_name, holders):
                victims += more
                placed.append(room)
                break
        else:
            return None
    return victims


def _choices(cluster, entry, holdings, victims):
    """Yields each node with each set of further victims that may be taken there, fewest first."""
    for count in range(_MOST_VICTIMS_ON_A_NODE + 1):
        for node_name in cluster.nodes:
            candidates = [
                other
                for other in holdings
                if other.namespace != entry.namespace and other not in victims
                if any(pod.node == node_name and pod.least_mib for pod in other.pods)
            ]
            for more in combinations(candidates, count):
                if _are_borrowers(cluster, entry, holdings, victims + more):
                    yield node_name, more


def _are_borrowers(cluster, entry, holdings, victims):
    def owner_of(other):
        return other.namespace if other.namespace in cluster.teams else None

    for owner in set(map(owner_of, victims)):
        if (team := cluster.teams.get(owner) or _teamless(cluster)) is None:
            return False
        own = {other: holdings[other] for other in holdings if owner_of(other) == owner}
        taken = [victim for victim in victims if victim in own]
        left = _holders(own, without=taken)
        cheapest = min(use_of(cluster, own[victim], team.unit) for victim in taken)
        # In whichever order the victims go, the team is above its guarantee before each one.
        is_borrowed = use_of(cluster, left, team.unit) + cheapest > team.guaranteed
        # Small shares also borrow each card that they keep from being whole, beyond the guarantee.
        cards_left = {uuid for holder in left for uuid in holder.mib_by_card}
        wants_whole_cards = not any(pod.needs.mib for pod in entry.pods)
        of_others = {
            uuid for holder in _holders(holdings, without=own) for uuid in holder.mib_by_card
        }
        spoils_cards = team.unit == "cards" and len(cards_left - of_others) >= team.guaranteed
        spoils_cards &= all(pod.needs.mib for victim in taken for pod in victim.pods)
        spoils_cards &= all(
            (cards_left | of_others).isdisjoint(holder.mib_by_card)
            for victim in taken
            for holder in own[victim]
        )
        if not (is_borrowed or (wants_whole_cards and spoils_cards)):
            return False
    return True


def _teamless(cluster):
    """Pods of no team are guaranteed the cards that no team is. Returns None if that is unclear."""
    teams = cluster.teams.values()
    if any(team.unit != "cards" for team in teams):
        return None
    cards = len(cluster.cards())
    return Team("cards", max(0, cards - sum(team.guaranteed for team in teams)), cards)
