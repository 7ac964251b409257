"""Builds the Node and the ledger's host for a machine from a cluster file or a node shape."""

from gpudeck.cluster.requests import amounts_of
from gpudeck.kube.objects import Metadata, Node, NodeSpec, NodeStatus, Taint
from gpudeck.model.cards import INVENTORY_ANNOTATION, Inventory, node_labels
from gpudeck.model.simulated_nodes import SimulatedNode
from gpudeck.placement.ledger import Host


def node_of(node: SimulatedNode) -> Node:
    """Returns the Node as it is after its agent has published its cards."""
    inventory = Inventory.of(node.cards)
    metadata = Metadata(
        node.name,
        labels={**node.all_labels, **node_labels(inventory.cards)},
        annotations={**node.annotations, INVENTORY_ANNOTATION: inventory.encode()},
    )
    spec = NodeSpec(node.unschedulable, tuple(Taint(**taint._asdict()) for taint in node.taints))
    return Node(metadata, spec, NodeStatus(allocatable={**node.allocatable}))


def open_host(node: SimulatedNode) -> Host:
    resources = tuple(sorted(amounts_of(node.resources).items()))
    return Host(
        node.name, node.cards, node.cpu_milli, node.memory_mib, node.pods, resources=resources
    )
