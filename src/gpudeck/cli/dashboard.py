"""`gpudeck dashboard`."""

import asyncio

from gpudeck.cli.options import AS_KUBECTL, Connection
from gpudeck.serving.http import listening
from gpudeck.serving.loops import run_until_signalled
from gpudeck.web.routes import routes
from gpudeck.web.state import LiveCluster


def dashboard(*, port: int = 8411, connection: Connection = AS_KUBECTL) -> None:
    """Serve a live, read-only page of the cards on loopback, until interrupted.

    Args:
        port: Where it listens.
    """
    run_until_signalled(_serve(port, connection))


async def _serve(port: int, connection: Connection) -> None:
    async with connection.client() as client, asyncio.TaskGroup() as tasks:
        cluster = LiveCluster()
        await cluster.start(client, tasks)
        async with listening(routes(cluster.state), "127.0.0.1", port) as bound_port:
            print(f"ready: http://127.0.0.1:{bound_port}/ (Ctrl-C stops it)", flush=True)
            await asyncio.Event().wait()
