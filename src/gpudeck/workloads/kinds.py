"""Finds the pod templates in each kind of workload, and how many pods each template makes."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import msgspec

from gpudeck.dialects import volcano
from gpudeck.kube.apply import Json
from gpudeck.kube.objects import Slim
from gpudeck.kube.pod_groups import PodGroupSpec
from gpudeck.kube.volumes import PersistentVolumeClaim
from gpudeck.model.errors import InputError

T = TypeVar("T")


class Replicas(NamedTuple):
    template: Json | None
    pods: int | None
    """The number of pods, or None for one pod on each node."""
    role: str = ""
    """In a workload with several templates, the role becomes part of each pod's name."""
    pods_per_controller: int = 0
    """If this is set, the workload creates one controller for each group of this many pods."""
    claim_templates: tuple[PersistentVolumeClaim, ...] = ()
    first_ordinal: int = 0


class _Replicated(Slim):
    name: str = ""
    template: Json | None = None
    replicas: int = 1


class _Ordinals(Slim):
    start: int = 0


class _StatefulSet(_Replicated):
    volume_claim_templates: tuple[PersistentVolumeClaim, ...] = ()
    ordinals: _Ordinals = msgspec.field(default_factory=_Ordinals)


class _Job(Slim):
    template: Json | None = None
    parallelism: int = 1
    completions: int | None = None


class _JobTemplate(Slim):
    spec: _Job = msgspec.field(default_factory=_Job)


class _CronJob(Slim):
    job_template: _JobTemplate = msgspec.field(default_factory=_JobTemplate)


class _ReplicatedJob(Slim):
    name: str = ""
    replicas: int = 1
    template: _JobTemplate = msgspec.field(default_factory=_JobTemplate)


class _JobSet(Slim):
    replicated_jobs: list[_ReplicatedJob]


class _VolcanoTask(_Replicated):
    replicas: int = 0
    min_available: int | None = None

    @property
    def minimum(self) -> int:
        return self.replicas if self.min_available is None else self.min_available


class _VolcanoJob(Slim):
    min_available: int = 0
    tasks: tuple[_VolcanoTask, ...] = ()


class _LeaderAndWorkers(Slim):
    worker_template: Json
    leader_template: Json | None = None
    size: int = 1


class _LeaderWorkerSet(Slim):
    leader_worker_template: _LeaderAndWorkers
    replicas: int = 1


class _RayGroup(Slim):
    template: Json | None = None
    group_name: str = "worker"
    replicas: int = 0
    min_replicas: int = 0
    max_replicas: int = (1 << 31) - 1
    num_of_hosts: int = 1
    suspend: bool = False


class _RayCluster(Slim):
    head_group_spec: _RayGroup
    worker_group_specs: tuple[_RayGroup, ...] = ()


class _RayOwner(Slim):
    ray_cluster_spec: _RayCluster | None = None
    ray_cluster_config: _RayCluster | None = None


class _Trainer(Slim):
    num_nodes: int = 1
    resources_per_node: Json | None = None


class _TrainJob(Slim):
    trainer: _Trainer = msgspec.field(default_factory=_Trainer)


def _replicated(spec: Json) -> Iterator[Replicas]:
    workload = converted(spec, _Replicated)
    yield Replicas(workload.template, workload.replicas)


def _stateful_set(spec: Json) -> Iterator[Replicas]:
    workload = converted(spec, _StatefulSet)
    yield Replicas(
        workload.template,
        workload.replicas,
        claim_templates=workload.volume_claim_templates,
        first_ordinal=workload.ordinals.start,
    )


def _daemon_set(spec: Json) -> Iterator[Replicas]:
    yield Replicas(converted(spec, _Replicated).template, None)


def _job(spec: Json) -> Iterator[Replicas]:
    yield _at_once(converted(spec, _Job))


def _cron_job(spec: Json) -> Iterator[Replicas]:
    yield _at_once(converted(spec, _CronJob).job_template.spec)


def _job_set(spec: Json) -> Iterator[Replicas]:
    for replicated in converted(spec, _JobSet).replicated_jobs:
        job = _at_once(replicated.template.spec)
        pods = job.pods or 0
        yield Replicas(job.template, _product(replicated.replicas, pods), replicated.name, pods)


def _at_once(job: _Job) -> Replicas:
    pods = job.parallelism if job.completions is None else min(job.parallelism, job.completions)
    return Replicas(job.template, pods)


def _volcano_job(spec: Json) -> Iterator[Replicas]:
    for task in converted(spec, _VolcanoJob).tasks:
        yield Replicas(task.template, task.replicas, task.name)


def volcano_group(spec: Json) -> PodGroupSpec:
    """Returns the PodGroup that Volcano would create for a Job, with its webhook's defaults."""
    job = converted(spec, _VolcanoJob)
    minimums = [(task.name, task.minimum) for task in job.tasks]
    by_task = {name: pods for name, pods in minimums if name}
    return PodGroupSpec(job.min_available or sum(pods for _, pods in minimums), by_task)


def in_volcano_group(replicas: Replicas, name: str) -> Replicas:
    if not (template := replicas.template):
        return replicas
    metadata = converted(template.get("metadata", {}), dict)
    added = {volcano.GROUP_ANNOTATIONS[0]: name, volcano.TASK: replicas.role}
    annotations = converted(metadata.get("annotations", {}), dict) | added
    metadata = metadata | {"annotations": annotations}
    return replicas._replace(template=template | {"metadata": metadata})


def _leader_worker_set(spec: Json) -> Iterator[Replicas]:
    workload = converted(spec, _LeaderWorkerSet)
    group = workload.leader_worker_template
    yield Replicas(group.leader_template or group.worker_template, workload.replicas, "leader")
    workers = group.size - 1
    yield Replicas(group.worker_template, _product(workload.replicas, workers), "worker", workers)


def _kubeflow_job(spec: Json) -> Iterator[Replicas]:
    """Each framework has its own field, such as `pytorchReplicaSpecs`."""
    for roles in (value for field, value in spec.items() if str(field).endswith("ReplicaSpecs")):
        for role, workload in converted(roles, dict[str, _Replicated]).items():
            yield Replicas(workload.template, workload.replicas, role.lower())


def _train_job(spec: Json) -> Iterator[Replicas]:
    """A TrainJob states only the resources. The rest of the pod spec is in a TrainingRuntime."""
    trainer = converted(spec, _TrainJob).trainer
    if trainer.resources_per_node:
        container = {"name": "node", "resources": trainer.resources_per_node}
        yield Replicas({"spec": {"containers": [container]}}, trainer.num_nodes, "node")


def _ray_cluster(spec: Json) -> Iterator[Replicas]:
    yield from _ray_groups(converted(spec, _RayCluster))


def _ray_owner(spec: Json) -> Iterator[Replicas]:
    """A RayJob that selects an existing cluster has no cluster spec, and makes no pods."""
    owner = converted(spec, _RayOwner)
    if cluster := owner.ray_cluster_spec or owner.ray_cluster_config:
        yield from _ray_groups(cluster)


def _ray_groups(cluster: _RayCluster) -> Iterator[Replicas]:
    yield Replicas(cluster.head_group_spec.template, 1, "head")
    for group in cluster.worker_group_specs:
        replicas = min(max(group.replicas, group.min_replicas), group.max_replicas)
        count = 0 if group.suspend else _product(replicas, group.num_of_hosts)
        yield Replicas(group.template, count, group.group_name)


def _product(first: int, second: int) -> int:
    """The result is negative if either count is, so that two wrong counts make no valid one."""
    return min(first, second) if min(first, second) < 0 else first * second


def converted(written: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(written, kind)
    except msgspec.ValidationError as error:
        hint = "; put the value in quotes" if str(error).startswith("Expected `str`") else ""
        raise InputError(f"{str(error).replace('$.', '')}{hint}") from None


VOLCANO_JOB = "batch.volcano.sh", "Job"
KUBEFLOW_JOBS = ("PyTorchJob", "TFJob", "MPIJob", "XGBoostJob", "PaddleJob", "JAXJob", "MXJob")
# The keys are an API group and a kind. Every built-in kind has the group "".
WORKLOADS: dict[tuple[str, str], Callable[[Json], Iterator[Replicas]]] = {
    ("", "Deployment"): _replicated,
    ("", "ReplicaSet"): _replicated,
    ("", "StatefulSet"): _stateful_set,
    ("", "ReplicationController"): _replicated,
    ("", "DaemonSet"): _daemon_set,
    ("", "Job"): _job,
    ("", "CronJob"): _cron_job,
    VOLCANO_JOB: _volcano_job,
    ("leaderworkerset.x-k8s.io", "LeaderWorkerSet"): _leader_worker_set,
    ("jobset.x-k8s.io", "JobSet"): _job_set,
    **{("kubeflow.org", kind): _kubeflow_job for kind in KUBEFLOW_JOBS},
    ("kubeflow.org", "Notebook"): _replicated,
    ("trainer.kubeflow.org", "TrainJob"): _train_job,
    ("ray.io", "RayCluster"): _ray_cluster,
    ("ray.io", "RayJob"): _ray_owner,
    ("ray.io", "RayService"): _ray_owner,
}
