"""Whose turn it is: teams within their guarantees, then pods of no team, and then borrowers."""

from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

from gpudeck.cluster.state import ClusterState
from gpudeck.fairshare.accounts import Account, Bound, borrower_of
from gpudeck.model.teams import TEAMLESS, Team
from gpudeck.placement.caps import could_afford
from gpudeck.placement.needs import Cap, PodNeeds


class Tier(IntEnum):
    GUARANTEED = 0
    NO_TEAM = 1
    BORROWER = 2


class Claim(NamedTuple):
    """A lower claim is served first."""

    tier: Tier
    fair_share: float = 0.0

    @property
    def bound(self) -> Bound:
        """A pod that has its turn through its team's guarantee may not use that turn to borrow.

        Neither may a pod of no team, once such pods borrow.
        """
        is_bound = self.tier == Tier.GUARANTEED or (self.tier == Tier.NO_TEAM and self.fair_share)
        return "guaranteed" if is_bound else "limit"


class Claims:
    """Sums each team's use only once, until `forget` says that the use has changed."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._by_team: dict[Team, tuple[float, list[Cap]]] = {}

    def of(self, needs: PodNeeds, *, pods: int = 1, borrows: bool = False) -> Claim:
        """Returns the claim of some identical pods that have to start together."""
        if (team := borrower_of(self._state, needs.namespace)) is None:
            return Claim(Tier.NO_TEAM)
        if team not in self._by_team:
            account = Account(self._state, team)
            self._by_team[team] = account.fair_share, list(account.caps("guaranteed"))
        fair_share, caps = self._by_team[team]
        if borrows:
            return Claim(Tier.BORROWER, fair_share)
        if team is TEAMLESS and not fair_share:
            # While any of the remainder is left, small pods do not overtake a larger, older pod.
            models = (model for cap in caps if cap.left > 0 for model in cap.models)
            is_left = any(map(needs.request.choice.allows_model, models))
            return Claim(Tier.NO_TEAM if is_left else Tier.BORROWER)
        caps_per_pod = tuple(cap._replace(left=cap.left // pods) for cap in caps)
        if not could_afford(self._state.ledger, replace(needs, caps=caps_per_pod)):
            return Claim(Tier.BORROWER, fair_share)
        return Claim(Tier.NO_TEAM, fair_share) if team is TEAMLESS else Claim(Tier.GUARANTEED)

    def forget(self, team: Team) -> None:
        self._by_team.pop(team, None)
