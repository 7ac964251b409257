"""The one order of waiting entries."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.entries import Age, Entry
from gpudeck.fairshare.order import Claim, Claims
from gpudeck.kube.isolation import isolated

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

    def skip_identical(self) -> None:
        """Passes over the younger entries of the same line, since they would fare no better."""
        self.followers = iter(())

    def repeat_as_borrower(self) -> None:
        """Gives the entry a second turn, among the borrowers."""
        self.borrows = self.is_repeated = True


def in_order(state: ClusterState, lines: Iterable[Iterable[Entry]]) -> Iterator[Turn]:
    """Merges lines of identical entries, each of which has its oldest entry first.

    The caller may give room to an entry during its turn. That raises the use of the entry's team,
    so each rank is worked out again when it comes to the front.
    """
    claims = Claims(state)
    heap: list[tuple[Rank, int, Turn]] = []
    numbers = count()

    def push(entry: Entry | None, followers: Iterator[Entry], *, borrows: bool) -> None:
        if entry and entry.pods:
            with isolated(f"ranking {entry.first.pod.full_name}"):
                rank = rank_of(state, entry, claims, borrows=borrows)
                heapq.heappush(heap, (rank, next(numbers), Turn(entry, rank, followers, borrows)))

    for line in map(iter, lines):
        push(next(line, None), line, borrows=False)
    while heap:
        rank, _, turn = heapq.heappop(heap)
        entry = turn.entry
        if entry.pods and rank == rank_of(state, entry, claims, borrows=turn.borrows):
            needs = entry.needs
            revision = state.ledger.table.revision
            yield turn
            if revision != state.ledger.table.revision:
                claims.forget(needs.namespace)
        else:
            turn.is_repeated = bool(entry.pods)
        # An entry may have left the queue while the caller paused.
        waiting = (follower for follower in turn.followers if follower.pods)
        push(
            entry if turn.is_repeated else next(waiting, None), turn.followers, borrows=turn.borrows
        )
