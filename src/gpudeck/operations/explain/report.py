"""Where a pod is and which cards it has, or else why it waits."""

import msgspec
from msgspec import field

from gpudeck.fairshare.reports import TeamReport
from gpudeck.kube.objects import Pod
from gpudeck.model.errors import UnreadableRecord
from gpudeck.model.grants import GRANT_ANNOTATION, Grant
from gpudeck.model.quantities import format_mib
from gpudeck.model.usage import Protection
from gpudeck.operations.explain.diagnosis.diagnose import Diagnosis, diagnose
from gpudeck.operations.reports.gangs import GangReport, gang_report
from gpudeck.snapshots.snapshot import Snapshot


class Device(msgspec.Struct, rename="camel", kw_only=True):
    container: str
    cuda_device: int
    index: int
    uuid: str
    model: str | None
    memory_mib: int = field(name="memoryMiB")
    compute_percent: int
    whole: bool
    used_mib: int | None = field(name="usedMiB")
    protection: Protection | None
    caveat: str | None
    excess_mib: int = field(name="excessMiB")
    """What the whole pod uses of this card beyond its grant."""


class WorkloadPod(msgspec.Struct):
    name: str
    node: str | None
    cards: list[int]


class Explanation(msgspec.Struct, rename="camel"):
    namespace: str
    name: str
    node: str | None
    summary: str
    devices: list[Device] = []
    waiting: Diagnosis | None = None
    team: TeamReport | None = None
    gang: GangReport | None = None
    waiting_since: str | None = None
    kind: str = "Pod"
    pods: list[WorkloadPod] = []
    """A workload's. `waiting` is then about the one that has waited longest."""


def explanation_of(now: Snapshot, pod: Pod) -> Explanation:
    explanation = _explanation(now, pod)
    explanation.team = team_of(now, pod.metadata.namespace)
    if gang := now.state.gangs.of(pod.metadata.uid):
        explanation.gang = gang_report(now.state, gang)
    if explanation.waiting:
        explanation.waiting_since = pod.metadata.creation_timestamp
    return explanation


def team_of(now: Snapshot, namespace: str) -> TeamReport | None:
    reports = now.team_reports() if now.state.teams.of(namespace) else ()
    return next((each for each in reports if namespace in each.namespaces), None)


def _explanation(now: Snapshot, pod: Pod) -> Explanation:
    names, node = (pod.metadata.namespace, pod.metadata.name), pod.spec.node_name
    if pod.is_finished:
        return Explanation(*names, node or None, "has finished, and holds nothing")
    if not node:
        diagnosis = diagnose(now, pod)
        return Explanation(*names, None, f"waits: {diagnosis.cause}", waiting=diagnosis)
    try:
        grant = Grant.decode(pod.metadata.annotations.get(GRANT_ANNOTATION, ""))
    except UnreadableRecord:
        return Explanation(*names, node, f"is on {node}, {_without_grant(now, pod)}")
    host, usage = now.state.ledger.hosts.get(node), now.usage_on(node)
    models = {card.uuid: card.model for card in host.cards} if host else {}
    seen = (
        {(each.pod, each.container, each.uuid): each for each in usage.containers} if usage else {}
    )
    excess_mib = {
        card.uuid: host.excess_mib(pod.metadata.uid, charge, card)
        for charge in grant.charges_of(pod.containers)
        if host
        for card in host.cards
        if card.uuid == charge.card
    }
    devices = []
    for container, shares in grant.containers.items():
        for number, share in enumerate(shares):
            use = seen.get((pod.metadata.uid, container, share.uuid))
            devices.append(
                Device(
                    container=container,
                    cuda_device=number,
                    index=share.index,
                    uuid=share.uuid,
                    model=models.get(share.uuid),
                    memory_mib=share.memory_mib,
                    compute_percent=share.compute_percent,
                    whole=share.whole,
                    used_mib=use.used_mib if use else None,
                    protection=use.protection if use else None,
                    caveat=use.caveat or None if use else None,
                    excess_mib=excess_mib.get(share.uuid, 0),
                )
            )
    refusal = f", whose runtime refuses to start it: {pod.start_error}" if pod.start_error else ""
    return Explanation(*names, node, f"is on {node}{refusal}", devices)


def _without_grant(now: Snapshot, pod: Pod) -> str:
    if problem := now.why_unknown(pod):
        return f"and its cards are not known, since {problem}"
    allocation = now.state.ledger.allocations_on(pod.spec.node_name).get(pod.metadata.uid)
    held = [
        f"{'all' if each.whole else format_mib(each.memory_mib)} of card {each.card}"
        for each in (allocation.charges if allocation else ())
    ]
    return f"where another system gave it {', '.join(held)}" if held else "and holds no card"
