"""Gathers room for one pod or gang that has waited long, by letting nobody new onto its cards."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.gang_plans import GangRequest
from gpudeck.decisions.preemption.rules import Attempt
from gpudeck.decisions.preemption.search import Room, RoomSearch
from gpudeck.fairshare.accounts import Account, capped
from gpudeck.placement.allocations import Key
from gpudeck.placement.caps import could_afford
from gpudeck.placement.reservations import DefragReservation, GatheredReservation
from gpudeck.placement.transaction import Transaction
from gpudeck.placement.victims import Evictable, VictimRules

_SEARCHES_PER_STEP = 16
_SPARE_NODES = 50
# These are multiples of the time after which room is gathered.
_LONGEST_PATIENCE = 16
_REST_IF_HOPELESS = 0.1
# The pods that are waited for, from the likeliest to go.
_ENDS_BY_ITSELF, _RESTARTS, _HAS_STAYED = range(3)


class Waiter(NamedTuple):
    priority: int
    since_s: float
    request: Callable[[], GangRequest | None]
    """A pod is a gang of one. None if more room would not help it."""


@dataclass
class Gathering:
    owner: Hashable
    priority: int
    reservations: list[GatheredReservation]
    awaited: Set[str]
    gives_up_s: float


class _Setback(NamedTuple):
    rests_until_s: float = -math.inf
    times: int = 0
    """How often its room did not drain."""
    stayed: Set[str] = frozenset()


class Gatherer:
    def __init__(self, state: ClusterState, after_s: float) -> None:
        self.current: Gathering | None = None
        self.given_up = 0
        self._state = state
        self._after_s = after_s
        self._setbacks: dict[Hashable, _Setback] = {}

    def step(self, waiters: Mapping[Hashable, Waiter], now_s: float) -> Iterator[None]:
        """It yields where a caller may pause."""
        self._setbacks = {key: each for key, each in self._setbacks.items() if key in waiters}
        self._review(waiters, now_s)
        hopeless = set[Hashable]()
        for owner in self._due(waiters, now_s):
            if len(hopeless) == _SEARCHES_PER_STEP:
                return
            setback = self._setbacks.get(owner, _Setback())
            if (request := waiters[owner].request()) and (shape := _shape(request)) not in hopeless:
                search = RoomSearch(self._state, request, self._draining(request, setback.stayed))
                # The domain that has the best nodes may have too few of them.
                enough = None if request.topology else _SPARE_NODES + request.needed.members
                yield from search.survey(enough=enough)
                if (room := search.find()) and self._begin(owner, waiters[owner], request, room):
                    self._extend(now_s)
                    return
                hopeless.add(shape)
            rests_until_s = now_s + _REST_IF_HOPELESS * self._after_s
            self._setbacks[owner] = setback._replace(rests_until_s=rests_until_s)
            yield

    def _due(self, waiters: Mapping[Hashable, Waiter], now_s: float) -> list[Hashable]:
        """Only a higher priority takes the place of the waiter that room is being gathered for."""
        due = (
            owner
            for owner, each in waiters.items()
            if now_s - each.since_s >= self._after_s
            and self._setbacks.get(owner, _Setback()).rests_until_s <= now_s
            and (self.current is None or each.priority > self.current.priority)
        )
        return sorted(due, key=lambda owner: (-waiters[owner].priority, waiters[owner].since_s))

    def _review(self, waiters: Mapping[Hashable, Waiter], now_s: float) -> None:
        state, current = self._state, self.current
        if current is None:
            return
        own, awaited = current.reservations, current.awaited & state.ledger.allocations.keys()
        moves = {each.allocation.node for each in state.reservations.of_kind(DefragReservation)}
        if (
            current.owner not in waiters
            or not all(map(state.reservations.stands, own))
            or any(each.allocation.node in moves for each in own)
            or not self._is_usable(own)
        ):
            self._end()
        elif awaited != current.awaited:
            current.awaited = {each for each in awaited if isinstance(each, str)}
            self._extend(now_s)
        elif now_s >= current.gives_up_s:
            # Both its rest and its next wait grow, so that a long job can be outlasted in the end.
            times = self._setbacks.get(current.owner, _Setback()).times
            rests_until_s = now_s + self._after_s * 2**times
            self._setbacks[current.owner] = _Setback(rests_until_s, times + 1, current.awaited)
            self.given_up += 1
            self._end()

    def _draining(self, request: GangRequest, stayed: Set[str]) -> Attempt:
        """Rules under which the cheapest victims are the fewest pods that end by themselves."""
        state = self._state

        def evictable(key: Key) -> Evictable | None:
            if isinstance(state.reservations.by_key.get(key), GatheredReservation):
                return Evictable(_ENDS_BY_ITSELF)
            if not isinstance(key, str):
                return None
            pod = state.pods.occupants.get(key)
            restarts = pod and pod.spec.restart_policy == "Always" and not pod.is_leaving
            return Evictable(
                _HAS_STAYED if key in stayed else _RESTARTS if restarts else _ENDS_BY_ITSELF
            )

        rules = VictimRules(evictable, {}, weighs_capacity=False)
        return Attempt(capped(state, request.largest_first[0].needs), frozenset(), rules)

    def _begin(self, owner: Hashable, waiter: Waiter, request: GangRequest, room: Room) -> bool:
        state, members = self._state, {each.uid: each for each in request.members}
        # The search paused, and the waiter may have been placed or given room meanwhile.
        if any(uid in state.ledger.allocations or state.reservations.find(uid) for uid in members):
            return False
        reservations = [
            GatheredReservation(
                allocation=replace(placement.allocation, namespace="", quota_use=None),
                pod=uid,
                expires_s=math.inf,
                needs=members[uid].needs,
                priority=waiter.priority,
                # A gang's own controller sees when its room is ready.
                is_requeued=len(members) > 1,
            )
            for uid, placement in room.placements.items()
        ]
        if not self._is_usable(reservations):
            return False
        self._end()
        for each in reservations:
            state.reservations.add(each)
        self.current = Gathering(owner, waiter.priority, reservations, {*room.awaited}, math.inf)
        return True

    def _is_usable(self, reservations: list[GatheredReservation]) -> bool:
        """Whether its nodes are open, and its limits would allow it now. It notes if it borrows."""
        state, is_borrowed = self._state, False
        with Transaction(state.ledger) as transaction:
            for each in reservations:
                room = each.needs.on(each.allocation.node, each.allocation.charges)
                if room.node not in state.ledger.hosts or room.node in state.ledger.closed:
                    return False
                if room.charges and not could_afford(state.ledger, capped(state, each.needs)):
                    return False
                account = (team := state.teams.of(room.namespace)) and Account(state, team)
                if account and account.passed_by(room, "limit"):
                    return False
                is_borrowed |= not account or bool(account.passed_by(room, "guaranteed"))
                if account or room.quota_use:
                    transaction.add(room)
        for each in reservations:
            each.is_borrowed = is_borrowed
        return True

    def _extend(self, now_s: float) -> None:
        if current := self.current:
            times = self._setbacks.get(current.owner, _Setback()).times
            current.gives_up_s = now_s + self._after_s * min(2**times, _LONGEST_PATIENCE)

    def _end(self) -> None:
        for each in self.current.reservations if self.current else ():
            self._state.reservations.drop(each)
        self.current = None


def _shape(request: GangRequest) -> Hashable:
    counts = frozenset((shape, len(alike)) for shape, alike in request.shapes.items())
    return counts, request.needed.members, request.topology
