"""Whom a team may evict to get its guarantee back."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Set
from itertools import chain

from gpudeck.cluster.node_filters import has_only_known_rules
from gpudeck.cluster.state import ClusterState
from gpudeck.fairshare.accounts import Account, borrower_of, capped
from gpudeck.kube.fit_errors import lacks_only_host_room
from gpudeck.kube.objects import Pod
from gpudeck.kube.selectors import obstacle
from gpudeck.model.teams import TEAMLESS, Team
from gpudeck.placement.allocations import Key
from gpudeck.placement.caps import could_afford
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.victims import Evictable

# So that the number of victims counts first, then which team has borrowed most, and then size.
_PER_VICTIM_MIB = 1 << 60
_PER_RANK_MIB = 1 << 36


class Borrowers:
    """The teams that hold more than their guarantees, by pods that are there to stay."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self.surpluses: dict[Hashable, int] = {}
        """By team and budget, the most that can go with the guarantee still met."""
        self.is_unsettled = False
        """Whether a team is about to borrow more, by pods that cannot be evicted yet."""
        self._accounts: dict[str, Account] = {}
        self._priorities: dict[str, list[int]] = {}
        chosen = (uid for each in state.reservations.of_preemptors for uid in each.awaited)
        coming = self._by_team(set(state.promised_keys()))
        going = self._by_team({*state.pods.leaving, *chosen})
        for team in self._teams():
            account, positions = Account(state, team), range(len(team.budgets))
            account.discount(going[team.name])
            self.is_unsettled |= bool(coming[team.name] and account.standing)
            account.discount(coming[team.name])
            if account.standing:
                self._accounts[team.name] = account
                self.surpluses |= {(team.name, each): account.borrowed(each) for each in positions}
        by_standing = sorted(self._accounts, key=lambda name: -self._accounts[name].standing)
        self._ranks = {name: rank for rank, name in enumerate(by_standing)}

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self._accounts)

    def evictable(self, uid: Key, pod: Pod) -> Evictable | None:
        """For an occupant. Its priority counts only against its own team's other pods."""
        team = borrower_of(self._state, pod.metadata.namespace)
        if team is None or (account := self._accounts.get(team.name)) is None:
            return None
        costs = account.costs(uid, self._state.ledger.allocations[uid])
        return Evictable(
            sum(each < pod.spec.priority for each in self._priorities_of(team)),
            self._state.disruption_budgets.covering(pod.metadata),
            tuple(((team.name, position), cost) for position, cost in costs.items()),
            _PER_VICTIM_MIB + _PER_RANK_MIB * self._ranks[team.name],
        )

    def _teams(self) -> Iterator[Team]:
        teamless = [TEAMLESS] if self._state.settings.teamless == "borrow" else []
        return chain(self._state.teams.by_name.values(), teamless)

    def _by_team(self, keys: Set[Key]) -> defaultdict[str, list[Key]]:
        by_team = defaultdict(list)
        for key in keys:
            allocation = self._state.ledger.allocations.get(key)
            if allocation and allocation.namespace:
                team = self._state.teams.of(allocation.namespace) or TEAMLESS
                by_team[team.name].append(key)
        return by_team

    def _priorities_of(self, team: Team) -> list[int]:
        if team.name not in self._priorities:
            self._priorities[team.name] = [
                priority
                for priority, namespaces in self._state.pods.priorities.items()
                if any(borrower_of(self._state, each) is team for each in namespaces)
            ]
        return self._priorities[team.name]


def within_guarantee(state: ClusterState, needs: PodNeeds) -> PodNeeds | None:
    """The pod, capped at its team's guarantees. None if those leave it no card."""
    if state.teams.of(needs.namespace) is None:
        return None
    needs = capped(state, needs, "guaranteed")
    return needs if could_afford(state.ledger, needs) else None


def short_of_host_room(state: ClusterState, pod: Pod, needs: PodNeeds) -> set[str]:
    """The nodes that are sure to take the pod once they have its CPU, memory and cards.

    kube-scheduler never offers those, so borrowers could keep their cards by taking the CPU too.
    """
    if not (lacks_only_host_room(pod.why_unscheduled) and has_only_known_rules(state, pod)):
        return set()
    table = state.ledger.table
    short = table.names_of(~table.with_room_for(needs) & table.in_service.any(axis=0))
    return {name for name in short if not obstacle(pod.spec, state.nodes.get(name))}
