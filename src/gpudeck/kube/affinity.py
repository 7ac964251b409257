"""Required affinity between pods, which binds the pod that has it and also those that it names."""

from collections.abc import Iterable, Iterator, Sequence

from gpudeck.kube.objects import Node, Pod, PodTerm
from gpudeck.kube.selectors import selects


def affinity_terms(pod: Pod) -> Sequence[PodTerm]:
    return pod.spec.affinity.pod_affinity.required if pod.spec.affinity else ()


def anti_affinity_terms(pod: Pod) -> Sequence[PodTerm]:
    return pod.spec.affinity.pod_anti_affinity.required if pod.spec.affinity else ()


def repels_other_namespaces(pod: Pod) -> bool:
    return any(term.crosses_namespaces for term in anti_affinity_terms(pod))


def may_name(owner: Pod, term: PodTerm, other: Pod) -> bool:
    """Namespaces' labels are not at hand, so a selector of namespaces is taken to match all."""
    namespaces = term.namespaces or (owner.metadata.namespace,)
    is_in_scope = term.namespace_selector is not None or other.metadata.namespace in namespaces
    return is_in_scope and selects(term.label_selector, other.metadata.labels)


def repelling_keys(one: Pod, other: Pod) -> Iterator[str]:
    """The topology keys of which the two may not share a value."""
    for owner, named in ((one, other), (other, one)):
        for term in anti_affinity_terms(owner):
            if may_name(owner, term, named):
                yield term.topology_key


def shares_host_port(one: Pod, other: Pod) -> bool:
    return not _host_ports(one).isdisjoint(_host_ports(other))


def keeps_apart(pod: Pod) -> bool:
    """Whether it has anything that could keep another pod off its node."""
    return bool(anti_affinity_terms(pod) or _host_ports(pod))


def _host_ports(pod: Pod) -> set[tuple[str, int]]:
    ports = (port for container in pod.containers for port in container.ports)
    return {(each.protocol, each.host_port) for each in ports if each.host_port}


class Neighbours:
    def __init__(self, nodes: Iterable[Node], pods: Iterable[Pod]) -> None:
        self._labels = {node.metadata.name: node.metadata.labels for node in nodes}
        self._placed: list[tuple[Pod, str]] = []
        self._with_anti_affinity: list[tuple[Pod, str]] = []
        self._terms_of_others: list[tuple[Pod, PodTerm]] = []
        self.include(pods)

    def include(self, pods: Iterable[Pod]) -> None:
        for pod in pods:
            self._terms_of_others += ((pod, term) for term in affinity_terms(pod))
            if pod.spec.node_name:
                self.add(pod, pod.spec.node_name)
            else:
                self._terms_of_others += ((pod, term) for term in anti_affinity_terms(pod))

    def add(self, pod: Pod, node: str) -> None:
        self._placed.append((pod, node))
        if anti_affinity_terms(pod):
            self._with_anti_affinity.append((pod, node))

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

    def is_named_by_others(self, pod: Pod) -> bool:
        """Whether another pod has to be near it, or waits and has to be away from it."""
        return any(may_name(owner, term, pod) for owner, term in self._terms_of_others)

    def _conflicts(self, pod: Pod) -> Iterator[tuple[str, str]]:
        """The topology key and the node of each."""
        for other, node in self._placed if anti_affinity_terms(pod) else self._with_anti_affinity:
            if other.metadata.uid != pod.metadata.uid:
                yield from ((key, node) for key in repelling_keys(pod, other))
