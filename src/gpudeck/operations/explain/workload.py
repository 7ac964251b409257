"""Where a workload's pods are, or why one of them waits or is never created."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from gpudeck.admission.mutation import prepare_pod
from gpudeck.dialects.advice import is_ours
from gpudeck.kube.errors import without_admission_prefix
from gpudeck.kube.objects import Pod
from gpudeck.model.errors import InputError
from gpudeck.model.reasons import ReasonCode
from gpudeck.model.wording import counted
from gpudeck.operations.explain.diagnosis.diagnose import Diagnosis
from gpudeck.operations.explain.report import Explanation, WorkloadPod, explanation_of, team_of
from gpudeck.snapshots.snapshot import Snapshot
from gpudeck.workloads.controllers import LiveWorkload
from gpudeck.workloads.documents import Document
from gpudeck.workloads.manifests import read_manifests


def explain_workload(now: Snapshot, workload: LiveWorkload) -> Explanation:
    own, pods = workload.controllers[0].metadata, workload.pods_among(now.pods)
    waiting = [each for each in pods if not (each.spec.node_name or each.is_leaving)]
    explanation = Explanation(own.namespace, own.name, None, "", team=team_of(now, own.namespace))
    if cause := _why_refused(now, workload, pods):
        explanation.summary = f"cannot create its pods: {cause}"
        explanation.waiting = Diagnosis(cause, reason_codes=[ReasonCode.PODS_REFUSED])
    elif waiting:
        first = min(waiting, key=lambda each: each.metadata.creation_timestamp or "")
        explanation = explanation_of(now, first)
        share = f"{len(waiting):,} of {counted(len(pods), 'pod')}"
        explanation.summary = f"has {share} waiting. {first.metadata.name} {explanation.summary}"
    else:
        explanation.summary = f"has {counted(len(pods), 'pod')}, and none waits"
    explanation.name, explanation.kind = own.name, workload.kind.name
    explanation.pods = [WorkloadPod(each.metadata.name, *_place(now, each)) for each in pods]
    return explanation


def _why_refused(now: Snapshot, workload: LiveWorkload, pods: list[Pod]) -> str:
    existing = Counter(
        each.controller.uid for each in pods if each.controller and not each.is_leaving
    )
    for each in workload.controllers:
        uid = each.metadata.uid
        is_short = existing[uid] < each.wanted_pods and not _has_controllers(workload, uid)
        if is_short and uid in workload.failures:
            return without_admission_prefix(workload.failures[uid])
    # Events expire, and a CronJob has none until it is due.
    return "" if pods else next(_webhooks_objections(now, workload), "")


def _has_controllers(workload: LiveWorkload, uid: str) -> bool:
    owners = (owner for each in workload.controllers for owner in each.metadata.owner_references)
    return any(owner.uid == uid for owner in owners)


def _webhooks_objections(now: Snapshot, workload: LiveWorkload) -> Iterator[str]:
    own, written = workload.controllers[0].metadata, []
    with suppress(InputError):
        written = read_manifests([Document(workload.written, own.name)], now, own.namespace).pods
    for each in {id(each.template): each for each in written}.values():
        if now.settings.webhook and is_ours(each.pod.containers, now.settings):
            try:
                prepare_pod(each.as_reviewed, now.settings)
            except (InputError, msgspec.ValidationError) as error:
                yield f"the webhook pods.gpudeck.io refuses them: {error}"


def _place(now: Snapshot, pod: Pod) -> tuple[str | None, list[int]]:
    ledger, node = now.state.ledger, pod.spec.node_name
    allocation, host = ledger.allocations_on(node).get(pod.metadata.uid), ledger.hosts.get(node)
    if not (allocation and host):
        return node or None, []
    positions = (charge.position_in(host.cards) for charge in allocation.charges)
    return node, sorted(host.cards[each].index for each in positions if each is not None)
