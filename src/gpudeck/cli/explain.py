"""`gpudeck explain`."""

from dataclasses import asdict

from rich.padding import Padding
from rich.text import Text

from gpudeck import api
from gpudeck.cli import output
from gpudeck.cli.cards import beyond_shares, unnamed
from gpudeck.cli.options import AS_KUBECTL, Connection, Namespace, Output
from gpudeck.cli.status import show_gangs
from gpudeck.cli.teams import show_teams
from gpudeck.model.quantities import format_mib
from gpudeck.model.wording import listed
from gpudeck.operations.explain.report import Device, Explanation, WorkloadPod

_MOST_PODS = 20


def explain(
    pod: str,
    /,
    *,
    namespace: Namespace = None,
    output_format: Output = None,
    connection: Connection = AS_KUBECTL,
) -> None:
    """Say why a pod or a workload waits and what would make it fit, or which cards it has.

    Args:
        pod: Its name, NAMESPACE/NAME, or a workload such as deployment/NAME or job/NAME.
        namespace: Its namespace, instead of the context's.
    """
    explanation = api.explain(pod, namespace=namespace, **asdict(connection))
    if not output.dumped(explanation, output_format):
        show_explanation(explanation, wide=output_format == "wide")


def show_explanation(explanation: Explanation, *, wide: bool = False) -> None:
    kind = "" if explanation.kind == "Pod" else f"{explanation.kind} "
    name = f"{kind}{explanation.namespace}/{explanation.name}"
    stop = "" if explanation.summary.endswith((".", "?")) else "."
    output.show(output.plain(f"{name} {explanation.summary}{stop}", "bold"))
    if explanation.waiting and explanation.waiting.position:
        output.show(output.plain(f"Its position in the queue is {explanation.waiting.position:,}."))
    if explanation.pods:
        _show_pods(explanation.pods)
    if explanation.devices:
        headings = (
            "CONTAINER",
            "CUDA",
            "CARD",
            "LIMIT",
            "USED",
            "PROTECTION",
            "UUID" if wide else "MODEL",
        )
        output.show(
            Text(), output.table(headings, [_row(each, wide=wide) for each in explanation.devices])
        )
        for index, excess_mib in {
            each.index: each.excess_mib for each in explanation.devices
        }.items():
            if excess_mib:
                excess = (
                    f"The pod uses {format_mib(excess_mib)} more of card {index} than its share."
                )
                output.show(Text(f"{excess} That memory is offered to no other pod.", "yellow"))
        caveats = {each.container: each.caveat for each in explanation.devices if each.caveat}
        output.show(*(output.plain(f"{name}: {why}.", "yellow") for name, why in caveats.items()))
    if explanation.team:
        output.show(Text())
        show_teams([explanation.team])
    if explanation.gang:
        output.show(Text())
        show_gangs([explanation.gang])
    if explanation.waiting and explanation.waiting.nearest:
        rows = []
        for each in explanation.waiting.nearest:
            named = [
                f"{output.short_name(pod.namespace, pod.name)} "
                f"({'whole' if pod.whole else format_mib(pod.memory_mib)})"
                for pod in each.pods
            ]
            holders = listed(named + [unnamed(each.unnamed_pods)] * bool(each.unnamed_pods))
            if each.excess_mib:
                holders += f"; {beyond_shares(each.excess_mib)}"
            rows.append(
                (each.node, str(each.index), format_mib(each.free_mib), holders or "nobody")
            )
        output.show(Text(), output.table(("NEAREST", "CARD", "FREE", "HELD BY"), rows))
    if explanation.waiting and explanation.waiting.remedies:
        output.show(Text(), Text("What would help:", "bold"))
        for remedy in explanation.waiting.remedies:
            output.show(Padding(output.plain(f"{remedy}."), (0, 0, 0, 2), expand=False))
        if others := explanation.waiting.not_checked:
            output.show(output.plain(f"Not checked: {'; '.join(others)}.", "dim"))


def _show_pods(pods: list[WorkloadPod]) -> None:
    """Those that wait come first."""
    rows = [
        (each.name, each.node or "waits", ", ".join(map(str, each.cards)))
        for each in sorted(pods, key=lambda each: bool(each.node))[:_MOST_PODS]
    ]
    output.show(Text(), output.table(("POD", "NODE", "CARDS"), rows))
    if len(pods) > _MOST_PODS:
        output.show(Text(f"And {len(pods) - _MOST_PODS:,} more.", "dim"))


def _row(device: Device, *, wide: bool) -> tuple[str, ...]:
    compute = f", {device.compute_percent}%" if device.compute_percent else ""
    return (
        device.container,
        str(device.cuda_device),
        str(device.index),
        f"{format_mib(device.memory_mib)}{compute}",
        "unknown" if device.used_mib is None else format_mib(device.used_mib),
        "whole" if device.whole else device.protection or "unknown",
        device.uuid if wide else device.model or "unknown",
    )
