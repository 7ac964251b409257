"""The real `gpudeck scheduler`, leading over the stand-in's large cluster.

As in a pod, the proxy first serves a list of all pods. The replica leads once those are watched.
"""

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

import aiohttp
from aiohttp import web

from benchmarks.large_cluster import TENANT, ApiServer, LargeCluster
from benchmarks.live_cluster import cpu_ms
from benchmarks.pod_reader import PodReader
from gpudeck.admission.certificates import extender_keys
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


class PodList(NamedTuple):
    pods: int
    size_mib: int
    took_s: float
    cpu_s: float
    """The scheduler's own."""


class Leader(NamedTuple):
    api: ApiServer
    process: asyncio.subprocess.Process
    extender_port: int
    reader: PodReader
    pod_list: PodList
    ready_s: float
    """From the process's start, with the list of pods."""


@asynccontextmanager
async def leader_over(nodes: int, teams: int, folder: Path) -> AsyncIterator[Leader]:
    """It writes `folder/kubeconfig`, with the contexts admin and `TENANT`."""
    api_port, extender, proxy, webhook, status = free_ports(5)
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
    (keys := folder / "proxy-keys").mkdir()
    extender_keys.write(keys)
    flags = [
        f"--proxy-keys={keys}",
        f"--proxy-port={proxy}",
        f"--extender-port={extender}",
        f"--webhook-port={webhook}",
        f"--status-port={status}",
    ]
    _write_kubeconfig(folder, api_port)
    routes = [web.route("*", "/{path:.*}", api.handle)]
    session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=None))
    reader = PodReader(session, proxy, keys)
    async with listening(routes, "127.0.0.1", api_port, tls=tls), session:
        started_s = time.perf_counter()
        command = (sys.executable, "-c", AS_IN_A_POD, str(folder), "scheduler", *flags)
        process = await asyncio.create_subprocess_exec(*command, stderr=subprocess.PIPE)
        try:
            pod_list = await _timed_list(reader, process.pid)
            async with asyncio.TaskGroup() as tasks:
                watching = tasks.create_task(reader.watch())
                assert process.stderr
                while b" nodes and " not in (line := await process.stderr.readline()):
                    assert line, "the scheduler stopped"
                # It logs each Binding, and would stop once the pipe was full.
                draining = tasks.create_task(process.stderr.read())
                ready_s = time.perf_counter() - started_s
                yield Leader(api, process, extender, reader, pod_list, ready_s)
                watching.cancel()
                draining.cancel()
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


async def _timed_list(reader: PodReader, pid: int) -> PodList:
    async with asyncio.timeout(60):
        await reader.until_listening()
    began_s, before_ms = time.perf_counter(), cpu_ms(pid)
    pods, size_bytes = await reader.list_pods()
    cpu_s = (cpu_ms(pid) - before_ms) / 1000
    return PodList(pods, size_bytes >> 20, time.perf_counter() - began_s, cpu_s)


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
