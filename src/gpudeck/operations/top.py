"""Granted beside used memory, as `gpudeck top -o json` prints it."""

import msgspec
from msgspec import field

from gpudeck.operations.reports.cards import CardReport, ContainerOnCard, PodOnCard
from gpudeck.operations.status import Status


class Use(msgspec.Struct, rename="camel", kw_only=True):
    node: str
    card: int
    profile: str | None
    """Set if it is a MIG slice of that card."""
    granted_mib: int = field(name="grantedMiB")
    used_mib: int | None = field(name="usedMiB")
    utilisation_percent: int | None
    compute_percent: int
    """What is reserved."""


class CardTop(Use, kw_only=True):
    model: str
    memory_mib: int = field(name="memoryMiB")


class ContainerTop(Use, kw_only=True):
    name: str


class PodTop(Use, kw_only=True):
    namespace: str
    name: str
    team: str | None
    idle_seconds: int | None
    containers: list[ContainerTop]
    """Only if it has several on the card."""


def uses_of(report: Status, *, idle_for_s: int | None = None) -> tuple[list[PodTop], list[CardTop]]:
    """With `idle_for_s`, only the pods that have been idle for that long, and their cards."""

    def is_shown(pod: PodOnCard) -> bool:
        return idle_for_s is None or (
            pod.idle_seconds is not None and pod.idle_seconds >= idle_for_s
        )

    pods, cards = [], []
    for node in report.nodes:
        for card in (each for each in node.cards if any(map(is_shown, each.pods))):
            cards.append(
                CardTop(
                    node=node.name,
                    card=card.index,
                    profile=card.profile,
                    model=card.model,
                    memory_mib=card.memory_mib,
                    granted_mib=card.granted_mib,
                    used_mib=card.used_mib,
                    utilisation_percent=card.utilisation_percent,
                    compute_percent=card.compute_percent,
                )
            )
            pods += [
                PodTop(
                    namespace=each.namespace,
                    name=each.name,
                    team=each.team,
                    idle_seconds=each.idle_seconds,
                    node=node.name,
                    card=card.index,
                    profile=card.profile,
                    granted_mib=each.memory_mib,
                    used_mib=each.used_mib,
                    utilisation_percent=each.utilisation_percent,
                    compute_percent=each.compute_percent,
                    containers=[_of_container(node.name, card, own) for own in each.containers],
                )
                for each in filter(is_shown, card.pods)
            ]
    pods.sort(key=lambda each: (each.used_mib is None, (each.used_mib or 0) - each.granted_mib))
    return pods, cards


def _of_container(node: str, card: CardReport, container: ContainerOnCard) -> ContainerTop:
    return ContainerTop(
        name=container.name,
        node=node,
        card=card.index,
        profile=card.profile,
        granted_mib=container.memory_mib,
        used_mib=container.used_mib,
        utilisation_percent=container.utilisation_percent,
        compute_percent=container.compute_percent,
    )
