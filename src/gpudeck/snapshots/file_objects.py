"""The `objects` of a cluster file, read and written."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import msgspec
from msgspec.structs import fields, replace

from gpudeck.cluster.gangs import POD_GROUP_PATHS
from gpudeck.cluster.team_objects import API_VERSION, TeamObject
from gpudeck.delivery.variables import VALUE_PREFIX
from gpudeck.kube import claims
from gpudeck.kube.apply import Json
from gpudeck.kube.disruption_budgets import DisruptionBudget
from gpudeck.kube.objects import Object, Pod, PodStatus, Volume
from gpudeck.kube.pod_groups import PodGroup
from gpudeck.kube.quotas import Quota
from gpudeck.model.errors import InputError, quoted
from gpudeck.model.fields import at
from gpudeck.model.gangs import PodGroupSystem
from gpudeck.snapshots.snapshot import Snapshot

_POD_GROUP_VERSIONS = {
    system: "/".join(path.split("/")[2:4]) for system, path in POD_GROUP_PATHS.items()
}
# Other annotations, like the containers' variables, may hold secrets, and no placement reads them.
_PLACEMENT_KEYS = re.compile(
    r"(?i)gpu|volcano|hami\.io|nvidia|aliyun|^scheduling\.|config\.mirror|safe-to-evict|not-disrupt"
)
_LEFT_OUT = {"env", "role", "resource_version", "read_error", "ephemeral_containers"}


@dataclass
class FileObjects:
    pods: list[Pod] = field(default_factory=list)
    namespaces: list[Object] = field(default_factory=list)
    teams: list[TeamObject] = field(default_factory=list)
    quotas: list[Quota] = field(default_factory=list)
    disruption_budgets: list[DisruptionBudget] = field(default_factory=list)
    pod_groups: dict[PodGroupSystem, list[PodGroup]] = field(default_factory=dict)
    claim_objects: list[claims.ClaimObject] = field(default_factory=list)


def read_objects(written: Sequence[Json]) -> FileObjects:
    found, groups = FileObjects(), {each: list[PodGroup]() for each in POD_GROUP_PATHS}
    kinds: dict[tuple[str, str], tuple[type[Object], list[Any]]] = {
        ("v1", "Pod"): (Pod, found.pods),
        ("v1", "Namespace"): (Object, found.namespaces),
        ("v1", "ResourceQuota"): (Quota, found.quotas),
        ("policy/v1", "PodDisruptionBudget"): (DisruptionBudget, found.disruption_budgets),
        (API_VERSION, "Team"): (TeamObject, found.teams),
        **{(_POD_GROUP_VERSIONS[each], "PodGroup"): (PodGroup, groups[each]) for each in groups},
        **{
            (claims.API_VERSION, name): (kind, found.claim_objects)
            for name, kind in claims.KINDS.items()
        },
    }
    uids = set[str]()
    for position, each in enumerate(written):
        with at(f"objects[{position}]"):
            if (key := (str(each.get("apiVersion")), str(each.get("kind")))) not in kinds:
                known = ", ".join(dict.fromkeys(kind for _, kind in kinds))
                raise InputError(f"{quoted(' '.join(key))} is none of {known}")
            kinds[key][1].append(item := _read(each, kinds[key][0]))
            if item.metadata.uid in uids:
                raise InputError(f"the {key[1]} {quoted(item.metadata.name)} appears twice")
            uids.add(item.metadata.uid)
    found.pod_groups = {system: each for system, each in groups.items() if each}
    return found


def _read(written: Json, kind: type[Object]) -> Object:
    try:
        item = msgspec.convert(written, kind)
    except msgspec.ValidationError as error:
        raise InputError(str(error).replace("$.", "")) from None
    own = item.metadata
    if not own.name:
        raise InputError(f"the {written['kind']} has no metadata.name")
    if written["kind"] not in ("Namespace", "Team", "DeviceClass"):
        own.namespace = own.namespace or "default"
    own.uid = own.uid or f"{written['apiVersion']}/{written['kind']}/{item.full_name}"
    return item


def written_objects(now: Snapshot) -> Iterator[Json]:
    """Only the fields that placement reads."""
    for namespace in now.namespaces:
        # Whoever knows a namespace's UID may read its part of the digest.
        yield _written("v1", "Namespace", Object(replace(namespace.metadata, uid="")))
    for team in now.teams or ():
        yield _written(API_VERSION, "Team", replace(team, status={}))
    yield from (_written("v1", "ResourceQuota", each) for each in now.quotas)
    yield from (
        _written("policy/v1", "PodDisruptionBudget", each) for each in now.disruption_budgets
    )
    for system, groups in now.pod_groups.items():
        yield from (_written(_POD_GROUP_VERSIONS[system], "PodGroup", each) for each in groups)
    for name, kind in claims.KINDS.items():
        alike = (each for each in now.claim_objects if isinstance(each, kind))
        yield from (_written(claims.API_VERSION, name, each) for each in alike)
    for pod in (*now.pods, *now.succeeded):
        conditions = tuple(each for each in pod.status.conditions if each.type == "Ready")
        status = PodStatus(phase=pod.status.phase, conditions=conditions)
        volumes = tuple(each for each in pod.spec.volumes if each != Volume())
        yield _written("v1", "Pod", Pod(pod.metadata, replace(pod.spec, volumes=volumes), status))


def _written(api_version: str, kind: str, item: Object) -> Json:
    annotations = {
        key: value
        for key, value in item.metadata.annotations.items()
        if _PLACEMENT_KEYS.search(key) and not key.startswith(VALUE_PREFIX)
    }
    item = replace(item, metadata=replace(item.metadata, annotations=annotations))
    return {"apiVersion": api_version, "kind": kind, **_without_defaults(item)}


def _without_defaults(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_without_defaults, value))
    if not isinstance(value, msgspec.Struct):
        return value
    if isinstance(value, claims.Opaque) and not _PLACEMENT_KEYS.search(value.driver):
        return {"driver": value.driver}
    return {
        key: _without_defaults(own)
        for name, key, default in _fields_of(type(value))
        if (own := getattr(value, name)) != default
    }


@cache
def _fields_of(kind: type[msgspec.Struct]) -> list[tuple[str, str, object]]:
    """Each one's name in Python and in JSON, and its default."""
    return [
        (
            each.name,
            each.encode_name,
            each.default if each.default_factory is msgspec.NODEFAULT else each.default_factory(),
        )
        for each in fields(kind)
        if each.name not in _LEFT_OUT
    ]
