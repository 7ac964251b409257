"""`gpudeck plan`."""

import asyncio
from typing import Annotated

from cyclopts import Parameter

from gpudeck.cli import output, snapshot
from gpudeck.cli.documents import located, read_cluster, read_documents
from gpudeck.cli.manifests import pods_of
from gpudeck.cli.options import AS_KUBECTL, Connection, Output
from gpudeck.cli.planning import Planned, Planner
from gpudeck.model.errors import InputError
from gpudeck.model.grants import Grant, Share
from gpudeck.model.quantities import format_mib

_DOES_NOT_FIT_STATUS = 3


def plan(
    *,
    files: Annotated[list[str], Parameter(name=("--filename", "-f"), allow_leading_hyphen=True)],
    cluster: str | None = None,
    namespace: Annotated[str | None, Parameter(name=("--namespace", "-n"))] = None,
    output_format: Output = None,
    connection: Connection = AS_KUBECTL,
) -> int:
    """Show where pods would go, and change nothing. The status is 3 if any does not fit.

    Args:
        files: A manifest, a folder of them, or - for standard input. May be repeated.
        cluster: A cluster file to start from, instead of the live cluster.
        namespace: For pods that name none.
    """
    documents = [document for source in files for document in read_documents(source)]
    if not documents:
        raise InputError(f"{', '.join(files)}: there is no Kubernetes object in it")
    if cluster is None:
        start, usual_namespace = asyncio.run(_live(connection))
    else:
        start, usual_namespace = snapshot.of_cluster_file(read_cluster(cluster)), "default"
    planner, planned = Planner(start), []
    for written in pods_of(documents, namespace=namespace or usual_namespace, nodes=start.nodes):
        with located(f"{written.place}: pod {written.pod.metadata.name}"):
            planned.append(planner.place(written.pod))
    if output_format in ("json", "yaml"):
        output.dump({"pods": planned}, as_yaml=output_format == "yaml")
    else:
        _show(planned, wide=output_format == "wide")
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
