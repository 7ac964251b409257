"""How much may be evicted from each team that borrows."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from gpudeck.placement.victims import VictimRules


class Measure(Enum):
    COST = auto()
    """What the victims cost against the budget."""
    CARDS = auto()
    """The cards that the victims keep from being whole. A team's pods on a card split its cost."""
    LARGE = auto()
    """The cost of the victims that are not small shares, and so cannot go for their cards alone."""


class Surplus(NamedTuple):
    """What a team holds above one of its guarantees, by one measure."""

    team: str
    position: int | None
    """The position of the budget, or None for the cards that no budget matches."""
    measure: Measure


class Drawn(NamedTuple):
    """The part of a surplus that one pod, or one gang, takes with it."""

    surplus: Surplus
    by: Hashable


@dataclass(frozen=True)
class ReclaimRules(VictimRules):
    """The victims must fit their teams' surpluses, either by their cost or by their cards."""

    is_last_resort: bool = False
    """Whether one partly borrowed pod or gang of each team may go too."""

    def allows(self, drawn: Mapping[Hashable, int]) -> bool:
        by_team = defaultdict[str, dict[Surplus, int]](dict)
        parts = defaultdict[str, defaultdict[Hashable, Counter[Surplus]]](
            lambda: defaultdict(Counter)
        )
        for key, amount in drawn.items():
            if isinstance(key, Surplus):
                by_team[key.team][key] = amount
            elif isinstance(key, Drawn):
                parts[key.surplus.team][key.by][key.surplus] = amount
            elif amount > self.allowed.get(key, amount):
                return False
        return all(
            are_within(total, self.allowed)
            or (
                self.is_last_resort
                and any(self._may_go_last(part, total) for part in parts[team].values())
            )
            for team, total in by_team.items()
        )

    def _may_go_last(self, last: Counter[Surplus], total: Mapping[Surplus, int]) -> bool:
        """Whether the team still borrows some of the last victim's room without the others."""
        others = Counter(total) - last
        return are_within(others, self.allowed) and any(
            others[surplus] < self.allowed[surplus]
            and not (surplus.measure == Measure.CARDS and last[_by(surplus, Measure.LARGE)])
            for surplus in last
            if surplus.measure != Measure.LARGE
        )


def are_within(drawn: Mapping[Surplus, int], surpluses: Mapping[Hashable, int]) -> bool:
    def is_within(surplus: Surplus) -> bool:
        return surplus not in drawn or drawn[surplus] <= surpluses[surplus]

    return all(
        is_within(cost)
        or (is_within(_by(cost, Measure.CARDS)) and is_within(_by(cost, Measure.LARGE)))
        for cost in drawn
        if cost.measure == Measure.COST
    )


def _by(surplus: Surplus, measure: Measure) -> Surplus:
    return Surplus(surplus.team, surplus.position, measure)
