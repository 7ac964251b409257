"""Which pods a team may evict to get its guarantee back."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable, Set

import numpy as np

from gpudeck.cluster.state import ClusterState
from gpudeck.fairshare.accounts import Account, borrower_of, capped
from gpudeck.fairshare.anchors import anchored, heirs_of
from gpudeck.fairshare.surpluses import Drawn, Measure, Surplus, are_within
from gpudeck.kube.objects import Pod
from gpudeck.model.teams import TEAMLESS, Team
from gpudeck.placement.allocations import Key
from gpudeck.placement.caps import could_afford
from gpudeck.placement.fit import parts_of
from gpudeck.placement.losses import Importance, Weight
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.victim_rules import Evictable

_UNBOUNDED = 1 << 62


class Borrowers:
    """The teams whose running pods hold more than their guarantees."""

    def __init__(self, state: ClusterState, going: Set[Key], needs: PodNeeds) -> None:
        """The pods that are `going` no longer count against their teams."""
        self.surpluses: dict[Hashable, int] = {}
        """The most that can be evicted with each guarantee still met."""
        self._state = state
        self._parts = parts_of(needs.request)
        self._going = going
        self._anchored = anchored(state)
        self._with_heirs: dict[Key, bool] = {}
        self._accounts: dict[str, Account] = {}
        self._spread: set[str] = set()
        """The teams that borrow more by the cards that they are on than by what they hold."""
        self._priorities: dict[str, list[int]] = {}
        self._wanted_mib: dict[int, int] = {}
        uncounted = defaultdict(list)
        for key in going | {*state.promised_keys()}:
            if (allocation := state.ledger.allocations.get(key)) and allocation.namespace:
                uncounted[state.teams.of(allocation.namespace) or TEAMLESS].append(key)
        teamless = [TEAMLESS] if state.settings.teamless != "protected" else []
        for team in (*state.teams.by_name.values(), *teamless):
            if team is borrower_of(state, needs.namespace):
                continue
            account = Account(state, team)
            account.discount(uncounted[team])
            surpluses = {Surplus(team.name, None, Measure.COST): _UNBOUNDED}
            for position, budget in enumerate(account.team.budgets):
                borrowed = account.borrowed(position)
                surpluses[Surplus(team.name, position, Measure.COST)] = borrowed
                if (cards := account.cards_beyond(position, budget.guaranteed)) > borrowed:
                    surpluses[Surplus(team.name, position, Measure.CARDS)] = cards
                    surpluses[Surplus(team.name, position, Measure.LARGE)] = borrowed
                    self._spread.add(team.name)
            if account.fair_share or team.name in self._spread:
                self._accounts[team.name] = account
                self.surpluses.update(surpluses.items())
        most_first = sorted(self._accounts, key=lambda name: -self._accounts[name].fair_share)
        self._ranks = {name: rank for rank, name in enumerate(most_first)}

    def __bool__(self) -> bool:
        return bool(self._accounts)

    def evictable(self, uid: Key, pod: Pod, *, is_last_resort: bool = False) -> Evictable | None:
        """A borrower's priority is compared only with the priorities in its own team."""
        team = borrower_of(self._state, pod.metadata.namespace)
        if team is None or team.name not in self._accounts:
            return None
        drawn = self._drawn_by(uid, self._accounts[team.name])
        is_within_cost = all(
            amount <= self.surpluses[surplus]
            for surplus, amount in drawn.items()
            if surplus.measure == Measure.COST
        )
        if uid in self._anchored and not (is_within_cost and self._has_heirs(uid)):
            return None
        importance = Importance(
            is_partly_guaranteed=not (is_within_cost or are_within(drawn, self.surpluses)),
            is_small_share=not is_within_cost,
            priority=bisect_left(self._priorities_of(team), pod.spec.priority),
        )
        borrowed: list[tuple[Hashable, int]] = [*drawn.items()]
        if is_last_resort:
            by = gang.name if (gang := self._state.gangs.of(uid)) else uid
            borrowed += ((Drawn(surplus, by), amount) for surplus, amount in drawn.items())
        pdb = self._state.disruption_budgets.covering(pod.metadata)
        weight = Weight(borrowers=1, team_ranks=self._ranks[team.name])
        return Evictable(importance, pdb, tuple(borrowed), weight)

    def _has_heirs(self, uid: Key) -> bool:
        if uid not in self._with_heirs:
            self._with_heirs[uid] = bool(heirs_of(self._state, uid, self._going))
        return self._with_heirs[uid]

    def _drawn_by(self, uid: Key, account: Account) -> dict[Surplus, int]:
        ledger = self._state.ledger
        allocation = ledger.allocations[uid]
        name = account.team.name
        costs = account.costs(uid, allocation)
        drawn = {Surplus(name, position, Measure.COST): cost for position, cost in costs.items()}
        if name not in self._spread and not account.outside:
            return drawn
        cards = [*ledger.cards_held(uid, allocation)]
        is_small = all(
            not charge.whole and charge.memory_mib < self._most_wanted_mib(card.cost.memory_mib)
            for charge, card in zip(allocation.charges, cards, strict=False)
        )
        for card in cards:
            if (position := account.position_of(card.model)) is None:
                drawn[Surplus(name, None, Measure.COST)] = 1
            elif (surplus := Surplus(name, position, Measure.CARDS)) in self.surpluses:
                cost = card.cost[account.team.budgets[position].unit]
                drawn[surplus] = drawn.get(surplus, 0) + cost // max(1, account.cards[card])
                if not is_small:
                    drawn[Surplus(name, position, Measure.LARGE)] = costs[position]
        return drawn

    def _most_wanted_mib(self, usable_mib: int) -> int:
        """A share is small if it takes less of its card than the reclaiming pod would."""
        if usable_mib not in self._wanted_mib:
            sizes = (
                usable_mib
                if part.whole or part.wants_idle
                else part.wanted_mib(np.array(usable_mib))
                for part in self._parts
            )
            self._wanted_mib[usable_mib] = max(map(int, sizes), default=0)
        return self._wanted_mib[usable_mib]

    def _priorities_of(self, team: Team) -> list[int]:
        if team.name not in self._priorities:
            self._priorities[team.name] = sorted(
                priority
                for priority, namespaces in self._state.pods.priorities.items()
                if any(borrower_of(self._state, namespace) is team for namespace in namespaces)
            )
        return self._priorities[team.name]


def within_guarantee(
    state: ClusterState, needs: PodNeeds, *, without: Iterable[Key] = ()
) -> PodNeeds | None:
    """Caps the pod at its team's guarantees. Returns None if the guarantees leave it no card."""
    if state.teams.of(needs.namespace) is None:
        return None
    needs = capped(state, needs, "guaranteed", without=without)
    return needs if could_afford(state.ledger, needs) else None
