"""Required affinity between pods, which binds the pod that has it and also those that it names."""

from collections.abc import Iterator, Sequence

from gpudeck.kube.objects import Pod, PodTerm
from gpudeck.kube.selectors import selects


def anti_affinity_terms(pod: Pod) -> Sequence[PodTerm]:
    return pod.spec.affinity.pod_anti_affinity.required if pod.spec.affinity else ()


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
