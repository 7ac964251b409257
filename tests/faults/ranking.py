"""Bounds on where an entry stood in the queue's order, during the window of a Binding."""

from fractions import Fraction
from functools import cache

from tests.faults.cluster import cost, cost_range

# The scheduler rounds the cards that a team has borrowed, so a near tie could go either way.
_ROUNDING_CARDS = Fraction(1, 1000)
_DEGRADED, _GUARANTEED, _NO_TEAM, _BORROWING = range(4)
_TIER_NAMES = "degraded", "guaranteed", "no team", "borrowing"


class Ranking:
    def __init__(self, window):
        self._window = window
        self._teams = window.cluster.teams
        self._card_kinds = frozenset(card._replace(node="") for card in window.cards.values())
        self._team_uses = {}
        self._fair_share = cache(self._fair_share)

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

    def _costs(self, entry, unit):
        """Returns the least and the most that the entry could cost its team, on any cards."""
        ranges = [cost_range(pod.needs, self._card_kinds, unit) for pod in entry.pods]
        return sum(least for least, _ in ranges), sum(most for _, most in ranges)

    def _team_use(self, entry, unit, *, at_worst):
        """Returns a bound on what the entry's team used, apart from the entry."""
        key = (entry.namespace, unit, at_worst)
        if key not in self._team_uses:
            holders = self._window.sometime_holders if at_worst else self._window.constant_holders
            self._team_uses[key] = sum(
                self._held_cost(uuid, mib, unit, at_worst=at_worst)
                for holder in holders
                if holder.namespace == entry.namespace
                for uuid, mib in (holder.most_mib if at_worst else holder.least_mib).items()
            )
            self._team_uses[key] += sum(
                self._costs(rival, unit)[1]
                for rival in (self._window.rivals if at_worst else ())
                if rival.namespace == entry.namespace
            )
        if at_worst and entry in self._window.rivals:
            return self._team_uses[key] - self._costs(entry, unit)[1]
        return self._team_uses[key]

    def _held_cost(self, uuid, mib, unit, *, at_worst):
        if uuid in self._window.cards:
            return cost(self._window.cards[uuid], mib, unit)
        # The card is on an added node, and its size is not known.
        return mib if unit == "MiB" else int(at_worst)

    def was_within_team_limit(self, entry):
        team = self._teams.get(entry.namespace)
        if team is None or _asks_no_more(entry, self._window.entry):
            return True
        used = self._team_use(entry, team.unit, at_worst=True)
        return used + self._costs(entry, team.unit)[1] <= team.limit

    def _fair_share(self, entry, *, at_worst):
        """Returns a bound on the entry's tier, and on its team's borrowed cards for its weight."""
        team = self._teams.get(entry.namespace)
        if entry.is_degraded:
            # The order among degraded gangs is left open.
            return _DEGRADED, int(at_worst)
        if team is None:
            cards = self._team_use(entry, "cards", at_worst=at_worst)
            most_cards = cards + self._costs(entry, "cards")[1]
            may_borrow = at_worst and most_cards > self._window.cluster.teamless_cards
            return (_BORROWING, cards + _ROUNDING_CARDS) if may_borrow else (_NO_TEAM, 0)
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

    def describe_fair_share(self, entry, *, at_worst):
        tier, borrowed = self._fair_share(entry, at_worst=at_worst)
        return f"({_TIER_NAMES[tier]}, {float(borrowed):.2f})"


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
