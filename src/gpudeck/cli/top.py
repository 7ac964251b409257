"""`gpudeck top`."""

import msgspec
from msgspec import field
from rich.text import Text

from gpudeck.cli import output
from gpudeck.cli.options import AS_KUBECTL, AllNamespaces, Connection, Namespace, Output
from gpudeck.cli.status import live_report
from gpudeck.operations.status import Report


class _Use(msgspec.Struct, rename="camel", kw_only=True):
    node: str
    card: int
    granted_mib: int = field(name="grantedMiB")
    used_mib: int | None = field(name="usedMiB")
    utilisation_percent: int | None


class _CardUse(_Use, kw_only=True):
    model: str
    memory_mib: int = field(name="memoryMiB")


class _PodUse(_Use, kw_only=True):
    namespace: str
    name: str


async def top(
    node: str | None = None,
    /,
    *,
    namespace: Namespace = None,
    all_namespaces: AllNamespaces = False,
    output_format: Output = None,
    connection: Connection = AS_KUBECTL,
) -> None:
    """Show granted beside used memory. The pods that leave the most unused come first.

    Args:
        node: Only this node.
        namespace: Only this namespace's pods, and their cards.
        all_namespaces: The pods of every namespace, which is the default.
    """
    pods, cards = _uses(await live_report(connection, node, None if all_namespaces else namespace))
    if output_format in ("json", "yaml"):
        output.dump({"pods": pods, "cards": cards}, as_yaml=output_format == "yaml")
    elif not pods:
        output.show(output.plain("No pod holds a card."))
    else:
        figures = ("GRANTED MiB", "USED MiB", "BUSY")
        of_pods = [(f"{each.namespace}/{each.name}", *_cells(each)) for each in pods]
        of_cards = [(*_cells(each), each.model) for each in cards]
        output.show(
            output.table(("POD", "NODE", "CARD", *figures), of_pods),
            Text(),
            output.table(("NODE", "CARD", *figures, "MODEL"), of_cards),
        )


def _uses(report: Report) -> tuple[list[_PodUse], list[_CardUse]]:
    pods, cards = [], []
    for node in report.nodes:
        for card in (each for each in node.cards if each.pods):
            cards.append(
                _CardUse(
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
                _PodUse(
                    namespace=each.namespace,
                    name=each.name,
                    node=node.name,
                    card=card.index,
                    granted_mib=each.memory_mib,
                    used_mib=each.used_mib,
                    utilisation_percent=each.utilisation_percent,
                )
                for each in card.pods
            ]
    pods.sort(key=lambda each: (each.used_mib is None, (each.used_mib or 0) - each.granted_mib))
    return pods, cards


def _cells(use: _Use) -> tuple[str | Text, ...]:
    used = busy = output.plain("unknown", "dim")
    if use.used_mib is not None:
        part = f" ({use.used_mib / use.granted_mib:.0%})" if use.granted_mib else ""
        used = output.plain(f"{use.used_mib}{part}", "red" * (use.used_mib > use.granted_mib))
    if use.utilisation_percent is not None:
        busy = output.plain(f"{use.utilisation_percent}%")
    return use.node, str(use.card), str(use.granted_mib), used, busy
