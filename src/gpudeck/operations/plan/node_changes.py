"""What if the cluster had more nodes, or fewer."""

import itertools
import re
from collections.abc import Iterator, Sequence

from gpudeck.autoscaling.survey import measure, measured_shapes
from gpudeck.cluster.convert import is_daemon
from gpudeck.cluster.described import node_of, open_host
from gpudeck.kube.objects import Pod
from gpudeck.kube.selectors import is_outage
from gpudeck.model.clusters import MAX_NODES
from gpudeck.model.errors import InputError, quoted, suggestion
from gpudeck.model.simulated_nodes import SimulatedNode
from gpudeck.model.taints import NodeTaint
from gpudeck.snapshots.snapshot import Snapshot


def add_nodes(now: Snapshot, additions: Sequence[str]) -> None:
    """Each is COUNT:SHAPE-OR-NODE. They are named NAME-new-1 and so on."""
    hosts = now.state.ledger.hosts
    for written in additions:
        found = re.fullmatch(r"\s*([0-9]{1,9})\s*:\s*(\S+)\s*", written)
        if not (found and 0 < int(found[1]) <= MAX_NODES):
            raise InputError(
                f"{quoted(written)} is not COUNT:SHAPE-OR-NODE, with a count from 1 to "
                f"{MAX_NODES:,}; write one such as 4:t4"
            )
        machine = _machine(now, found[2])
        names = (f"{found[2]}-new-{number}" for number in itertools.count(1))
        for name in itertools.islice((each for each in names if each not in hosts), int(found[1])):
            node = machine.named(name)
            now.nodes.append(node_of(node))
            now.state.nodes.put_host(now.nodes[-1], open_host(node))
            # It has no agent, which is no reason to close it.
            now.state.ledger.put_host(open_host(node))


def remove_nodes(now: Snapshot, names: Sequence[str], warnings: list[str]) -> list[Pod]:
    """Returns the pods that a drain would evict, which still name their nodes."""
    state, evicted = now.state, list[Pod]()
    for name in dict.fromkeys(names):
        if name not in state.ledger.hosts:
            raise InputError(
                f"there is no node {quoted(name)}; {suggestion(name, state.ledger.hosts)}"
            )
        for uid, allocation in list(state.ledger.allocations_on(name).items()):
            if (pod := now.pod(uid)) is None:
                raise InputError(
                    f"{name} has pods that you may not read, so they cannot be planned"
                )
            if not (is_daemon(allocation) or pod.is_mirror or pod.is_leaving):
                evicted.append(pod)
            state.pods.delete(pod)
        state.nodes.delete(state.nodes.get(name))
    now.nodes[:] = [each for each in now.nodes if each.metadata.name not in names]
    warnings += _obstacles(now, evicted)
    return sorted(evicted, key=lambda pod: (-pod.spec.priority, pod.full_name))


def _obstacles(now: Snapshot, evicted: list[Pod]) -> Iterator[str]:
    budgets = now.state.disruption_budgets
    for pod in evicted:
        if pod.controller is None:
            yield f"{pod.full_name} has no controller, so nothing would create it again"
        if budgets.allowed.get(budgets.covering(pod.metadata), 1) <= 0:
            yield f"the disruption budget of {pod.full_name} does not let it go now"


def _machine(now: Snapshot, name: str) -> SimulatedNode:
    state, shapes = now.state, {each.name: each for each, _ in measured_shapes(now.state)}
    if name in shapes:
        return shapes[name].machine
    if name not in state.ledger.hosts:
        known = [*shapes, *state.ledger.hosts]
        raise InputError(f"{quoted(name)} is neither a shape nor a node; {suggestion(name, known)}")
    node, host = state.nodes.get(name), state.ledger.hosts[name]
    labels = {
        key: each for key, each in node.metadata.labels.items() if key != "kubernetes.io/hostname"
    }
    taints = (
        NodeTaint(each.key, each.effect, each.value)
        for each in node.spec.taints
        if not is_outage(each)
    )
    room = measure(state.ledger, host)
    return SimulatedNode(
        name, room.cards, room.cpu_milli, room.memory_mib, host.pods, labels, tuple(taints)
    )
