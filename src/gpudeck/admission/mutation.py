"""What the webhook changes in a pod. Pure, and a second pass over its own result changes nothing.

It edits the pod's own JSON, so fields that gpudeck has never heard of are kept.
"""

from collections.abc import Mapping, Set
from typing import NamedTuple

import msgspec

from gpudeck.admission.changes import Changes, Json
from gpudeck.admission.claims.grants import set_grant_claims
from gpudeck.admission.frameworks import sizing_warnings
from gpudeck.admission.ownership import disown_changed_fields
from gpudeck.admission.preloading import mount_limiter
from gpudeck.admission.routing import may_be_sampled, route, turn_node_name_into_affinity
from gpudeck.admission.shape import checked_pod
from gpudeck.admission.tolerations import missing_keys
from gpudeck.delivery.enforcement import DRIVER_VARIABLES, needs_limit
from gpudeck.delivery.interface import delivery_of
from gpudeck.delivery.variables import (
    FIXED_VARIABLES,
    VALUE_PREFIX,
    check_room_for_grant,
    field_path,
    is_written_by_gpudeck,
    variable_names,
)
from gpudeck.dialects import native
from gpudeck.dialects.advice import warnings_for
from gpudeck.dialects.gangs import SIZE, is_routed, read_membership
from gpudeck.dialects.parse import (
    DIALECTS,
    per_card_resources,
    read_request,
    why_left_alone,
)
from gpudeck.dialects.runtime import NO_DEVICES, VISIBLE_DEVICES
from gpudeck.dialects.translation import NOTE_ANNOTATION, native_totals, write_notes
from gpudeck.kube.objects import Pod, PodSpec
from gpudeck.kube.selectors import has_soft_preferences
from gpudeck.model.grants import GRANT_ANNOTATION
from gpudeck.model.probes import PROBE_LABEL
from gpudeck.model.requests import Ask
from gpudeck.model.settings import Settings
from gpudeck.model.usage import why_too_small


class _Wiring(NamedTuple):
    variables: list[Json]
    reserved: Set[str]
    """The names that the container may not set itself."""
    why: str


_HIDING = _Wiring(
    [{"name": VISIBLE_DEVICES, "value": NO_DEVICES}],
    {VISIBLE_DEVICES},
    "it asks for no card, so it sees none",
)
_FIXED = {name: {"name": name, "value": value} for name, value in FIXED_VARIABLES.items()}
_NO_PREFERENCES = (
    "preferred affinity and ScheduleAnyway spread have no effect while a gang starts, since its "
    "members are placed together; use the required forms or gpudeck.io/gang-topology"
)


def prepare_pod(written: Json, settings: Settings, *, offered: Set[str] = frozenset()) -> Changes:
    """Raises InputError for a request that makes no sense."""
    pod, changes = checked_pod(written), Changes()
    if not pod.spec.containers:
        raise msgspec.ValidationError("it has no containers")
    own = pod.metadata
    if why := why_left_alone(own.annotations, pod.containers, settings):
        ignored = [f"{SIZE} has no effect, since {why}"] * (SIZE in own.annotations)
        return Changes([], ignored + _warnings(pod, settings, offered))
    request = read_request(pod.metadata.annotations, pod.containers, settings)
    membership = read_membership(own.namespace, own.annotations, own.labels, pod.controller)
    check_room_for_grant(pod.metadata.annotations, request)
    asks = {ask.container: ask for ask in request.asks}
    namespace = pod.metadata.namespace
    changes.warnings += _warnings(pod, settings, offered)
    _strip_grant(pod, settings, changes)
    for group in ("initContainers", "containers"):
        for position, container in enumerate(written["spec"].get(group, [])):
            path, ask = f"/spec/{group}/{position}", asks.get(container["name"])
            wiring = _wiring(ask, settings, namespace) if ask else _HIDING
            _wire(path, container, wiring, changes)
            if ask and ask.memory_mib and (warning := why_too_small(ask.memory_mib)):
                changes.warnings.append(f"container {ask.container}: {warning}")
            _rewrite_resources(path, container, ask, settings, changes)
    claims = {name: claim for name in asks if (claim := delivery_of(settings).claim_of(name))}
    set_grant_claims(written, claims, changes)
    if translated := [ask for ask in request.asks if DIALECTS[ask.dialect].IS_PER_CARD]:
        changes.annotate(written, NOTE_ANNOTATION, write_notes(translated))
    if asks:
        changes.warnings += _privilege_warnings(pod)
        _suit_gpu_nodes(pod.spec, settings, changes)
    if membership and has_soft_preferences(pod.spec):
        changes.warnings.append(_NO_PREFERENCES)
    if asks or (membership and is_routed(membership, settings)):
        is_sampled = not (membership or claims) and may_be_sampled(pod, request, settings)
        route(pod.spec, settings, changes, is_sampled=is_sampled)
        if pod.spec.node_name:
            turn_node_name_into_affinity(written["spec"], changes)
    disown_changed_fields(written, changes)
    shares = {name: ask for name, ask in asks.items() if needs_limit(ask)}
    _prepare_limits(written["spec"], pod, shares, settings, changes)
    return changes


def _prepare_limits(
    spec: Json, pod: Pod, shares: Mapping[str, Ask], settings: Settings, changes: Changes
) -> None:
    """`shares` are by container, for the containers that have only part of a card."""
    namespace = pod.metadata.namespace
    is_enforced = settings.enforces(namespace) or PROBE_LABEL in pod.metadata.labels
    wanted = shares.keys() if settings.uses_limiter and is_enforced else set()
    limited = mount_limiter(spec, wanted, changes)
    for container in (*spec.get("initContainers", []), *spec["containers"]):
        if ask := shares.get(container["name"]):
            sees_share = ask.container in limited or settings.has_driver_limit(namespace)
            changes.warnings += sizing_warnings(container, ask, sees_share=sees_share)


def advise(written: Json, settings: Settings, *, offered: Set[str]) -> Changes:
    """Only warnings. `offered` are the resources that other plugins serve."""
    return Changes([], _warnings(checked_pod(written), settings, offered))


def _warnings(pod: Pod, settings: Settings, offered: Set[str]) -> list[str]:
    metadata = pod.metadata
    return warnings_for(metadata.annotations, metadata.labels, pod.containers, settings, offered)


def hide_cards(written: Json, earlier: Json | None) -> Changes:
    """In each container that has no grant coming. `earlier` is the pod before `kubectl debug`."""
    changes = Changes()
    pod = checked_pod(written)
    groups = ("initContainers", "containers") if earlier is None else ("ephemeralContainers",)
    spared = {each.name for each in msgspec.convert(earlier or {}, Pod).spec.ephemeral_containers}
    spared |= {
        each.name
        for each in pod.containers
        if each.source_of(VISIBLE_DEVICES) == field_path(each.name, VISIBLE_DEVICES)
    }
    for group in groups:
        for position, container in enumerate(written.get("spec", {}).get(group, [])):
            if container["name"] not in spared:
                _wire(f"/spec/{group}/{position}", container, _HIDING, changes)
    return changes


def _privilege_warnings(pod: Pod) -> list[str]:
    """For a GPU pod."""
    return [
        f"container {each.name} is privileged, so it sees every card of its node, and CUDA's "
        "device 0 may be another pod's"
        for each in pod.containers
        if each.security_context and each.security_context.privileged
    ]


def _rewrite_resources(
    path: str, container: Json, ask: Ask | None, settings: Settings, changes: Changes
) -> None:
    resources = container.get("resources", {})
    dropped = per_card_resources(settings)
    added: Json = {}
    if ask and DIALECTS[ask.dialect].IS_PER_CARD and not dropped.isdisjoint(resources["limits"]):
        added |= native_totals(ask)
    elif ask and ask.alone:
        added[native.GPU] = native_totals(ask)[native.GPU]
    if ask:
        added |= delivery_of(settings).ADDED_RESOURCES
    for side in ("limits", "requests"):
        present = resources.get(side, {})
        wanted = {
            name: each for name, each in present.items() if name not in {*dropped, native.SLOT}
        } | added
        if wanted != present:
            changes.set(f"{path}/resources/{side}", wanted)


def _strip_grant(pod: Pod, settings: Settings, changes: Changes) -> None:
    for key in pod.metadata.annotations:
        if is_written_by_gpudeck(key, settings):
            changes.remove_annotation(key)
    if GRANT_ANNOTATION in pod.metadata.annotations:
        changes.warnings.append(f"{GRANT_ANNOTATION} was dropped: each pod gets a grant of its own")


def _wire(path: str, container: Json, wiring: _Wiring, changes: Changes) -> None:
    present, kept = container.get("env", []), []
    for variable in present:
        if _is_wired_to_grant(variable):
            continue
        if variable["name"] not in wiring.reserved:
            kept.append(variable)
        elif variable not in (*wiring.variables, *_FIXED.values()):
            changes.warnings.append(
                f"container {container['name']}: {variable['name']} was replaced: {wiring.why}"
            )
    # Ours come first, so that the container's own variables can refer to them as $(NAME).
    if wiring.variables + kept != present:
        changes.set(f"{path}/env", wiring.variables + kept)


def reserved_variables(ask: Ask) -> set[str]:
    """Those that a GPU container may not set itself."""
    return {*variable_names(ask), *FIXED_VARIABLES, *DRIVER_VARIABLES}


def _wiring(ask: Ask, settings: Settings, namespace: str) -> _Wiring:
    names = variable_names(ask)
    if settings.has_driver_limit(namespace) and needs_limit(ask):
        names += DRIVER_VARIABLES
    in_pod = delivery_of(settings).variables_in_pod((*names, *FIXED_VARIABLES))
    variables = [_FIXED.get(name) or _from_grant(ask.container, name) for name in in_pod]
    return _Wiring(variables, reserved_variables(ask), "it gets its own grant")


def _from_grant(container: str, name: str) -> Json:
    reference = {"apiVersion": "v1", "fieldPath": field_path(container, name)}
    return {"name": name, "valueFrom": {"fieldRef": reference}}


def _is_wired_to_grant(variable: Json) -> bool:
    """By an earlier pass, perhaps in the pod or container that this one was copied from."""
    path: str = variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath", "")
    return path.startswith(f"metadata.annotations['{VALUE_PREFIX}") and path.endswith(
        f".{variable['name']}']"
    )


def _suit_gpu_nodes(spec: PodSpec, settings: Settings, changes: Changes) -> None:
    if (keys := missing_keys(spec, settings)) and not spec.tolerations:
        changes.set("/spec/tolerations", [])
    for key in keys:
        changes.set("/spec/tolerations/-", {"key": key, "operator": "Exists"})
    is_needed = settings.runtime_class_name and delivery_of(settings).USES_NVIDIAS_RUNTIME
    if not is_needed or spec.runtime_class_name == settings.runtime_class_name:
        return
    if spec.runtime_class_name:
        # It may be a sandboxed runtime, and swapping that would quietly weaken the pod.
        changes.warnings.append(
            f"runtimeClassName {spec.runtime_class_name} was kept; unless it uses NVIDIA's "
            "runtime, the pod sees no card"
        )
    else:
        changes.set("/spec/runtimeClassName", settings.runtime_class_name)
