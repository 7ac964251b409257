"""The real `gpudeck scheduler` on a large cluster: its start, memory, choices and the commands.

A stand-in API server feeds it, since etcd would need far longer to fill than this takes to run. A
stand-in for kube-scheduler lists and watches all pods through the proxy. A standby has already
served that list, so the start is given both with the list and without it.

A new pod is timed from the API server's event until the proxy shows the pod with a nominated node.
Filter is timed over HTTP: with that one node, and for other pods with every node, as when
kube-scheduler has overruled a nomination.

    python -m benchmarks.scale
    python -m benchmarks.scale --nodes 5000 --teams 0 200
"""

import argparse
import asyncio
import compileall
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

import gpudeck
from benchmarks.large_cluster import (
    NAMESPACES,
    PODS_PER_NODE,
    PODS_PER_VOLUME,
    TENANT,
    WAITERS,
    Json,
    admitted,
    keeping_apart,
)
from benchmarks.large_leader import AS_IN_A_POD, Leader, leader_over
from benchmarks.live_cluster import peak_mib
from gpudeck.sandbox.processes import free_ports

_NEW_PODS = 3000
_PODS_PER_WATCH = 500
_DIGEST_EXPIRES_SECONDS = 10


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
    async with leader_over(nodes, teams, folder) as leader:
        commands_s = await time_commands(folder)
        stream = await asyncio.open_connection("127.0.0.1", leader.extender_port)
        nominations_ms, filters_ms = await time_new_pods(leader, stream, nodes)
        others_ms = await time_other_filters(stream, nodes)
        peak = peak_mib(leader.process.pid)
        agent_peaks = [await agent_peak_mib(folder, each) for each in ("env", "device-plugin")]
    volumes, listed = nodes * PODS_PER_NODE // PODS_PER_VOLUME, leader.pod_list
    return (
        f"{nodes:,} nodes, {nodes * PODS_PER_NODE:,} pods, {volumes:,} volumes, "
        f"{teams} teams: ready in {leader.ready_s - listed.took_s:.1f} s, or "
        f"{leader.ready_s:.1f} s with the list of pods; {peak} MiB at most. "
        f"The proxy lists {listed.pods:,} pods, or {listed.size_mib} MiB, in {listed.took_s:.1f} s "
        f"and with {listed.cpu_s:.1f} s of CPU. "
        f"A nomination takes {_median_and_p99(nominations_ms)}, "
        f"and its filter {_median_and_p99(filters_ms)}. "
        f"With every node, at the median: "
        f"{', '.join(f'{name} {ms:.1f} ms' for name, ms in others_ms.items())}. "
        f"Commands: {', '.join(f'{name} {each:.1f} s' for name, each in commands_s.items())}. "
        f"An agent takes {agent_peaks[0]} MiB, or {agent_peaks[1]} MiB as a device plugin."
    )


def _median_and_p99(times_ms: list[float]) -> str:
    p99_ms = statistics.quantiles(times_ms, n=100)[98]
    return f"{statistics.median(times_ms):.2f} ms at the median and {p99_ms:.2f} ms at p99"


async def time_commands(folder: Path) -> dict[str, float]:
    """Each from its start to its end, with a digest that the leader makes for it."""
    commands = [
        *((f"explain {name} -n {TENANT}", "admin", "What would help") for name in WAITERS),
        (f"explain six-cards -n {TENANT}", TENANT, "What would help"),
        ("defrag", "admin", "for 1 more pod"),
        ("defrag --goal cards", "admin", "more whole cards"),
    ]
    # As pip does when it installs a package.
    compileall.compile_dir(Path(gpudeck.__file__).parent, quiet=1)
    times_s = {}
    for words, user, expected in commands:
        await asyncio.sleep(_DIGEST_EXPIRES_SECONDS)
        started_s = time.perf_counter()
        command = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "gpudeck", *words.split()),
            *(f"--kubeconfig={folder}/kubeconfig", f"--context={user}"),
            stdout=subprocess.PIPE,
        )
        printed = (await command.communicate())[0].decode()
        name = words.removesuffix(f" -n {TENANT}") + " as a tenant" * (user == TENANT)
        times_s[name] = time.perf_counter() - started_s
        assert expected in printed, printed
    return times_s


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
            AS_IN_A_POD,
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


async def time_new_pods(
    leader: Leader, stream: tuple[asyncio.StreamReader, asyncio.StreamWriter], nodes: int
) -> tuple[list[float], list[float]]:
    """Returns the times of the nominations and of the filters. Each pod is then bound."""
    chance, nominations_ms, filters_ms = random.Random(1), [], []
    for number in range(min(_NEW_PODS, 2 * nodes)):
        if number % _PODS_PER_WATCH == 0:
            await leader.api.renew_pod_watches()
        pod = admitted(10_000_000 + number, chance)
        started_s = time.perf_counter()
        await leader.api.announce(pod)
        node = await leader.reader.nominated_node(pod["metadata"]["uid"])
        nominations_ms.append(1000 * (time.perf_counter() - started_s))
        shown = pod | {"status": {"nominatedNodeName": node}}
        offer = msgspec.json.encode({"Pod": shown, "NodeNames": [node]})
        started_s = time.perf_counter()
        assert (await call(stream, "/filter", offer))["NodeNames"] == [node]
        filters_ms.append(1000 * (time.perf_counter() - started_s))
        order = {
            "PodName": pod["metadata"]["name"],
            "PodNamespace": pod["metadata"]["namespace"],
            "PodUID": pod["metadata"]["uid"],
            "Node": node,
        }
        assert await call(stream, "/bind", json.dumps(order).encode()) == {"Error": ""}
    return nominations_ms, filters_ms


async def time_other_filters(
    stream: tuple[asyncio.StreamReader, asyncio.StreamWriter], nodes: int
) -> dict[str, float]:
    chance, names = random.Random(2), [f"node-{number:05d}" for number in range(nodes)]
    (term,) = keeping_apart("app-0-0")["podAntiAffinity"].popitem()[1]
    preferred = [{"weight": 100, "podAffinityTerm": term}]
    soft: Json = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
    kinds: dict[str, tuple[Callable[[int], str], Json]] = {
        "filter": (lambda _: "4Gi", {}),
        "a refusal like the one before": (lambda _: "99Gi", {}),
        "a refusal of a new shape": (lambda number: f"{100 + number}Gi", {}),
        "filter with soft anti-affinity": (lambda _: "4Gi", {"affinity": soft}),
        "filter with anti-affinity": (lambda _: "4Gi", {"affinity": keeping_apart("app-0-0")}),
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
            await exchange(stream, "/filter", offer)
            times_ms.append(1000 * (time.perf_counter() - started_s))
        medians_ms[name] = statistics.median(times_ms)
    return medians_ms


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--nodes", type=int, nargs="+", default=[500, 5000])
    parser.add_argument("--teams", type=int, nargs="+", default=[0], choices=[0, NAMESPACES])
    arguments = parser.parse_args()
    for nodes, teams in itertools.product(arguments.nodes, arguments.teams):
        with tempfile.TemporaryDirectory() as folder:
            print(asyncio.run(measure(nodes, teams, Path(folder))), flush=True)


if __name__ == "__main__":
    main()
