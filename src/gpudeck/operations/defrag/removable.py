"""The nodes that an autoscaler would remove once they are empty."""

from gpudeck.kube.objects import Node
from gpudeck.snapshots.snapshot import Snapshot

_NEVER_REMOVED = {
    "cluster-autoscaler.kubernetes.io/scale-down-disabled": "true",
    "karpenter.sh/do-not-disrupt": "true",
}.items()


def removable_nodes(snapshot: Snapshot) -> list[str]:
    """Orders the nodes by cost and then by least use. With no shapes, card memory is the cost."""
    ledger = snapshot.state.ledger
    shapes = snapshot.settings.shapes
    table = ledger.table
    size_mib = table.usable_mib.sum(axis=0)
    free_mib = table.free_mib.sum(axis=0)

    def order(node: Node) -> tuple[int, int, str]:
        shape = snapshot.settings.shape_of(node.metadata.labels)
        column = table.columns[node.metadata.name]
        cost = shapes.index(shape) if shape else size_mib[column]
        return -cost, size_mib[column] - free_mib[column], node.metadata.name

    nodes = (
        node
        for node in snapshot.nodes
        if (not shapes or snapshot.settings.shape_of(node.metadata.labels))
        and _NEVER_REMOVED.isdisjoint(node.metadata.annotations.items())
    )
    return [node.metadata.name for node in sorted(nodes, key=order)]
