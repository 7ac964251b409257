"""Reads the rules by which a pod depends on other pods: ports, affinity and topology spread."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from gpudeck.kube.objects import LabelSelector, Pod, PodTerm, SpreadConstraint
from gpudeck.model.footprints import (
    EVERY_ADDRESS,
    AffinityTerm,
    Footprint,
    HostPort,
    Requirement,
    Selector,
    matches,
)

# Every waiting pod is weighed against these rules, so an enormous set is left to kube-scheduler.
_MOST_PARTS = 512


class Spread(NamedTuple):
    """A topology spread constraint that kube-scheduler enforces."""

    selector: Selector | None
    topology_key: str
    max_skew: int
    min_domains: int
    honours_node_affinity: bool
    honours_taints: bool


class PodRules(NamedTuple):
    host_ports: tuple[HostPort, ...] = ()
    affinity: tuple[AffinityTerm, ...] = ()
    anti_affinity: tuple[AffinityTerm, ...] = ()
    spreads: tuple[Spread, ...] = ()
    is_partial: bool = False
    """If this is set, kube-scheduler may refuse nodes that these rules allow."""

    @property
    def needs_other_pods(self) -> bool:
        """Whether the arrival of another pod can make a node suit this pod."""
        return bool(self.affinity or self.spreads)


NO_RULES = PodRules()


def rules_of(pod: Pod) -> PodRules:
    spec = pod.spec
    ports = tuple(_host_ports(pod))
    if not (ports or spec.affinity or spec.topology_spread_constraints):
        return NO_RULES
    rules = PodRules(
        ports,
        _terms(pod, spec.affinity.pod_affinity.required if spec.affinity else ()),
        _terms(pod, spec.affinity.pod_anti_affinity.required if spec.affinity else ()),
        tuple(
            _spread(pod, constraint)
            for constraint in spec.topology_spread_constraints
            if constraint.when_unsatisfiable != "ScheduleAnyway"
        ),
    )
    return _shared_rules(rules)


def footprint_of(pod: Pod) -> Footprint:
    rules = rules_of(pod)
    return _shared_footprint(
        pod.metadata.namespace,
        tuple(pod.metadata.labels.items()),
        rules,
        tuple(dict.fromkeys(filter(None, (volume.claim_of(pod) for volume in pod.spec.volumes)))),
        is_leaving=pod.is_leaving,
    )


def selector_of(written: LabelSelector | None) -> Selector | None:
    if written is None:
        return None
    return (*_equal_to(sorted(written.match_labels.items())), *written.match_expressions)


@lru_cache(maxsize=4096)
def _shared_footprint(
    namespace: str,
    labels: tuple[tuple[str, str], ...],
    rules: PodRules,
    claims: tuple[str, ...],
    *,
    is_leaving: bool,
) -> Footprint:
    """The ledger keeps a footprint for every pod, so replicas share one object to save memory."""
    return Footprint(
        sys.intern(namespace),
        {sys.intern(key): sys.intern(value) for key, value in labels},
        rules.host_ports,
        rules.anti_affinity,
        claims[:_MOST_PARTS],
        is_leaving,
        rules.affinity,
    )


@lru_cache(maxsize=1024)
def _shared_rules(rules: PodRules) -> PodRules:
    terms = (*rules.affinity, *rules.anti_affinity)
    selectors = [
        *(spread.selector for spread in rules.spreads),
        *(selector for term in terms for selector in (term.selector, term.namespace_selector)),
    ]
    requirements = (requirement for selector in selectors for requirement in selector or ())
    parts = (
        len(rules.host_ports)
        + len(selectors)
        + sum(len(term.namespaces) for term in terms)
        + sum(1 + len(requirement.values) for requirement in requirements)
    )
    if parts > _MOST_PARTS:
        return PodRules(is_partial=True)
    if any(map(_has_unclear_scope, rules.affinity)):
        return rules._replace(affinity=(), is_partial=True)
    return rules._replace(is_partial=any(map(_has_unclear_scope, rules.anti_affinity)))


def _has_unclear_scope(term: AffinityTerm) -> bool:
    """Kubernetes 1.34 takes a selector that a namespace with no labels meets to cover them all."""
    return bool(term.namespace_selector and matches(term.namespace_selector, {}))


def _host_ports(pod: Pod) -> Iterator[HostPort]:
    for container in pod.containers:
        for port in container.ports if container.role != "init" else ():
            if port.host_port:
                address = port.host_ip or EVERY_ADDRESS
                yield HostPort(port.protocol, port.host_port, address, container.role == "sidecar")


def _terms(pod: Pod, written: Sequence[PodTerm]) -> tuple[AffinityTerm, ...]:
    """The API server has already merged `matchLabelKeys` into these selectors."""
    return tuple(
        AffinityTerm(
            selector_of(term.label_selector),
            term.topology_key,
            frozenset(term.namespaces if term.crosses_namespaces else [pod.metadata.namespace]),
            selector_of(term.namespace_selector),
        )
        for term in written
    )


def _spread(pod: Pod, written: SpreadConstraint) -> Spread:
    labels = pod.metadata.labels
    if (selector := selector_of(written.label_selector)) is not None:
        selector += _equal_to(
            (key, labels[key]) for key in written.match_label_keys if key in labels
        )
    return Spread(
        selector,
        written.topology_key,
        written.max_skew,
        written.min_domains or 1,
        honours_node_affinity=written.node_affinity_policy != "Ignore",
        honours_taints=written.node_taints_policy == "Honor",
    )


def _equal_to(labels: Iterable[tuple[str, str]]) -> Selector:
    return tuple(Requirement(key, "In", (value,)) for key, value in labels)
