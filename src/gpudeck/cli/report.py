"""Every card and who holds it. This is also the JSON that `gpudeck status` prints."""

import msgspec
from msgspec import field

from gpudeck.cli.snapshot import Snapshot
from gpudeck.dialects.rivals import names_any_card
from gpudeck.kube.objects import Pod
from gpudeck.placement.ledger import Host, Ledger


class _Record(msgspec.Struct, rename="camel", kw_only=True):
    pass


class Holder(_Record):
    namespace: str
    name: str
    memory_mib: int = field(name="memoryMiB")
    compute_percent: int
    whole: bool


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
    idle: bool
    fault: str | None
    pods: list[Holder]


class NodeReport(_Record):
    name: str
    closed: str | None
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
    ledger = snapshot.view.ledger
    named = {
        pod.metadata.uid: pod
        for pod in snapshot.pods
        if namespace in (None, pod.metadata.namespace)
    }
    nodes = [
        _node(ledger, host, named) for host in ledger.hosts.values() if host.cards or host.closed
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


def _node(ledger: Ledger, host: Host, named: dict[str, Pod]) -> NodeReport:
    holders: list[list[Holder]] = [[] for _ in host.cards]
    for uid, claim in ledger.claims_on(host.name).items():
        for charge in claim.charges if uid in named else ():
            for position in host.positions_of(charge):
                holders[position].append(
                    Holder(
                        namespace=named[uid].metadata.namespace,
                        name=named[uid].metadata.name,
                        memory_mib=charge.memory_mib or host.cards[position].offered_mib,
                        compute_percent=charge.compute_percent,
                        whole=charge.whole,
                    )
                )
    cards = []
    for card, use, pods in zip(host.cards, ledger.uses(host.name), holders, strict=True):
        in_service = not (host.closed or card.fault)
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
                idle=in_service and use.leaves_idle(card),
                fault=card.fault or None,
                pods=pods,
            )
        )
    return NodeReport(
        name=host.name, closed=host.closed or None, cards=sorted(cards, key=lambda card: card.index)
    )


def _note(pod: Pod, reason: str) -> Note:
    return Note(namespace=pod.metadata.namespace, name=pod.metadata.name, reason=reason)
