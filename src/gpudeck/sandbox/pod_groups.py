"""Bare definitions of the PodGroups, so that other systems' gangs can be tried in a sandbox."""

from gpudeck.cluster.gangs import POD_GROUP_PATHS
from gpudeck.kube.apply import Json, apply
from gpudeck.kube.client import Client
from gpudeck.model.gangs import PodGroupSystem

_OPEN = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
_VOLCANO_PHASES = ["Pending", "Running", "Unknown", "Inqueue", "Completed"]


async def install_pod_groups(client: Client) -> None:
    for system in POD_GROUP_PATHS:
        await apply(client, definition(system))


def definition(system: PodGroupSystem) -> Json:
    """It checks the fields that gpudeck uses as the real one does, and keeps the rest."""
    _, _, group, version, plural = POD_GROUP_PATHS[system].split("/")
    spec: Json = {"minMember": _count(least=0 if system == "volcano" else 1)}
    served: Json = {"name": version, "served": True, "storage": True}
    status: Json = {"phase": {"type": "string"}}
    if system == "volcano":
        spec["minTaskMember"] = {"type": "object", "additionalProperties": _count(least=None)}
        status["phase"]["enum"] = _VOLCANO_PHASES
    else:
        served["subresources"] = {"status": {}}
    parts = {"spec": _OPEN | {"properties": spec}, "status": _OPEN | {"properties": status}}
    served["schema"] = {"openAPIV3Schema": {"type": "object", "properties": parts}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": "PodGroup", "plural": plural},
            "versions": [served],
        },
    }


def _count(*, least: int | None) -> Json:
    return {"type": "integer", "format": "int32"} | ({} if least is None else {"minimum": least})
