"""The one order of waiting entries."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.entries import Age, Entry
from gpudeck.fairshare.accounts import borrower_of
from gpudeck.fairshare.order import Claim, Claims
from gpudeck.kube.isolation import isolated
from gpudeck.model.teams import Team

_BELOW_MINIMUM = ("degraded", "half-bound")


class Precedence(NamedTuple):
    """Everything but age that decides an entry's place. A lower value comes first."""

    is_not_degraded: bool
    """A running gang that is below its minimum wastes all of its cards, so it comes first."""
    claim: Claim
    negative_priority: int


class Rank(NamedTuple):
    precedence: Precedence
    age: Age


def rank_of(state: ClusterState, entry: Entry, claims: Claims, *, borrows: bool = False) -> Rank:
    gang = state.gangs.of(entry.first.uid)
    progress = gang and state.gangs.progress(gang)
    is_degraded = bool(gang and gang.bound and progress and progress.phase in _BELOW_MINIMUM)
    pods = 1
    if entry.gang and progress:
        with_cards = sum(bool(queued.needs.request.asks) for queued in entry.pods.values())
        pods = max(1, min(with_cards, progress.needed.members))
    claim = claims.of(entry.needs, pods=pods, borrows=borrows)
    return Rank(Precedence(not is_degraded, claim, -entry.priority), entry.first.age)


@dataclass
class Turn:
    entry: Entry
    rank: Rank
    followers: Iterator[Entry]
    borrows: bool = False
    is_repeated: bool = False
    is_served: bool = False
    """The caller sets this if it has given the entry room."""

    def skip_identical(self) -> None:
        """Passes over the younger entries of the same line, since they would fare no better."""
        self.followers = iter(())

    def repeat_as_borrower(self) -> None:
        """Gives the entry a second turn, among the borrowers."""
        self.borrows = self.is_repeated = True


def in_order(state: ClusterState, lines: Iterable[Iterable[Entry]]) -> Iterator[Turn]:
    """Merges lines of identical entries, each of which has its oldest entry first.

    The caller may give room to an entry during its turn. That raises the use of the entry's team,
    so the ranks of that team's other entries are then worked out again.
    """
    claims = Claims(state)
    heap: list[tuple[Rank, int, Turn]] = []
    numbers = count()
    last_served: dict[Team | None, int] = {}

    def push(entry: Entry | None, followers: Iterator[Entry], *, borrows: bool = False) -> None:
        if entry:
            with isolated(f"ranking {entry.first.pod.full_name}"):
                rank = rank_of(state, entry, claims, borrows=borrows)
                heapq.heappush(heap, (rank, next(numbers), Turn(entry, rank, followers, borrows)))

    for line in lines:
        # An entry may leave the queue while the caller pauses.
        waiting = (entry for entry in line if entry.pods)
        push(next(waiting, None), waiting)
    while heap:
        _, number, turn = heapq.heappop(heap)
        entry = turn.entry
        team = borrower_of(state, entry.first.needs.namespace)
        is_outdated = number < last_served.get(team, 0)
        if entry.pods and not is_outdated:
            yield turn
            if turn.is_served and team:
                claims.forget(team)
                last_served[team] = next(numbers)
        is_repeated = entry.pods and (is_outdated or turn.is_repeated)
        following = entry if is_repeated else next(turn.followers, None)
        push(following, turn.followers, borrows=turn.borrows)
