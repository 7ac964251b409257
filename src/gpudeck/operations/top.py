"""Granted beside used memory, as `gpudeck top -o json` prints it."""

import msgspec
from msgspec import field

from gpudeck.operations.cards import PodOnCard
from gpudeck.operations.status import Status


class Use(msgspec.Struct, rename="camel", kw_only=True):
    node: str
    card: int
    granted_mib: int = field(name="grantedMiB")
    used_mib: int | None = field(name="usedMiB")
    utilisation_percent: int | None


class CardTop(Use, kw_only=True):
    model: str
    memory_mib: int = field(name="memoryMiB")


class PodTop(Use, kw_only=True):
    namespace: str
    name: str
    team: str | None
    idle_seconds: int | None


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
                    model=card.model,
                    memory_mib=card.memory_mib,
                    granted_mib=card.granted_mib,
                    used_mib=card.used_mib,
                    utilisation_percent=card.utilisation_percent,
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
                    granted_mib=each.memory_mib,
                    used_mib=each.used_mib,
                    utilisation_percent=each.utilisation_percent,
                )
                for each in filter(is_shown, card.pods)
            ]
    pods.sort(key=lambda each: (each.used_mib is None, (each.used_mib or 0) - each.granted_mib))
    return pods, cards
