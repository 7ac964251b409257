"""Makes room for the limiter in a pod, with nothing that `restricted` Pod Security forbids.

Each container that has a share gets a volume of its own. The volume holds the namespace's copies
of the library, the container's limits, and an /etc/ld.so.preload that the Binding may fill.
"""

from collections.abc import Set

import msgspec

from gpudeck.admission.changes import Changes, Json
from gpudeck.delivery.preloading import CONFIG_MAP, MOUNTED_AT, OLD_INSTALLER
from gpudeck.delivery.variables import MEMORY_MIB, PRELOAD, field_path
from gpudeck.dialects.runtime import VISIBLE_DEVICES
from gpudeck.limiter.files import CARDS_FILE, MEMORY_FILE

_VOLUME = "gpudeck-limiter"
_PRELOAD_PATH = f"/etc/{PRELOAD}"
_FILES = {CARDS_FILE: VISIBLE_DEVICES, MEMORY_FILE: MEMORY_MIB, PRELOAD: PRELOAD}


def mount_limiter(spec: Json, containers: Set[str], changes: Changes) -> set[str]:
    """In just these containers, whatever an earlier pass did. Returns those that have room for it.

    It comes last, since it may remove an init container.
    """
    limited: list[str] = []
    for group in ("initContainers", "containers"):
        for position, container in enumerate(spec.get(group, [])):
            present, name = container.get("volumeMounts", []), container["name"]
            mounts = [mount for mount in present if not _is_ours(mount)]
            if name in containers and _has_room(name, mounts, changes):
                mounts += _mounts(f"{_VOLUME}-{len(limited)}")
                limited.append(name)
            if not _are_alike(mounts, present):
                changes.set(f"/spec/{group}/{position}/volumeMounts", mounts)
    present = spec.get("volumes", [])
    volumes = [volume for volume in present if not _is_ours(volume)]
    volumes += (_volume(f"{_VOLUME}-{number}", name) for number, name in enumerate(limited))
    if not _are_alike(volumes, present):
        changes.set("/spec/volumes", volumes)
    # The pod may be a copy of an old pod, as when a backup is restored.
    for position, container in enumerate(spec.get("initContainers", [])):
        if container["name"] == OLD_INSTALLER:
            changes.remove(f"/spec/initContainers/{position}")
    return set(limited)


def keep_limiter(spec: Json, old_spec: Json, changes: Changes) -> None:
    """For an update that differs from the pod only by lacking the limiter's volumes and mounts."""
    lists = [("/spec/volumes", spec.get("volumes", []), old_spec.get("volumes", []))]
    for group in ("initContainers", "containers"):
        before = {old["name"]: old.get("volumeMounts", []) for old in old_spec.get(group, [])}
        for position, container in enumerate(spec.get(group, [])):
            mounts, old_mounts = (
                container.get("volumeMounts", []),
                before.get(container["name"], []),
            )
            lists.append((f"/spec/{group}/{position}/volumeMounts", mounts, old_mounts))
    for path, entries, old_entries in lists:
        if entries != old_entries and entries == [old for old in old_entries if not _is_ours(old)]:
            changes.set(path, old_entries)


def _is_ours(volume_or_mount: Json) -> bool:
    return str(volume_or_mount.get("name")).startswith(_VOLUME)


def _are_alike(first: list[Json], second: list[Json]) -> bool:
    """Another webhook may have added its own after ours."""
    return sorted(first, key=_canonical) == sorted(second, key=_canonical)


def _canonical(entry: Json) -> bytes:
    return msgspec.json.encode(entry, order="sorted")


def _has_room(container: str, mounts: list[Json], changes: Changes) -> bool:
    for mount in mounts:
        if (path := mount["mountPath"].rstrip("/")) in ("/etc", _PRELOAD_PATH, MOUNTED_AT):
            changes.warnings.append(f"container {container} mounts {path}, so it gets no limiter")
            return False
    return True


def _mounts(volume: str) -> list[Json]:
    return [
        {"name": volume, "mountPath": MOUNTED_AT, "readOnly": True},
        {"name": volume, "mountPath": _PRELOAD_PATH, "subPath": PRELOAD, "readOnly": True},
    ]


def _volume(name: str, container: str) -> Json:
    items = [
        {"path": file, "fieldRef": {"apiVersion": "v1", "fieldPath": field_path(container, value)}}
        for file, value in _FILES.items()
    ]
    # The ConfigMap is optional, so that no pod ever waits for it, not even after a reboot.
    sources = [
        {"configMap": {"name": CONFIG_MAP, "optional": True}},
        {"downwardAPI": {"items": items}},
    ]
    return {"name": name, "projected": {"sources": sources, "defaultMode": 0o444}}
