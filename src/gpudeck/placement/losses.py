"""What it costs to take pods off their cards, and the cheapest pods to take off one card."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from gpudeck.placement.allocations import Key

# The search is exact for up to six pods of one priority on a card, and a beam search beyond.
_WAYS_KEPT = 64


class Loss(NamedTuple):
    priority: int
    capacity_mib: int
    """All that the pod holds, on any card."""


class Level(NamedTuple):
    """The victims of one priority."""

    priority: int
    capacity_mib: int
    pods: int


Cost = tuple[Level, ...]
"""From the highest priority down, so that low ones win, then little capacity, then few pods."""


class Amount(NamedTuple):
    """Of one card."""

    memory_mib: int
    compute_percent: int

    def less(self, other: "Amount") -> "Amount":
        return Amount(
            self.memory_mib - other.memory_mib, self.compute_percent - other.compute_percent
        )


class Occupant(NamedTuple):
    key: Key
    amount: Amount
    loss: Loss | None
    """None for a pod that has to stay."""


class _Way(NamedTuple):
    lost_mib: int
    pods: int
    victims: tuple[int, ...]


def cost_of(losses: Iterable[Loss]) -> Cost:
    by_priority = defaultdict(list)
    for priority, capacity_mib in losses:
        by_priority[priority].append(capacity_mib)
    levels = (Level(priority, sum(each), len(each)) for priority, each in by_priority.items())
    return tuple(sorted(levels, reverse=True))


def cheapest_victims(occupants: Sequence[Occupant], spare: Amount) -> dict[Key, Loss] | None:
    """So that the rest take no more than `spare`. None if those that have to stay take more."""
    by_priority = defaultdict(list)
    for key, amount, loss in occupants:
        if loss is None:
            spare = spare.less(amount)
        else:
            by_priority[loss.priority].append((loss, amount, key))
    if min(spare) < 0:
        return None
    victims: dict[Key, Loss] = {}
    for priority in sorted(by_priority, reverse=True):
        equals = sorted(by_priority[priority], reverse=True)
        sizes = tuple((loss.capacity_mib, amount) for loss, amount, _ in equals)
        spare, numbers = _least_loss(sizes, spare)
        victims |= {equals[number][2]: equals[number][0] for number in numbers}
    return victims


@lru_cache(maxsize=4096)
def _least_loss(
    pods: tuple[tuple[int, Amount], ...], spare: Amount
) -> tuple[Amount, tuple[int, ...]]:
    """A knapsack: what is spare afterwards, and which of these pods go."""
    ways = {spare: _Way(0, 0, ())}
    for number, (capacity_mib, amount) in enumerate(pods):
        longer = {
            left: _Way(way.lost_mib + capacity_mib, way.pods + 1, (*way.victims, number))
            for left, way in ways.items()
        }
        for left, way in ways.items():
            if min(after := left.less(amount)) >= 0:
                longer[after] = min(way, longer.get(after, way))
        ways = dict(heapq.nsmallest(_WAYS_KEPT, longer.items(), key=lambda each: each[1]))
    left = min(ways, key=lambda each: (ways[each].lost_mib, ways[each].pods, -each.memory_mib))
    return left, ways[left].victims
