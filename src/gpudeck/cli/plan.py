"""`gpudeck plan`."""

import asyncio
from typing import Annotated

import msgspec
from cyclopts import Parameter

from gpudeck.admission.mutation import privilege_warnings
from gpudeck.admission.tolerations import with_tolerations
from gpudeck.cli import output
from gpudeck.cli.options import AS_KUBECTL, Connection, Namespace, Output
from gpudeck.cluster import snapshot
from gpudeck.cluster.feasibility import Planned, Planner
from gpudeck.kube.objects import Pod
from gpudeck.kube.selectors import unchecked
from gpudeck.model.errors import InputError
from gpudeck.model.grants import Grant, Share
from gpudeck.model.quantities import format_mib
from gpudeck.operations.documents import located, read_cluster, read_documents
from gpudeck.operations.manifests import pods_of

_DOES_NOT_FIT_STATUS = 3
_MOST_MORE = 1000
_WORKLOADS_COUNTED = 10
_NEVER_CHECKED = (
    "quotas",
    "other pods' anti-affinity",
    "other resources than CPU, memory and cards",
)


class _More(msgspec.Struct, rename="camel"):
    namespace: str
    name: str
    count: int
    is_capped: bool = msgspec.field(name="atLeast")


class _Outlook(msgspec.Struct, rename="camel"):
    more: list[_More]
    """Each by itself, after all of the plan."""
    not_checked: list[str]


def plan(
    *,
    files: Annotated[list[str], Parameter(name=("--filename", "-f"), allow_leading_hyphen=True)],
    cluster: str | None = None,
    more: bool = False,
    namespace: Namespace = None,
    output_format: Output = None,
    connection: Connection = AS_KUBECTL,
) -> int:
    """Show where pods would go, and change nothing. The status is 3 if any does not fit.

    Args:
        files: A manifest, a folder of them, or - for standard input. May be repeated.
        cluster: A cluster file to start from, instead of the live cluster.
        more: With --cluster, also say how many more would fit, as is always done without it.
        namespace: For pods that name none.
    """
    documents = [document for source in files for document in read_documents(source)]
    if not documents:
        raise InputError(f"{', '.join(files)}: there is no Kubernetes object in it")
    if cluster is None:
        start, usual_namespace = asyncio.run(_live(connection))
    else:
        start, usual_namespace = snapshot.of_cluster_file(read_cluster(cluster)), "default"
    planner, pods, planned, warnings = Planner(start), [], [], []
    for written in pods_of(documents, namespace=namespace or usual_namespace, nodes=start.nodes):
        with located(f"{written.place}: pod {written.pod.metadata.name}"):
            pods.append(with_tolerations(written.pod, start.settings))
            planned.append(planner.place(pods[-1]))
        if planned[-1].grant:
            warnings += [f"{written.place}: {each}" for each in privilege_warnings(written.pod)]
    for warning in dict.fromkeys(warnings):
        output.warn(warning)
    outlook = None
    if more or cluster is None:
        outlook = _outlook(planner, pods, planned)
    if output_format in ("json", "yaml"):
        further = msgspec.to_builtins(outlook) if outlook else {}
        output.dump({"pods": planned, **further}, as_yaml=output_format == "yaml")
    else:
        _show(planned, wide=output_format == "wide")
        if outlook and planned:
            _show_outlook(outlook)
    return 0 if all(each.node for each in planned) else _DOES_NOT_FIT_STATUS


def describe_grant(grant: Grant | None, *, wide: bool = False) -> str:
    if grant is None:
        return "none"

    def describe(share: Share) -> str:
        compute = f", {share.compute_percent}% compute" if share.compute_percent else ""
        size = f"{'whole, ' if share.whole else ''}{format_mib(share.memory_mib)}{compute}"
        return f"{share.uuid if wide else f'card {share.index}'} ({size})"

    lines = {name: ", ".join(map(describe, shares)) for name, shares in grant.containers.items()}
    return "; ".join(text if len(lines) == 1 else f"{name}: {text}" for name, text in lines.items())


def _outlook(planner: Planner, pods: list[Pod], planned: list[Planned]) -> _Outlook:
    workloads = {
        (each.namespace, pod.controller.name if pod.controller else each.name): pod
        for pod, each in zip(pods, planned, strict=True)
        if each.grant
    }
    more = []
    for (namespace, name), pod in list(workloads.items())[:_WORKLOADS_COUNTED]:
        count = planner.count_more(pod, most=_MOST_MORE)
        more.append(_More(namespace, name, count, count == _MOST_MORE))
    asked = dict.fromkeys(name for pod in pods for name in unchecked(pod.spec))
    return _Outlook(more, [*asked, *_NEVER_CHECKED])


def _show_outlook(outlook: _Outlook) -> None:
    for each in outlook.more:
        count = f"{'at least ' * each.is_capped}{each.count:,}" if each.count else "no"
        output.show(output.plain(f"After that, {count} more of {each.name} would fit."))
    output.show(output.plain(f"Not checked: {'; '.join(outlook.not_checked)}.", "dim"))


async def _live(connection: Connection) -> tuple[snapshot.Snapshot, str]:
    async with connection.client() as client:
        return await snapshot.of_live_cluster(client), (
            await client.credentials.current()
        ).namespace


def _show(planned: list[Planned], *, wide: bool) -> None:
    if not planned:
        output.show(output.plain("The manifests have no pods."))
        return
    rows = [
        (
            each.namespace,
            each.name,
            each.node or "-",
            output.plain(f"waits: {each.reason}", "yellow")
            if each.reason
            else describe_grant(each.grant, wide=wide),
        )
        for each in planned
    ]
    fitting = sum(bool(each.node) for each in planned)
    output.show(
        output.table(("NAMESPACE", "NAME", "NODE", "CARDS"), rows),
        output.plain(""),
        output.plain(f"{fitting:,} of {output.counted(len(planned), 'pod')} would be placed."),
    )
