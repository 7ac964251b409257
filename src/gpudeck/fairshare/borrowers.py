"""Which pods a team may evict to get its guarantee back."""

from collections import defaultdict
from collections.abc import Hashable, Set

from gpudeck.cluster.state import ClusterState
from gpudeck.fairshare.accounts import Account, borrower_of, capped
from gpudeck.kube.objects import Pod
from gpudeck.model.teams import TEAMLESS, Team
from gpudeck.placement.allocations import Key
from gpudeck.placement.caps import could_afford
from gpudeck.placement.losses import Importance, Weight
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.victims import Evictable


class Borrowers:
    """The teams whose running pods hold more than their guarantees."""

    def __init__(self, state: ClusterState, going: Set[Key]) -> None:
        """The pods that are `going` no longer count against their teams."""
        self.surpluses: dict[Hashable, int] = {}
        """By team and budget, the most that can be evicted with the guarantee still met."""
        self._state = state
        self._accounts: dict[str, Account] = {}
        self._priorities: dict[str, list[int]] = {}
        uncounted = defaultdict(list)
        for key in going | {*state.promised_keys()}:
            if (allocation := state.ledger.allocations.get(key)) and allocation.namespace:
                uncounted[state.teams.of(allocation.namespace) or TEAMLESS].append(key)
        teamless = [TEAMLESS] if state.settings.teamless == "borrow" else []
        for team in (*state.teams.by_name.values(), *teamless):
            account = Account(state, team)
            account.discount(uncounted[team])
            if account.fair_share:
                self._accounts[team.name] = account
                for position in range(len(team.budgets)):
                    self.surpluses[team.name, position] = account.borrowed(position)
        most_first = sorted(self._accounts, key=lambda name: -self._accounts[name].fair_share)
        self._ranks = {name: rank for rank, name in enumerate(most_first)}

    def __bool__(self) -> bool:
        return bool(self._accounts)

    def evictable(self, uid: Key, pod: Pod) -> Evictable | None:
        """A borrower's priority is compared only with the priorities in its own team."""
        team = borrower_of(self._state, pod.metadata.namespace)
        if team is None or (account := self._accounts.get(team.name)) is None:
            return None
        costs = account.costs(uid, self._state.ledger.allocations[uid])
        lower = sum(priority < pod.spec.priority for priority in self._priorities_of(team))
        return Evictable(
            Importance(priority=lower),
            self._state.disruption_budgets.covering(pod.metadata),
            tuple(((team.name, position), cost) for position, cost in costs.items()),
            Weight(borrowers=1, team_ranks=self._ranks[team.name]),
        )

    def _priorities_of(self, team: Team) -> list[int]:
        if team.name not in self._priorities:
            self._priorities[team.name] = [
                priority
                for priority, namespaces in self._state.pods.priorities.items()
                if any(borrower_of(self._state, namespace) is team for namespace in namespaces)
            ]
        return self._priorities[team.name]


def within_guarantee(state: ClusterState, needs: PodNeeds) -> PodNeeds | None:
    """Caps the pod at its team's guarantees. Returns None if the guarantees leave it no card."""
    if state.teams.of(needs.namespace) is None:
        return None
    needs = capped(state, needs, "guaranteed")
    return needs if could_afford(state.ledger, needs) else None
