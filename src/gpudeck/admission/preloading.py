"""Brings the limiter into a pod, with nothing that `restricted` Pod Security forbids.

An init container copies it to a volume. Each container that has a share mounts that, its own limits
from its grant, and an /etc/ld.so.preload. A pod keeps its own copy, so an upgrade cannot touch it.
"""

from collections.abc import Set

import msgspec

from gpudeck.admission.changes import Changes, Json
from gpudeck.delivery.enforcement import FOLLOWS_RESIZE, INSTALLER
from gpudeck.delivery.variables import MEMORY_MIB, field_path
from gpudeck.dialects.runtime import NO_DEVICES, VISIBLE_DEVICES
from gpudeck.limiter.files import CARDS_FILE, MEMORY_FILE, MOUNTED_AT, PRELOAD_FILE

_VOLUME = "gpudeck-limiter"
_PRELOAD_PATH = f"/etc/{PRELOAD_FILE}"
_NOBODY = 65532


def preload(spec: Json, containers: Set[str], image: str, changes: Changes) -> None:
    """For just these containers, whatever an earlier pass did.

    It comes last, since it moves the init containers.
    """
    limited: list[Json] = []
    for group in ("initContainers", "containers"):
        for position, container in enumerate(spec.get(group, [])):
            if container["name"] == INSTALLER:
                continue
            present = container.get("volumeMounts", [])
            mounts = [each for each in present if not _is_ours(each)]
            if container["name"] in containers and _has_room(container["name"], mounts, changes):
                mounts += _mounts(container["name"], len(limited))
                limited.append(container)
            if not _are_alike(mounts, present):
                changes.set(f"/spec/{group}/{position}/volumeMounts", mounts)
    present = spec.get("volumes", [])
    volumes = [each for each in present if not _is_ours(each)] + _volumes(limited)
    if not _are_alike(volumes, present):
        changes.set("/spec/volumes", volumes)
    _put_installer(spec, _installer(spec, limited, image) if limited else None, changes)


def _is_ours(volume_or_mount: Json) -> bool:
    return str(volume_or_mount.get("name")).startswith(_VOLUME)


def _are_alike(first: list[Json], second: list[Json]) -> bool:
    """Another webhook may have added its own after ours."""
    return sorted(first, key=_canonical) == sorted(second, key=_canonical)


def _canonical(entry: Json) -> bytes:
    return msgspec.json.encode(entry, order="sorted")


def _has_room(container: str, mounts: list[Json], changes: Changes) -> bool:
    for mount in mounts:
        if (path := mount["mountPath"].rstrip("/")) in ("/etc", _PRELOAD_PATH):
            changes.warnings.append(f"container {container} mounts {path}, so it gets no limiter")
            return False
    return True


def _mounts(container: str, number: int) -> list[Json]:
    return [
        {"name": _VOLUME, "mountPath": _PRELOAD_PATH, "subPath": PRELOAD_FILE, "readOnly": True},
        {"name": _VOLUME, "mountPath": f"{MOUNTED_AT}/lib", "subPath": "lib", "readOnly": True},
        {"name": _VOLUME, "mountPath": f"{MOUNTED_AT}/usage", "subPath": f"usage/{container}"},
        {"name": f"{_VOLUME}-{number}", "mountPath": f"{MOUNTED_AT}/share", "readOnly": True},
    ]


def _volumes(limited: list[Json]) -> list[Json]:
    # In memory, since the cluster autoscaler will not move a pod that has a volume on disk.
    volumes: list[Json] = [{"name": _VOLUME, "emptyDir": {"medium": "Memory"}}] if limited else []
    for number, container in enumerate(limited):
        items = [
            {
                "path": file,
                "fieldRef": {"apiVersion": "v1", "fieldPath": field_path(container["name"], name)},
            }
            for file, name in ((CARDS_FILE, VISIBLE_DEVICES), (MEMORY_FILE, MEMORY_MIB))
        ]
        volumes.append(
            {"name": f"{_VOLUME}-{number}", "downwardAPI": {"items": items, "defaultMode": 0o644}}
        )
    return volumes


def _installer(spec: Json, limited: list[Json], image: str) -> Json:
    security: Json = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    if spec.get("securityContext", {}).get("runAsUser") == 0:
        security["runAsUser"] = _NOBODY
    # With another container's amounts, the pod's total, its quota and its class stay as they are.
    resources = {
        side: {name: each for name, each in amounts.items() if name in ("cpu", "memory")}
        for side, amounts in limited[0].get("resources", {}).items()
        if side in ("limits", "requests")
    }
    return {
        "name": INSTALLER,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": [INSTALLER, MOUNTED_AT, *(each["name"] for each in limited)],
        "env": [
            {"name": VISIBLE_DEVICES, "value": NO_DEVICES},
            {"name": FOLLOWS_RESIZE, "value": "true"},
        ],
        "resources": resources,
        "securityContext": security,
        "volumeMounts": [{"name": _VOLUME, "mountPath": MOUNTED_AT}],
    }


def _put_installer(spec: Json, wanted: Json | None, changes: Changes) -> None:
    present = spec.get("initContainers")
    for position, container in enumerate(present or []):
        if container["name"] == INSTALLER:
            # Another webhook may have given it a mirror's image, and that is left alone.
            if wanted and container.get("command") == wanted["command"]:
                return
            changes.remove(f"/spec/initContainers/{position}")
    if wanted and present is None:
        changes.set("/spec/initContainers", [wanted])
    elif wanted:
        changes.set("/spec/initContainers/0", wanted)
