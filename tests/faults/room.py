"""Works out whether pods would fit beside given others, by cards and by kube-scheduler's rules."""

from collections import defaultdict
from typing import NamedTuple

from tests.faults.cluster import Entry, cost, cost_range, free_mib_beside, suits
from tests.kube_model.objects import Pod


class Holder(NamedTuple):
    modelled: Pod
    mib_by_card: dict


def holder_of(pod):
    """Returns the room that a pod had while it ran."""
    modelled = pod.modelled.on(pod.node)
    modelled.is_leaving = False
    return Holder(modelled, pod.least_mib)


def entries_of(pods):
    """Puts the members of each gang together."""
    groups = defaultdict(list)
    for pod in pods:
        groups[pod.gang or pod].append(pod)
    return [Entry(tuple(members)) for members in groups.values()]


def place(cluster, pod, node_name, holders):
    """Returns the room that the pod could take on the node, or None."""
    cards = cluster.nodes[node_name].cards
    free_mib = free_mib_beside(cards, [holder.mib_by_card for holder in holders])
    wanted_mib = {
        uuid: card.offered_mib if card.profile else pod.needs.mib or card.offered_mib
        for uuid, card in cards.items()
        if suits(pod.needs, card)
    }
    roomy = [uuid for uuid, mib in wanted_mib.items() if mib <= free_mib[uuid]]
    if len(roomy) < pod.needs.cards:
        return None
    attempt = cluster.model.attempt(pod.modelled, [holder.modelled for holder in holders])
    if not attempt.passes(node_name):
        return None
    taken_mib = {uuid: wanted_mib[uuid] for uuid in roomy[: pod.needs.cards]}
    return Holder(pod.modelled.on(node_name), taken_mib)


def fits(cluster, entry, holders):
    """Places the pods one by one. A yes is certain, and for a gang a no is not."""
    holders = list(holders)
    for pod in entry.pods:
        rooms = (place(cluster, pod, node_name, holders) for node_name in cluster.nodes)
        if (room := next(filter(None, rooms), None)) is None:
            return False
        holders.append(room)
    return True


def use_of(cluster, holders, unit):
    cards = cluster.cards()
    return sum(
        cost(cards[uuid], mib, unit)
        for holder in holders
        for uuid, mib in holder.mib_by_card.items()
    )


def use_with(cluster, entry, holders):
    """Returns the least and the most that the entry's team would use, with the entry."""
    unit = cluster.teams[entry.namespace].unit
    own = [holder for holder in holders if holder.modelled.namespace == entry.namespace]
    used = use_of(cluster, own, unit)
    card_kinds = frozenset(card._replace(node="") for card in cluster.cards().values())
    ranges = [cost_range(pod.needs, card_kinds, unit) for pod in entry.pods]
    return used + sum(least for least, _ in ranges), used + sum(most for _, most in ranges)
