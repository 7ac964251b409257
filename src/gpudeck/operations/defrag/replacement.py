"""Predicts the pod that a controller would create in place of an evicted pod."""

from typing import Any

from msgspec.structs import replace

from gpudeck.kube.client import Client, decode
from gpudeck.kube.errors import ApiError
from gpudeck.kube.footprints import footprint_of, rules_of
from gpudeck.kube.objects import Metadata, Pod
from gpudeck.kube.paths import PODS, REPLICA_CONTROLLERS, path_to
from gpudeck.kube.selectors import has_labels
from gpudeck.model import quantities
from gpudeck.model.errors import InputError
from gpudeck.workloads.controllers import Controller
from gpudeck.workloads.templates import PodTemplate

_REVISION = "controller-revision-hash"
_STATEFUL_LABELS = _REVISION, "statefulset.kubernetes.io/pod-name", "apps.kubernetes.io/pod-index"


class NotRecreated(InputError):
    """The message says why the pod would not come back as it is."""


async def recreated(client: Client, pod: Pod) -> Pod:
    """Returns the replacement, with the old pod's name and UID. A dry run lets admission apply."""
    manifest = _manifest(await _controller_of(client, pod), pod)
    path = path_to(PODS, pod.metadata.namespace)
    try:
        new = decode(await client.call("POST", path, manifest, query={"dryRun": "All"}), Pod)
    except ApiError as error:
        if not (error.is_creation_forbidden or _fits_quota_once_gone(error)):
            raise NotRecreated(f"its replacement would be refused: {error}") from None
        if not _is_made_from(pod, PodTemplate(manifest)):
            raise NotRecreated("its template has changed, and no dry run is possible") from None
        return Pod(pod.metadata, replace(pod.spec, node_name=""))
    kept = replace(pod.metadata, labels=new.metadata.labels, annotations=new.metadata.annotations)
    return Pod(kept, new.spec)


async def _controller_of(client: Client, pod: Pod) -> Controller:
    assert pod.controller is not None
    kind = pod.controller.kind
    name = pod.controller.name
    path = path_to(REPLICA_CONTROLLERS[kind], pod.metadata.namespace, name)
    controller = await client.find(path, Controller)
    if controller is None or controller.metadata.deletion_timestamp:
        raise NotRecreated(f"its {kind} is gone")
    if controller.status.update_revision not in ("", pod.metadata.labels.get(_REVISION)):
        raise NotRecreated(f"its {kind} has an update to make")
    return controller


def _manifest(controller: Controller, pod: Pod) -> dict[str, Any]:
    metadata, spec = (controller.spec.template.get(key) or {} for key in ("metadata", "spec"))
    labels = {key: value for key, value in pod.metadata.labels.items() if key in _STATEFUL_LABELS}
    claims = [claim.metadata.name for claim in controller.spec.volume_claim_templates]
    volumes = [volume for volume in spec.get("volumes") or () if volume["name"] not in claims]
    volumes += (
        {"name": name, "persistentVolumeClaim": {"claimName": f"{name}-{pod.metadata.name}"}}
        for name in claims
    )
    return {
        "metadata": {
            "generateName": f"{controller.metadata.name}-",
            "labels": (metadata.get("labels") or {}) | labels,
            "annotations": metadata.get("annotations") or {},
        },
        "spec": spec | {"volumes": volumes},
    }


def _fits_quota_once_gone(error: ApiError) -> bool:
    """A full quota may refuse the dry run only because the old pod still counts against it."""
    usage = error.exceeded_quota
    return bool(usage) and all(
        quantities.parse(used) <= quantities.parse(hard) for used, hard in usage
    )


def _is_made_from(pod: Pod, source: PodTemplate) -> bool:
    """Compares only the fields that affect placement, and allows for what admission adds."""
    template = source.created(Metadata(pod.metadata.name, pod.metadata.namespace))
    written = template.spec
    running = pod.spec
    limits = {container.name: container.limits for container in pod.containers}
    return (
        has_labels(pod.metadata.labels, template.metadata.labels)
        and has_labels(pod.metadata.annotations, template.metadata.annotations)
        and has_labels(running.node_selector, written.node_selector)
        and written.affinity in (None, running.affinity)
        and set(rules_of(template).spreads) <= set(rules_of(pod).spreads)
        and set(rules_of(template).host_ports) <= set(rules_of(pod).host_ports)
        and set(footprint_of(template).claims) <= set(footprint_of(pod).claims)
        and len(template.containers) <= len(limits)
        and all(
            limits.get(container.name, {}).get(name, amount) == amount
            for container in template.containers
            for name, amount in container.limits.items()
        )
    )
