"""Lets the API server's proxy reach gpudeck's Service, though no pod runs in a sandbox.

That proxy calls only a pod's address, and never loopback. So a Pod object stands for the scheduler,
and the API server is given an HTTP proxy that knows where its address really leads.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress

from gpudeck.kube.apply import Json, apply
from gpudeck.kube.client import Client
from gpudeck.kube.paths import PODS, path_to

# From the range set aside for benchmarks, so that it is nobody's.
_ADDRESS, _PORT = "198.19.0.1", 8443
_CHUNK_BYTES = 1 << 16


@asynccontextmanager
async def tunnel(scheduler_port: Callable[[], int]) -> AsyncIterator[str]:
    """Gives the proxy's URL. It leads to the scheduler on loopback, and nowhere else."""

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, asyncio.LimitOverrunError):
            head = await reader.readuntil(b"\r\n\r\n")
            if not head.startswith(f"CONNECT {_ADDRESS}:{_PORT} ".encode()):
                writer.write(b"HTTP/1.1 502 Bad Gateway\r\n\r\n")
                return
            from_pod, to_pod = await asyncio.open_connection("127.0.0.1", scheduler_port())
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await asyncio.gather(_copy(reader, to_pod), _copy(from_pod, writer))

    with closing(await asyncio.start_server(connect, "127.0.0.1")) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def add_scheduler_pod(client: Client, service: Json) -> None:
    """No scheduler takes it. Kubernetes' own controller makes it the Service's endpoint."""
    namespace, name = service["metadata"]["namespace"], "gpudeck-scheduler"
    ports = [{"name": service["spec"]["ports"][0]["targetPort"], "containerPort": _PORT}]
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"namespace": namespace, "name": name, "labels": service["spec"]["selector"]},
        "spec": {
            "schedulerName": "none",
            "serviceAccountName": name,
            "containers": [{"name": "gpudeck", "image": "none", "ports": ports}],
        },
    }
    await apply(client, pod)
    ready = {"type": "Ready", "status": "True"}
    status = {"phase": "Running", "podIP": _ADDRESS, "conditions": [ready]}
    await client.patch(f"{path_to(PODS, namespace, name)}/status", {"status": status})


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while chunk := await reader.read(_CHUNK_BYTES):
            writer.write(chunk)
            await writer.drain()
