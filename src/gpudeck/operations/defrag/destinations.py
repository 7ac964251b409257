"""Finds the nodes that are certain to take a pod, which defrag must know before it evicts."""

from collections import Counter
from collections.abc import Mapping, Set
from functools import cached_property

from msgspec.structs import replace

from gpudeck.dialects.rivals import gpu_resources
from gpudeck.fairshare.accounts import capped
from gpudeck.kube.affinity import Neighbours, affinity_terms, repels_other_namespaces
from gpudeck.kube.fit_errors import fit_error_of
from gpudeck.kube.objects import Pod, Quantity
from gpudeck.kube.selectors import has_required_spread, unchecked
from gpudeck.model import quantities
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.reasons import Refusal
from gpudeck.placement.table import Bools
from gpudeck.snapshots.snapshot import Snapshot


class Suitability:
    def __init__(self, snapshot: Snapshot) -> None:
        self._filters = snapshot.state.node_filters
        self._snapshot = snapshot
        self._in_the_ledger = {"cpu", "memory", *gpu_resources(snapshot.settings)}
        self._ledger = snapshot.state.ledger
        self.neighbours = Neighbours(snapshot.nodes, snapshot.pods)
        self._included: set[str] = set()

    def nodes_for(self, pod: Pod) -> Bools:
        """Returns the nodes that suit the pod, CPU, memory and cards aside, once it is unbound."""
        namespace = pod.metadata.namespace
        if namespace not in self._included and (more := self._snapshot.more_neighbours_of(pod)):
            self._included.add(namespace)
            self.neighbours.include(more)
        # These rules depend on every pod of a node, and a digest says too little about the pods.
        if self._snapshot.has_digest and (
            repels_other_namespaces(pod) or _other_needs(pod, self._in_the_ledger)
        ):
            barred = self._ledger.hosts.keys() - {pod.spec.node_name}
        else:
            barred = self.neighbours.forbidden_nodes(pod) | self._short_of_others(pod)
        unbound = Pod(pod.metadata, replace(pod.spec, node_name=""))
        return self._filters.eligible(unbound) & ~self._ledger.table.mask_of(barred)

    def destinations(self, pod: Pod, source: str) -> Bools:
        """Returns the nodes that the pod may move to, or none if it cannot return to `source`."""
        nodes = self.nodes_for(pod)
        home = self._ledger.table.mask_of([source])
        # Affinity and spread held when the pod was placed, but nothing shows that they still hold.
        if affinity_terms(pod) or has_required_spread(pod.spec) or not (nodes & home).any():
            return nodes & False
        # For the rules that are not checked here, only the pod's own node is known to suit it.
        return home if unchecked(pod.spec) or self.neighbours.is_named_by_others(pod) else nodes

    def waits_only_for_cards(self, pod: Pod, needs: PodNeeds, nodes: Bools) -> bool:
        """Whether kube-scheduler last reported only gpudeck's own reasons for all these nodes."""
        names = self._ledger.table.names_of(nodes & self._ledger.table.with_room_for(needs))
        reasons = Refusal(self._ledger, capped(self._snapshot.state, needs), names).counts
        ours = {reason.message for reason in reasons}
        reported = fit_error_of(pod).nodes_by_reason
        return sum(reported.get(message, 0) for message in ours) >= len(names)

    def _short_of_others(self, pod: Pod) -> set[str]:
        if not (wanted := _other_needs(pod, self._in_the_ledger)):
            return set()
        return {
            name
            for name, free in self._free_of_others.items()
            if name != pod.spec.node_name and not wanted <= +free
        }

    @cached_property
    def _free_of_others(self) -> dict[str, Counter[str]]:
        free = {
            node.metadata.name: _amounts(node.status.allocatable) for node in self._snapshot.nodes
        }
        for pod in self._snapshot.pods:
            if pod.spec.node_name in free:
                free[pod.spec.node_name].subtract(_other_needs(pod, self._in_the_ledger))
        return free


def _other_needs(pod: Pod, in_the_ledger: Set[str]) -> Counter[str]:
    """Returns the pod's need of resources such as huge pages, as if all containers ran at once."""
    needs = Counter[str]()
    for container in pod.containers:
        asked = container.limits | container.resources.requests
        needs.update(_amounts({name: asked[name] for name in asked.keys() - in_the_ledger}))
    return +needs


def _amounts(written: Mapping[str, Quantity]) -> Counter[str]:
    return Counter({name: int(quantities.parse(amount)) for name, amount in written.items()})
