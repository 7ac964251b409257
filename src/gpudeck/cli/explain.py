"""`gpudeck explain`."""

import msgspec
from msgspec import field
from rich.padding import Padding
from rich.text import Text

from gpudeck.cli import output
from gpudeck.cli.options import AS_KUBECTL, Connection, Namespace, Output
from gpudeck.cli.status import short_name
from gpudeck.cluster import snapshot
from gpudeck.cluster.snapshot import Snapshot
from gpudeck.kube.objects import Pod, path_segment
from gpudeck.model.errors import InputError, UnreadableRecord, quoted
from gpudeck.model.grants import GRANT_ANNOTATION, Grant
from gpudeck.model.quantities import format_mib
from gpudeck.model.usage import Protection
from gpudeck.operations.diagnosis import Diagnosis, diagnose


class _Device(msgspec.Struct, rename="camel", kw_only=True):
    container: str
    cuda_device: int
    index: int
    uuid: str
    model: str | None
    memory_mib: int = field(name="memoryMiB")
    compute_percent: int
    whole: bool
    used_mib: int | None = field(name="usedMiB")
    protection: Protection | None
    caveat: str | None


class _Explanation(msgspec.Struct, rename="camel"):
    namespace: str
    name: str
    node: str | None
    summary: str
    devices: list[_Device] = []
    waiting: Diagnosis | None = None


async def explain(
    pod: str,
    /,
    *,
    namespace: Namespace = None,
    output_format: Output = None,
    connection: Connection = AS_KUBECTL,
) -> None:
    """Say why a pod waits and what would make it fit, or which cards it has.

    Args:
        pod: Its name, or NAMESPACE/NAME.
        namespace: Its namespace, instead of the context's.
    """
    prefix, _, name = pod.rpartition("/")
    async with connection.client() as client:
        if prefix not in ("", "pod", "pods", "po"):
            namespace = prefix
        namespace = namespace or (await client.credentials.current()).namespace
        path = f"/api/v1/namespaces/{path_segment(namespace)}/pods/{path_segment(name)}"
        found = await client.find(path, Pod) if name.strip(".") else None
        if found is None:
            raise InputError(f"the namespace {quoted(namespace)} has no pod {quoted(name)}")
        now = await snapshot.of_live_cluster(client, with_budgets=True)
    # It may have been placed while the cluster was being read.
    found = next((each for each in now.pods if each.metadata.uid == found.metadata.uid), found)
    told = explanation_of(now, found)
    if output_format in ("json", "yaml"):
        output.dump(told, as_yaml=output_format == "yaml")
    else:
        show_explanation(told, wide=output_format == "wide")


def explanation_of(now: Snapshot, pod: Pod) -> _Explanation:
    names, node = (pod.metadata.namespace, pod.metadata.name), pod.spec.node_name
    if pod.is_finished:
        return _Explanation(*names, node or None, "has finished, and holds nothing")
    if not node:
        diagnosis = diagnose(now, pod)
        return _Explanation(*names, None, f"waits: {diagnosis.cause}", waiting=diagnosis)
    try:
        grant = Grant.decode(pod.metadata.annotations.get(GRANT_ANNOTATION, ""))
    except UnreadableRecord:
        return _Explanation(*names, node, f"is on {node}, {_without_grant(now, pod)}")
    host, usage = now.state.ledger.hosts.get(node), now.usage.get(node)
    models = {card.uuid: card.model for card in host.cards} if host else {}
    seen = (
        {(each.pod, each.container, each.uuid): each for each in usage.containers} if usage else {}
    )
    devices = []
    for container, shares in grant.containers.items():
        for number, share in enumerate(shares):
            use = seen.get((pod.metadata.uid, container, share.uuid))
            devices.append(
                _Device(
                    container=container,
                    cuda_device=number,
                    index=share.index,
                    uuid=share.uuid,
                    model=models.get(share.uuid),
                    memory_mib=share.memory_mib,
                    compute_percent=share.compute_percent,
                    whole=share.whole,
                    used_mib=use.used_mib if use else None,
                    protection=use.protection if use else None,
                    caveat=use.caveat or None if use else None,
                )
            )
    refusal = f", whose runtime refuses to start it: {pod.start_error}" if pod.start_error else ""
    return _Explanation(*names, node, f"is on {node}{refusal}", devices)


def _without_grant(now: Snapshot, pod: Pod) -> str:
    if problem := now.why_unknown(pod):
        return f"and its cards are not known, since {problem}"
    allocation = now.state.ledger.allocations_on(pod.spec.node_name).get(pod.metadata.uid)
    held = [
        f"{'all' if each.whole else format_mib(each.memory_mib)} of card {each.card}"
        for each in (allocation.charges if allocation else ())
    ]
    return f"where another system gave it {', '.join(held)}" if held else "and holds no card"


def show_explanation(told: _Explanation, *, wide: bool = False) -> None:
    output.show(output.plain(f"{told.namespace}/{told.name} {told.summary}.", "bold"))
    if told.devices:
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
            Text(), output.table(headings, [_row(each, wide=wide) for each in told.devices])
        )
        caveats = {each.container: each.caveat for each in told.devices if each.caveat}
        output.show(*(output.plain(f"{name}: {why}.", "yellow") for name, why in caveats.items()))
    if told.waiting and told.waiting.nearest:
        rows = []
        for each in told.waiting.nearest:
            named = [
                f"{short_name(pod)} ({'whole' if pod.whole else format_mib(pod.memory_mib)})"
                for pod in each.pods
            ]
            holders = output.listed(named)
            rows.append(
                (each.node, str(each.index), format_mib(each.free_mib), holders or "nobody")
            )
        output.show(Text(), output.table(("NEAREST", "CARD", "FREE", "HELD BY"), rows))
    if told.waiting and told.waiting.remedies:
        output.show(Text(), Text("What would help:", "bold"))
        for remedy in told.waiting.remedies:
            output.show(Padding(output.plain(f"{remedy}."), (0, 0, 0, 2), expand=False))


def _row(device: _Device, *, wide: bool) -> tuple[str, ...]:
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
