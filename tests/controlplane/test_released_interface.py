"""Whatever a released gpudeck offered to other programs is still there.

`tests/unit/released/interface.json` lists it. Names are added to that file, and never removed.
A name may go only with an upgrade step in the changelog, and is then listed in `REMOVED`.
Everything is observed from outside, so no change to the code's layout can hide a loss.
"""

import json
import sys
from contextlib import asynccontextmanager
from importlib import metadata

import aiohttp
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from gpudeck.cli.main import build_app
from gpudeck.dialects.options import TOUCH_ANNOTATION
from gpudeck.model.adoptions import ADOPTIONS_ANNOTATION
from gpudeck.model.expectations import EXPECTED_ANNOTATION
from gpudeck.sandbox.installation import CHART
from gpudeck.sandbox.processes import Process, free_ports
from tests.builders import COMPUTE, MEMORY, PERCENT, cards, deployment, gang, node, pod, quota
from tests.commands.test_replay import NODES, PODS
from tests.lab import BIN, run
from tests.unit.test_stored_formats import RELEASED
from tests.waiting import eventually

REMOVED = {
    "commands": ["agent --sample-nodes", "scheduler --sample-nodes"],
    "chart values": ["sampleNodes"],
}
GPU_NODE = node("gpu", cards(count=12))
OPTIONS = {
    "models": "T4",
    "not-models": "A10",
    "prefer-models": "T4",
    "cards": "0",
    "not-cards": "1",
    "split": "1",
    "same-card": "true",
    "policy": "pack",
    "movable": "true",
}
# Each needs card 0 or an empty card, which a pod that is created with it could take.
PLACED_IN_ORDER = [
    pod("native", {MEMORY: "1Gi", COMPUTE: 10}, options=OPTIONS),
    pod("whole", 1),
    pod("gpushare-whole", {"aliyun.com/gpu-count": 1}),
    pod("volcano-whole", {"volcano.sh/gpu-number": 1}),
]
SHARES = [
    pod("percent", {PERCENT: 10}),
    pod("gpushare", {"aliyun.com/gpu-mem": 1}),
    pod("volcano", {"volcano.sh/gpu-memory": 1024}),
    pod("hami", {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 1024, "nvidia.com/gpucores": 10}),
    pod("hami-percent", {"nvidia.com/gpu": 1, "nvidia.com/gpumem-percentage": 10}),
    pod("vgpu", {f"volcano.sh/vgpu-{key}": 1 for key in ("number", "memory", "cores")}),
    pod("vgpu-percent", {f"volcano.sh/vgpu-{key}": 1 for key in ("number", "memory-percentage")}),
    *gang("job", 2, "1Gi", options={"gang-topology": "kubernetes.io/hostname"}),
    *(deployment(pod(name, "2Gi", options={"policy": "spread"})) for name in ("one", "other")),
]


def key_paths(value, prefix=""):
    """Such as `nodes[].cards[].uuid`."""
    if isinstance(value, list):
        return {path for each in value for path in key_paths(each, f"{prefix}[]")}
    pairs = value.items() if isinstance(value, dict) else ()
    by_path = {f"{prefix}.{key}".removeprefix("."): inner for key, inner in pairs}
    return {each for path, inner in by_path.items() for each in (path, *key_paths(inner, path))}


def commands_and_flags():
    app, scripts = build_app(), metadata.distribution("gpudeck").entry_points
    found = {each.name for each in scripts}
    for command in (name for name in app if not name.startswith("-")):
        arguments = app[command].assemble_argument_collection()
        names = (name for each in arguments for name in each.names)
        variables = (f"${name}" for each in arguments for name in each.parameter.env_var or ())
        found |= {command, *(f"{command} {name}" for name in (*names, *variables))}
    return found


async def json_keys(lab, folder):
    files = {"pods.json": json.dumps(pod("new", "1Gi")), "nodes.csv": NODES, "pods.csv": PODS}
    for name, text in files.items():
        (folder / name).write_text(text)
    commands = [
        *("status", "top", "queue", "defrag", "doctor", "migrate", f"plan -f {folder}/pods.json"),
        *(f"explain {lab.namespace}/{name}" for name in ("native", "job-0", "waiter")),
    ]
    outputs = [(each, await lab.gpudeck(*each.split(), "-o", "json")) for each in commands]
    trace = f"--nodes={folder}/nodes.csv", f"--pods={folder}/pods.csv"
    outputs.append(("replay", await run(BIN / "gpudeck", "replay", *trace, "-o", "json")))
    return {
        f"{command.split()[0]} {path}"
        for command, ran in outputs
        for path in key_paths(json.loads(ran.out))
    }


@asynccontextmanager
async def agent_and_dashboard(lab, folder):
    lab.box.nodes.stop_agent("gpu")
    (folder / "cluster.json").write_text(json.dumps({"nodes": [GPU_NODE]}))
    ports, start = free_ports(2), (sys.executable, "-m", "gpudeck")
    agent = ("--node=gpu", f"--simulate={folder}/cluster.json", f"--status-port={ports[0]}")
    processes = [
        Process(words[0], [*start, *words, f"--kubeconfig={lab.plane.kubeconfig}"], logs=folder)
        for words in (("agent", *agent, "--check-seconds=0.2"), ("dashboard", f"--port={ports[1]}"))
    ]
    try:
        for each in processes:
            each.start()
        yield ports
    finally:
        for each in processes:
            await each.stop()


async def served(lab, folder, routes):
    """Which of these routes answer, and the metrics with their labels."""
    scheduler, found = lab.scheduler, set()
    async with agent_and_dashboard(lab, folder) as ports, aiohttp.ClientSession() as session:
        urls = {
            "extender": f"http://127.0.0.1:{scheduler.extender_port}",
            "webhook": f"https://127.0.0.1:{scheduler.webhook_port}",
            "gpushare": f"http://127.0.0.1:{scheduler.gpushare_port}",
            "status": scheduler.status.credentials.server,
            "agent": f"http://127.0.0.1:{ports[0]}",
            "dashboard": f"http://127.0.0.1:{ports[1]}",
        }

        async def ask(server, method, path):
            try:
                async with session.request(method, urls[server] + path, ssl=False) as answer:
                    return answer.status, await answer.text()
            except aiohttp.ClientConnectorError as error:
                raise AssertionError(error) from None

        async def is_up():
            answers = await ask("agent", "GET", "/readyz"), await ask("dashboard", "GET", "/")
            return [status for status, _ in answers] == [200, 200]

        await eventually(is_up)
        answering = {each for each in routes if (await ask(*each.split()))[0] not in (404, 405)}
        for server in ("status", "agent"):
            for family in text_string_to_metric_families((await ask(server, "GET", "/metrics"))[1]):
                labels = (label for each in family.samples for label in each.labels)
                found |= {family.name, *(f"{family.name} {label}" for label in labels)}
    return answering, {each for each in found if each.startswith("gpudeck_")}


async def interface(lab, folder, routes):
    await lab.add_nodes(GPU_NODE)
    for each in PLACED_IN_ORDER:
        await lab.place(each)
    await lab.create(*SHARES, pod("waiter", 12))
    running = len(PLACED_IN_ORDER) + len(SHARES)
    pods = [each for each in await lab.settled(running=running, waiting=1) if each.node]
    assert (await lab.gpudeck("cordon", "gpu", "11")).status == 0
    # Pods can get around this quota in another dialect, so doctor has a finding to print.
    await lab.create(quota({f"requests.{MEMORY}": "1Ti"}))
    lease = "/apis/coordination.k8s.io/v1/namespaces/gpudeck/leases/agent-gpu"
    objects = [*pods, await lab.get("/api/v1/nodes/gpu"), await lab.get(lease)]
    written = {key for each in objects for key in each["metadata"]["annotations"]}
    found = {
        "commands": commands_and_flags(),
        "chart values": key_paths(yaml.safe_load((CHART / "values.yaml").read_text())),
        "variables": {name for each in pods for name in each.env()},
        "annotations": written | {ADOPTIONS_ANNOTATION, EXPECTED_ANNOTATION, TOUCH_ANNOTATION},
        "json": await json_keys(lab, folder),
    }
    found["routes"], found["metrics"] = await served(lab, folder, routes)
    return found


@pytest.mark.settings(gpushareRoutes=True)
async def test_nothing_that_was_released_is_missing(lab, tmp_path):
    released = json.loads((RELEASED / "interface.json").read_text())
    found = await interface(lab, tmp_path, released["routes"])
    missing = {kind: sorted(set(names) - found[kind]) for kind, names in released.items()}
    assert missing == {kind: REMOVED.get(kind, []) for kind in released}
    changelog = (RELEASED.parents[2] / "CHANGELOG.md").read_text()
    assert all(f"`{name.split()[-1]}`" in changelog for names in REMOVED.values() for name in names)
