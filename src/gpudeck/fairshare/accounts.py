"""What a team uses of its budgets, by the ledger, and what that leaves to its next pod."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Literal

from gpudeck.cluster.state import ClusterState
from gpudeck.model.reasons import Reason, ReasonCode
from gpudeck.model.teams import CARD, TEAMLESS, Held, Team, Unit, format_amount
from gpudeck.placement.allocations import Allocation, Key, Reserved
from gpudeck.placement.holdings import UNKNOWN_MODEL
from gpudeck.placement.ledger import CardKind
from gpudeck.placement.needs import Cap, PodNeeds

Bound = Literal["limit", "guaranteed"]
_UNSEEN = Reason(ReasonCode.NO_TEAM_BUDGET, "gpudeck has not seen the pod's namespace yet")


class Account:
    """A team's use at one moment."""

    def __init__(self, state: ClusterState, team: Team) -> None:
        self.team = team
        self.held = [Held()] * len(team.budgets)
        """What the team holds of each of its budgets."""
        self.outside: dict[str, Held] = {}
        """By model, what the team holds on unknown cards and on cards that no budget matches."""
        self._ledger = state.ledger
        self._positions = _positions(team, state.ledger.card_kinds)
        by_namespace = state.ledger.holdings.by_namespace
        if team is TEAMLESS:
            members: Iterable[str] = by_namespace.keys() - state.teams.claims.keys()
        else:
            members = state.teams.members[team.name]
        for namespace in members:
            self._add(by_namespace.get(namespace, {}).items(), 1)

    def used(self, position: int) -> int:
        """An unknown card could belong to any budget, so it counts against every budget."""
        unit = self.team.budgets[position].unit
        return self.held[position][unit] + self.outside.get(UNKNOWN_MODEL, Held())[unit]

    def borrowed(self, position: int) -> int:
        budget = self.team.budgets[position]
        return max(0, self.held[position][budget.unit] - budget.guaranteed)

    @property
    def fair_share(self) -> float:
        """The cards that the team has borrowed, over its weight. The lowest is lent to first."""
        nanocards = sum(held.nanocards for model, held in self.outside.items() if model)
        for position, (budget, held) in enumerate(zip(self.team.budgets, self.held, strict=True)):
            nanocards += held.nanocards * self.borrowed(position) // max(1, held[budget.unit])
        return nanocards / (CARD * self.team.weight)

    def costs(self, key: Key, allocation: Allocation) -> dict[int, int]:
        """Returns what an allocation costs each budget, by the budget's position."""
        costs: dict[int, int] = {}
        for model, held in self._ledger.held(key, allocation):
            if (position := self._positions.get(model)) is not None:
                unit = self.team.budgets[position].unit
                costs[position] = costs.get(position, 0) + held[unit]
        return costs

    def passed_by(self, allocation: Allocation, bound: Bound) -> dict[int, int]:
        """Returns, by position, how far a new allocation would take each budget past the bound."""
        excess = {
            position: self.used(position) + cost - getattr(self.team.budgets[position], bound)
            for position, cost in self.costs(Reserved(""), allocation).items()
        }
        return {position: amount for position, amount in excess.items() if amount > 0}

    def discount(self, keys: Iterable[Key]) -> None:
        """Leaves some of the team's allocations out of its use."""
        for key in keys:
            if allocation := self._ledger.allocations.get(key):
                self._add(self._ledger.held(key, allocation), -1)

    def models(self, position: int | None) -> frozenset[str]:
        """Returns the models that count against a budget. The position None is for no budget."""
        return frozenset(model for model, at in self._positions.items() if at == position)

    def caps(self, bound: Bound) -> Iterator[Cap]:
        for position, budget in enumerate(self.team.budgets):
            used = self.used(position)
            most = getattr(budget, bound)
            message = (
                f"team {self.team.name} would pass its limit of {format_amount(most, budget.unit)} "
                f"of {budget.title}: it uses {format_amount(used, budget.unit)}"
            )
            reason = Reason(ReasonCode.OVER_TEAM_LIMIT, message)
            yield Cap(budget.unit, most - used, self.models(position), reason)
        if closed := self.models(None):
            message = f"team {self.team.name} has no budget for the node's cards"
            yield Cap(Unit.CARDS, 0, closed, Reason(ReasonCode.NO_TEAM_BUDGET, message))

    def _add(self, by_model: Iterable[tuple[str, Held]], times: int) -> None:
        for model, held in by_model:
            if (position := self._positions.get(model)) is None:
                self.outside[model] = self.outside.get(model, Held()).plus(held, times)
            else:
                self.held[position] = self.held[position].plus(held, times)


def borrower_of(state: ClusterState, namespace: str) -> Team | None:
    """Returns the namespace's team. Under `teamless: borrow`, all the others form one team."""
    is_borrowing = state.settings.teamless == "borrow" and state.teams.by_name
    return state.teams.of(namespace) or (TEAMLESS if is_borrowing else None)


def capped(
    state: ClusterState, needs: PodNeeds, bound: Bound = "limit", *, without: Iterable[Key] = ()
) -> PodNeeds:
    """Adds what the pod's quotas and team leave to it, once the pods `without` have gone."""
    caps = list(state.quotas.caps(needs.namespace, needs.quota_use)) if needs.quota_use else []
    team = borrower_of(state, needs.namespace)
    if state.teams.may_select(needs.namespace):
        caps.append(Cap(Unit.CARDS, 0, frozenset(state.ledger.table.models), _UNSEEN))
    elif team and (team is not TEAMLESS or bound == "guaranteed"):
        account = Account(state, team)
        account.discount(without)
        caps += account.caps(bound)
    return replace(needs, caps=tuple(caps)) if caps or needs.caps else needs


@lru_cache(maxsize=4096)
def _positions(team: Team, kinds: frozenset[CardKind]) -> Mapping[str, int | None]:
    return {kind.model: team.budget_of(kind.model) for kind in kinds}
