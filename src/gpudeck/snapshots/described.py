"""The snapshot of a cluster that a cluster file describes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gpudeck.cluster.described import node_of
from gpudeck.cluster.state import ClusterState
from gpudeck.model.clusters import Cluster
from gpudeck.model.reasons import ReasonCode
from gpudeck.model.simulated_nodes import SimulatedNode
from gpudeck.snapshots.file_objects import read_objects
from gpudeck.snapshots.listing import by_name
from gpudeck.snapshots.snapshot import Snapshot


@dataclass(kw_only=True)
class _FileSnapshot(Snapshot):
    described: Mapping[str, SimulatedNode]

    def _with_nodes(self) -> ClusterState:
        """Only the file says which nodes are closed, since it has no agents and no plugins."""
        state = super()._with_nodes()
        for node in list(state.nodes):
            host = state.ledger.hosts[node.metadata.name]
            is_outside = host.closed and host.closed.code == ReasonCode.NODE_NOT_SELECTED
            described = self.described[host.name]
            closed = described.closed or (host.closed if is_outside else None)
            state.nodes.put_host(node, replace(host, closed=closed, excesses=described.excesses))
        return state


def of_cluster_file(cluster: Cluster) -> Snapshot:
    found = read_objects(cluster.objects)
    return _FileSnapshot(
        cluster.settings,
        by_name(map(node_of, cluster.nodes)),
        by_name(each for each in found.pods if not each.is_finished),
        disruption_budgets=found.disruption_budgets,
        teams=found.teams,
        namespaces=found.namespaces,
        quotas=found.quotas,
        pod_groups={each: [] for each in cluster.pod_group_systems} | found.pod_groups,
        succeeded=[each for each in found.pods if each.status.phase == "Succeeded"],
        kept=cluster.kept_room,
        claim_objects=found.claim_objects,
        described={node.name: node for node in cluster.nodes},
    )
