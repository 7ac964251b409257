"""What the webhook changes in a pod. Pure, and a second pass over its own result changes nothing.

It edits the pod's own JSON, so fields that gpudeck has never heard of are kept.
"""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from gpudeck.dialects import native
from gpudeck.dialects.delivery import (
    FIXED_VARIABLES,
    NO_DEVICES,
    VALUE_PREFIX,
    VISIBLE_DEVICES,
    field_path,
    is_written_by_gpudeck,
    variable_names,
)
from gpudeck.dialects.reading import DIALECTS, accepted_dialects, read_request, why_left_alone
from gpudeck.dialects.translation import NOTE_ANNOTATION, native_totals, write_notes
from gpudeck.kube.objects import Pod, PodSpec, Taint
from gpudeck.kube.selectors import tolerates
from gpudeck.model.grants import GRANT_ANNOTATION
from gpudeck.model.requests import Ask
from gpudeck.model.settings import NODE_TAINT, Settings

Json = dict[str, Any]

_HIDDEN: Json = {"name": VISIBLE_DEVICES, "value": NO_DEVICES}
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


@dataclass
class Changes:
    patch: list[Json] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def set(self, path: str, value: object) -> None:
        self.patch.append({"op": "add", "path": path, "value": value})

    def annotate(self, written: Json, key: str, value: str) -> None:
        annotations = written.get("metadata", {}).get("annotations")
        if annotations is None:
            self.set("/metadata/annotations", {key: value})
        elif annotations.get(key) != value:
            self.set(_annotation_path(key), value)

    def remove(self, path: str) -> None:
        self.patch.append({"op": "remove", "path": path})


def prepare_pod(written: Json, settings: Settings) -> Changes:
    """Raises InputError for a request that makes no sense."""
    pod, changes = msgspec.convert(written, Pod), Changes()
    if not pod.spec.containers:
        raise msgspec.ValidationError("it has no containers")
    if reason := why_left_alone(pod.metadata.annotations, pod.containers, settings):
        changes.warnings.append(reason)
        return changes
    request = read_request(pod.metadata.annotations, pod.containers, settings)
    asks = {ask.container: ask for ask in request.asks}
    _strip_grant(pod, settings, changes)
    for group in ("initContainers", "containers"):
        for position, container in enumerate(written["spec"].get(group, [])):
            path, ask = f"/spec/{group}/{position}", asks.get(container["name"])
            _wire(path, container, ask, changes, by_plugin=settings.delivery == "device-plugin")
            _rewrite_resources(path, container, ask, settings, changes)
    if translated := [ask for ask in request.asks if DIALECTS[ask.dialect].IS_PER_CARD]:
        changes.annotate(written, NOTE_ANNOTATION, write_notes(translated))
    if asks:
        _route(pod.spec, settings, changes)
        if pod.spec.node_name:
            _turn_node_name_into_affinity(written["spec"], changes)
    return changes


def hide_cards(written: Json, earlier: Json | None) -> Changes:
    """In each container that has no grant coming. `earlier` is the pod before `kubectl debug`."""
    changes = Changes()
    pod = msgspec.convert(written, Pod)
    groups = ("initContainers", "containers") if earlier is None else ("ephemeralContainers",)
    running = {each.name for each in msgspec.convert(earlier or {}, Pod).spec.ephemeral_containers}
    wired = {
        each.name
        for each in pod.containers
        if each.source_of(VISIBLE_DEVICES) == field_path(each.name, VISIBLE_DEVICES)
    }
    for group in groups:
        for position, container in enumerate(written.get("spec", {}).get(group, [])):
            if container["name"] not in running | wired:
                _wire(f"/spec/{group}/{position}", container, None, changes)
    return changes


def _annotation_path(key: str) -> str:
    return "/metadata/annotations/" + key.replace("~", "~0").replace("/", "~1")


def _rewrite_resources(
    path: str, container: Json, ask: Ask | None, settings: Settings, changes: Changes
) -> None:
    resources = container.get("resources", {})
    per_card = (dialect for dialect in accepted_dialects(settings) if dialect.IS_PER_CARD)
    dropped = {name for dialect in per_card for name in dialect.RESOURCES}
    added: Json = {}
    if ask and DIALECTS[ask.dialect].IS_PER_CARD and not dropped.isdisjoint(resources["limits"]):
        added |= native_totals(ask)
    if ask and settings.delivery == "device-plugin":
        added[native.SLOT] = "1"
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
            changes.remove(_annotation_path(key))
    if GRANT_ANNOTATION in pod.metadata.annotations:
        changes.warnings.append(f"{GRANT_ANNOTATION} was dropped: each pod gets a grant of its own")


def _wire(
    path: str, container: Json, ask: Ask | None, changes: Changes, *, by_plugin: bool = False
) -> None:
    name, present = container["name"], container.get("env", [])
    wanted = [_HIDDEN] if ask is None else _variables(ask)
    by_name = {variable["name"]: variable for variable in wanted}
    if by_plugin:
        # A pod's own variables outrank a plugin's, so the one that matters stays pinned.
        wanted = wanted[:1]
    kept = []
    for variable in present:
        if _is_wired_to_grant(variable):
            continue
        if variable["name"] not in by_name:
            kept.append(variable)
        elif variable != by_name[variable["name"]]:
            outcome = "it gets its own grant" if ask else "it asks for no card, so it sees none"
            changes.warnings.append(f"container {name}: {variable['name']} was replaced: {outcome}")
    # Ours come first, so that the container's own variables can refer to them as $(NAME).
    if wanted + kept != present:
        changes.set(f"{path}/env", wanted + kept)


def _variables(ask: Ask) -> list[Json]:
    wired = [
        {
            "name": name,
            "valueFrom": {
                "fieldRef": {"apiVersion": "v1", "fieldPath": field_path(ask.container, name)}
            },
        }
        for name in variable_names(ask)
    ]
    return [*wired, *({"name": name, "value": value} for name, value in FIXED_VARIABLES.items())]


def _is_wired_to_grant(variable: Json) -> bool:
    """By an earlier pass, perhaps in the pod or container that this one was copied from."""
    path: str = variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath", "")
    return path.startswith(f"metadata.annotations['{VALUE_PREFIX}") and path.endswith(
        f".{variable['name']}']"
    )


def _route(spec: PodSpec, settings: Settings, changes: Changes) -> None:
    if spec.scheduler_name != settings.scheduler_name:
        changes.set("/spec/schedulerName", settings.scheduler_name)
        if spec.scheduler_name not in ("", "default-scheduler"):
            changes.warnings.append(
                f"schedulerName {spec.scheduler_name} was replaced by {settings.scheduler_name}"
            )
    if settings.delivery == "device-plugin" and not tolerates(
        spec.tolerations, Taint(NODE_TAINT, "NoSchedule")
    ):
        toleration = {"key": NODE_TAINT, "operator": "Exists"}
        changes.set(
            *(
                ("/spec/tolerations/-", toleration)
                if spec.tolerations
                else ("/spec/tolerations", [toleration])
            )
        )
    if not settings.runtime_class_name or spec.runtime_class_name == settings.runtime_class_name:
        return
    if spec.runtime_class_name:
        # It may be a sandboxed runtime, and swapping that would quietly weaken the pod.
        changes.warnings.append(
            f"runtimeClassName {spec.runtime_class_name} was kept; unless it uses NVIDIA's "
            "runtime, the pod sees no card"
        )
    else:
        changes.set("/spec/runtimeClassName", settings.runtime_class_name)


def _turn_node_name_into_affinity(spec: Json, changes: Changes) -> None:
    """A pod with a node name would skip the scheduler, and so the ledger."""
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
    changes.set("/spec/affinity", {**affinity, "nodeAffinity": node_affinity})
    changes.remove("/spec/nodeName")
    changes.warnings.append(
        f"nodeName became an affinity for {spec['nodeName']}, so that gpudeck can choose the cards"
    )
