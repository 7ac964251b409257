"""Whose turn it is: teams within their guarantees, then pods of no team, and then borrowers."""

from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

from gpudeck.cluster.state import ClusterState
from gpudeck.fairshare.accounts import Account, Bound, borrower_of
from gpudeck.model.teams import Team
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
        """A pod that has its turn through its team's guarantee may not use that turn to borrow."""
        return "guaranteed" if self.tier == Tier.GUARANTEED else "limit"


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
        if not borrows:
            caps_per_pod = tuple(cap._replace(left=cap.left // pods) for cap in caps)
            if could_afford(self._state.ledger, replace(needs, caps=caps_per_pod)):
                return Claim(Tier.GUARANTEED)
        return Claim(Tier.BORROWER, fair_share)

    def forget(self, team: Team) -> None:
        self._by_team.pop(team, None)
