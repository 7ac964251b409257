"""`gpudeck dashboard`."""

import asyncio

from gpudeck.cli.options import AS_KUBECTL, Connection, Namespace
from gpudeck.serving.http import listening
from gpudeck.serving.loops import run_until_signalled
from gpudeck.web.live import LiveCluster
from gpudeck.web.routes import routes


def dashboard(
    *, port: int = 8411, namespace: Namespace = None, connection: Connection = AS_KUBECTL
) -> None:
    """Serve a live, read-only page of the cards on loopback, until interrupted.

    Args:
        port: Where it listens.
        namespace: Name only this namespace's pods. All pods are still counted.
    """
    run_until_signalled(_serve(port, namespace, connection))


async def _serve(port: int, namespace: str | None, connection: Connection) -> None:
    async with connection.client() as client, asyncio.TaskGroup() as tasks:
        cluster = LiveCluster(client, tasks, namespace)
        await cluster.start()
        async with listening(routes(cluster), "127.0.0.1", port) as bound_port:
            print(f"ready: http://127.0.0.1:{bound_port}/ (Ctrl-C stops it)", flush=True)
            await asyncio.Event().wait()
