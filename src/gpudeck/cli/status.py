"""`gpudeck status`."""

import math
import sys
from dataclasses import asdict

from rich.text import Text

from gpudeck import api
from gpudeck.cli import output
from gpudeck.cli.options import AS_KUBECTL, AllNamespaces, Connection, Namespace, Output
from gpudeck.cli.teams import show_teams
from gpudeck.model.quantities import format_mib
from gpudeck.model.wording import listed
from gpudeck.operations.gangs import GangReport
from gpudeck.operations.status import CardReport, Note, PodOnCard, Status, brief

_BAR_CELLS = 10


def status(
    node: str | None = None,
    /,
    *,
    namespace: Namespace = None,
    all_namespaces: AllNamespaces = False,
    output_format: Output = None,
    connection: Connection = AS_KUBECTL,
) -> None:
    """Show each card, the pods on it, and what is free.

    Args:
        node: Only this node.
        namespace: Name only this namespace's pods. All pods are still counted.
        all_namespaces: Name the pods of every namespace, which is the default.
    """
    report = api.status(node, namespace=None if all_namespaces else namespace, **asdict(connection))
    if not output.dumped(report, output_format):
        show_report(report, wide=output_format == "wide")


def show_report(report: Status, *, wide: bool = False) -> None:
    if not report.nodes:
        output.show(output.plain("No node has published any cards. Is gpudeck's agent running?"))
    for node in report.nodes:
        closed = output.plain(f"  takes no new pods: {node.closed}" if node.closed else "", "red")
        closed += output.plain(f"  {node.caveat}" if node.caveat else "", "yellow")
        headings = [
            "CARD",
            "MODEL",
            "",
            "GRANTED MiB",
            *(["COMPUTE", "UUID"] if wide else []),
            "PODS",
        ]
        rows = [_row(card, wide=wide) for card in node.cards]
        output.show(
            output.plain(node.name, "bold cyan") + closed, output.table(headings, rows), Text()
        )
    largest = format_mib(report.largest_free_share_mib) if report.largest_free_share_mib else "none"
    output.show(
        Text(f"Free whole cards: {report.free_whole_cards:,}. Largest free share: {largest}.")
    )
    if report.teams:
        output.show(Text())
        show_teams(report.teams)
    if report.gangs:
        output.show(Text())
        show_gangs(report.gangs)
    if each := report.gathering:
        owner = f"{'the gang ' * each.is_gang}{each.namespace}/{each.name}"
        cards = listed([f"card {card.index} of {card.node}" for card in each.cards])
        output.show(Text(), output.plain(f"Room is being gathered for {owner} on {cards}."))
    _show_notes("WAITING", report.waiting)
    _show_notes("NOT HELD TO ITS SHARE", _caveats(report))
    _show_notes("ON AN UNKNOWN CARD", report.unknown)


def show_gangs(gangs: list[GangReport]) -> None:
    rows = [
        (
            short_name(each),
            each.phase,
            "unknown" if each.minimum is None else f"{each.minimum:,}",
            *(f"{count:,}" for count in (each.members, each.bound, each.succeeded)),
        )
        for each in gangs
    ]
    output.show(output.table(("GANG", "PHASE", "MINIMUM", "MEMBERS", "BOUND", "SUCCEEDED"), rows))


def _row(card: CardReport, *, wide: bool) -> list[str | Text]:
    remarks = [output.plain(_holder(holder)) for holder in card.pods]
    if card.foreign_mib:
        remarks.append(
            output.plain(f"{format_mib(card.foreign_mib)} held outside gpudeck", "yellow")
        )
    if card.fault:
        remarks.append(output.plain(f"out of service: {card.fault}", "red"))
    return [
        str(card.index),
        card.model,
        _bar(card),
        f"{card.granted_mib}/{card.memory_mib}",
        *([f"{card.compute_percent}%", card.uuid] if wide else []),
        Text("\n" if sys.stdout.isatty() else ", ").join(remarks),
    ]


def _holder(holder: PodOnCard) -> str:
    if holder.whole:
        return f"{short_name(holder)} (whole)"
    protection = {"none": "no limit", None: "limit unknown"}.get(
        holder.protection, holder.protection
    )
    return f"{short_name(holder)} ({format_mib(holder.memory_mib)}, {protection})"


def _caveats(report: Status) -> list[Note]:
    notes = {}
    for holder in (each for node in report.nodes for card in node.cards for each in card.pods):
        excess = f"it uses {format_mib(holder.used_mib or 0)}, and is over its share"
        if reason := excess if holder.over_share else holder.caveat:
            notes[short_name(holder)] = Note(
                namespace=holder.namespace, name=holder.name, reason=reason
            )
    return list(notes.values())


def _bar(card: CardReport) -> Text:
    """Only an empty card has an empty bar, and only a full card a full one."""
    usable_mib = max(1, card.memory_mib - card.reserved_mib)
    used_mib = card.granted_mib + card.foreign_mib
    filled = math.ceil(_BAR_CELLS * used_mib / usable_mib)
    filled = min(filled, _BAR_CELLS - (used_mib < usable_mib))
    full, empty = "█░" if "utf" in (sys.stdout.encoding or "").lower() else "#."
    return Text.assemble(
        (full * filled, "red" if card.fault else "green"), (empty * (_BAR_CELLS - filled), "dim")
    )


def _show_notes(heading: str, notes: list[Note]) -> None:
    if notes:
        rows = [(short_name(note), brief(note.reason)) for note in notes]
        output.show(Text(), output.table((heading, "WHY"), rows))


def short_name(pod: PodOnCard | Note | GangReport) -> str:
    return pod.name if pod.namespace == "default" else f"{pod.namespace}/{pod.name}"
