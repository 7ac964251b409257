"""Where a pod goes. The scheduler and every command follow these rules.

Nothing here awaits or changes the ledger, so a caller can hold a placement before anything else
takes its room.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple, Protocol

import numpy as np

from gpudeck.cluster.convert import is_cpu_pod
from gpudeck.cluster.domains import domain_of
from gpudeck.cluster.node_filters import FeasibleNodes
from gpudeck.cluster.state import ClusterState
from gpudeck.fairshare.accounts import capped
from gpudeck.fairshare.order import FOR_ANOTHER_TEAM, in_turn, kept_for_others
from gpudeck.kube.objects import Pod, Toleration
from gpudeck.kube.selectors import has_soft_preferences, tolerates
from gpudeck.model.grants import Grant
from gpudeck.model.reasons import Reason, ReasonCode
from gpudeck.model.requests import NodeThenCard
from gpudeck.placement.effort import Effort
from gpudeck.placement.engine import Placement
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.reasons import Refusal
from gpudeck.placement.refusals import Unschedulable
from gpudeck.placement.reservations import Reservation
from gpudeck.placement.table import Bools, Table

_EMPTIEST = NodeThenCard(spreads_nodes=True, spreads_cards=True)
_TOP_SCORE = 10
BEING_MOVED = Reason(
    ReasonCode.BEING_MOVED, "gpudeck defrag is moving the pod, and its predecessor has not gone yet"
)
_OUTSIDE_DOMAIN = Reason(ReasonCode.NODE_EXCLUDED, "node is outside its gang's topology domain")
_KEPT = Reason(ReasonCode.ROOM_IS_RESERVED, "the node's CPU or memory is kept for other pods")


class Candidates(Protocol):
    """The nodes that pass kube-scheduler's filters, and so suit a pod in all but their cards."""

    @property
    def names(self) -> Sequence[str]: ...

    def mask(self, table: Table) -> Bools: ...

    def surely_has(self, node: str) -> bool:
        """A quick check, which may miss a node that is there."""


class Shortlist(NamedTuple):
    """The nodes that the pod fits. kube-scheduler's scores choose among them."""

    nodes: list[str]


Decision = Placement | Shortlist | Unschedulable | Reason
"""A bare reason holds for every node, and more room would not help."""


def decide(state: ClusterState, pod: Pod, needs: PodNeeds, candidates: Candidates) -> Decision:
    # A member that joins a running gang stays in its topology domain.
    if (domain := domain_of(state, pod)) is not None:
        table = state.ledger.table
        candidates = FeasibleNodes(table, candidates.mask(table) & table.mask_of(domain))
        if not candidates.names:
            return _OUTSIDE_DOMAIN
    if not needs.request.asks:
        return _without_cards(state, pod, needs, candidates)
    effort = Effort()
    with state.reservations.lifted(pod.metadata.uid, needs.workload) as reservation:
        # 1. Its team's limits and its namespace's quotas cap what it may take.
        needs = _adjusted(state, needs)

        # 2. A pod takes the room that is reserved for it. A replacement waits for that room.
        if reservation:
            is_candidate = reservation.allocation.node in candidates.names
            if is_candidate and (placement := in_reservation(state, needs, reservation)):
                return placement
            # The old pod's CPU or ports may be all that keeps it off the planned node.
            if reservation.workload and state.reservations.awaits_anyone(reservation):
                return BEING_MOVED

        # 3. If a pod like it was refused and nothing has changed since, so is this one.
        elif (cached := state.refusals.get(needs)) and cached.nodes == frozenset(candidates.names):
            return cached

        # 4. It gets the best cards by its policy. If it fits nowhere, it waits, with a reason for
        # each node.
        kept = kept_for_others(state, pod, needs)

        @cache
        def nodes() -> Bools:
            return candidates.mask(state.ledger.table) & ~state.ledger.table.mask_of(kept)

        def place() -> Placement | None:
            return best_placement(state, needs, pod.spec.tolerations, nodes(), effort)

        best = _shortcut(state, needs, candidates, effort) or place()
        if best is None and not _fits_any(state, needs, kept, candidates, effort):
            refused = state.refusals.refuse(needs, candidates.names)
            return refused._replace(is_cut_short=effort.is_spent)

        # 5. A pod that would borrow gets only what the teams ahead of it leave.
        if best is None or (placement := in_turn(state, needs, best, place)) is None:
            why = FOR_ANOTHER_TEAM if best else _KEPT
            refusal = Refusal(state.ledger, needs, candidates.names, why)
            return Unschedulable(frozenset(candidates.names), refusal, is_yielding=best is not None)

        # 6. Only kube-scheduler can weigh soft preferences, so it is given every node that fits.
        if has_soft_preferences(pod.spec) and placement is best:
            return Shortlist(state.engine.fitting_nodes(needs, nodes(), effort) or [best.node])
        return placement


def scores(state: ClusterState, needs: PodNeeds, nodes: Bools) -> dict[str, int]:
    """From 0 to 10, for a shortlist. By rank, since costs can be orders of magnitude apart."""
    costs = state.engine.costs(_adjusted(state, needs), nodes)
    fitting = np.isfinite(costs)
    if state.settings.take_cpu_pods and not needs.request.asks:
        costs[~state.ledger.table.has_cards] = -np.inf
    distinct, ranks = np.unique(costs[fitting], return_inverse=True)
    last = max(1, distinct.size - 1)
    points = _TOP_SCORE * (last - ranks) // last
    return dict(zip(state.ledger.table.names_of(fitting), points.tolist(), strict=True))


def decide_on(state: ClusterState, pod: Pod, needs: PodNeeds, node: str) -> Placement | Reason:
    """The cards on a node that has been chosen already."""
    if not needs.request.asks:
        return Placement(Grant.of({}), needs.on(node))
    with state.reservations.lifted(pod.metadata.uid, needs.workload) as reservation:
        needs = _adjusted(state, needs)
        if reservation and reservation.allocation.node == node:
            placement = in_reservation(state, needs, reservation)
        else:
            placement = None
        placement = placement or state.engine.place(needs, state.ledger.table.mask_of([node]))
        return placement or next(iter(Refusal(state.ledger, needs, [node]).counts))


def best_placement(
    state: ClusterState,
    needs: PodNeeds,
    tolerations: Sequence[Toleration],
    nodes: Bools,
    effort: Effort | None = None,
) -> Placement | None:
    """Nodes with a PreferNoSchedule taint come last.

    kube-scheduler would see to that when it scores, but it scores nothing if only one node passes.
    """
    if state.nodes.soft_taints:
        is_tolerated = cache(partial(tolerates, tolerations))
        tainted = state.nodes.soft_taints.items()
        avoided = [node for node, taints in tainted if not all(map(is_tolerated, taints))]
        others = nodes & ~state.ledger.table.mask_of(avoided)
        if avoided and (placement := state.engine.place(needs, others, effort)):
            return placement
    return state.engine.place(needs, nodes, effort)


def _adjusted(state: ClusterState, needs: PodNeeds) -> PodNeeds:
    """With its caps. The replacement of a pod that took a neighbour's share gets the emptiest card.

    Packed beside a neighbour again, the replacement would take as much, and be evicted in its turn.
    """
    if needs.workload in state.greedy_workloads:
        needs = replace(needs, request=replace(needs.request, policy=_EMPTIEST))
    return capped(state, needs)


def _without_cards(
    state: ClusterState, pod: Pod, needs: PodNeeds, candidates: Candidates
) -> Placement | Shortlist:
    """Under `takeCpuPods`: a node with no cards, or else where it strands the fewest."""
    everywhere, table = Shortlist(list(candidates.names)), state.ledger.table
    if not is_cpu_pod(pod, state.settings) or has_soft_preferences(pod.spec):
        return everywhere
    avoided = {*table.names_of(table.has_cards), *state.nodes.soft_taints}
    if plain := [name for name in candidates.names if name not in avoided]:
        return Shortlist(plain)
    nodes = candidates.mask(table) & table.with_room_for(needs)
    return best_placement(state, needs, pod.spec.tolerations, nodes) or everywhere


def _shortcut(
    state: ClusterState, needs: PodNeeds, candidates: Candidates, effort: Effort
) -> Placement | None:
    """The cluster's best node is usually a candidate, and then the others need not be decoded."""
    table = state.ledger.table
    best = state.engine.cheapest_node(needs, table.with_room_for(needs))
    if best is None or best in state.nodes.soft_taints or not candidates.surely_has(best):
        return None
    return state.engine.place(needs, table.mask_of([best]), effort)


def _fits_any(
    state: ClusterState, needs: PodNeeds, nodes: list[str], candidates: Candidates, effort: Effort
) -> bool:
    table = state.ledger.table
    return bool(
        nodes and state.engine.place(needs, table.mask_of(nodes) & candidates.mask(table), effort)
    )


def in_reservation(
    state: ClusterState, needs: PodNeeds, reservation: Reservation
) -> Placement | None:
    reserved = reservation.allocation
    needs = needs.on_cards(str(charge.card) for charge in reserved.charges)
    return state.engine.place(needs, state.ledger.table.mask_of([reserved.node]))
