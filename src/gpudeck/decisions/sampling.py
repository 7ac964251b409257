"""Where a pod goes when kube-scheduler has examined only some of the nodes."""

import numpy as np

from gpudeck.cluster.node_filters import FeasibleNodes
from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.placing import Decision, Shortlist, decide, decide_on
from gpudeck.fairshare.accounts import capped, guarantee_first
from gpudeck.kube.objects import Pod
from gpudeck.placement.engine import Placement
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.table import Bools

# kube-scheduler looks until it has found this many nodes, so a shorter list is complete.
SAMPLE_NODES = 100
# The unit is cards. The tolerance is above the policy's differences between nodes, and below the
# cost of a scarce card, a slice, unlinked cards or a model that the pod likes less.
_TOLERANCE = 1.0


def decide_from_sample(
    state: ClusterState,
    pod: Pod,
    needs: PodNeeds,
    sample: Bools,
    suited: Bools,
    *,
    is_nominated: bool = False,
) -> Decision:
    """Chooses within the sample if that is nearly as good, or if it is the one nominated node.

    Otherwise the choice is among all `suited` nodes, so that a refusal holds for the whole cluster.
    """
    table = state.ledger.table
    suited = suited | sample
    if sample.any() and not state.reservations.find(pod.metadata.uid, needs.workload):
        for bounded in guarantee_first(state, capped(state, needs)):
            if np.isfinite(costs := state.engine.estimates(bounded, suited)).any():
                break
        best = int(np.where(sample, costs, np.inf).argmin())
        is_good = (
            costs[best] <= costs.min() + _TOLERANCE
            and table.names[best] not in state.nodes.soft_taints
        )
        if sample[best] and costs[best] < np.inf and (is_good or is_nominated):
            near = _on_one_node(state, pod, needs, table.mask_of([table.names[best]]))
            if isinstance(near, Placement):
                return near
    return _on_one_node(state, pod, needs, suited)


def _on_one_node(state: ClusterState, pod: Pod, needs: PodNeeds, nodes: Bools) -> Decision:
    """Only one node can be nominated. A sampled pod can have gained preferences while gated."""
    decision = decide(state, pod, needs, FeasibleNodes(state.ledger.table, nodes))
    if isinstance(decision, Shortlist):
        return decide_on(state, pod, needs, decision.nodes[0])
    return decision
