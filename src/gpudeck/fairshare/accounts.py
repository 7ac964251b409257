"""What a team uses of its budgets, by the ledger, and what that leaves to its next pod."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Literal

from gpudeck.cluster.state import ClusterState
from gpudeck.fairshare.remainder import nanocards_beyond, teamless_team
from gpudeck.model.reasons import Reason, ReasonCode
from gpudeck.model.teams import CARD, TEAMLESS, Held, Team, Unit, format_amount
from gpudeck.placement.allocations import Allocation, Key, Reserved
from gpudeck.placement.caps import could_afford, tight_caps
from gpudeck.placement.holdings import UNKNOWN_MODEL, HeldCard
from gpudeck.placement.ledger import CardKind
from gpudeck.placement.needs import Cap, PodNeeds

Bound = Literal["limit", "guaranteed"]
_UNSEEN = Reason(ReasonCode.NO_TEAM_BUDGET, "gpudeck has not seen the pod's namespace yet")


class Account:
    """A team's use at one moment."""

    def __init__(self, state: ClusterState, team: Team) -> None:
        self.team = team
        self.held: list[Held] = []
        """What the team holds of each of its budgets."""
        self.outside: dict[str, Held] = {}
        """By model, what the team holds on unknown cards and on cards that no budget matches."""
        self._state = state
        self._ledger = state.ledger
        self._by_model: dict[str, Held] = {}
        self._discounted: list[tuple[Key, Allocation]] = []
        self._positions: Mapping[str, int | None] = {}
        by_namespace = state.ledger.holdings.by_namespace
        if team is TEAMLESS:
            self.namespaces = by_namespace.keys() - state.teams.claims.keys()
        else:
            self.namespaces = state.teams.members[team.name]
        for namespace in self.namespaces:
            self._add(by_namespace.get(namespace, {}).items(), 1)
        self._sum_by_budget()

    def used(self, position: int) -> int:
        """An unknown card could belong to any budget, so it counts against every budget."""
        unit = self.team.budgets[position].unit
        return self.held[position][unit] + self.outside.get(UNKNOWN_MODEL, Held())[unit]

    def borrowed(self, position: int) -> int:
        budget = self.team.budgets[position]
        return max(0, self.held[position][budget.unit] - budget.guaranteed)

    @cached_property
    def cards(self) -> Counter[HeldCard]:
        """How many of the team's pods are on each card. Read this only after any `discount`."""
        cards = Counter[HeldCard]()
        for namespace in self.namespaces:
            cards.update(self._ledger.holdings.cards.get(namespace))
        for key, allocation in self._discounted:
            cards.subtract(self._ledger.cards_held(key, allocation))
        return +cards

    def cards_beyond(self, position: int, amount: int) -> int:
        """Returns the cost of the whole cards that the team could leave, and still keep `amount`.

        Even a small share keeps its card from being whole, so every card counts in full here.
        """
        unit = self.team.budgets[position].unit
        models = self.models(position)
        costs = Counter(card.cost[unit] for card in self.cards if card.model in models)
        spare = max(0, sum(cost * count for cost, count in costs.items()) - amount)
        left = 0
        for cost, count in sorted(costs.items(), reverse=True):
            left += cost * min(count, (spare - left) // max(1, cost))
        return left

    def reclaimable(self, position: int) -> int:
        """Returns what the team borrows, with the further cards that its shares are spread over."""
        budget = self.team.budgets[position]
        borrowed = self.borrowed(position)
        return borrowed + self.cards_beyond(position, budget.guaranteed + borrowed)

    def position_of(self, model: str) -> int | None:
        return self._positions.get(model)

    @property
    def fair_share(self) -> float:
        """The cards that the team has borrowed, over its weight. The lowest is lent to first."""
        if self.team.name == TEAMLESS.name:
            return nanocards_beyond(self._state, self._by_model) / CARD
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
        """Leaves some allocations out of the team's use. Other teams' keys are passed over."""
        for key in keys:
            allocation = self._ledger.allocations.get(key)
            if allocation and allocation.namespace in self.namespaces:
                self._discounted.append((key, allocation))
                self._add(self._ledger.held(key, allocation), -1)
        self._sum_by_budget()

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
            self._by_model[model] = self._by_model.get(model, Held()).plus(held, times)

    def _sum_by_budget(self) -> None:
        if self.team.name == TEAMLESS.name:
            self.team = teamless_team(self._state, self._by_model)
        self._positions = _positions(self.team, self._ledger.card_kinds)
        self.held = [Held()] * len(self.team.budgets)
        self.outside = {}
        for model, held in self._by_model.items():
            if (position := self._positions.get(model)) is None:
                self.outside[model] = held
            else:
                self.held[position] = self.held[position].plus(held)


def borrower_of(state: ClusterState, namespace: str) -> Team | None:
    """Returns the namespace's team. Unless they are protected, all the others form one team."""
    is_borrowing = state.settings.teamless != "protected" and state.teams.by_name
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


def guarantee_first(state: ClusterState, needs: PodNeeds) -> Iterator[PodNeeds]:
    """Yields the needs capped at the team's guarantees, if that narrows them, and then as they are.

    A team that took other cards while its own are idle would be reclaimed from for nothing.
    """
    team = borrower_of(state, needs.namespace) if needs.request.asks else None
    if team and any(budget.guaranteed < budget.limit for budget in team.budgets):
        ledger = state.ledger
        within = replace(needs, caps=(*needs.caps, *Account(state, team).caps("guaranteed")))
        if could_afford(ledger, within) and tight_caps(ledger, within) != tight_caps(ledger, needs):
            yield within
    yield needs


def borrows(state: ClusterState, allocation: Allocation) -> bool:
    """Whether a new allocation would take its team past a guarantee."""
    team = borrower_of(state, allocation.namespace)
    return bool(team and Account(state, team).passed_by(allocation, "guaranteed"))


@lru_cache(maxsize=4096)
def _positions(team: Team, kinds: frozenset[CardKind]) -> Mapping[str, int | None]:
    return {kind.model: team.budget_of(kind.model) for kind in kinds}
