"""Every card and who holds it. This is also the JSON that `gpudeck status` prints."""

from collections import defaultdict
from typing import get_args

import msgspec
from msgspec import field

from gpudeck.cluster.snapshot import Snapshot
from gpudeck.dialects.rivals import names_any_card
from gpudeck.kube.objects import Metadata, Pod
from gpudeck.model.cards import Card
from gpudeck.model.grants import Charge
from gpudeck.model.usage import CardUsage, ContainerUsage, Protection
from gpudeck.placement.ledger import Host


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
    """The weakest of its containers'. None if its agent cannot be heard."""
    caveat: str | None
    over_share: bool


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


class Report(_Record):
    free_whole_cards: int
    largest_free_share_mib: int = field(name="largestFreeShareMiB")
    nodes: list[NodeReport]
    waiting: list[Note]
    unknown: list[Note]
    """Bound pods whose cards are not known."""


def report_of(snapshot: Snapshot, *, namespace: str | None = None) -> Report:
    """`namespace` limits which pods are named. Every pod is counted."""
    ledger = snapshot.state.ledger
    named = {
        pod.metadata.uid: pod
        for pod in snapshot.pods
        if namespace in (None, pod.metadata.namespace)
    }
    nodes = [
        node_report(snapshot, host, named)
        for host in ledger.hosts.values()
        if host.cards or host.closed
    ]
    cards = [card for node in nodes for card in node.cards]
    ours = {node.name for node in nodes}
    waiting, unknown = [], []
    for pod in named.values():
        if not pod.spec.node_name and names_any_card(pod.containers):
            waiting.append(_note(pod, pod.why_unscheduled or "not tried yet"))
        elif pod.spec.node_name in ours and (problem := snapshot.why_unknown(pod)):
            unknown.append(_note(pod, problem))
    return Report(
        free_whole_cards=sum(card.idle for card in cards),
        largest_free_share_mib=max((card.free_mib for card in cards), default=0),
        nodes=nodes,
        waiting=waiting,
        unknown=unknown,
    )


def node_report(snapshot: Snapshot, host: Host, named: dict[str, Pod]) -> NodeReport:
    ledger, usage = snapshot.state.ledger, snapshot.usage.get(host.name)
    of_cards = {each.uuid: each for each in usage.cards} if usage else {}
    of_pods: defaultdict[tuple[str, str], list[ContainerUsage]] = defaultdict(list)
    for each in usage.containers if usage else ():
        of_pods[each.pod, each.uuid].append(each)
    holders: list[list[PodOnCard]] = [[] for _ in host.cards]
    for uid, allocation in ledger.allocations_on(host.name).items():
        for charge in allocation.charges if uid in named else ():
            for position in host.positions_of(charge):
                card, pod = host.cards[position], named[uid].metadata
                # Until the agent's next check, only what needs no seeing is known.
                unseen: Protection | None = "watchdog" if usage else None
                if charge.whole or not snapshot.settings.enforces(pod.namespace):
                    unseen = "whole" if charge.whole else "none"
                holders[position].append(
                    _holder(pod, charge, card, of_pods[uid, card.uuid], unseen)
                )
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
        closed=host.closed or None,
        caveat=usage.caveat or None if usage else None,
        cards=sorted(cards, key=lambda card: card.index),
    )


def _holder(
    pod: Metadata, charge: Charge, card: Card, seen: list[ContainerUsage], unseen: Protection | None
) -> PodOnCard:
    # A container that is not on the card, such as a finished init container, proves nothing.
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
