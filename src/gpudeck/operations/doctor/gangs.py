"""Jobs that should be gangs, and gangs that something outside gpudeck keeps waiting."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from datetime import datetime, timedelta

from gpudeck.dialects.gangs import SIZE
from gpudeck.dialects.rivals import names_any_card
from gpudeck.kube.objects import Pod
from gpudeck.operations.doctor.findings import Context, Finding
from gpudeck.snapshots.snapshot import Snapshot

_UNTRIED = timedelta(seconds=60)


async def gangs(context: Context) -> AsyncIterator[Finding]:
    for finding in (*_partly_placed_jobs(context.now), *_hindered_gangs(context.now)):
        yield finding


def _partly_placed_jobs(now: Snapshot) -> Iterator[Finding]:
    jobs: defaultdict[str, list[Pod]] = defaultdict(list)
    for pod in now.pods:
        is_alone = not pod.is_leaving and now.state.gangs.of(pod.metadata.uid) is None
        job = pod.controller if pod.controller and pod.controller.kind.endswith("Job") else None
        if job and is_alone and names_any_card(pod.containers, now.settings):
            jobs[f"{pod.metadata.namespace}/{job.kind.lower()}/{job.name}"].append(pod)
    for name, pods in jobs.items():
        bound = sum(bool(each.spec.node_name) for each in pods)
        if bound and any(each.why_unscheduled and not each.spec.scheduling_gates for each in pods):
            yield Finding(
                f"{bound} of its {len(pods)} pods hold cards while the rest wait; it is no gang",
                f'if its pods need each other, put {SIZE}: "{len(pods)}" in its pod template\'s '
                "annotations",
                name,
                # Many Jobs are of pods that each work alone.
                is_warning=True,
            )


def _hindered_gangs(now: Snapshot) -> Iterator[Finding]:
    state, pods = now.state, {each.metadata.uid: each for each in now.pods}
    for name, gang in sorted(state.gangs.by_name.items()):
        if (group := state.gangs.pod_group(name)) and gang.waiting and group.ignored_fields:
            yield Finding(
                f"gpudeck does not read its PodGroup's {' or '.join(group.ignored_fields)}",
                "to keep it within a rack or a zone, give its pods gpudeck.io/gang-topology",
                str(name),
                is_warning=True,
            )
        for pod in [pods[uid] for uid in gang.elsewhere if _is_untried(now, pods[uid])][:1]:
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


def _is_untried(now: Snapshot, pod: Pod) -> bool:
    created = pod.metadata.creation_timestamp
    is_old = created and now.state.clock.now() - datetime.fromisoformat(created) > _UNTRIED
    return bool(is_old) and not pod.why_unscheduled
