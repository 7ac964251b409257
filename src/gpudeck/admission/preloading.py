"""Mounts the limiter in a pod, using nothing that `restricted` Pod Security forbids.

Each container that has a share gets a volume of its own. The volume holds the namespace's copies of
the library, the container's memory limits, and an /etc/ld.so.preload that the Binding may fill.
"""

from collections.abc import Set

import msgspec

from gpudeck.admission.changes import Changes, Json, containers_in, put
from gpudeck.delivery.preloading import CONFIG_MAP, MOUNTED_AT, OLD_INSTALLER
from gpudeck.delivery.variables import MEMORY_MIB, PRELOAD, field_path
from gpudeck.dialects.runtime import VISIBLE_DEVICES
from gpudeck.limiter.files import CARDS_FILE, MEMORY_FILE

_VOLUME = "gpudeck-limiter"
_PRELOAD_PATH = f"/etc/{PRELOAD}"
_FILES = {CARDS_FILE: VISIBLE_DEVICES, MEMORY_FILE: MEMORY_MIB, PRELOAD: PRELOAD}


def mount_limiter(container_names: Set[str], changes: Changes) -> set[str]:
    """Mounts the limiter in exactly the named containers, whatever an earlier pass did.

    Returns the names of the containers that got the limiter.
    """
    spec = changes.spec
    mounted_in: list[str] = []
    for container in containers_in(spec):
        name = container["name"]
        mounts = _without_limiter(container.get("volumeMounts", []))
        if name in container_names and _has_free_paths(name, mounts, changes):
            mounts += _mounts(f"{_VOLUME}-{len(mounted_in)}")
            mounted_in.append(name)
        _put_unless_reordered(container, "volumeMounts", mounts)
    volumes = _without_limiter(spec.get("volumes", []))
    volumes += (_volume(f"{_VOLUME}-{number}", name) for number, name in enumerate(mounted_in))
    _put_unless_reordered(spec, "volumes", volumes)
    # The pod may be a copy of a pod that release 0.1 admitted, as when a backup is restored.
    kept = [init for init in spec.get("initContainers", []) if init["name"] != OLD_INSTALLER]
    put(spec, "initContainers", kept)
    return set(mounted_in)


def keep_limiter(updated: Json, old: Json, key: str) -> None:
    """Restores the list of volumes or mounts at `key`, if an update lacks only the limiter's."""
    if updated.get(key, []) == _without_limiter(old.get(key, [])):
        put(updated, key, old.get(key, []))


def _without_limiter(volumes_or_mounts: list[Json]) -> list[Json]:
    return [entry for entry in volumes_or_mounts if not str(entry.get("name")).startswith(_VOLUME)]


def _put_unless_reordered(parent: Json, key: str, entries: list[Json]) -> None:
    """Another webhook may have added entries after the limiter's, and that order has to stay."""
    if sorted(entries, key=_canonical) != sorted(parent.get(key, []), key=_canonical):
        parent[key] = entries


def _canonical(entry: Json) -> bytes:
    return msgspec.json.encode(entry, order="sorted")


def _has_free_paths(container: str, mounts: list[Json], changes: Changes) -> bool:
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
