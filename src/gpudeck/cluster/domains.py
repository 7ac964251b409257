"""Topology domains: the nodes that have one value of a label, such as a rack or a zone."""

from collections import defaultdict
from collections.abc import Iterable

from gpudeck.cluster.state import ClusterState
from gpudeck.kube.objects import Pod


def domains(state: ClusterState, key: str, near: Iterable[str] = ()) -> list[frozenset[str]]:
    """Those that a gang may use, given the nodes that it has. With no key, the whole cluster."""
    if not key:
        return [frozenset(state.ledger.hosts)]
    by_value = defaultdict(set)
    for node in state.nodes:
        if (value := node.metadata.labels.get(key)) is not None:
            by_value[value].add(node.metadata.name)
    taken = {state.nodes.label(node, key) for node in near} & by_value.keys()
    return [frozenset(nodes) for value, nodes in by_value.items() if not taken or value in taken]


def domain_of(state: ClusterState, pod: Pod) -> frozenset[str] | None:
    """Where a member that is placed by itself has to go. None if anywhere."""
    if (gang := state.gangs.named_by(pod)) is None or not gang.topology:
        return None
    near = {each.node for each in gang.bound.values()}
    return frozenset().union(*domains(state, gang.topology, near))
