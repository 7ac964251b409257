"""Required affinity between pods, which binds the pod that has it and also those that it names."""

from collections.abc import Iterable, Iterator, Sequence

from gpudeck.kube.objects import Node, Pod, PodTerm
from gpudeck.kube.selectors import selects


def attractions(pod: Pod) -> Sequence[PodTerm]:
    return pod.spec.affinity.pod_affinity.required if pod.spec.affinity else ()


def repulsions(pod: Pod) -> Sequence[PodTerm]:
    return pod.spec.affinity.pod_anti_affinity.required if pod.spec.affinity else ()


def may_name(owner: Pod, term: PodTerm, other: Pod) -> bool:
    """Namespaces' labels are not at hand, so a selector of namespaces is taken to match all."""
    namespaces = term.namespaces or (owner.metadata.namespace,)
    is_in_scope = term.namespace_selector is not None or other.metadata.namespace in namespaces
    return is_in_scope and selects(term.label_selector, other.metadata.labels)


class Neighbours:
    def __init__(self, nodes: Iterable[Node], pods: Iterable[Pod]) -> None:
        self._labels = {node.metadata.name: node.metadata.labels for node in nodes}
        self._placed: list[tuple[Pod, str]] = []
        self._repelling: list[tuple[Pod, str]] = []
        self._minding: list[tuple[Pod, PodTerm]] = []
        for pod in pods:
            self._minding += ((pod, term) for term in attractions(pod))
            if pod.spec.node_name:
                self.add(pod, pod.spec.node_name)
            else:
                self._minding += ((pod, term) for term in repulsions(pod))

    def add(self, pod: Pod, node: str) -> None:
        self._placed.append((pod, node))
        if repulsions(pod):
            self._repelling.append((pod, node))

    def forbidden_nodes(self, pod: Pod) -> set[str]:
        """By its own anti-affinity, and by that of the pods that are there."""
        domains = {
            (key, value)
            for key, node in self._conflicts(pod)
            if (value := self._labels.get(node, {}).get(key)) is not None
        }
        return {
            name
            for name, labels in (self._labels.items() if domains else ())
            if not domains.isdisjoint(labels.items())
        }

    def is_minded(self, pod: Pod) -> bool:
        """Whether another pod has to be near it, or waits and has to be away from it."""
        return any(may_name(owner, term, pod) for owner, term in self._minding)

    def _conflicts(self, pod: Pod) -> Iterator[tuple[str, str]]:
        """The topology key and the node of each."""
        for other, node in self._placed if repulsions(pod) else self._repelling:
            if other.metadata.uid != pod.metadata.uid:
                for owner, named in ((pod, other), (other, pod)):
                    for term in repulsions(owner):
                        if may_name(owner, term, named):
                            yield term.topology_key, node
