"""Where one pod goes among the nodes that kube-scheduler offers.

Nothing here awaits or changes the ledger, so the caller can hold a placement before any other pod
takes its room. Whether it is the pod's turn is for `cycle.py` to decide.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple, Protocol

import numpy as np

from gpudeck.cluster.convert import is_cpu_pod
from gpudeck.cluster.node_filters import FeasibleNodes
from gpudeck.cluster.state import ClusterState
from gpudeck.fairshare.accounts import Bound, capped, guarantee_first
from gpudeck.kube.objects import Pod, Toleration
from gpudeck.kube.selectors import has_soft_preferences, tolerates
from gpudeck.model.grants import Grant
from gpudeck.model.kept_room import Purpose
from gpudeck.model.reasons import Reason, ReasonCode
from gpudeck.model.requests import NodeThenCard
from gpudeck.placement.effort import Effort
from gpudeck.placement.engine import Placement
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.reasons import Refusal
from gpudeck.placement.refusals import Unschedulable, shared
from gpudeck.placement.reservations import Reservation
from gpudeck.placement.table import Bools, Table

_EMPTIEST = NodeThenCard(spreads_nodes=True, spreads_cards=True)
_TOP_SCORE = 10
BEING_MOVED = Reason(
    ReasonCode.BEING_MOVED, "gpudeck defrag is moving the pod, and its predecessor has not gone yet"
)
_OUTSIDE_DOMAIN = Reason(ReasonCode.NODE_EXCLUDED, "node is outside its gang's topology domain")
_KEPT = Reason(
    ReasonCode.ROOM_IS_RESERVED, "the node is kept for other pods that would be in its way"
)


class Candidates(Protocol):
    """The nodes that pass kube-scheduler's filters, and so suit a pod in all but their cards."""

    @property
    def names(self) -> Sequence[str]: ...

    def mask(self, table: Table) -> Bools: ...

    def surely_has(self, node: str) -> bool:
        """This check is quick, but it may miss a node that is a candidate."""


class Shortlist(NamedTuple):
    """The nodes that the pod fits. kube-scheduler's scores choose among them."""

    nodes: list[str]


Decision = Placement | Shortlist | Unschedulable | Reason
"""A bare `Reason` holds for every node."""


def decide(state: ClusterState, pod: Pod, needs: PodNeeds, candidates: Candidates) -> Decision:
    # A member that joins a running gang stays in the gang's topology domain.
    if (domain := state.domain_of(pod)) is not None:
        table = state.ledger.table
        candidates = FeasibleNodes(table, candidates.mask(table) & table.mask_of(domain))
        if not candidates.names:
            return _OUTSIDE_DOMAIN
    if not needs.request.asks:
        return _without_cards(state, pod, needs, candidates)
    effort = Effort()
    has_preferences = has_soft_preferences(pod.spec)
    with state.reservations.lifted(pod.metadata.uid, needs.workload) as reservation:
        # 1. The team's limits and the namespace's quotas cap what the pod may take.
        needs = adjusted(state, needs, reserved=reservation)

        # 2. A pod takes its reserved room. If that is merely free room, preferences come first.
        if reservation and not (has_preferences and reservation.purpose == Purpose.BINDING):
            is_candidate = reservation.allocation.node in candidates.names
            if is_candidate and (placement := in_reservation(state, needs, reservation)):
                return placement
            # The old pod's CPU or ports may be all that keeps its replacement off the node.
            if reservation.workload and state.reservations.awaits_anyone(reservation):
                return BEING_MOVED

        # 3. If an identical pod was refused and nothing has changed since, this pod is refused too.
        elif (cached := state.refusals.get(needs)) and cached.nodes == frozenset(candidates.names):
            return cached

        # 4. The pod gets the best cards by its policy, or waits with a reason for each node.
        table = state.ledger.table
        kept = state.node_filters.kept_from(pod, needs)
        nodes = cache(lambda: candidates.mask(table) & ~kept)
        for bounded in guarantee_first(state, needs):
            if best := _shortcut(state, bounded, candidates, kept, effort) or _soft_taints_last(
                state, bounded, pod.spec.tolerations, nodes(), effort
            ):
                break
        if best is None:
            if kept.any() and state.engine.place(needs, kept & candidates.mask(table), effort):
                refusal = Refusal(state.ledger, needs, candidates.names, _KEPT)
                return Unschedulable(shared(frozenset(candidates.names)), refusal)
            refused = state.refusals.refuse(needs, candidates.names)
            return refused._replace(is_cut_short=effort.is_spent)

        # 5. Only kube-scheduler can weigh soft preferences, so it is given every node that fits.
        if has_preferences:
            return Shortlist(state.engine.fitting_nodes(bounded, nodes(), effort) or [best.node])
        return best


def scores(state: ClusterState, needs: PodNeeds, nodes: Bools) -> dict[str, int]:
    """Scores a shortlist from 0 to 10. Costs can be far apart, so only their ranks are used."""
    for bounded in guarantee_first(state, adjusted(state, needs)):
        costs = state.engine.costs(bounded, nodes)
        if (fitting := np.isfinite(costs)).any():
            break
    if state.settings.take_cpu_pods and not needs.request.asks:
        costs[~state.ledger.table.has_cards] = -np.inf
    distinct, ranks = np.unique(costs[fitting], return_inverse=True)
    last = max(1, distinct.size - 1)
    points = _TOP_SCORE * (last - ranks) // last
    return dict(zip(state.ledger.table.names_of(fitting), points.tolist(), strict=True))


def decide_on(state: ClusterState, pod: Pod, needs: PodNeeds, node: str) -> Placement | Reason:
    """Chooses the cards on a node that has already been chosen."""
    if not needs.request.asks:
        return Placement(Grant.of({}), needs.on(node))
    with state.reservations.lifted(pod.metadata.uid, needs.workload) as reservation:
        needs = adjusted(state, needs, reserved=reservation)
        if reservation and reservation.allocation.node == node:
            placement = in_reservation(state, needs, reservation)
        else:
            placement = None
        placement = placement or best_placement(
            state, needs, None, state.ledger.table.mask_of([node])
        )
        return placement or next(iter(Refusal(state.ledger, needs, [node]).counts))


def best_placement(
    state: ClusterState,
    needs: PodNeeds,
    pod: Pod | None,
    nodes: Bools,
    effort: Effort | None = None,
) -> Placement | None:
    """A team's guaranteed cards come before the cards that it would borrow."""
    tolerations = pod.spec.tolerations if pod else ()
    for bounded in guarantee_first(state, needs):
        if placement := _soft_taints_last(state, bounded, tolerations, nodes, effort):
            return placement
    return None


def _soft_taints_last(
    state: ClusterState,
    needs: PodNeeds,
    tolerations: Sequence[Toleration],
    nodes: Bools,
    effort: Effort | None,
) -> Placement | None:
    """Nodes with a PreferNoSchedule taint come last.

    kube-scheduler would avoid them when it scores, but it scores nothing if only one node passes.
    """
    if state.nodes.soft_taints:
        is_tolerated = cache(partial(tolerates, tolerations))
        tainted = state.nodes.soft_taints.items()
        avoided = [node for node, taints in tainted if not all(map(is_tolerated, taints))]
        others = nodes & ~state.ledger.table.mask_of(avoided)
        if avoided and (placement := state.engine.place(needs, others, effort)):
            return placement
    return state.engine.place(needs, nodes, effort)


def adjusted(
    state: ClusterState,
    needs: PodNeeds,
    bound: Bound = "limit",
    *,
    reserved: Reservation | None = None,
) -> PodNeeds:
    """Adds the pod's caps, and sends the replacement of a greedy pod to the emptiest card.

    Beside a neighbour, that replacement would take the neighbour's share too, and be evicted again.
    """
    if needs.workload in state.greedy_workloads:
        needs = replace(needs, request=replace(needs.request, policy=_EMPTIEST))
    if not (reserved and reserved.terms.is_firm):
        return capped(state, needs, bound)
    # A preemptor and its victims both count against their team. That must not cost a teammate the
    # room that it already has, and the preemptor is checked again when its own turn comes.
    preemptors = (
        room.key
        for room in state.reservations.of(Purpose.PREEMPTION)
        if state.teams.are_together(room.allocation.namespace, needs.namespace)
    )
    return capped(state, needs, bound, without=preemptors)


def made_room_nodes(state: ClusterState) -> frozenset[str]:
    """Returns the nodes where a pod without cards could spoil an eviction or a gang's start."""
    rooms = (
        room for room in state.reservations if room.purpose in (Purpose.PREEMPTION, Purpose.GANG)
    )
    return frozenset(room.allocation.node for room in rooms)


def _without_cards(
    state: ClusterState, pod: Pod, needs: PodNeeds, candidates: Candidates
) -> Placement | Shortlist | Reason:
    """Under `takeCpuPods`, a pod goes to a node without cards, or where it strands the fewest."""
    table = state.ledger.table
    if made := made_room_nodes(state):
        with state.reservations.lifted(pod.metadata.uid):
            kept = table.mask_of(made) & state.node_filters.kept_from(pod, needs)
        if (kept & candidates.mask(table)).any():
            candidates = FeasibleNodes(table, candidates.mask(table) & ~kept)
            if not candidates.names:
                return _KEPT
    everywhere = Shortlist(list(candidates.names))
    if not is_cpu_pod(pod, state.settings) or has_soft_preferences(pod.spec):
        return everywhere
    avoided = {*table.names_of(table.has_cards), *state.nodes.soft_taints}
    if plain := [name for name in candidates.names if name not in avoided]:
        return Shortlist(plain)
    nodes = candidates.mask(table) & table.with_room_for(needs)
    return best_placement(state, needs, pod, nodes) or everywhere


def _shortcut(
    state: ClusterState, needs: PodNeeds, candidates: Candidates, kept: Bools, effort: Effort
) -> Placement | None:
    """The cluster's best node is usually a candidate, and then the others need not be decoded."""
    table = state.ledger.table
    best = state.engine.cheapest_node(needs, table.with_room_for(needs) & ~kept)
    if best is None or best in state.nodes.soft_taints or not candidates.surely_has(best):
        return None
    return state.engine.place(needs, table.mask_of([best]), effort)


def in_reservation(
    state: ClusterState, needs: PodNeeds, reservation: Reservation
) -> Placement | None:
    reserved = reservation.allocation
    needs = needs.on_cards(str(charge.card) for charge in reserved.charges)
    return state.engine.place(needs, state.ledger.table.mask_of([reserved.node]))
