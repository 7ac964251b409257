"""A live workload, with the controllers under it and their pods."""

from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from gpudeck.kube.client import Client, decode
from gpudeck.kube.discovery import preferred_collection
from gpudeck.kube.events import Event
from gpudeck.kube.objects import Condition, Object, Pod, Slim
from gpudeck.kube.paths import EVENTS, JOBS, REPLICA_SETS, STATEFUL_SETS, collection, path_to
from gpudeck.kube.watching import list_all
from gpudeck.snapshots.listing import if_allowed
from gpudeck.workloads.kinds import WORKLOADS, Json

_BUILT_IN_VERSIONS = {"Job": "batch/v1", "CronJob": "batch/v1", "ReplicationController": "v1"}
_SHORT_NAMES = {
    "deploy": "deployment",
    "rs": "replicaset",
    "sts": "statefulset",
    "ds": "daemonset",
    "rc": "replicationcontroller",
    "cj": "cronjob",
    "vcjob": "job.batch.volcano.sh",
    "lws": "leaderworkerset",
}
_FAILED_CREATE = {"fieldSelector": "reason=FailedCreate"}


class Kind(NamedTuple):
    group: str
    """As in `WORKLOADS`."""
    name: str


class _RollingUpdate(Slim):
    max_surge: int | str = "25%"
    max_unavailable: int | str = "25%"


class _Strategy(Slim):
    type: str = "RollingUpdate"
    rolling_update: _RollingUpdate = msgspec.field(default_factory=_RollingUpdate)


class ControllerSpec(Slim):
    """The fields that gpudeck reads from a controller of any kind."""

    template: Json = msgspec.field(default_factory=dict)
    replicas: int | None = None
    parallelism: int | None = None
    completions: int | None = None
    suspend: bool = False
    strategy: _Strategy = msgspec.field(default_factory=_Strategy)
    volume_claim_templates: tuple[Object, ...] = ()


class _Status(Slim):
    succeeded: int = 0
    update_revision: str = ""
    desired_number_scheduled: int = 0
    conditions: tuple[Condition, ...] = ()


class Controller(Object):
    spec: ControllerSpec = msgspec.field(default_factory=ControllerSpec)
    status: _Status = msgspec.field(default_factory=_Status)

    @property
    def wanted_pods(self) -> int:
        """How many should exist now. 0 for a kind that does not say."""
        spec = self.spec
        holding = {each.type for each in self.status.conditions if each.status == "True"}
        if spec.suspend or holding & {"Complete", "Failed"}:
            return 0
        if spec.parallelism is None:
            return spec.replicas or self.status.desired_number_scheduled
        if spec.completions is None:
            return 0 if self.status.succeeded else spec.parallelism
        return min(spec.parallelism, spec.completions - self.status.succeeded)


@dataclass
class LiveWorkload:
    kind: Kind
    written: Json
    controllers: list[Controller]
    """The workload itself comes first."""
    failures: dict[str, str]
    """By a controller's UID, why it last failed to create a pod."""

    def pods_among(self, pods: list[Pod]) -> list[Pod]:
        uids = {each.metadata.uid for each in self.controllers}
        return [each for each in pods if each.controller and each.controller.uid in uids]


def kind_named(word: str) -> Kind | None:
    """As kubectl takes it: `deploy`, `Jobs`, `pytorchjobs.kubeflow.org`."""
    name, _, group = _SHORT_NAMES.get(word.lower(), word.lower()).partition(".")
    group = "" if group in ("apps", "batch") else group
    kinds = (Kind(*each) for each in WORKLOADS if name in (each[1].lower(), f"{each[1].lower()}s"))
    return next((each for each in kinds if group in ("", each.group)), None)


async def find_workload(
    client: Client, kind: Kind, namespace: str, name: str, pods: list[Pod]
) -> LiveWorkload | None:
    if (path := await _collection(client, kind)) is None:
        return None
    if (found := await client.find(path_to(path, namespace, name), msgspec.Raw)) is None:
        return None
    between = [REPLICA_SETS, STATEFUL_SETS, JOBS]
    if kind.group == "ray.io":
        between.append(f"{path.rpartition('/')[0]}/rayclusters")
    others: list[Controller] = []
    for each in between:
        others += await if_allowed(list_all(client, path_to(each, namespace), Controller)) or ()
    controllers = _with_descendants(decode(bytes(found), Controller), others, pods)
    events = await if_allowed(list_all(client, path_to(EVENTS, namespace), Event, _FAILED_CREATE))
    failures = {
        each.involved_object.uid: each.message
        for each in sorted(events or (), key=lambda each: each.last_timestamp or "")
    }
    # A condition outlasts the events.
    failures |= {
        each.metadata.uid: condition.message
        for each in controllers
        for condition in each.status.conditions
        if (condition.type, condition.status) == ("ReplicaFailure", "True")
    }
    return LiveWorkload(kind, decode(bytes(found), Json), controllers, failures)


async def _collection(client: Client, kind: Kind) -> str | None:
    """None if the kind is not installed."""
    plural = f"{kind.name.lower()}s"
    if kind.group:
        return await preferred_collection(client, kind.group, plural)
    return collection(_BUILT_IN_VERSIONS.get(kind.name, "apps/v1"), plural)


def _with_descendants(
    top: Controller, others: list[Controller], pods: list[Pod]
) -> list[Controller]:
    """A pod may be an owner too: a LeaderWorkerSet's leader owns its workers' StatefulSet."""
    family, uids, known = [top], {top.metadata.uid}, 0
    while known < len(uids):
        known = len(uids)
        for each in (*others, *pods):
            owners = {owner.uid for owner in each.metadata.owner_references}
            if each.metadata.uid not in uids and owners & uids:
                uids.add(each.metadata.uid)
                family += [each] if isinstance(each, Controller) else []
    return family
