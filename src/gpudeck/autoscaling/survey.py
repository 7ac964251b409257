"""The nodes of each shape that the cluster has now."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime

import msgspec

from gpudeck.autoscaling.placeholders import TENANT_LABEL
from gpudeck.autoscaling.shape_status import Measurement
from gpudeck.cluster.convert import is_daemon, is_probe
from gpudeck.cluster.state import ClusterState
from gpudeck.kube.objects import Node, Pod, PodSpec, Toleration
from gpudeck.kube.selectors import CORDON, REMOVAL_TAINTS, barring_taints
from gpudeck.model.cards import Card
from gpudeck.model.shapes import NodeShape
from gpudeck.placement.ledger import Host, Ledger


@dataclass(frozen=True)
class EmptyNode:
    """It has no tenant, so an autoscaler sees room on it for a placeholder, now or soon."""

    node: Node
    shape: NodeShape
    problem: str
    """Why it takes no GPU pods. Empty if it does."""
    is_new: bool
    """Whether it may be the answer to a placeholder, and still has time to become usable."""

    @property
    def name(self) -> str:
        return self.node.metadata.name


@dataclass
class ShapeNodes:
    count: int = 0
    empty: list[EmptyNode] = field(default_factory=list)
    occupied: list[Node] = field(default_factory=list)
    unlabelled: list[tuple[Node, Pod | None]] = field(default_factory=list)
    """Those of `occupied` that look empty to an autoscaler, each with a pod to label."""
    largest: Host | None = None
    """It is the one to measure, so that a node with a missing card does not stand for all."""


def survey(
    state: ClusterState, found: Mapping[str, ShapeNodes], new_since: Mapping[str, datetime]
) -> Iterator[None]:
    """Fills `found`. Both mappings are by shape. It yields where a caller may pause."""
    for node in list(state.nodes):
        if shape := state.settings.shape_of(node.metadata.labels):
            _add(state, node, shape, found[shape.name], new_since[shape.name])
            yield


def measured_shapes(state: ClusterState) -> list[tuple[NodeShape, int]]:
    """For the commands: each shape as its nodes show it, and how many more it may have."""
    shapes = state.settings.shapes
    found = {each.name: ShapeNodes() for each in shapes}
    list(survey(state, found, dict.fromkeys(found, state.clock.now())))
    return [
        (
            measure(state.ledger, nodes.largest).applied_to(shape) if nodes.largest else shape,
            shape.max_nodes - nodes.count,
        )
        for shape, nodes in zip(shapes, found.values(), strict=True)
    ]


def measure(ledger: Ledger, host: Host) -> Measurement:
    daemons = list(filter(is_daemon, ledger.allocations_on(host.name).values()))
    return Measurement(
        tuple(map(_as_new, host.cards)),
        max(0, host.cpu_milli - sum(each.cpu_milli for each in daemons)),
        max(0, host.memory_mib - sum(each.memory_mib for each in daemons)),
    )


def _add(
    state: ClusterState, node: Node, shape: NodeShape, found: ShapeNodes, new_since: datetime
) -> None:
    host = state.ledger.hosts[node.metadata.name]
    found.count += 1
    if host.cards and (found.largest is None or _size(host) > _size(found.largest)):
        found.largest = host
    pods = {
        key: each
        for key, each in state.ledger.allocations_on(host.name).items()
        if isinstance(key, str)
    }
    holders = (state.pods.occupants.get(uid) for uid, each in pods.items() if each.charges)
    if tenants := [pod for pod in holders if not (pod and is_probe(pod))]:
        found.occupied.append(node)
        staying = [pod for pod in tenants if pod and not pod.is_leaving]
        if not any(pod and TENANT_LABEL in pod.metadata.labels for pod in staying or tenants):
            found.unlabelled.append((node, next(filter(None, staying or tenants), None)))
        return
    tolerating = PodSpec(
        tolerations=tuple(Toleration(each.key, "Exists") for each in shape.machine.taints)
    )
    taints = [each.key for each in barring_taints(tolerating, node)]
    if not {CORDON.key, *REMOVAL_TAINTS}.isdisjoint(taints):
        return
    is_new = node.metadata.created >= new_since
    if problem := _problem(host, taints):
        # An autoscaler takes a taint for a passing one only while the node starts.
        if is_new or not taints:
            found.empty.append(EmptyNode(node, shape, problem, is_new))
    else:
        # Other pods may have taken its CPU, which is no fault of the shape's.
        is_shared = any(each.cpu_milli and not is_daemon(each) for each in pods.values())
        found.empty.append(EmptyNode(node, shape, "", is_new and not is_shared))


def _problem(host: Host, taints: list[str]) -> str:
    if taints:
        return f"it has the taint {taints[0]}"
    if host.closed:
        return host.closed.message
    return "" if host.cards else "gpudeck's agent has published no cards"


def _size(host: Host) -> tuple[int, int, int]:
    return sum(card.usable_mib for card in host.cards), host.cpu_milli, host.memory_mib


def _as_new(card: Card) -> Card:
    return msgspec.structs.replace(
        card, uuid="", foreign_mib=0, fault="", fault_code=None, xid=None
    )
