"""Which pods have to go for all of a gang to fit. Preemption and gathering both ask this."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.gang_plans import (
    DOMAINS_TRIED,
    MOST_SHAPES,
    GangRequest,
    Trial,
    WaitingMember,
    effort_for,
    room_by_domain,
)
from gpudeck.decisions.preemption.rules import Attempt, attempts
from gpudeck.decisions.preemption.victim_sets import completed
from gpudeck.fairshare.accounts import Bound
from gpudeck.kube.affinity import affinity_terms
from gpudeck.kube.selectors import has_required_spread
from gpudeck.placement.allocations import Key
from gpudeck.placement.engine import Placement
from gpudeck.placement.transaction import Transaction
from gpudeck.placement.victims import VictimSearch, VictimSet

_NODES_BETWEEN_PAUSES = 50
_UNITS_PER_MEMBER = 3000

Completion = Callable[[Attempt, VictimSet], VictimSet | None]


@dataclass(frozen=True)
class Room:
    placements: dict[str, Placement]
    """By UID, for all the members that are needed."""
    victims: Sequence[Key]
    leaving: Sequence[str]
    """The pods in its way that are going already."""

    @property
    def awaited(self) -> list[str]:
        return [*(key for key in self.victims if isinstance(key, str)), *self.leaving]


class RoomSearch:
    """First `survey` the nodes, which may be spread over time, and then `find` the room."""

    def __init__(
        self,
        state: ClusterState,
        request: GangRequest,
        attempt: Attempt,
        complete: Completion = lambda attempt, found: found,
    ) -> None:
        """`complete` adds the victims that others entail, or refuses a set."""
        # kube-scheduler evicts for one pod at a time, so a gang's CPU is found here too.
        self.attempt = attempt._replace(rules=replace(attempt.rules, frees_host=True))
        self._state = state
        self._request = request
        self._complete = complete
        self._effort = effort_for(request, _UNITS_PER_MEMBER)
        self._searches: dict[Hashable, VictimSearch] = {}

    def survey(self, *, enough: int | None = None) -> Iterator[None]:
        """It yields where a caller may pause. It stops once it has `enough` options for a shape."""
        ledger, shapes = self._state.ledger, self._request.shapes
        for shape, (member, *_) in shapes.items() if len(shapes) <= MOST_SHAPES else ():
            if not member.needs.request.asks:
                continue
            attempt = self._attempt_of(member, self.attempt)
            search = VictimSearch(ledger, attempt.needs, attempt.rules, self._effort)
            self._searches[shape], nodes = search, self._emptiest_first(member.nodes)
            for start in range(0, len(nodes), _NODES_BETWEEN_PAUSES):
                if enough is not None and len(search.nodes) >= enough:
                    break
                search.consider(nodes[start : start + _NODES_BETWEEN_PAUSES])
                yield

    def find(self) -> Room | None:
        possible = {node for search in self._searches.values() for node in search.nodes}
        free = room_by_domain(self._state, self._request) if possible else {}
        likeliest = sorted(free, key=lambda domain: -free[domain] - len(domain & possible))
        return next(filter(None, map(self._within, likeliest[:DOMAINS_TRIED])), None)

    def _within(self, domain: frozenset[str]) -> Room | None:
        state, victims, leaving = self._state, list[Key](), list[str]()
        allowed = dict(self.attempt.rules.allowed)
        attempt = self.attempt._replace(rules=replace(self.attempt.rules, allowed=allowed))
        rules = attempt.rules
        searches = {shape: each.under(rules) for shape, each in self._searches.items()}

        def make_room(member: WaitingMember) -> Placement | None:
            if member.shape not in searches:
                return None
            complete = partial(self._complete, self._attempt_of(member, attempt))
            if (
                found := searches[member.shape].cheapest(trial.nodes_for(member), complete)
            ) is None:
                return None
            for pod in filter(None, map(rules.evictable, found.victims)):
                for budget, amount in pod.draws:
                    if budget in allowed:
                        allowed[budget] -= amount
            there = state.ledger.allocations_on(node := found.placement.node)
            going = [key for key in there if isinstance(key, str) and rules.is_leaving(key)]
            victims.extend(found.victims)
            leaving.extend(going)
            for key in (*found.victims, *going):
                transaction.release(key)
            return trial.place(member, only=node)

        with Transaction(state.ledger) as transaction:
            bound: Bound = "guaranteed" if attempt.is_reclaim else "limit"
            trial = Trial(state, self._request, domain, transaction, self._effort, bound)
            plan = trial.run(self._request.largest_first, make_room=make_room)
        is_made = plan.is_whole and (victims or leaving)
        return Room(plan.placements, victims, leaving) if is_made else None

    def _emptiest_first(self, nodes: frozenset[str]) -> list[str]:
        table = self._state.ledger.table
        free_mib = table.free_mib.sum(axis=0).tolist()
        known = sorted(nodes & table.columns.keys())
        return sorted(known, key=lambda node: -free_mib[table.columns[node]])

    @staticmethod
    def _attempt_of(member: WaitingMember, attempt: Attempt) -> Attempt:
        return attempt._replace(needs=replace(member.needs, caps=attempt.needs.caps))


def preemptions(state: ClusterState, request: GangRequest) -> Iterator[RoomSearch]:
    """In the order in which to try them. A gang is only as important as its least member."""
    pods = [each.pod for each in request.members]
    # Nobody is evicted for a plan that kube-scheduler may then refuse.
    if any(affinity_terms(each) or has_required_spread(each.spec) for each in pods):
        return
    least = min(pods, key=lambda each: (each.spec.preemption_policy != "Never", each.spec.priority))
    largest = request.largest_first[0]
    for attempt in attempts(state, least, largest.needs, largest.nodes):
        if attempt.nodes:
            yield RoomSearch(state, request, attempt, partial(completed, state))
