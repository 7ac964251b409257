"""Each card of a node and who holds it, as `status`, `explain` and the dashboard show them."""

from collections import defaultdict
from typing import get_args

import msgspec
from msgspec import field

from gpudeck.cluster.convert import workload_name
from gpudeck.decisions.capacity import FreeRoom
from gpudeck.decisions.probing import why_unproven
from gpudeck.kube.objects import Metadata
from gpudeck.model.cards import Card
from gpudeck.model.errors import UnreadableRecord
from gpudeck.model.grants import GRANT_ANNOTATION, Charge, Grant
from gpudeck.model.kept_room import KeptRoom
from gpudeck.model.usage import CardUsage, ContainerUsage, Protection, Usage
from gpudeck.placement.allocations import Key
from gpudeck.placement.ledger import Host
from gpudeck.snapshots.digest import is_alias
from gpudeck.snapshots.snapshot import Snapshot


class Record(msgspec.Struct, rename="camel", kw_only=True):
    pass


class ContainerOnCard(Record):
    name: str
    memory_mib: int = field(name="memoryMiB")
    compute_percent: int
    used_mib: int | None = field(name="usedMiB")
    utilisation_percent: int | None


class PodOnCard(Record):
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
    workload: str | None = None
    """Such as `deployment/web`."""
    containers: tuple[ContainerOnCard, ...] = ()
    """Only if its agent reports several on the card."""
    excess_mib: int = field(name="excessMiB", default=0)
    """The most that the pod has lately used beyond `memory_mib`."""


class KeptOnCard(Record):
    purpose: str
    memory_mib: int = field(name="memoryMiB")
    pod: str | None
    """With its namespace. None if it is not among those that are named."""


class CardReport(Record):
    index: int
    uuid: str
    model: str
    memory_mib: int = field(name="memoryMiB")
    reserved_mib: int = field(name="reservedMiB")
    foreign_mib: int = field(name="foreignMiB")
    granted_mib: int = field(name="grantedMiB")
    excess_mib: int = field(name="excessMiB")
    """What its pods use beyond their grants."""
    free_mib: int = field(name="freeMiB")
    """What a new pod could get: 0 on a card that takes none."""
    compute_percent: int
    used_mib: int | None = field(name="usedMiB")
    utilisation_percent: int | None
    idle: bool
    fault: str | None
    pods: list[PodOnCard]
    unnamed_pods: int
    """Those of other namespaces than the one that is shown."""
    kept_mib: int = field(name="keptMiB")
    """What would be free but for `kept`."""
    kept: list[KeptOnCard]
    profile: str | None = None
    parent: str | None = None
    """A UUID. Only a MIG slice has these two."""


class EnforcementReport(Record):
    """What holds a new share to its size, on the node's cards of one model."""

    model: str
    protection: Protection
    reason: str | None
    """Why the protection is not the strongest that the settings allow."""


class NodeReport(Record):
    name: str
    closed: str | None
    caveat: str | None
    cards: list[CardReport]
    enforcement: list[EnforcementReport]
    """Empty unless the setting `enforcement` is `auto`."""


class NodeReporter:
    """For use while the snapshot keeps its room. `namespace` limits which pods are named."""

    def __init__(self, now: Snapshot, namespace: str | None = None) -> None:
        self.free = FreeRoom(now.state)
        self._now = now
        self._namespace = namespace
        self._kept = defaultdict[str, list[KeptRoom]](list)
        for room in now.kept_rooms:
            self._kept[room.node].append(room)

    def card(self, host: Host, uuid: str) -> CardReport:
        """It reads only that card's pods."""
        return next(each for each in self.report(host, uuid).cards if each.uuid == uuid)

    def report(self, host: Host, only_card: str | None = None) -> NodeReport:
        ledger, free, usage = self._now.state.ledger, self.free, self._now.usage_on(host.name)
        readings = {each.uuid: each for each in usage.cards} if usage else {}
        uses = ledger.uses(host.name, without=free.kept_keys)
        column = ledger.table.columns[host.name]
        holders, cards = self._holders(host, usage, only_card), []
        for position, (card, use) in enumerate(zip(host.cards, uses, strict=True)):
            reading = readings.get(card.uuid, CardUsage(uuid=card.uuid))
            cards.append(
                CardReport(
                    index=card.index,
                    uuid=card.uuid,
                    model=card.model,
                    memory_mib=card.memory_mib,
                    reserved_mib=card.reserved_mib,
                    foreign_mib=card.foreign_mib,
                    granted_mib=max(use.memory_mib, card.offered_mib * use.whole),
                    excess_mib=use.excess_mib,
                    free_mib=int(free.free_mib[position, column]),
                    compute_percent=use.compute_percent,
                    used_mib=reading.used_mib,
                    utilisation_percent=reading.utilisation_percent,
                    idle=bool(free.idle[position, column]),
                    fault=card.fault or None,
                    pods=holders[position],
                    unnamed_pods=use.pods - len(holders[position]),
                    kept_mib=int(free.kept_mib[position, column]),
                    kept=self._kept_on(host, card),
                    profile=card.profile or None,
                    parent=card.parent or None,
                )
            )
        return NodeReport(
            name=host.name,
            closed=free.why_closed(host.name),
            caveat=usage.caveat or None if usage else None,
            cards=sorted(cards, key=lambda card: card.index),
            enforcement=[
                EnforcementReport(
                    model=proof.model,
                    protection=proof.protection,
                    reason=why_unproven(ledger, host, proof) or None,
                )
                for proof in host.proofs
            ],
        )

    def _holders(
        self, host: Host, usage: Usage | None, only_card: str | None
    ) -> list[list[PodOnCard]]:
        """Of each card."""
        state = self._now.state
        seen: defaultdict[tuple[Key, str], list[ContainerUsage]] = defaultdict(list)
        for each in usage.containers if usage else ():
            seen[each.pod, each.uuid].append(each)
        holders: list[list[PodOnCard]] = [[] for _ in host.cards]
        for uid, allocation in state.ledger.allocations_on(host.name).items():
            is_named = allocation.charges and self._namespace in (None, allocation.namespace)
            if only_card and not any(
                host.cards[position].uuid == only_card
                for charge in allocation.charges
                for position in charge.positions_in(host.cards)
            ):
                continue
            if not (is_named and (pod := self._now.pod(uid))):
                continue
            own, team = pod.metadata, state.teams.of(allocation.namespace)
            for charge in allocation.charges:
                # The protection to show until the agent has seen the pod's processes.
                unseen: Protection | None = "watchdog" if usage else None
                if charge.whole or not state.settings.enforces(own.namespace):
                    unseen = "whole" if charge.whole else "none"
                for position in charge.positions_in(host.cards):
                    card = host.cards[position]
                    holder = _holder(own, charge, card, seen[uid, card.uuid], unseen)
                    holder.team = team.name if team and not is_alias(team.name) else None
                    holder.idle_seconds = usage.idle_seconds.get(own.uid) if usage else None
                    holder.excess_mib = host.excess_mib(uid, charge, card)
                    holder.workload = workload_name(pod)
                    holders[position].append(holder)
        return holders

    def _kept_on(self, host: Host, card: Card) -> list[KeptOnCard]:
        kept: list[KeptOnCard] = []
        for room in self._kept.get(host.name, ()):
            pod = self._now.pod(room.pod)
            name = pod and self._namespace in (None, pod.metadata.namespace) and pod.full_name
            kept += (
                KeptOnCard(purpose=room.purpose, memory_mib=share.memory_mib, pod=name or None)
                for share in room.shares
                if share.uuid == card.uuid
            )
        return kept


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
        containers=_containers(pod, card, seen) if len(seen) > 1 else (),
    )


def _containers(
    pod: Metadata, card: Card, seen: list[ContainerUsage]
) -> tuple[ContainerOnCard, ...]:
    try:
        granted = Grant.decode(pod.annotations.get(GRANT_ANNOTATION, "")).containers
    except UnreadableRecord:
        return ()
    return tuple(
        ContainerOnCard(
            name=each.container,
            memory_mib=share.memory_mib,
            compute_percent=share.compute_percent,
            used_mib=each.used_mib,
            utilisation_percent=each.utilisation_percent,
        )
        for each in seen
        for share in granted.get(each.container, ())
        if share.uuid == card.uuid
    )


def _total(readings: list[int | None]) -> int | None:
    return sum(filter(None, readings)) if readings and None not in readings else None
