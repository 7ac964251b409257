"""`gpudeck export`."""

from typing import Annotated, Literal

from cyclopts import Parameter

from gpudeck.cli import output
from gpudeck.cli.options import AS_KUBECTL, Connection
from gpudeck.operations.export import cluster_file
from gpudeck.snapshots.listing import of_live_cluster


async def export(
    *,
    output_format: Annotated[Literal["yaml", "json"], Parameter(name=("--output", "-o"))] = "yaml",
    connection: Connection = AS_KUBECTL,
) -> None:
    """Print the live cluster, with its pods and teams, as a cluster file.

    Args:
        output_format: The output format.
    """
    async with connection.client() as client:
        snapshot = await of_live_cluster(client)
    output.dumped(cluster_file(snapshot), output_format)
