"""Every card and who holds it. This is also the JSON that `gpudeck status` prints."""

from collections.abc import Hashable, Iterator

from msgspec import field

from gpudeck.cluster.convert import workload_name
from gpudeck.decisions.capacity import Capacity
from gpudeck.dialects.rivals import names_any_card
from gpudeck.fairshare.reports import TeamReport
from gpudeck.kube.client import Client
from gpudeck.kube.listers import Lister
from gpudeck.kube.objects import Pod
from gpudeck.model.errors import InputError, quoted
from gpudeck.operations.explain.diagnosis.diagnose import finding_for
from gpudeck.operations.explain.diagnosis.findings import schedulers_cause
from gpudeck.operations.reports.cards import NodeReport, NodeReporter, Record
from gpudeck.operations.reports.gangs import (
    GangReport,
    GatheringReport,
    gang_reports,
    gathering_report,
)
from gpudeck.snapshots.snapshot import Snapshot
from gpudeck.snapshots.visible import visible_cluster

# For the rest, which have waited least, the cause is kube-scheduler's.
_WORKLOADS_DIAGNOSED = 50


class Note(Record):
    namespace: str
    name: str
    reason: str


class WaitingPod(Note):
    """Its `reason` is kube-scheduler's whole message."""

    cause: str
    """As `explain` gives it."""
    since: str | None
    workload: str | None
    team: str | None
    gang: str | None


class Status(Record):
    free_whole_cards: int
    largest_free_share_mib: int = field(name="largestFreeShareMiB")
    namespace: str | None
    """The one whose pods are named. None for all."""
    largest_share_for_namespace_mib: int | None = field(name="largestShareForNamespaceMiB")
    """What a new pod there could get now, within its team's limits and its quota."""
    total: Capacity
    models: list[Capacity]
    nodes: list[NodeReport]
    waiting: list[WaitingPod]
    """The longest first."""
    unknown: list[Note]
    """Bound pods whose cards are not known."""
    teams: list[TeamReport]
    gangs: list[GangReport]
    gathering: GatheringReport | None
    """The pod or gang for which room is being gathered. No new pod gets that room."""


async def live_status(client: Client, node: str | None, namespace: str | None) -> Status:
    now = await visible_cluster(Lister(client), namespace)
    if node and not any(each.metadata.name == node for each in now.nodes):
        raise InputError(f"the cluster has no node {quoted(node)}")
    return status_of(now, node=node, namespace=namespace)


def status_of(now: Snapshot, *, node: str | None = None, namespace: str | None = None) -> Status:
    """`namespace` limits which pods are named. Every pod is counted."""
    state, namespace = now.state, namespace or now.only_namespace
    hosts = {
        name: host
        for name, host in state.ledger.hosts.items()
        if (host.cards or host.closed) and node in (None, "", name)
    }
    with now.keeping_room():
        reporter = NodeReporter(now, namespace)
        nodes, free = list(map(reporter.report, hosts.values())), reporter.free
        total, models = free.total(hosts), free.by_model(hosts)
        own_mib = free.largest_share_for(namespace, now.quotas, hosts) if namespace else None
    named = [pod for pod in now.pods if namespace in (None, pod.metadata.namespace)]
    gathering = gathering_report(now)
    teams = [each for each in now.team_reports() if namespace in (None, *each.namespaces)]
    return Status(
        free_whole_cards=total.free_whole_cards,
        largest_free_share_mib=total.largest_free_share_mib,
        namespace=namespace,
        largest_share_for_namespace_mib=own_mib,
        total=total,
        models=models,
        nodes=nodes,
        waiting=list(_waiting(now, named, teams)),
        unknown=[
            Note(namespace=pod.metadata.namespace, name=pod.metadata.name, reason=problem)
            for pod in named
            if pod.spec.node_name in hosts and (problem := now.why_unknown(pod))
        ],
        teams=teams,
        gangs=[each for each in gang_reports(state) if namespace in (None, each.namespace)],
        gathering=gathering if gathering and namespace in (None, gathering.namespace) else None,
    )


def _waiting(now: Snapshot, pods: list[Pod], reports: list[TeamReport]) -> Iterator[WaitingPod]:
    state, causes = now.state, dict[Hashable, str]()
    teams = {name: team.name for team in reports for name in team.namespaces}
    unbound = (pod for pod in pods if not pod.spec.node_name)
    for pod in sorted(unbound, key=lambda pod: pod.metadata.creation_timestamp or ""):
        own, gang = pod.metadata, state.gangs.of(pod.metadata.uid)
        if not (gang or names_any_card(pod.containers, now.settings)):
            continue
        alike = own.namespace, (pod.controller or own).name, pod.why_unscheduled
        if alike not in causes and len(causes) < _WORKLOADS_DIAGNOSED:
            causes[alike] = finding_for(now, pod).cause
        yield WaitingPod(
            namespace=own.namespace,
            name=own.name,
            reason=pod.why_unscheduled or "not tried yet",
            cause=causes.get(alike) or schedulers_cause(pod),
            since=own.creation_timestamp,
            workload=workload_name(pod),
            team=teams.get(own.namespace),
            gang=gang.name.name if gang else None,
        )
