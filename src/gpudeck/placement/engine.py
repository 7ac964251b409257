"""The one placement engine: every node is priced at once, and the cheapest that fits is taken."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from gpudeck.model.grants import Grant
from gpudeck.model.requests import PolicyName
from gpudeck.placement.assignment import assign
from gpudeck.placement.fit import Fit, allowed_cards, fit_part, parts_of
from gpudeck.placement.ledger import Claim, Ledger
from gpudeck.placement.policies import Applicant, BestFit, Policy, Spread
from gpudeck.placement.table import Bools, Floats, Table

# What the pod itself asks for outweighs any policy, and replicas apart outweigh a favourite model.
_PREFERENCE_COST = 1e3
_REPLICA_COST = 1e6


@dataclass(frozen=True, slots=True)
class Placement:
    grant: Grant
    claim: Claim

    @property
    def node(self) -> str:
        return self.claim.node


class Engine:
    def __init__(self, ledger: Ledger, policies: Mapping[PolicyName, Policy] | None = None) -> None:
        self.ledger = ledger
        self._policies = policies or {"pack": BestFit(), "spread": Spread()}

    def place(self, applicant: Applicant, nodes: Bools) -> Placement | None:
        """The best placement on the nodes of a mask. The ledger is not changed."""
        survey = self._survey(applicant, nodes)
        for column in survey.cheapest_first():
            if grant := survey.grant_on(column):
                charges = grant.charges(applicant.request.stages)
                node = survey.table.names[column]
                claim = Claim(
                    node, charges, applicant.cpu_milli, applicant.memory_mib, applicant.workload
                )
                return Placement(grant, claim)
        return None

    def costs(self, applicant: Applicant, nodes: Bools) -> dict[str, float]:
        """Every node of a mask that the pod fits, with its cost."""
        survey = self._survey(applicant, nodes)
        return {
            survey.table.names[column]: float(survey.node_costs[column])
            for column in np.flatnonzero(np.isfinite(survey.node_costs)).tolist()
            if survey.fits_on(column)
        }

    def _survey(self, applicant: Applicant, nodes: Bools) -> "_Survey":
        table, request = self.ledger.table, applicant.request
        policy = self._policies[request.policy]
        open_cards = allowed_cards(table, request.choice) & table.in_service & nodes
        fits = [fit_part(table, part, open_cards) for part in parts_of(request)]
        wishes = self._wishes(table, applicant)
        card_costs = [
            np.where(fit.fits, policy.card_costs(table, fit) + wishes, np.inf) for fit in fits
        ]
        node_costs = policy.node_costs(table, applicant)
        for fit, costs in zip(fits, card_costs, strict=True):
            node_costs = node_costs + _sum_of_cheapest(costs, fit.part.cards)
        return _Survey(self.ledger, table, fits, card_costs, node_costs)

    def _wishes(self, table: Table, applicant: Applicant) -> Floats | float:
        costs: Floats | float = 0.0
        choice = applicant.request.choice
        if choice.prefer_models and table.models:
            ranks = np.array([choice.rank_of(model) for model in table.models], np.float64)
            costs = _PREFERENCE_COST * ranks[table.model_id]
        if applicant.request.policy == "spread":
            replicas = np.zeros(table.present.shape)
            for claim in self.ledger.claims_of(applicant.workload).values():
                if host := self.ledger.hosts.get(claim.node):
                    for charge in claim.charges:
                        replicas[list(host.positions_of(charge)), table.columns[host.name]] += 1
            costs = costs + _REPLICA_COST * replicas
        return costs


class _Survey:
    """One pod against the cluster. A finite node cost means that each part fits by itself."""

    def __init__(
        self,
        ledger: Ledger,
        table: Table,
        fits: list[Fit],
        card_costs: list[Floats],
        node_costs: Floats,
    ) -> None:
        self.table = table
        self.node_costs = node_costs
        self._ledger = ledger
        self._fits = fits
        self._card_costs = card_costs
        self._verdicts: dict[bytes, bool] = {}

    def cheapest_first(self) -> Iterator[int]:
        costs, ranks = self.node_costs, self.table.name_ranks
        lowest = costs.min(initial=np.inf)
        if lowest == np.inf:
            return
        # The first nearly always does, so the rest are sorted only when it does not.
        tied = np.flatnonzero(costs == lowest)
        yield int(tied[ranks[tied].argmin()])
        order = np.lexsort((ranks, costs))[1 : np.isfinite(costs).sum()]
        yield from filter(self.fits_on, order.tolist())

    def grant_on(self, column: int) -> Grant | None:
        cards = self._ledger.hosts[self.table.names[column]].cards
        return assign(self.table, column, cards, self._fits, self._card_costs)

    def fits_on(self, column: int) -> bool:
        if len(self._fits) == 1:
            return True
        # Large clusters have many nodes in the same state. Each state is searched once.
        table = self.table
        arrays = (table.free_mib, table.free_compute, table.usable_mib, table.offered_mib)
        state = b"".join(
            each[:, column].tobytes() for each in (*arrays, *(fit.fits for fit in self._fits))
        )
        if state not in self._verdicts:
            self._verdicts[state] = self.grant_on(column) is not None
        return self._verdicts[state]


def _sum_of_cheapest(costs: Floats, count: int) -> Floats:
    if count > len(costs):
        return np.full(costs.shape[1], np.inf)
    total: Floats = costs.min(axis=0) if count == 1 else np.sort(costs, axis=0)[:count].sum(axis=0)
    return total
