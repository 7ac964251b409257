"""The real `gpudeck scheduler`, leading over the stand-in's large cluster."""

import asyncio
import json
import os
import ssl
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from benchmarks.large_cluster import TENANT, ApiServer, LargeCluster
from gpudeck.admission.certificates.issuing import issue
from gpudeck.sandbox.processes import free_ports
from gpudeck.serving.http import listening

AS_IN_A_POD = """
import pathlib, sys
from gpudeck.cli.main import main
from gpudeck.kube import credentials
credentials.SERVICE_ACCOUNT = pathlib.Path(sys.argv.pop(1))
main()
"""


class Leader(NamedTuple):
    api: ApiServer
    process: asyncio.subprocess.Process
    extender_port: int
    ready_s: float


@asynccontextmanager
async def leader_over(nodes: int, teams: int, folder: Path) -> AsyncIterator[Leader]:
    """It writes `folder/kubeconfig`, with the contexts admin and `TENANT`."""
    api_port, extender, webhook, status = free_ports(4)
    api = ApiServer(LargeCluster(nodes, teams), webhook)
    pair = issue(["127.0.0.1"], now=datetime.now(UTC), lifetime=timedelta(hours=1))
    for name, content in (("ca.crt", pair.authority), ("key", pair.key), ("token", b"token")):
        (folder / name).write_bytes(content)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "ca.crt", folder / "key")
    os.environ |= {
        "KUBECONFIG": str(folder / "none"),
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": str(api_port),
    }
    flags = [
        f"--extender-port={extender}",
        f"--webhook-port={webhook}",
        f"--status-port={status}",
    ]
    _write_kubeconfig(folder, api_port)
    routes = [web.route("*", "/{path:.*}", api.handle)]
    async with listening(routes, "127.0.0.1", api_port, tls=tls):
        started_s = time.perf_counter()
        command = (sys.executable, "-c", AS_IN_A_POD, str(folder), "scheduler", *flags)
        process = await asyncio.create_subprocess_exec(*command, stderr=subprocess.PIPE)
        try:
            assert process.stderr
            while b" nodes and " not in (line := await process.stderr.readline()):
                assert line, "the scheduler stopped"
            # It logs each Binding, and would stop once the pipe was full.
            draining = asyncio.create_task(process.stderr.read())
            yield Leader(api, process, extender, time.perf_counter() - started_s)
            draining.cancel()
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


def _write_kubeconfig(folder: Path, api_port: int) -> None:
    cluster = {"server": f"https://127.0.0.1:{api_port}", "certificate-authority": "ca.crt"}
    users = ("admin", TENANT)
    config = {
        "clusters": [{"name": "large", "cluster": cluster}],
        "users": [{"name": each, "user": {"token": each}} for each in users],
        "contexts": [
            {"name": each, "context": {"cluster": "large", "user": each}} for each in users
        ],
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
