"""Sends a pod to the right profile of gpudeck's kube-scheduler."""

from gpudeck.admission.changes import Changes, Json
from gpudeck.admission.ownership import disown_changed_fields
from gpudeck.admission.shape import checked_pod
from gpudeck.dialects import native
from gpudeck.dialects.advice import is_foreign
from gpudeck.dialects.gangs import read_membership
from gpudeck.dialects.parse import accepted_resources, names_our_resources
from gpudeck.kube.objects import Pod, PodSpec
from gpudeck.kube.selectors import has_soft_preferences, unchecked
from gpudeck.model.errors import InputError
from gpudeck.model.requests import Request
from gpudeck.model.settings import Settings

_DEFAULT_SCHEDULER = ("", "default-scheduler")
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def route(spec: PodSpec, settings: Settings, changes: Changes, *, is_sampled: bool) -> None:
    name = settings.profiles.sampled if is_sampled else settings.profiles.every_node
    if spec.scheduler_name != name:
        changes.set("/spec/schedulerName", name)
        if spec.scheduler_name not in (*_DEFAULT_SCHEDULER, *settings.profiles):
            changes.warnings.append(f"schedulerName {spec.scheduler_name} was replaced by {name}")


def may_be_sampled(pod: Pod, request: Request, settings: Settings) -> bool:
    """Only if gpudeck can tell by itself which of the other nodes would suit the pod."""
    spec = pod.spec
    if not settings.sample_nodes or spec.scheduler_name == settings.profiles.every_node:
        return False
    named = {name for each in pod.containers for name in (*each.limits, *each.resources.requests)}
    return (
        request.policy == "pack"
        and named <= {"cpu", "memory", native.SLOT, *accepted_resources(settings)}
        and not (unchecked(spec) or has_soft_preferences(spec))
    )


def route_cpu_pod(written: Json, settings: Settings) -> Changes:
    changes = Changes()
    if is_taken_as_cpu_pod(checked_pod(written), settings):
        changes.set("/spec/schedulerName", settings.profiles.cpu_pods)
        disown_changed_fields(written, changes)
    return changes


def is_taken_as_cpu_pod(pod: Pod, settings: Settings) -> bool:
    spec, owner = pod.spec, pod.controller
    return (
        settings.take_cpu_pods
        and spec.scheduler_name in _DEFAULT_SCHEDULER
        and not (spec.node_name or (owner and owner.kind == "DaemonSet"))
        and not _is_in_a_gang(pod)
        # These may be for another system's GPUs.
        and not spec.resource_claims
        and not any(is_foreign(name, settings) for each in pod.containers for name in each.limits)
        and not names_our_resources(pod.containers, settings)
    )


def _is_in_a_gang(pod: Pod) -> bool:
    own = pod.metadata
    try:
        return bool(read_membership(own.namespace, own.annotations, own.labels, pod.controller))
    except InputError:
        return True


def turn_node_name_into_affinity(spec: Json, changes: Changes) -> None:
    """A pod with a node name would skip the scheduler, and so the ledger."""
    changes.set("/spec/affinity", pinned_affinity(spec))
    changes.remove("/spec/nodeName")
    changes.warnings.append(
        f"nodeName became an affinity for {spec['nodeName']}, so that gpudeck can choose the cards"
    )


def pinned_affinity(spec: Json) -> Json:
    """The pod's affinity, narrowed to the node that it names."""
    pin = {"key": "metadata.name", "operator": "In", "values": [spec["nodeName"]]}
    affinity = spec.get("affinity", {})
    node_affinity = affinity.get("nodeAffinity", {})
    # Terms are alternatives, so each of them needs the pin.
    terms = [
        {
            **term,
            "matchFields": [*(each for each in term.get("matchFields", []) if each != pin), pin],
        }
        for term in node_affinity.get(_REQUIRED, {}).get("nodeSelectorTerms") or [{}]
    ]
    node_affinity = {**node_affinity, _REQUIRED: {"nodeSelectorTerms": terms}}
    return {**affinity, "nodeAffinity": node_affinity}
