"""`gpudeck cleanup`, which the chart runs after it has been uninstalled."""

from collections.abc import Awaitable
from typing import Annotated

from cyclopts import Parameter

from gpudeck.cli import output
from gpudeck.cli.options import AS_KUBECTL, Connection
from gpudeck.cluster import heartbeats, snapshot
from gpudeck.kube.errors import ApiError
from gpudeck.kube.leases import leases_path
from gpudeck.kube.objects import NODES, Object
from gpudeck.kube.watching import list_all
from gpudeck.model.adoptions import ADOPTIONS_ANNOTATION
from gpudeck.model.cards import CORDON_ANNOTATION, INVENTORY_ANNOTATION
from gpudeck.model.errors import InputError
from gpudeck.model.expectations import EXPECTED_ANNOTATION
from gpudeck.scheduler.leadership import KUBE_SCHEDULER_LEASE_NAME, LEASE_NAME


async def cleanup(
    *,
    namespace: Annotated[str, Parameter(name=("--namespace", "-n"))] = "gpudeck",
    connection: Connection = AS_KUBECTL,
) -> None:
    """Remove the node annotations and Leases of an uninstalled gpudeck. Pods keep their grants.

    Args:
        namespace: Where gpudeck was installed.
    """
    async with connection.client() as client:
        if await snapshot.find_installation(client):
            raise InputError("gpudeck is still installed; run helm uninstall, which does this too")
        ours = dict.fromkeys(
            (INVENTORY_ANNOTATION, CORDON_ANNOTATION, ADOPTIONS_ANNOTATION, EXPECTED_ANNOTATION)
        )
        nodes = [
            node.metadata.name
            for node in await list_all(client, NODES, Object)
            if ours.keys() & node.metadata.annotations.keys()
        ]
        for node in nodes:
            patch = {"metadata": {"annotations": ours}}
            await _unless_gone(client.patch(f"{NODES}/{node}/status", patch))
        await client.call("DELETE", leases_path(namespace), query=heartbeats.QUERY)
        for name in (LEASE_NAME, KUBE_SCHEDULER_LEASE_NAME):
            await _unless_gone(client.call("DELETE", f"{leases_path(namespace)}/{name}"))
    output.show(output.plain(f"Cleaned {output.counted(len(nodes), 'node')}."))


async def _unless_gone(call: Awaitable[object]) -> None:
    try:
        await call
    except ApiError as error:
        if not error.is_not_found:
            raise
