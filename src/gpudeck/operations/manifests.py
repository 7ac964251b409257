"""The pods that manifests would create."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import msgspec
from msgspec.structs import replace

from gpudeck.kube.objects import Metadata, Node, Object, Owner, Pod, PodSpec, Slim
from gpudeck.kube.selectors import obstacle
from gpudeck.model.errors import InputError, quoted
from gpudeck.operations.documents import Document, located

MAX_PODS = 200_000
_WORKLOADS = (
    "Deployment",
    "ReplicaSet",
    "StatefulSet",
    "ReplicationController",
    "DaemonSet",
    "Job",
    "CronJob",
)


@dataclass(frozen=True)
class WrittenPod:
    pod: Pod
    place: str


class _JobTemplate(Slim):
    spec: "_WorkloadSpec"


class _WorkloadSpec(Slim):
    template: Pod | None = None
    job_template: _JobTemplate | None = None
    replicas: int = 1
    parallelism: int = 1
    completions: int | None = None


class _Workload(Object):
    spec: _WorkloadSpec = msgspec.field(default_factory=_WorkloadSpec)


def pods_of(
    documents: Iterable[Document], *, namespace: str, nodes: Sequence[Node]
) -> list[WrittenPod]:
    pods: list[WrittenPod] = []
    for document in documents:
        for place, written in _objects(document.content, document.place):
            with located(place):
                for pod in _pods(written, namespace, nodes):
                    pods.append(WrittenPod(pod, place))
                    if len(pods) > MAX_PODS:
                        raise InputError(f"the manifests come to more than {MAX_PODS:,} pods")
    return pods


def _objects(content: Any, place: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each Pod and workload, also from inside Lists."""
    if isinstance(content, list):
        content = {"kind": "List", "items": content}
    if not isinstance(content, dict):
        raise InputError(f"{place}: expected a Kubernetes object, not {quoted(content)}")
    kind = content.get("kind")
    if not isinstance(kind, str):
        if "nodes" in content:
            return  # A cluster file, kept in one folder with its pods.
        raise InputError(f"{place}: this is no Kubernetes object, since it has no kind")
    if kind.endswith("List") and isinstance(items := content.get("items"), list):
        for position, item in enumerate(items):
            # The API server's own lists leave the kind out of their items.
            is_bare = isinstance(item, dict) and kind != "List"
            implied = {"kind": kind.removesuffix("List"), **item} if is_bare else item
            yield from _objects(implied, f"{place}: items[{position}]")
    elif kind in ("Pod", *_WORKLOADS):
        if _is_built_in(content):
            yield place, _without_nulls(content)
    elif _is_built_in(content) or not (kind.isascii() and kind.isalnum()):
        # Skipping a misspelt Pod would quietly leave it out of the plan.
        known = {each.lower(): each for each in ("Pod", *_WORKLOADS)}
        folded = unicodedata.normalize("NFKC", kind).lower()
        if nearest := get_close_matches(folded[:100], known, n=1, cutoff=0.85):
            raise InputError(f"{place}: the kind {quoted(kind)} is written {known[nearest[0]]}")


def _is_built_in(content: dict[str, Any]) -> bool:
    """Other projects have kinds of the same names, such as Volcano's Job."""
    group = str(content.get("apiVersion") or "v1").rpartition("/")[0]
    return group in ("", "apps", "batch", "extensions")


def _pods(written: dict[str, Any], default_namespace: str, nodes: Sequence[Node]) -> Iterator[Pod]:
    kind = written["kind"]
    own = _converted(written, Object).metadata
    name = own.name or written.get("metadata", {}).get("generateName")
    if not name:
        raise InputError(f"the {kind} has no metadata.name")
    namespace = own.namespace or default_namespace
    if kind == "Pod":
        yield _fresh(_checked(_converted(written, Pod)), str(name), namespace, own.owner_references)
        return
    spec = _converted(written, _Workload).spec
    spec = spec.job_template.spec if spec.job_template else spec
    if spec.template is None:
        raise InputError(f"the {kind} {name} has no pod template")
    template, owners = _checked(spec.template), (Owner(kind, str(name), controller=True),)
    for number, pod_spec in enumerate(_replicas(kind, spec, template.spec, nodes)):
        yield _fresh(replace(template, spec=pod_spec), f"{name}-{number}", namespace, owners)


def _replicas(kind: str, spec: _WorkloadSpec, pod: PodSpec, nodes: Sequence[Node]) -> list[PodSpec]:
    if kind == "DaemonSet":
        return [
            replace(pod, node_name=node.metadata.name) for node in nodes if not obstacle(pod, node)
        ]
    count = spec.replicas
    if kind.endswith("Job"):
        count = (
            spec.parallelism
            if spec.completions is None
            else min(spec.parallelism, spec.completions)
        )
    if not 0 <= count <= MAX_PODS:
        raise InputError(f"the {kind} asks for {count:,} pods; write 0 to {MAX_PODS:,}")
    return [pod] * count


def _fresh(pod: Pod, name: str, namespace: str, owners: tuple[Owner, ...]) -> Pod:
    """Without what the API server added, if it came from `kubectl get`."""
    kept = pod.metadata
    return Pod(
        Metadata(
            name,
            namespace,
            labels=kept.labels,
            annotations=kept.annotations,
            owner_references=owners,
        ),
        pod.spec,
    )


def _checked(pod: Pod) -> Pod:
    names = [container.name for container in pod.containers]
    if not pod.spec.containers:
        raise InputError("the pod has no containers")
    if len(set(names)) != len(names):
        raise InputError("two containers of the pod have the same name")
    for container in pod.containers:
        for resource in container.resources.requests:
            if "/" in resource and resource not in container.limits:
                raise InputError(
                    f"container {container.name}: Kubernetes wants {resource} under limits"
                )
    return pod


def _converted(written: dict[str, Any], kind: type[Any]) -> Any:
    try:
        return msgspec.convert(written, kind)
    except msgspec.ValidationError as error:
        hint = "; put the value in quotes" if str(error).startswith("Expected `str`") else ""
        raise InputError(f"{str(error).replace('$.', '')}{hint}") from None


def _without_nulls(value: Any) -> Any:
    """Kubernetes takes a key with no value as absent."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
