"""The one placement engine: every node is priced at once, and the cheapest that fits is taken.

Pods come in few shapes, and few nodes change between two pods of one shape. So each shape's costs
are remembered, and only the nodes that have changed are priced again.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gpudeck.model.grants import Grant
from gpudeck.placement.assignment import assign
from gpudeck.placement.fit import Fit, allowed_cards, fit_part, parts_of
from gpudeck.placement.ledger import Claim, Ledger
from gpudeck.placement.policies import Applicant, BestFit, Policy, Spread
from gpudeck.placement.table import Bools, Cards, Floats, Ints
from gpudeck.placement.topology import keep_together

# What the pod itself asks for outweighs any policy, and replicas apart outweigh a favourite model.
_PREFERENCE_COST = 1e4
_REPLICA_COST = 1e7
_SHAPES_REMEMBERED = 512
# Few enough that the arrays stay in the processor's cache.
_NODES_AT_ONCE = 512


@dataclass(frozen=True, slots=True)
class Placement:
    grant: Grant
    claim: Claim

    @property
    def node(self) -> str:
        return self.claim.node


@dataclass(slots=True)
class _Memo:
    edition: int
    revision: int
    costs: Floats
    """By column. It is finite where each part of the pod fits by itself."""


@dataclass(frozen=True, slots=True)
class _Look:
    """One pod against some nodes."""

    cards: Cards
    fits: list[Fit]
    costs: list[Floats]
    """The policy's, for each part."""
    wishes: list[Floats]
    """What the pod's own wishes add, and infinity where the part does not fit."""


class Engine:
    def __init__(self, ledger: Ledger, pack: Policy | None = None) -> None:
        self.ledger = ledger
        self._policies: dict[str, Policy] = {"pack": pack or BestFit(), "spread": Spread()}
        self._memos: OrderedDict[Applicant, _Memo] = OrderedDict()

    def place(self, applicant: Applicant, nodes: Bools) -> Placement | None:
        """The best placement on the nodes of a mask. The ledger is not changed."""
        for column in self._cheapest_first(applicant, nodes):
            if grant := self._grant_on(applicant, column):
                node, charges = (
                    self.ledger.table.names[column],
                    grant.charges(applicant.request.stages),
                )
                claim = Claim(
                    node, charges, applicant.cpu_milli, applicant.memory_mib, applicant.workload
                )
                return Placement(grant, claim)
        return None

    def cheapest_node(self, applicant: Applicant, nodes: Bools) -> str | None:
        """The first that `place` would try."""
        column = next(self._cheapest_first(applicant, nodes), None)
        return None if column is None else self.ledger.table.names[column]

    def costs(self, applicant: Applicant, nodes: Bools) -> dict[str, float]:
        """Every node of a mask that the pod fits, with its cost."""
        costs, names = self._node_costs(applicant), self.ledger.table.names
        columns = np.flatnonzero(np.isfinite(costs) & nodes)
        return {names[column]: float(costs[column]) for column in self._fitting(applicant, columns)}

    def _cheapest_first(self, applicant: Applicant, nodes: Bools) -> Iterator[int]:
        costs, ranks = (
            np.where(nodes, self._node_costs(applicant), np.inf),
            self.ledger.table.name_ranks,
        )
        lowest = costs.min(initial=np.inf)
        if lowest == np.inf:
            return
        # The first nearly always does, so the rest are sorted only when it does not.
        tied = np.flatnonzero(costs == lowest)
        yield int(tied[ranks[tied].argmin()])
        yield from self._fitting(
            applicant, np.lexsort((ranks, costs))[1 : np.isfinite(costs).sum()]
        )

    def _fitting(self, applicant: Applicant, columns: Ints) -> Iterator[int]:
        """Those where the parts, which each fit, also fit together."""
        if len(parts_of(applicant.request)) < 2:
            yield from columns.tolist()
            return
        # Large clusters have many nodes in the same state. Each state is searched once.
        look = self._look(applicant, columns)
        cards, verdicts = look.cards, dict[bytes, bool]()
        arrays = (cards.free_mib, cards.free_compute, cards.usable_mib, cards.offered_mib)
        states = np.concatenate([*arrays, *(fit.fits for fit in look.fits)]).T.copy()
        for column, state in zip(columns.tolist(), map(bytes, states), strict=True):
            if state not in verdicts:
                verdicts[state] = self._grant_on(applicant, column) is not None
            if verdicts[state]:
                yield column

    def _grant_on(self, applicant: Applicant, column: int) -> Grant | None:
        if not applicant.request.asks:
            return Grant.of({})
        look = self._look(applicant, np.array([column]))
        costs = [own + wished for own, wished in zip(look.costs, look.wishes, strict=True)]
        return assign(
            look.cards, self.ledger.hosts[self.ledger.table.names[column]].cards, look.fits, costs
        )

    def _node_costs(self, applicant: Applicant) -> Floats:
        table, policy = self.ledger.table, self._policies[applicant.request.policy]
        shape = (
            replace(applicant, workload="")
            if applicant.workload and applicant.request.policy == "pack"
            else applicant
        )
        memo = self._memos.pop(shape, None)
        if memo is None or memo.edition != policy.edition or len(memo.costs) != len(table.names):
            memo = _Memo(policy.edition, 0, np.full(len(table.names), np.inf))
        if (changed := np.flatnonzero(table.changed_at > memo.revision)).size:
            if applicant.request.asks and changed.size > 64:
                # Most nodes of a busy cluster have no room, and need no price.
                memo.costs[changed] = np.inf
                changed = changed[table.free_mib.max(axis=0)[changed] > 0]
            for start in range(0, changed.size, _NODES_AT_ONCE):
                some = changed[start : start + _NODES_AT_ONCE]
                memo.costs[some] = self._price(applicant, policy, some)
        memo.revision = table.revision
        self._memos[shape] = memo
        if len(self._memos) > _SHAPES_REMEMBERED:
            self._memos.popitem(last=False)
        return memo.costs

    def _price(self, applicant: Applicant, policy: Policy, columns: Ints) -> Floats:
        look = self._look(applicant, columns)
        taken_mib = np.zeros_like(look.cards.free_mib)
        of_cards, of_wishes, nodes = (
            np.zeros(columns.size),
            np.zeros(columns.size),
            np.arange(columns.size),
        )
        for fit, costs, wishes in zip(look.fits, look.costs, look.wishes, strict=True):
            if fit.part.cards > len(costs):
                return np.full(columns.size, np.inf)
            if fit.part.cards == 1:
                chosen = (costs + wishes).argmin(axis=0)[None], nodes
            else:
                chosen = (costs + wishes).argsort(axis=0)[: fit.part.cards], nodes
            taken_mib[chosen] += fit.taken_mib[chosen]
            of_cards += costs[chosen].sum(axis=0)
            of_wishes += wishes[chosen].sum(axis=0)
        taken_mib = np.minimum(taken_mib, look.cards.free_mib)
        return policy.node_costs(look.cards, applicant, taken_mib, of_cards) + of_wishes

    def _look(self, applicant: Applicant, columns: Ints) -> _Look:
        table, request = self.ledger.table, applicant.request
        cards, policy = table.only(columns), self._policies[request.policy]
        open_cards = cards.in_service
        if request.choice.is_narrow:
            open_cards &= allowed_cards(table, request.choice, columns)
        look = _Look(
            cards, [fit_part(cards, part, open_cards) for part in parts_of(request)], [], []
        )
        wished = self._wishes(applicant, cards, columns)
        for fit in look.fits:
            costs, wishes = (
                policy.card_costs(cards, applicant, fit),
                np.where(fit.fits, wished, np.inf),
            )
            if fit.part.cards > 1:
                wishes += keep_together(cards, costs + wishes, fit.part.cards)
            look.costs.append(costs)
            look.wishes.append(wishes)
        return look

    def _wishes(self, applicant: Applicant, cards: Cards, columns: Ints) -> Floats | float:
        table, choice = self.ledger.table, applicant.request.choice
        costs: Floats | float = 0.0
        if choice.prefer_models and table.models:
            ranks = np.array([choice.rank_of(model) for model in table.models], np.float64)
            costs = _PREFERENCE_COST * ranks[cards.model_id]
        if applicant.request.policy == "spread" and (
            others := self.ledger.claims_of(applicant.workload)
        ):
            replicas = np.zeros(table.free_mib.shape)
            for claim in others.values():
                if host := self.ledger.hosts.get(claim.node):
                    for charge in claim.charges:
                        replicas[list(host.positions_of(charge)), table.columns[host.name]] += 1
            costs = costs + _REPLICA_COST * replicas[:, columns]
        return costs
