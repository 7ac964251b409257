"""The nodes that an autoscaler would remove once they are empty."""

from gpudeck.kube.objects import Node
from gpudeck.snapshots.snapshot import Snapshot

_NEVER_REMOVED = {
    "cluster-autoscaler.kubernetes.io/scale-down-disabled": "true",
    "karpenter.sh/do-not-disrupt": "true",
}.items()


def removable_nodes(now: Snapshot) -> list[str]:
    """The dearest first, and then the least used. With no shapes, any node, by its cards' size."""
    ledger, shapes = now.state.ledger, now.settings.shapes
    table = ledger.table
    size_mib, free_mib = table.usable_mib.sum(axis=0), table.free_mib.sum(axis=0)

    def order(node: Node) -> tuple[int, int, str]:
        shape = now.settings.shape_of(node.metadata.labels)
        column = table.columns[node.metadata.name]
        price = shapes.index(shape) if shape else size_mib[column]
        return -price, size_mib[column] - free_mib[column], node.metadata.name

    nodes = (
        node
        for node in now.nodes
        if (not shapes or now.settings.shape_of(node.metadata.labels))
        and _NEVER_REMOVED.isdisjoint(node.metadata.annotations.items())
    )
    return [node.metadata.name for node in sorted(nodes, key=order)]
