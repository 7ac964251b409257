"""Decides whether a waiting entry could certainly have taken the room that a Binding took."""

from collections import Counter
from functools import cached_property

from tests.faults.cluster import free_mib_beside, places, taken_mib
from tests.faults.timelines import NEVER

# The history does not show an offer of room, which stands for at least this long.
SHORTEST_OFFER_SECONDS = 3
# An offer expires only if kube-scheduler has not come with the pod for at least this long.
SHORTEST_HARMFUL_STALL_SECONDS = 8
_HOSTNAME = "kubernetes.io/hostname"


class Denials:
    def __init__(self, window, ranking, stalls):
        self._stalls = stalls
        self._window = window
        self._ranking = ranking

    def was_denied(self, entry):
        """Returns whether the entry could have taken the bound pod's room, and had no other."""
        return (
            all(pod.first_outage_s > self._window.end.time_s for pod in entry.pods)
            and not self._may_have_declined(entry)
            and not self._window.may_have_room(entry)
            and self._ranking.was_within_team_limit(entry)
            and self._would_have_fitted(entry)
        )

    def kept_its_turn(self, entry):
        """Returns whether the entry's own Binding had not failed, which shows only afterwards."""
        for pod in entry.pods:
            # A gang backs off for up to a minute after a failed start.
            failures = [
                failed for failed in pod.failures if pod.gang or failed > self._window.start
            ]
            # The report of a failure is lost if the pod is deleted first, or an outage begins.
            is_deleted = pod.bound is NEVER and pod.deleted is not NEVER
            if failures or is_deleted or pod.first_outage_s < self._window.end.time_s + 1:
                return False
        return True

    def _may_have_declined(self, entry):
        """Returns whether the entry may have been offered room, and have let the offer expire."""
        first = entry.pods[0]
        # A gang whose start has failed backs off, so an offer of earlier room counts too.
        since_s = (first.created if first.gang else self._window.start).time_s
        return any(
            min(stall.end_s, self._window.end.time_s) - max(stall.start_s, since_s)
            >= SHORTEST_HARMFUL_STALL_SECONDS
            for stall in self._stalls
        )

    def _would_have_fitted(self, entry):
        window = self._window
        on_cards = [pod for pod in entry.pods if pod.needs.cards]
        # The scheduler's search is greedy, and may miss a plan for members that differ.
        if len({pod.needs for pod in on_cards}) != 1:
            return False
        needs = on_cards[0].needs
        refusing_rules = self._rules_that_may_refuse(entry)
        if not refusing_rules:
            free_mib = self._certainly_free_mib(entry)
        elif refusing_rules == {"resources"} and self._requests_no_more(entry):
            # The entry may have lacked CPU earlier, and a later entry may have other cards by now.
            free_mib = self._taken_mib
        else:
            return False
        cards = {
            uuid: card for uuid, card in window.node.cards.items() if card.profile == needs.profile
        }
        return places(needs, window.node._replace(cards=cards), free_mib) >= len(on_cards)

    def _rules_that_may_refuse(self, entry):
        """Tries the entry on the node, beside every pod that may have been bound or reserved."""
        window = self._window
        node = window.pod.node
        reserved = [pod for rival in window.rivals - {entry} for pod in rival.pods]
        # Of a gang that starts, the members with no card have a reservation too.
        reserved += [pod for pod in window.entry.pods if pod is not window.pod]
        placed = [holder.modelled for holder in window.sometime_holders]
        # On another node, a reserved pod matters only to a rule that spans nodes.
        terms = (term for pod in (*reserved, *entry.pods) for term in pod.modelled.anti_affinity)
        spans_nodes = any(term["topologyKey"] != _HOSTNAME for term in terms)
        for pod in reserved:
            if spans_nodes or pod.selects(window.node.labels):
                placed.append(pod.modelled.on(node))
        rules = set()
        for pod in entry.pods:
            attempt = window.cluster.model.attempt(pod.modelled, placed)
            # These rules depend on which pods were there, and not only on the most that were.
            if pod.modelled.affinity or pod.modelled.spread:
                return {"unknown"}
            rules.update(rule for rule, _ in attempt.refusals(node))
            placed.append(pod.modelled.on(node))
        return rules

    def _requests_no_more(self, entry):
        """Returns whether the entry had the resources that the bound pod found."""
        found = self._window.pod.modelled.requests
        asked = entry.pods[0].modelled.requests
        return len(entry.pods) == 1 and all(asked[name] <= found.get(name, 0) for name in asked)

    @property
    def _taken_mib(self):
        held_mib = self._window.pod.least_mib
        return Counter(
            {uuid: taken_mib(self._window.cards[uuid], held_mib[uuid]) for uuid in held_mib}
        )

    def _certainly_free_mib(self, entry):
        """By card of the node, the room that the entry would have found without the bound pod."""
        window = self._window
        own_mib = self._taken_mib
        if any(self._may_be_in_the_way(rival, entry) for rival in window.rivals):
            return own_mib
        free_mib = free_mib_beside(window.cards, [pod.most_mib for pod in window.sometime_holders])
        trusted = own_mib if window.node.cards_can_fail else window.node.cards
        return Counter({uuid: max(free_mib[uuid], own_mib[uuid]) for uuid in trusted})

    def _may_be_in_the_way(self, rival, entry):
        window = self._window
        if rival == entry or not any(pod.selects(window.node.labels) for pod in rival.pods):
            return False
        if window.cluster.may_preempt(rival) or not self._ranking.is_ahead(entry, rival):
            return True
        # A rival that is behind can have been given room only while the entry did not fit. That
        # was before the window, or during a reservation that has since been dropped.
        if self._may_have_dropped_a_reservation:
            return True
        holders = [*window.constant_holders, *window.last_to_leave]
        free_mib = free_mib_beside(window.cards, [holder.least_mib for holder in holders])
        return any(places(pod.needs, window.node, free_mib) for pod in rival.pods)

    @cached_property
    def _may_have_dropped_a_reservation(self):
        window = self._window
        return window.end.time_s - window.start.time_s > SHORTEST_OFFER_SECONDS or any(
            pod.deleted is not NEVER or max(pod.failures, default=window.start) > window.start
            for pod in window.unbound
            if pod.selects(window.node.labels)
        )
