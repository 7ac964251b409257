"""`gpudeck agent`."""

from typing import Annotated

from cyclopts import Parameter

from gpudeck.agent.nvml import NvmlSource
from gpudeck.agent.publishing import Publisher
from gpudeck.agent.simulated import SimulatedSource
from gpudeck.agent.source import CardSource
from gpudeck.cli import serving
from gpudeck.cli.documents import read_cluster
from gpudeck.cli.options import AS_KUBECTL, Connection
from gpudeck.model.errors import InputError, quoted


def agent(
    *,
    node: Annotated[str, Parameter(env_var="NODE_NAME")],
    simulate: str | None = None,
    connection: Connection = AS_KUBECTL,
) -> None:
    """Run the agent that publishes a node's cards.

    Args:
        node: The name of the Node that this machine is.
        simulate: A cluster file. The node's cards are taken from it, instead of from NVML.
    """
    serving.start_logging()
    source = _simulated(simulate, node) if simulate else NvmlSource()
    serving.run_until_signalled(_serve(node, source, connection))


def _simulated(cluster_file: str, node: str) -> CardSource:
    for each in read_cluster(cluster_file).nodes:
        if each.name == node:
            return SimulatedSource(each.cards)
    raise InputError(f"{cluster_file} has no node {quoted(node)}")


async def _serve(node: str, source: CardSource, connection: Connection) -> None:
    async with connection.client() as client:
        await client.credentials.current()
        await Publisher(client, node, source, period_s=10).run()
