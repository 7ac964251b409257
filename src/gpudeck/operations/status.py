"""Every card and who holds it. This is also the JSON that `gpudeck status` prints."""

from collections import defaultdict
from collections.abc import Mapping
from typing import get_args

import msgspec
from msgspec import field

from gpudeck.cluster.snapshot import Snapshot, of_live_cluster
from gpudeck.cluster.team_reports import TeamReport, team_reports
from gpudeck.dialects.rivals import names_any_card
from gpudeck.kube.client import Client
from gpudeck.kube.fit_errors import nodes_by_message, without_preemption
from gpudeck.kube.objects import Metadata, Pod
from gpudeck.model.cards import Card
from gpudeck.model.errors import InputError, quoted
from gpudeck.model.grants import Charge
from gpudeck.model.usage import CardUsage, ContainerUsage, Protection
from gpudeck.operations.gangs import GangReport, GatheringReport, gang_reports, gathering_report
from gpudeck.placement.allocations import Key
from gpudeck.placement.ledger import Host
from gpudeck.placement.reasons import in_one_line


class _Record(msgspec.Struct, rename="camel", kw_only=True):
    pass


class PodOnCard(_Record):
    namespace: str
    name: str
    memory_mib: int = field(name="memoryMiB")
    compute_percent: int
    whole: bool
    used_mib: int | None = field(name="usedMiB")
    utilisation_percent: int | None
    protection: Protection | None
    """The weakest of its containers'. None if the node's agent is silent."""
    caveat: str | None
    over_share: bool
    team: str | None = None
    idle_seconds: int | None = None
    """How long the pod has computed nothing. None if it is busy, or that is not known."""


class CardReport(_Record):
    index: int
    uuid: str
    model: str
    memory_mib: int = field(name="memoryMiB")
    reserved_mib: int = field(name="reservedMiB")
    foreign_mib: int = field(name="foreignMiB")
    granted_mib: int = field(name="grantedMiB")
    free_mib: int = field(name="freeMiB")
    """What a new pod could get: 0 on a card that is out of service."""
    compute_percent: int
    used_mib: int | None = field(name="usedMiB")
    utilisation_percent: int | None
    idle: bool
    fault: str | None
    pods: list[PodOnCard]


class NodeReport(_Record):
    name: str
    closed: str | None
    caveat: str | None
    cards: list[CardReport]


class Note(_Record):
    namespace: str
    name: str
    reason: str


class Status(_Record):
    free_whole_cards: int
    largest_free_share_mib: int = field(name="largestFreeShareMiB")
    nodes: list[NodeReport]
    waiting: list[Note]
    unknown: list[Note]
    """Bound pods whose cards are not known."""
    teams: list[TeamReport] = []
    gangs: list[GangReport] = []
    gathering: GatheringReport | None = None
    """The pod or gang for which room is being gathered. No new pod gets that room."""


async def live_status(client: Client, node: str | None, namespace: str | None) -> Status:
    now = await of_live_cluster(client)
    if node and not any(each.metadata.name == node for each in now.nodes):
        raise InputError(f"the cluster has no node {quoted(node)}")
    return status_of(now, node=node, namespace=namespace)


def status_of(
    snapshot: Snapshot, *, node: str | None = None, namespace: str | None = None
) -> Status:
    """`namespace` limits which pods are named. Every pod is counted."""
    ledger = snapshot.state.ledger
    named: dict[Key, Pod] = {
        pod.metadata.uid: pod
        for pod in snapshot.pods
        if namespace in (None, pod.metadata.namespace)
    }
    nodes = [
        node_report(snapshot, host, named)
        for host in ledger.hosts.values()
        if (host.cards or host.closed) and node in (None, "", host.name)
    ]
    cards = [card for each in nodes for card in each.cards]
    ours = {each.name for each in nodes}
    waiting, unknown = [], []
    for pod in named.values():
        is_member = snapshot.state.gangs.of(pod.metadata.uid) is not None
        if not pod.spec.node_name and (
            is_member or names_any_card(pod.containers, snapshot.settings)
        ):
            waiting.append(_note(pod, pod.why_unscheduled or "not tried yet"))
        elif pod.spec.node_name in ours and (problem := snapshot.why_unknown(pod)):
            unknown.append(_note(pod, problem))
    gathering = gathering_report(snapshot)
    return Status(
        free_whole_cards=sum(card.idle for card in cards),
        largest_free_share_mib=max((card.free_mib for card in cards), default=0),
        nodes=nodes,
        waiting=waiting,
        unknown=unknown,
        teams=[
            each for each in team_reports(snapshot.state) if namespace in (None, *each.namespaces)
        ],
        gangs=[
            each for each in gang_reports(snapshot.state) if namespace in (None, each.namespace)
        ],
        gathering=gathering if gathering and namespace in (None, gathering.namespace) else None,
    )


def node_report(snapshot: Snapshot, host: Host, named: Mapping[Key, Pod]) -> NodeReport:
    ledger, usage = snapshot.state.ledger, snapshot.usage.get(host.name)
    of_cards = {each.uuid: each for each in usage.cards} if usage else {}
    of_pods: defaultdict[tuple[Key, str], list[ContainerUsage]] = defaultdict(list)
    for each in usage.containers if usage else ():
        of_pods[each.pod, each.uuid].append(each)
    holders: list[list[PodOnCard]] = [[] for _ in host.cards]
    for uid, allocation in ledger.allocations_on(host.name).items():
        for charge in allocation.charges if uid in named else ():
            for position in charge.positions_in(host.cards):
                card, pod = host.cards[position], named[uid].metadata
                # The protection to show until the agent has seen the pod's processes.
                unseen: Protection | None = "watchdog" if usage else None
                if charge.whole or not snapshot.settings.enforces(pod.namespace):
                    unseen = "whole" if charge.whole else "none"
                holder = _holder(pod, charge, card, of_pods[uid, card.uuid], unseen)
                holder.team = (
                    team.name if (team := snapshot.state.teams.of(pod.namespace)) else None
                )
                holder.idle_seconds = usage.idle_seconds.get(pod.uid) if usage else None
                holders[position].append(holder)
    cards = []
    for card, use, pods in zip(host.cards, ledger.uses(host.name), holders, strict=True):
        in_service = not (host.closed or card.fault)
        reading = of_cards.get(card.uuid, CardUsage(uuid=card.uuid))
        cards.append(
            CardReport(
                index=card.index,
                uuid=card.uuid,
                model=card.model,
                memory_mib=card.memory_mib,
                reserved_mib=card.reserved_mib,
                foreign_mib=card.foreign_mib,
                granted_mib=max(use.memory_mib, card.offered_mib * use.whole),
                free_mib=use.free_mib(card) if in_service else 0,
                compute_percent=use.compute_percent,
                used_mib=reading.used_mib,
                utilisation_percent=reading.utilisation_percent,
                idle=in_service and use.leaves_idle(card),
                fault=card.fault or None,
                pods=pods,
            )
        )
    return NodeReport(
        name=host.name,
        closed=host.closed.message if host.closed else None,
        caveat=usage.caveat or None if usage else None,
        cards=sorted(cards, key=lambda card: card.index),
    )


def _holder(
    pod: Metadata, charge: Charge, card: Card, seen: list[ContainerUsage], unseen: Protection | None
) -> PodOnCard:
    # A container that uses nothing, such as a finished init container, says nothing of the limit.
    telling = [each for each in seen if each.used_mib] or seen
    weakest = min(
        telling, key=lambda each: get_args(Protection).index(each.protection), default=None
    )
    return PodOnCard(
        namespace=pod.namespace,
        name=pod.name,
        memory_mib=charge.memory_mib or card.offered_mib,
        compute_percent=charge.compute_percent,
        whole=charge.whole,
        used_mib=_total([each.used_mib for each in seen]),
        utilisation_percent=_total([each.utilisation_percent for each in seen]),
        protection=weakest.protection if weakest else unseen,
        caveat=weakest.caveat or None if weakest else None,
        over_share=any(each.is_over for each in seen),
    )


def _total(readings: list[int | None]) -> int | None:
    return sum(filter(None, readings)) if readings and None not in readings else None


def _note(pod: Pod, reason: str) -> Note:
    return Note(namespace=pod.metadata.namespace, name=pod.metadata.name, reason=reason)


def brief(message: str) -> str:
    """kube-scheduler's message on a waiting pod, with the most common reason first."""
    counts = nodes_by_message(message)
    return in_one_line(counts) if counts else without_preemption(message)
