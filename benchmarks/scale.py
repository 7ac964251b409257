"""The real `gpudeck scheduler` on a large cluster: time to be ready, memory and filter time.

A stand-in API server feeds it, since etcd would need far longer to fill than this takes to run.
Filter is timed from outside, over HTTP, with every node offered, as kube-scheduler calls it.

    python -m benchmarks.scale
    python -m benchmarks.scale --nodes 5000 --teams 0 200
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web

from benchmarks import workload
from gpudeck.admission.certificates import issue
from gpudeck.admission.mutation import prepare_pod
from gpudeck.cluster.convert import needs_of
from gpudeck.delivery.variables import binding_annotations
from gpudeck.dialects.vocabulary import Outcome
from gpudeck.kube.leases import micro_time
from gpudeck.kube.objects import Pod
from gpudeck.model.cards import INVENTORY_ANNOTATION, Card, Inventory
from gpudeck.model.grants import Grant, Share
from gpudeck.model.settings import Settings
from gpudeck.model.usage import USAGE_ANNOTATION
from gpudeck.sandbox.processes import free_ports
from gpudeck.serving.http import listening

Json = dict[str, Any]
_PODS_PER_NODE = 20
_NAMESPACES = 200
_PAGE = 500
_FILTERS = 3000
_AS_IN_A_POD = """
import pathlib, sys
from gpudeck.cli.main import main
from gpudeck.kube import credentials
credentials.SERVICE_ACCOUNT = pathlib.Path(sys.argv.pop(1))
main()
"""
# What the API server and the kubelet add to a real pod, and gpudeck has to read past.
_BALLAST = [{"manager": "kubelet", "fieldsV1": {f"f:field-{n}": {".": {}} for n in range(100)}}]


def admitted(number: int, chance: random.Random, limits: dict[str, str] | None = None) -> Json:
    pod = workload.pod(number, chance, limits)
    pod["metadata"]["namespace"] = f"team-{number % _NAMESPACES}"
    pod["metadata"] |= {"uid": f"{number:036d}", "resourceVersion": "1", "managedFields": _BALLAST}
    for change in prepare_pod(pod, Settings()).patch:
        target = pod["spec"]["containers"][0] if change["path"].endswith("/env") else pod["spec"]
        target[change["path"].rpartition("/")[2]] = change["value"]
    return pod


def team(number: int, nodes: int) -> Json:
    """It borrows from the start, and has room for every pod that is to come."""
    cards = 8 * nodes / _NAMESPACES
    budgets = [
        {"models": ["H100"], "guaranteed": {"memory": "200Gi"}},
        {"models": ["A100"], "guaranteed": {"cards": cards / 5}, "limit": {"cards": 4 * cards}},
    ]
    name = f"team-{number}"
    return {
        "metadata": {"name": name, "uid": name, "resourceVersion": "1"},
        "spec": {"namespaces": [name], "budgets": budgets, "idle": {"after": "4h"}},
    }


def cluster(nodes: int, teams: int) -> dict[str, list[bytes]]:
    """Each node has eight cards and twenty pods, at random on the cards that fit them."""
    chance = random.Random(0)
    listed: dict[str, list[bytes]] = {
        "nodes": [],
        "pods": [],
        "leases": [],
        "configmaps": [],
        "poddisruptionbudgets": [],
        "namespaces": [],
        "resourcequotas": [],
        "teams": [msgspec.json.encode(team(number, nodes)) for number in range(teams)],
    }
    for number in range(nodes):
        name, size_mib = f"node-{number:05d}", chance.choice((40960, 81920, 81920))
        cards = tuple(
            Card(f"GPU-{number:027d}-{index:08d}", index, "NVIDIA A100", size_mib, 512)
            for index in range(8)
        )
        metadata = {"name": name, "uid": name, "resourceVersion": "1"}
        node = {
            "metadata": metadata
            | {"annotations": {INVENTORY_ANNOTATION: Inventory.of(cards).encode()}},
            "status": {"allocatable": {"cpu": "96", "memory": "768Gi", "pods": "110"}},
        }
        beat = {
            "holderIdentity": name,
            "leaseDurationSeconds": 3600,
            "renewTime": micro_time(datetime.now(UTC)),
        }
        listed["nodes"].append(msgspec.json.encode(node))
        containers = []
        free_mib = dict.fromkeys(cards, size_mib - 512)
        for _ in range(_PODS_PER_NODE):
            gib = chance.choice((2, 4, 6, 10, 14))
            pod = admitted(len(listed["pods"]), chance, {"gpudeck.io/memory": f"{gib}Gi"})
            card = chance.choice([card for card in cards if free_mib[card] >= gib << 10][:5])
            free_mib[card] -= gib << 10
            request = needs_of(msgspec.convert(pod, Pod), Settings()).request
            grant = Grant.of({"main": (Share(card.uuid, card.index, gib << 10),)})
            pod["metadata"]["annotations"] = binding_annotations(
                Outcome(request, grant, {}, Settings(), 0)
            )
            pod["spec"]["nodeName"] = name
            app = f"app-{len(listed['pods']) // 10}"
            pod["metadata"]["labels"] = {
                "app": app,
                "team": "research",
                "pod-template-hash": "7d89f",
            }
            listed["pods"].append(msgspec.json.encode(pod))
            reading = {"usedMiB": gib << 9, "utilisationPercent": 20, "protection": "watchdog"}
            share = {"uuid": card.uuid, "pod": pod["metadata"]["uid"], "shareMiB": gib << 10}
            containers.append({"container": "main", **share, **reading})
        usage = {USAGE_ANNOTATION: json.dumps({"v": 1, "containers": containers})}
        lease = {"metadata": metadata | {"annotations": usage}, "spec": beat}
        listed["leases"].append(msgspec.json.encode(lease))
    return listed


class ApiServer:
    def __init__(self, listed: dict[str, list[bytes]]) -> None:
        self._listed = listed
        self.pod_watch: web.StreamResponse | None = None

    async def handle(self, request: web.Request) -> web.StreamResponse:
        kind = request.path.rpartition("/")[2]
        if kind == "podgroups":
            return web.json_response({"code": 404, "message": "no such resource"}, status=404)
        selector = request.query.get("fieldSelector", "")
        # Every pod here is bound and running.
        selects_none = selector == "spec.nodeName=" or "status.phase=Succeeded" in selector
        if "watch" in request.query:
            response = web.StreamResponse()
            await response.prepare(request)
            if kind == "pods" and not selects_none:
                self.pod_watch = response
            await asyncio.sleep(3600)
        if request.method != "GET" or kind not in self._listed:
            return web.json_response({"metadata": {"resourceVersion": "1"}})
        items = [] if selects_none else self._listed[kind]
        if "node-00000" in selector:
            items = items[: {"nodes": 1, "pods": _PODS_PER_NODE}.get(kind, 0)]
        start = int(request.query.get("continue", 0))
        metadata = {
            "resourceVersion": "1",
            "continue": str(start + _PAGE) if start + _PAGE < len(items) else "",
        }
        page = b",".join(items[start : start + _PAGE])
        return web.Response(
            body=b'{"metadata":%b,"items":[%b]}' % (json.dumps(metadata).encode(), page)
        )


async def call(
    stream: tuple[asyncio.StreamReader, asyncio.StreamWriter], path: str, body: bytes
) -> Any:
    return json.loads(await exchange(stream, path, body))


async def exchange(
    stream: tuple[asyncio.StreamReader, asyncio.StreamWriter], path: str, body: bytes
) -> bytes:
    reader, writer = stream
    writer.write(
        b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b"
        % (path.encode(), len(body), body)
    )
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    return await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))


async def measure(nodes: int, teams: int, folder: Path) -> str:
    api = ApiServer(cluster(nodes, teams))
    api_port, extender, webhook, status = free_ports(4)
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
    async with listening(
        [web.route("*", "/{path:.*}", api.handle)], "127.0.0.1", api_port, tls=tls
    ):
        started_s = time.perf_counter()
        server = await asyncio.create_subprocess_exec(
            sys.executable,
            "-c",
            _AS_IN_A_POD,
            str(folder),
            "scheduler",
            *flags,
            stderr=subprocess.PIPE,
        )
        try:
            assert server.stderr
            while b" nodes and " not in (line := await server.stderr.readline()):
                assert line, "the scheduler stopped"
            ready_s = time.perf_counter() - started_s
            # It logs each Binding, and would stop once the pipe was full.
            draining = asyncio.create_task(server.stderr.read())
            stream = await asyncio.open_connection("127.0.0.1", extender)
            times_ms = await time_filters(api, stream, nodes)
            others_ms = await time_other_filters(stream, nodes)
            peak = peak_mib(server.pid)
            draining.cancel()
        finally:
            server.kill()
            await server.wait()
        agent_peaks = [await agent_peak_mib(folder, each) for each in ("env", "device-plugin")]
    return (
        f"{nodes:,} nodes, {nodes * _PODS_PER_NODE:,} pods, {teams} teams: ready in {ready_s:.1f} "
        "s, "
        f"{peak} MiB at most; "
        f"filter takes {statistics.median(times_ms):.2f} ms at the median, "
        f"{statistics.quantiles(times_ms, n=100)[98]:.2f} ms at p99. "
        f"At the median: {', '.join(f'{name} {ms:.1f} ms' for name, ms in others_ms.items())}. "
        f"An agent takes {agent_peaks[0]} MiB, or {agent_peaks[1]} MiB as a device plugin."
    )


def peak_mib(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) >> 10


async def agent_peak_mib(folder: Path, delivery: str) -> int:
    """Over simulated cards, so without whatever NVIDIA's library adds."""
    cards = [{"model": "NVIDIA A100", "memory": "80Gi", "count": 8}]
    (folder / "cluster.json").write_text(
        json.dumps({"nodes": [{"name": "node-00000", "cards": cards}]})
    )
    (folder / "device-plugins").mkdir(exist_ok=True)
    agent = await asyncio.create_subprocess_exec(
        *(
            sys.executable,
            "-c",
            _AS_IN_A_POD,
            str(folder),
            "agent",
            "--node=node-00000",
            "--check-seconds=0.1",
        ),
        f"--simulate={folder}/cluster.json",
        *(f"--delivery={delivery}", f"--kubelet-dir={folder}", f"--status-port={free_ports(1)[0]}"),
        stderr=subprocess.DEVNULL,
    )
    await asyncio.sleep(5)
    peak = peak_mib(agent.pid)
    assert agent.returncode is None, "the agent stopped"
    agent.kill()
    await agent.wait()
    return peak


async def time_filters(
    api: ApiServer, stream: tuple[asyncio.StreamReader, asyncio.StreamWriter], nodes: int
) -> list[float]:
    """Each pod is announced on the watch, filtered and bound, so `pack` goes on learning."""
    chance, times_ms = random.Random(1), []
    names = [f"node-{number:05d}" for number in range(nodes)]
    for number in range(min(_FILTERS, 2 * nodes)):
        pod = admitted(10_000_000 + number, chance)
        # kube-scheduler's order differs from call to call.
        chance.shuffle(names)
        offer = msgspec.json.encode({"Pod": pod, "NodeNames": names})
        assert api.pod_watch
        await api.pod_watch.write(msgspec.json.encode({"type": "ADDED", "object": pod}) + b"\n")
        started_s = time.perf_counter()
        (node,) = (await call(stream, "/filter", offer))["NodeNames"]
        times_ms.append(1000 * (time.perf_counter() - started_s))
        order = {
            "PodName": pod["metadata"]["name"],
            "PodNamespace": pod["metadata"]["namespace"],
            "PodUID": pod["metadata"]["uid"],
            "Node": node,
        }
        assert await call(stream, "/bind", json.dumps(order).encode()) == {"Error": ""}
    return times_ms


async def time_other_filters(
    stream: tuple[asyncio.StreamReader, asyncio.StreamWriter], nodes: int
) -> dict[str, float]:
    chance, names = random.Random(2), [f"node-{number:05d}" for number in range(nodes)]
    soft: Json = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{}]}}
    kinds: dict[str, tuple[Callable[[int], str], Json]] = {
        "a refusal like the one before": (lambda _: "99Gi", {}),
        "a refusal of a new shape": (lambda number: f"{100 + number}Gi", {}),
        "filter and prioritize with soft affinity": (lambda _: "4Gi", {"affinity": soft}),
    }
    medians_ms = {}
    for name, (size_of, spec) in kinds.items():
        times_ms = []
        for number in range(100):
            pod = admitted(20_000_000 + number, chance, {"gpudeck.io/memory": size_of(number)})
            pod["spec"] |= spec
            chance.shuffle(names)
            offer = msgspec.json.encode({"Pod": pod, "NodeNames": names})
            started_s = time.perf_counter()
            for path in ("/filter", "/prioritize") if spec else ("/filter",):
                await exchange(stream, path, offer)
            times_ms.append(1000 * (time.perf_counter() - started_s))
        medians_ms[name] = statistics.median(times_ms)
    return medians_ms


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--nodes", type=int, nargs="+", default=[500, 5000])
    parser.add_argument("--teams", type=int, nargs="+", default=[0], choices=[0, _NAMESPACES])
    arguments = parser.parse_args()
    for nodes, teams in itertools.product(arguments.nodes, arguments.teams):
        with tempfile.TemporaryDirectory() as folder:
            print(asyncio.run(measure(nodes, teams, Path(folder))), flush=True)


if __name__ == "__main__":
    main()
