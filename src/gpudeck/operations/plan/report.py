"""What `gpudeck plan` answers: where pods would go, and what they would need."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from gpudeck.admission.mutation import advise, prepare_pod
from gpudeck.admission.tolerations import with_tolerations
from gpudeck.cluster.convert import workload_of
from gpudeck.cluster.state import ClusterState
from gpudeck.dialects.advice import is_ours
from gpudeck.fairshare.reports import team_reports
from gpudeck.kube.objects import Metadata, Object, Pod
from gpudeck.kube.selectors import unchecked
from gpudeck.model.errors import InputError
from gpudeck.operations.plan.node_changes import add_nodes, remove_nodes
from gpudeck.operations.plan.planner import PlannedPod, Planner
from gpudeck.operations.plan.purchases import NewNodes, needed_nodes
from gpudeck.snapshots.snapshot import Snapshot
from gpudeck.workloads.documents import Document, located
from gpudeck.workloads.manifests import Manifests, WrittenPod, read_manifests
from gpudeck.workloads.surges import Rollout, UpdateLimits

# A planned pod is younger than every pod in the cluster, whatever this machine's clock says.
_YOUNGEST = "9999-01-01T00:00:00Z"
_MOST_MORE = 1000
_WORKLOADS_COUNTED = 10
_NEVER_CHECKED = (
    "the quotas that Kubernetes counts",
    "other pods' anti-affinity",
    "other resources than CPU, memory and cards",
)


class More(msgspec.Struct, rename="camel"):
    namespace: str
    name: str
    count: int
    at_least: bool


class Plan(msgspec.Struct, rename="camel", omit_defaults=True):
    pods: list[PlannedPod]
    more: list[More] | None = None
    """How many more of each workload would fit, each by itself, after all of `pods`."""
    not_checked: list[str] | None = None
    warnings: list[str] = []
    skipped: list[str] = []
    """The objects that mention a GPU resource, and whose pods are missing from the plan."""
    new_nodes: list[NewNodes] | None = None
    """What would be asked of the autoscaler. None unless there are shapes, and pods lack room."""
    fits_with_new_nodes: bool = False
    rollouts: list[Rollout] = []


def plan_manifests(
    start: Snapshot,
    documents: Sequence[Document],
    namespace: str,
    *,
    more: bool,
    added: Sequence[str] = (),
    removed: Sequence[str] = (),
) -> Plan:
    """`added` are COUNT:SHAPE-OR-NODE. The pods of the `removed` nodes are placed first."""
    add_nodes(start, added)
    plan = Plan([])
    evicted = remove_nodes(start, removed, plan.warnings)
    manifests = read_manifests(documents, start, namespace)
    _apply_limits(start.state, manifests)
    planner = Planner(start)
    again = [
        planner.gangs.rejoin(replace(pod, spec=replace(pod.spec, node_name=""))) for pod in evicted
    ]
    pods = _admitted(start, planner, manifests)
    plan.warnings = [*dict.fromkeys(plan.warnings + manifests.warnings)]
    plan.skipped = manifests.skipped
    for old, pod in zip(evicted, again, strict=True):
        with located(f"pod {pod.full_name}"):
            plan.pods.append(replace(planner.place(pod), evicted_from=old.spec.node_name))
    rolling = _rolling(start, manifests.pods, pods)
    # The old pods of one that runs already are in the ledger, and those of the rest are to come.
    running = [each for each in rolling if _runs(start, each[0])]
    plan.rollouts = [_rollout(planner, *each) for each in running]
    for written, pod in zip(manifests.pods, pods, strict=True):
        with located(f"{written.place}: pod {pod.metadata.name}"):
            plan.pods.append(planner.place(pod))
    own = plan.pods[len(again) :]
    short = {workload_of(pod) for pod, each in zip(pods, own, strict=True) if not each.node}
    plan.rollouts += (
        _rollout(planner, pod, limits)
        for pod, limits in rolling
        if not (_runs(start, pod) or workload_of(pod) in short)
    )
    if start.settings.shapes and (unplaced := planner.gangs.unplaced + planner.unplaced):
        plan.new_nodes, shapes = needed_nodes(start.state, unplaced)
        for pod, planned in zip(again + pods, plan.pods, strict=True):
            planned.new_node_shape = shapes.get(pod.metadata.uid) or None
        plan.fits_with_new_nodes = len(shapes) == sum(not each.node for each in plan.pods)
    if more:
        plan.more = _more(planner, pods, own)
        asked = dict.fromkeys(name for pod in again + pods for name in unchecked(pod.spec))
        plan.not_checked = [
            *asked,
            *["teams, which you may not list"] * (start.teams is None and not start.has_digest),
            *_NEVER_CHECKED,
        ]
    return plan


def _admitted(start: Snapshot, planner: Planner, manifests: Manifests) -> list[Pod]:
    """The pods as the webhook would leave them, each with a UID. It adds to the warnings."""
    pods, template = list[Pod](), None
    for written in manifests.pods:
        with located(f"{written.place}: pod {written.pod.metadata.name}"):
            if written.template is not template:
                template = written.template
                manifests.warnings += (
                    f"{written.place}: {each}" for each in _warnings(written, start)
                )
            written.pod.metadata.uid = f"planned-{len(pods)}"
            written.pod.metadata.creation_timestamp = _YOUNGEST
            pods.append(planner.gangs.expect(with_tolerations(written.pod, start.settings)))
    return pods


def _more(planner: Planner, pods: Sequence[Pod], planned: Sequence[PlannedPod]) -> list[More]:
    workloads = {
        (each.namespace, pod.controller.name if pod.controller else each.name): pod
        for pod, each in zip(pods, planned, strict=True)
        if each.grant
    }
    first = list(workloads.items())[:_WORKLOADS_COUNTED]
    counts = ((names, planner.count_more(pod, most=_MOST_MORE)) for names, pod in first)
    return [More(*names, count, count == _MOST_MORE) for names, count in counts]


def _rolling(
    start: Snapshot, written: Sequence[WrittenPod], pods: Sequence[Pod]
) -> list[tuple[Pod, UpdateLimits]]:
    """One pod of each GPU Deployment that has a surge."""
    found = {
        workload_of(pod): (pod, each.update)
        for each, pod in zip(written, pods, strict=True)
        if each.update
    }
    return [each for each in found.values() if is_ours(each[0].containers, start.settings)]


def _runs(start: Snapshot, pod: Pod) -> bool:
    """Whether the Deployment of a planned pod has pods in the cluster already."""
    planned = workload_of(pod)
    return bool(planned and start.state.ledger.allocations_of(replace(planned, kind="ReplicaSet")))


def _rollout(planner: Planner, pod: Pod, limits: UpdateLimits) -> Rollout:
    assert pod.controller
    fitting = planner.count_more(pod, most=limits.surge)
    stalls = not (fitting or limits.unavailable)
    return Rollout(pod.metadata.namespace, pod.controller.name, limits.surge, fitting, stalls)


def _apply_limits(state: ClusterState, manifests: Manifests) -> None:
    """The manifests' teams, namespaces, quotas and PodGroups hold for all of their pods."""
    unknown = {
        each.pod.metadata.namespace for each in manifests.pods
    } - state.teams.namespaces.known.keys()
    for namespace in (*(Object(Metadata(name)) for name in unknown), *manifests.namespaces):
        state.teams.namespaces.put(namespace)
    for team in manifests.teams:
        if live := state.teams.objects.get(team.metadata.name):
            team.metadata.creation_timestamp = live.metadata.creation_timestamp
        state.teams.put(team)
    for quota in manifests.quotas:
        state.quotas.put(quota)
    for system, group in manifests.pod_groups:
        state.gangs.pod_groups[system].is_installed = True
        state.gangs.pod_groups[system].put(group)
    names = {each.metadata.name for each in manifests.teams}
    for report in (each for each in team_reports(state) if each.name in names):
        manifests.warnings += (f"team {report.name}: {each.message}" for each in report.problems)


def _warnings(written: WrittenPod, start: Snapshot) -> list[str]:
    """What the webhooks would say. One that rewrites the pod is called only for gpudeck's."""
    review = prepare_pod if is_ours(written.pod.containers, start.settings) else advise
    try:
        offered = start.state.nodes.offered
        return review(written.as_reviewed, start.settings, offered=offered).warnings
    except msgspec.ValidationError as error:
        raise InputError(str(error).replace("$.", "spec.")) from None
