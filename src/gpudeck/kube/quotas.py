"""ResourceQuotas, and which pods they count."""

from collections.abc import Mapping

from msgspec import field

from gpudeck.kube.objects import LabelSelector, Object, PodSpec, Quantity, Requirement, Slim
from gpudeck.kube.selectors import selects


class _Scope(Slim):
    scope_name: str
    operator: str
    values: tuple[str, ...] = ()


class _ScopeSelector(Slim):
    match_expressions: tuple[_Scope, ...] = ()


class _Spec(Slim):
    hard: dict[str, Quantity] = field(default_factory=dict)
    scopes: tuple[str, ...] = ()
    scope_selector: _ScopeSelector = field(default_factory=_ScopeSelector)


class _Status(Slim):
    used: dict[str, Quantity] = field(default_factory=dict)


class Quota(Object):
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)

    @property
    def is_scoped(self) -> bool:
        return bool(self.spec.scopes or self.spec.scope_selector.match_expressions)

    def counts(self, scopes: Mapping[str, str]) -> bool:
        """`scopes` are a pod's."""
        selected = self.spec.scope_selector.match_expressions
        requirements = (
            *(Requirement(name, "Exists") for name in self.spec.scopes),
            *(Requirement(each.scope_name, each.operator, each.values) for each in selected),
        )
        return selects(LabelSelector(match_expressions=requirements), scopes)


def scopes_of(spec: PodSpec) -> dict[str, str]:
    """As labels, since a quota selects scopes as a label selector would."""
    is_best_effort = not any(
        name in amounts
        for each in spec.init_containers + spec.containers
        for amounts in (each.resources.requests, each.resources.limits)
        for name in ("cpu", "memory")
    )
    scopes = {
        "BestEffort" if is_best_effort else "NotBestEffort": "",
        "NotTerminating" if spec.active_deadline_seconds is None else "Terminating": "",
    }
    if spec.priority_class_name:
        scopes["PriorityClass"] = spec.priority_class_name
    if spec.affinity and any(
        term.namespaces or term.namespace_selector is not None
        for term in spec.affinity.pod_affinity.required + spec.affinity.pod_anti_affinity.required
    ):
        scopes["CrossNamespacePodAffinity"] = ""
    return scopes
