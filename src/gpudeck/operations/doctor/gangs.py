"""Finds Jobs that should be gangs, and gangs that something outside gpudeck keeps waiting."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from datetime import timedelta

from gpudeck.dialects.gangs import SIZE
from gpudeck.dialects.rivals import names_any_card
from gpudeck.kube.objects import Pod
from gpudeck.operations.doctor.findings import Context, Finding
from gpudeck.snapshots.snapshot import Snapshot

_UNTRIED = timedelta(seconds=60)


async def gangs(context: Context) -> AsyncIterator[Finding]:
    for finding in (*_partly_placed_jobs(context.snapshot), *_hindered_gangs(context.snapshot)):
        yield finding


def _partly_placed_jobs(snapshot: Snapshot) -> Iterator[Finding]:
    jobs: defaultdict[str, list[Pod]] = defaultdict(list)
    for pod in snapshot.pods:
        is_alone = not pod.is_leaving and snapshot.state.gangs.of(pod.metadata.uid) is None
        job = pod.controller if pod.controller and pod.controller.kind.endswith("Job") else None
        if job and is_alone and names_any_card(pod.containers, snapshot.settings):
            jobs[f"{pod.metadata.namespace}/{job.kind.lower()}/{job.name}"].append(pod)
    for name, pods in jobs.items():
        bound = sum(bool(pod.spec.node_name) for pod in pods)
        if bound and any(pod.why_unscheduled and not pod.spec.scheduling_gates for pod in pods):
            yield Finding(
                f"{bound} of its {len(pods)} pods hold cards while the rest wait; it is no gang",
                f'if its pods need each other, put {SIZE}: "{len(pods)}" in its pod template\'s '
                "annotations",
                name,
                # The pods of many Jobs work independently.
                is_warning=True,
            )


def _hindered_gangs(snapshot: Snapshot) -> Iterator[Finding]:
    state = snapshot.state
    pods = {pod.metadata.uid: pod for pod in snapshot.pods}
    for name, gang in sorted(state.gangs.by_name.items()):
        if (group := state.gangs.pod_group(name)) and gang.waiting and group.ignored_fields:
            yield Finding(
                f"gpudeck does not read its PodGroup's {' or '.join(group.ignored_fields)}",
                "to keep it within a rack or a zone, give its pods gpudeck.io/gang-topology",
                str(name),
                is_warning=True,
            )
        for pod in [pods[uid] for uid in gang.elsewhere if _is_untried(snapshot, pods[uid])][:1]:
            yield Finding(
                f"its member {pod.metadata.name} waits for the scheduler "
                f"{pod.spec.scheduler_name}, which has not tried it",
                f"if that scheduler is gone, add {name.source} to takePodGroups and create the pod "
                "again"
                if name.is_pod_group
                else "create it again, in a namespace that gpudeck takes",
                str(name),
                is_warning=True,
            )


def _is_untried(snapshot: Snapshot, pod: Pod) -> bool:
    age = snapshot.state.clock.now() - pod.metadata.created
    return bool(pod.metadata.creation_timestamp) and age > _UNTRIED and not pod.why_unscheduled
