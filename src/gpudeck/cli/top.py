"""`gpudeck top`."""

from collections.abc import Iterator
from dataclasses import asdict

from rich.text import Text

from gpudeck import api
from gpudeck.cli import output
from gpudeck.cli.options import AS_KUBECTL, AllNamespaces, Connection, Namespace, Output
from gpudeck.model.durations import format_seconds, to_seconds
from gpudeck.operations.top import PodTop, Use, uses_of


def top(
    node: str | None = None,
    /,
    *,
    namespace: Namespace = None,
    all_namespaces: AllNamespaces = False,
    idle_for: str | None = None,
    output_format: Output = None,
    connection: Connection = AS_KUBECTL,
) -> None:
    """Show granted beside used memory. The pods that leave the most unused come first.

    Args:
        node: Only this node.
        namespace: Only this namespace's pods, and their cards.
        all_namespaces: The pods of every namespace, which is the default.
        idle_for: Only the pods that have computed nothing for this long, such as 4h.
    """
    namespace = None if all_namespaces else namespace
    idle_for_s = None if idle_for is None else to_seconds(idle_for)
    pods, cards = uses_of(
        api.status(node, namespace=namespace, **asdict(connection)), idle_for_s=idle_for_s
    )
    if output.dumped({"pods": pods, "cards": cards}, output_format):
        return
    if not pods:
        output.show(
            f"No pod is known to be idle for {idle_for}." if idle_for else "No pod holds a card."
        )
    else:
        figures = ("GRANTED MiB", "USED MiB", "BUSY")
        of_pods = [row for pod in pods for row in _rows(pod)]
        of_cards = [(*_cells(card), card.model) for card in cards]
        output.show(
            output.table(("POD", "NODE", "CARD", *figures, "IDLE FOR"), of_pods),
            "",
            output.table(("NODE", "CARD", *figures, "MODEL"), of_cards),
        )


def _rows(pod: PodTop) -> Iterator[tuple[str | Text, ...]]:
    yield f"{pod.namespace}/{pod.name}", *_cells(pod), _idle(pod)
    for container in pod.containers:
        yield f"  {container.name}", *_cells(container), ""


def _idle(pod: PodTop) -> str:
    return "-" if pod.idle_seconds is None else format_seconds(pod.idle_seconds)


def _cells(use: Use) -> tuple[str | Text, ...]:
    used = busy = output.plain("unknown", "dim")
    if use.used_mib is not None:
        part = f" ({use.used_mib / use.granted_mib:.0%})" if use.granted_mib else ""
        used = output.plain(f"{use.used_mib}{part}", "red" * (use.used_mib > use.granted_mib))
    if use.utilisation_percent is not None:
        busy = output.plain(f"{use.utilisation_percent}%")
    if use.compute_percent:
        busy = Text.assemble(busy, f" of {use.compute_percent}%")
    card = f"{use.card} {use.profile}" if use.profile else str(use.card)
    return use.node, card, str(use.granted_mib), used, busy
