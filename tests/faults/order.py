"""Judges a run's order: no entry is bound into room that an earlier entry had been able to take.

An entry is a gang that has to start together, or a lone pod. The entries of a started gang that is
below its minimum come first. Entries within their team's guarantee follow, then pods of no team,
and last the borrowers, by cards borrowed over the team's weight. Priority and then age break ties.

The checker imports nothing of gpudeck, and sees only the API server's history of the pods. That
history shows a Binding, but not the earlier moment at which the scheduler chose the room, nor the
reservations that the scheduler had then. So the checker works out the *window* of each Binding:
the stretch of history for which the room had been free. The scheduler's view was that of some
moment in the window, however far its watch lagged. A Binding is a violation only if another entry
was, at every moment of the window:

1. in the queue,
2. ahead of the bound entry,
3. able to take the room, whatever had been reserved for others, and
4. without any other room that could have been reserved for the entry itself.

The checker cannot see defrag's room or a ResourceQuota, and the fault run has neither.
"""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from fractions import Fraction
from functools import cache, cached_property
from typing import NamedTuple

from tests.faults.checker import EIGHTHS
from tests.faults.timelines import NEVER, Moment, Timeline

# The scheduler may place a pod from a view that is older than the pod, by at most this much.
LONGEST_LAG_SECONDS = 30
# kube-scheduler reports a failed Binding after the room has been freed, and within this time.
SETTLE_SECONDS = 10
# No reservation for a pod that does not preempt lasts this long. A gang's lasts for a minute.
LONGEST_WINDOW_SECONDS = 120
# A touch offers room to a pod. The offer stands for at least this long.
SHORTEST_OFFER_SECONDS = 3
# This is a little under the default of reserveAfterSeconds.
GATHERS_AFTER_SECONDS = 570
# The scheduler rounds the cards that a team has borrowed, so a near tie could go either way.
_ROUNDING_CARDS = Fraction(1, 1000)
_DEGRADED, _GUARANTEED, _NO_TEAM, _BORROWING = range(4)
_TIER_NAMES = "degraded", "guaranteed", "no team", "borrowing"


class Node(NamedTuple):
    labels: dict
    cards: dict
    """The node's cards by UUID."""
    cards_can_fail: bool = False


class Team(NamedTuple):
    unit: str
    """Either cards or MiB."""
    guaranteed: int
    limit: int
    weight: int = 1


class Cluster(NamedTuple):
    nodes: dict
    """By name, the nodes that no autoscaler adds or removes."""
    teams: dict
    """By namespace."""
    added_labels: dict | None = None
    """The labels of the nodes that an autoscaler can add."""

    def may_preempt(self, entry):
        """Returns whether the entry may evict others, by priority or for its team's guarantee."""
        has_a_claim = entry.priority > 0 or entry.namespace in self.teams
        return has_a_claim and not all(pod.never_preempts for pod in entry.pods)


class Entry(NamedTuple):
    pods: tuple
    is_degraded: bool = False
    """Whether the pods replace members of a started gang that is below its minimum."""

    @property
    def namespace(self):
        return self.pods[0].namespace

    @property
    def priority(self):
        return min(pod.priority for pod in self.pods)


class _Suspicion(NamedTuple):
    window: "_Window"
    overtaken: list


class OrderChecker:
    def __init__(self, cluster):
        self.violations = []
        """Each violation is one line that states it, and then the history around it."""
        self.behind_a_waiter = 0
        """The Bindings at which an entry that was certainly ahead had waited all the window."""
        self.contested = 0
        """The Bindings at which another entry could certainly have taken the room, and the order
        of the two entries was certain. Each was either in order or a violation."""
        self._cluster = cluster
        self._pods = {}
        self._gangs = defaultdict(list)
        self._times_s = []
        """The time of each event so far."""
        self._suspicions = []
        self._outages = 0
        self._outage_ends_s = -math.inf

    def see(self, change, pod, time_s):
        self._times_s.append(time_s)
        moment = Moment(len(self._times_s), time_s)
        self._settle(before_s=time_s - SETTLE_SECONDS)
        uid = pod["metadata"]["uid"]
        if uid not in self._pods:
            self._pods[uid] = Timeline(pod, moment)
            if self._outages or time_s < self._outage_ends_s:
                self._pods[uid].first_outage_s = time_s
            if gang := self._pods[uid].gang:
                self._gangs[gang].append(self._pods[uid])
        timeline = self._pods[uid]
        timeline.update(change, pod, moment)
        if timeline.bound is moment and timeline.least_mib and change != "ADDED":
            self._judge(timeline)
        if moment.step % 500 == 0:
            self._forget_pods(ended_before_s=time_s - LONGEST_WINDOW_SECONDS)

    def begin_outage(self, time_s):
        """Notes that kube-scheduler may die, or may be unable to report a failed Binding.

        A pod that has passed the filter can then lose its turn and leave no trace in the history.
        """
        self._outages += 1
        for pod in self._pods.values():
            if pod.bound is NEVER:
                pod.first_outage_s = min(pod.first_outage_s, time_s)

    def end_outage(self, time_s):
        self._outages -= 1
        # The checker's own watch may not have shown the last pods of the outage yet.
        self._outage_ends_s = time_s + 1

    def finish(self):
        """Gives the last verdicts. The cluster has to be at rest, with every failure reported."""
        self._settle(before_s=math.inf)

    def _judge(self, pod):
        members = self._gangs[pod.gang] if pod.gang else [pod]
        if any(member.bound < pod.bound for member in members):
            # A gang is judged at its first Binding. Later members may take room that was kept.
            return
        entry = Entry(tuple(member for member in members if member.ended is NEVER))
        if pod not in entry.pods or pod.node not in self._cluster.nodes:
            return
        if self._cluster.may_preempt(entry):
            # A preemptor's room is reserved while others still hold it, so it has no window.
            return
        earliest_s = max(
            min(member.created.time_s for member in entry.pods) - LONGEST_LAG_SECONDS,
            pod.bound.time_s - LONGEST_WINDOW_SECONDS,
        )
        earliest = Moment(bisect_right(self._times_s, earliest_s), earliest_s)
        others = [other for other in self._pods.values() if other not in entry.pods]
        window = _Window(self._cluster, self._gangs, others, pod, entry, earliest)
        waiters = window.waiters()
        ahead = [waiter for waiter in waiters if window.is_ahead(waiter, entry)]
        behind = (waiter for waiter in waiters if window.is_ahead(entry, waiter))
        self.behind_a_waiter += bool(ahead)
        if overtaken := [waiter for waiter in ahead if window.was_denied(waiter)]:
            self._suspicions.append(_Suspicion(window, overtaken))
        else:
            self.contested += any(map(window.was_denied, behind))

    def _settle(self, *, before_s):
        while self._suspicions and self._suspicions[0].window.end.time_s <= before_s:
            window, overtaken = self._suspicions.pop(0)
            if entry := next((entry for entry in overtaken if window.kept_its_turn(entry)), None):
                self.contested += 1
                self.violations.append(window.report(entry))

    def _forget_pods(self, *, ended_before_s):
        for uid, pod in list(self._pods.items()):
            members = self._gangs.get(pod.gang) or [pod]
            is_old = max(member.ended.time_s for member in members) < ended_before_s
            # A finished pod that has not been deleted can have further events.
            if is_old and all(member.deleted is not NEVER for member in members):
                del self._pods[uid]
                self._gangs.pop(pod.gang, None)


class _Window:
    """The history from when a pod's room came free until the pod's Binding."""

    def __init__(self, cluster, gangs, others, pod, entry, earliest):
        self._cluster = cluster
        self._gangs = gangs
        self._pod = pod
        self._entry = entry
        self._node = cluster.nodes[pod.node]
        self._cards = {
            uuid: card for node in cluster.nodes.values() for uuid, card in node.cards.items()
        }
        self._card_kinds = frozenset(card._replace(node="") for card in self._cards.values())
        self.end = pod.bound
        self._last_to_leave = self._leaver_that_made_room(others, earliest)
        self.start = self._last_to_leave[0].ended if self._last_to_leave else earliest
        others = [other for other in others if self._kept_until(other) > self.start]
        self._sometime_holders = [other for other in others if other.least_mib]
        self._constant_holders = [
            holder
            for holder in self._sometime_holders
            if holder.bound <= self.start and holder.ended is NEVER
        ]
        self._unbound = [other for other in others if min(other.bound, other.ended) > self.start]
        self._team_uses = {}
        self._fair_share = cache(self._fair_share)

    def waiters(self):
        """Returns the entries that were in the queue for the whole window."""
        entries = {self._entry_of(pod) for pod in self._unbound if pod.queued <= self.start}
        return sorted(
            (entry for entry in entries if self._was_queued(entry)),
            key=lambda entry: entry.pods[0].created,
        )

    def is_ahead(self, first, second):
        """Returns whether `first` was certainly ahead of `second`, for the whole window."""
        first_ties = (-first.priority, max(pod.creation_timestamp for pod in first.pods))
        highest = second.priority
        if len(second.pods) > second.pods[0].gang_size:
            # The history does not show which of the members made up the gang's minimum.
            highest = max(pod.priority for pod in second.pods)
        second_ties = (-highest, min(pod.creation_timestamp for pod in second.pods))
        if not second.is_degraded and first_ties < second_ties and _asks_no_more(first, second):
            # Whatever the team used, `first` was within the guarantee if `second` was.
            return True
        worst = self._fair_share(first, at_worst=True)
        best = self._fair_share(second, at_worst=False)
        return (*worst, *first_ties) < (*best, *second_ties)

    def was_denied(self, entry):
        """Returns whether the entry could have taken the bound pod's room, and had no other."""
        return (
            all(pod.first_outage_s > self.end.time_s for pod in entry.pods)
            and not self._may_have_declined(entry)
            and not self._may_have_room(entry)
            and self._was_within_team_limit(entry)
            and self._would_have_fitted(entry)
        )

    def kept_its_turn(self, entry):
        """Returns whether the entry's own Binding had not failed, which shows only afterwards."""
        for pod in entry.pods:
            # A gang backs off for up to a minute after a failed start.
            failures = [failed for failed in pod.failures if pod.gang or failed > self.start]
            # The report of a failure is lost if the pod is deleted first, or an outage begins.
            is_deleted = pod.bound is NEVER and pod.deleted is not NEVER
            if failures or is_deleted or pod.first_outage_s < self.end.time_s + 1:
                return False
        return True

    def report(self, overtaken):
        pod = self._pod
        neighbours = [
            holder
            for holder in [*self._sometime_holders, *self._last_to_leave]
            if holder.node == pod.node
        ]
        concerned = dict.fromkeys([*self._entry.pods, *overtaken.pods, *neighbours])
        since_s = self.start.time_s - SETTLE_SECONDS
        events = []
        for other in concerned:
            # The pod's last event before the period gives its state at the start of the period.
            older = sum(moment.time_s < since_s for moment, _, _ in other.log)
            for moment, version, state in other.log[max(0, older - 1) :]:
                events.append((moment, version, other.name, state))
        lines = [
            f"{pod.describe()} was bound to {pod.node} ahead of {overtaken.pods[0].describe()}",
            f"The room had been free for {self.end.time_s - self.start.time_s:.3f} s.",
            f"As (tier, cards borrowed for weight), the bound entry was at best "
            f"{self._describe_fair_share(self._entry, at_worst=False)}, and the waiter at worst "
            f"{self._describe_fair_share(overtaken, at_worst=True)}.",
            *(
                f"{moment.time_s - self.end.time_s:+9.3f} s, version {version}: {name} {state}"
                for moment, version, name, state in sorted(events)
            ),
        ]
        return "\n  ".join(lines)

    def _leaver_that_made_room(self, others, earliest):
        """Returns a list of the last pod whose end the bound pod depended on, if there was one."""
        start = earliest
        leavers = []
        for uuid, mib in self._pod.least_mib.items():
            holders = [other for other in others if uuid in other.least_mib]
            for leaver in holders:
                if not start < leaver.ended < self.end:
                    continue
                held_mib = sum(
                    self._taken_mib(uuid, holder.least_mib[uuid])
                    for holder in holders
                    if holder.bound < leaver.ended <= holder.ended
                )
                if held_mib + mib > self._cards[uuid].offered_mib:
                    start = leaver.ended
                    leavers = [leaver]
        return leavers

    def _kept_until(self, pod):
        """A lost member's room may be kept for a replacement until the whole gang has gone."""
        return max(member.ended for member in self._gangs[pod.gang]) if pod.gang else pod.ended

    def _taken_mib(self, uuid, mib):
        card = self._cards[uuid]
        return card.offered_mib if card.profile else mib

    def _entry_of(self, pod):
        if not pod.gang:
            return Entry((pod,))
        members = self._gangs[pod.gang]
        running = self._running(members)
        if running >= pod.gang_size:
            return Entry((pod,))
        waiting = [member for member in members if min(member.bound, member.ended) > self.start]
        return Entry(tuple(waiting), is_degraded=running > 0)

    def _running(self, members):
        return sum(member.bound <= self.start and member.deleted is NEVER for member in members)

    def _was_queued(self, entry):
        if not all(pod.queued <= self.start and pod.has_known_needs for pod in entry.pods):
            return False
        first = entry.pods[0]
        if not first.gang:
            return True
        members = self._gangs[first.gang]
        if any(self.start < min(member.deleted, member.ended) < NEVER for member in members):
            return False
        running = self._running(members)
        return running >= first.gang_size or running + len(entry.pods) == first.gang_size

    def _may_have_declined(self, entry):
        """Returns whether the entry may have been offered room, and have let the offer expire."""
        return any(
            touch.time_s < self.end.time_s - SHORTEST_OFFER_SECONDS
            for pod in entry.pods
            for touch in pod.touches
            # A gang whose start has failed backs off, so an offer of earlier room counts too.
            if touch > self.start or pod.gang
        )

    # What may have been reserved

    @cached_property
    def _most_free_mib(self):
        """By card, the most that can have been free beside the bound pod."""
        return self._free_mib([holder.least_mib for holder in (*self._constant_holders, self._pod)])

    def _free_mib(self, holdings):
        free_mib = {uuid: card.offered_mib for uuid, card in self._cards.items()}
        for holding in holdings:
            for uuid in holding.keys() & free_mib.keys():
                free_mib[uuid] -= self._taken_mib(uuid, holding[uuid])
        return free_mib

    def _may_have_room(self, entry):
        """Returns whether the entry can have had a reservation while the bound pod had its own."""
        added_labels = self._cluster.added_labels
        on_cards = [pod for pod in entry.pods if pod.needs.cards]
        if self._cluster.may_preempt(entry):
            return True
        if added_labels and any(_selects(pod, added_labels) for pod in on_cards):
            return True
        if entry.is_degraded and self._may_have_kept_room(entry):
            return True
        # Members that differ are tried one by one, which can only find more room than there is.
        alike = Counter((pod.needs, *pod.selector.items()) for pod in on_cards)
        return all(
            sum(
                _places(pod.needs, node, self._most_free_mib)
                for node in self._cluster.nodes.values()
                if _selects(pod, node.labels)
            )
            >= min(alike[pod.needs, *pod.selector.items()], pod.gang_size)
            for pod in on_cards
        )

    def _may_have_kept_room(self, entry):
        """A gang that is half bound keeps the room of its other members, on any node."""
        members = self._gangs[entry.pods[0].gang]
        first_binding = min(member.bound for member in members)
        return any(pod.created < first_binding for pod in entry.pods)

    @cached_property
    def _rivals(self):
        """The other entries that may have had room set aside, which the history does not show."""
        entries = {self._entry_of(pod) for pod in self._unbound if pod.needs.cards}
        return {entry for entry in entries if self._may_gather(entry) or self._may_have_room(entry)}

    def _may_gather(self, entry):
        oldest_s = min(pod.created.time_s for pod in entry.pods)
        return self.end.time_s - oldest_s > GATHERS_AFTER_SECONDS

    def _would_have_fitted(self, entry):
        on_cards = [pod for pod in entry.pods if pod.needs.cards]
        for pod in entry.pods:
            # The checker does not add up CPU or memory, so it knows only what the bound pod found.
            has_host_room = not pod.host_requests or (
                len(entry.pods) == 1 and pod.host_requests == self._pod.host_requests
            )
            if not (has_host_room and _selects(pod, self._node.labels)):
                return False
        # The scheduler's search is greedy, and may miss a plan for members that differ.
        if len({pod.needs for pod in on_cards}) != 1:
            return False
        needs = on_cards[0].needs
        free_mib = self._certainly_free_mib(entry)
        cards = {
            uuid: card for uuid, card in self._node.cards.items() if card.profile == needs.profile
        }
        return _places(needs, self._node._replace(cards=cards), free_mib) >= len(on_cards)

    def _certainly_free_mib(self, entry):
        """By card of the node, the room that the entry would have found without the bound pod."""
        taken_mib = {uuid: self._taken_mib(uuid, mib) for uuid, mib in self._pod.least_mib.items()}
        if any(self._may_be_in_the_way(rival, entry) for rival in self._rivals):
            return Counter(taken_mib)
        free_mib = self._free_mib([holder.most_mib for holder in self._sometime_holders])
        trusted = taken_mib if self._node.cards_can_fail else self._node.cards
        return Counter({uuid: max(free_mib[uuid], taken_mib.get(uuid, 0)) for uuid in trusted})

    def _may_be_in_the_way(self, rival, entry):
        if rival == entry or not any(_selects(pod, self._node.labels) for pod in rival.pods):
            return False
        if self._cluster.may_preempt(rival) or not self.is_ahead(entry, rival):
            return True
        # A rival that is behind can have been given room only while the entry did not fit. That
        # was before the window, or during a reservation that has since been dropped.
        if self._may_have_dropped_a_reservation:
            return True
        holders = [*self._constant_holders, *self._last_to_leave]
        free_mib = self._free_mib([holder.least_mib for holder in holders])
        return any(_places(pod.needs, self._node, free_mib) for pod in rival.pods)

    @cached_property
    def _may_have_dropped_a_reservation(self):
        return self.end.time_s - self.start.time_s > SHORTEST_OFFER_SECONDS or any(
            pod.deleted is not NEVER or max(pod.failures, default=self.start) > self.start
            for pod in self._unbound
            if _selects(pod, self._node.labels)
        )

    # Teams

    def _costs(self, entry, unit):
        """Returns the least and the most that the entry could cost its team, on any cards."""
        ranges = [_cost_range(pod.needs, self._card_kinds, unit) for pod in entry.pods]
        return sum(least for least, _ in ranges), sum(most for _, most in ranges)

    def _team_use(self, entry, unit, *, at_worst):
        """Returns a bound on what the entry's team used, apart from the entry."""
        key = (entry.namespace, unit, at_worst)
        if key not in self._team_uses:
            holders = self._sometime_holders if at_worst else self._constant_holders
            self._team_uses[key] = sum(
                self._held_cost(uuid, mib, unit, at_worst=at_worst)
                for holder in holders
                if holder.namespace == entry.namespace
                for uuid, mib in (holder.most_mib if at_worst else holder.least_mib).items()
            )
            self._team_uses[key] += sum(
                self._costs(rival, unit)[1]
                for rival in (self._rivals if at_worst else ())
                if rival.namespace == entry.namespace
            )
        if at_worst and entry in self._rivals:
            return self._team_uses[key] - self._costs(entry, unit)[1]
        return self._team_uses[key]

    def _held_cost(self, uuid, mib, unit, *, at_worst):
        if uuid in self._cards:
            return _cost(self._cards[uuid], mib, unit)
        # The card is on an added node, and its size is not known.
        return mib if unit == "MiB" else int(at_worst)

    def _was_within_team_limit(self, entry):
        team = self._cluster.teams.get(entry.namespace)
        if team is None or _asks_no_more(entry, self._entry):
            return True
        used = self._team_use(entry, team.unit, at_worst=True)
        return used + self._costs(entry, team.unit)[1] <= team.limit

    def _fair_share(self, entry, *, at_worst):
        """Returns a bound on the entry's tier, and on its team's borrowed cards for its weight."""
        team = self._cluster.teams.get(entry.namespace)
        if entry.is_degraded:
            # The order among degraded gangs is left open.
            return _DEGRADED, int(at_worst)
        if team is None:
            return _NO_TEAM, 0
        used = self._team_use(entry, team.unit, at_worst=at_worst)
        least_cost, most_cost = self._costs(entry, team.unit)
        if not at_worst and len(entry.pods) > entry.pods[0].gang_size:
            least_cost = 0
        if used + (most_cost if at_worst else least_cost) <= team.guaranteed:
            return _GUARANTEED, 0
        if used <= team.guaranteed:
            return _BORROWING, 0
        cards = self._team_use(entry, "cards", at_worst=at_worst)
        borrowed_cards = cards * Fraction(used - team.guaranteed) / used
        return _BORROWING, borrowed_cards / team.weight + _ROUNDING_CARDS * at_worst

    def _describe_fair_share(self, entry, *, at_worst):
        tier, borrowed = self._fair_share(entry, at_worst=at_worst)
        return f"({_TIER_NAMES[tier]}, {float(borrowed):.2f})"


def _selects(pod, labels):
    return pod.selector.items() <= labels.items()


def _asks_no_more(first, second):
    """Returns whether the entries are of one team, and `first` costs no more on any cards."""
    if first.namespace != second.namespace or len(first.pods) != 1:
        return False
    needs = first.pods[0].needs
    return any(
        (needs.cards, needs.profile) == (pod.needs.cards, pod.needs.profile)
        and (needs.mib == pod.needs.mib or 0 < needs.mib < pod.needs.mib)
        for pod in second.pods
    )


def _suits(needs, card):
    """A slice goes only to a pod that names its profile, or wants some memory of one card."""
    if needs.profile:
        return needs.profile == card.profile
    return needs.mib <= card.offered_mib and (not card.profile or (needs.cards == 1 and needs.mib))


def _cost(card, mib, unit):
    if card.profile:
        return Fraction(EIGHTHS[card.profile], 8) if unit == "cards" else card.offered_mib
    return Fraction(mib, card.offered_mib) if unit == "cards" else mib


@cache
def _cost_range(needs, card_kinds, unit):
    costs = [
        needs.cards * _cost(card, needs.mib or card.offered_mib, unit)
        for card in card_kinds
        if _suits(needs, card)
    ]
    return min(costs, default=0), max(costs, default=0)


def _places(needs, node, free_mib):
    """Returns how many pods with these needs the node has room for."""
    if not needs.cards:
        return 0
    by_card = [
        max(0, free_mib[uuid]) // (card.offered_mib if card.profile or not needs.mib else needs.mib)
        for uuid, card in node.cards.items()
        if _suits(needs, card)
    ]
    # A pod takes each of its cards once, so a card serves each of the pods at most once.
    return max(
        pods
        for pods in range(min(sum(by_card), 64) + 1)
        if sum(min(places, pods) for places in by_card) >= pods * needs.cards
    )
