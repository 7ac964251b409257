import asyncio
import json
import os
import signal
import sys
from pathlib import Path

import msgspec
import pytest

import gpudeck
from gpudeck.model.clusters import parse_cluster
from gpudeck.operations.export import cluster_file
from gpudeck.sandbox.binaries import RELEASES, chosen_release
from gpudeck.sandbox.demo import EXAMPLES
from gpudeck.sandbox.running import sandbox
from gpudeck.snapshots.described import of_cluster_file
from gpudeck.workloads.documents import read_cluster
from tests.builders import node, pod
from tests.lab import BIN, Lab, run
from tests.waiting import eventually
from tests.whole_pods import (
    HOSTNAME,
    asking,
    attach_limit,
    bound_claim,
    kept_apart,
    mounting,
    spread_over,
)

CASE = EXAMPLES / "5-no-modes"
ROOT = Path(__file__).parents[2]


async def processes_under(directory):
    listed = await run("ps", "-ww", "-eo", "args")
    return [line for line in listed.out.splitlines() if str(directory) in line]


@pytest.mark.cluster
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
async def test_a_sandbox_serves_kubectl_and_leaves_no_process(tmp_path, ending):
    if ending == signal.SIGKILL and sys.platform != "linux":
        pytest.skip("only Linux ends the children of a killed process")
    command = BIN / "gpudeck", "sandbox", CASE / "cluster.yaml", "--dir", tmp_path
    box = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        assert (await box.stdout.readline()).startswith(b"ready")
        env = {
            "KUBECONFIG": str(tmp_path / "kubeconfig"),
            "PATH": f"{tmp_path}/bin:{BIN}",
            "HOME": str(tmp_path),
        }
        assert (await run("kubectl", "apply", "-f", CASE / "pods.yaml", env=env)).status == 0
        assert (
            await run("kubectl", "wait", "--for=condition=Ready", "pod", "--all", env=env)
        ).status == 0
        assert "23/30" in (await run("kubectl", "inspect", "gpushare", env=env)).out
        report = json.loads((await run("kubectl", "gpudeck", "status", "-o", "json", env=env)).out)
        assert report["largestFreeShareMiB"] == 7168
        assert "already running" in (await run(*command)).err
        assert len(await processes_under(tmp_path)) == 7
    finally:
        box.send_signal(ending)
        status = await box.wait()
    assert status == (0 if ending == signal.SIGTERM else -signal.SIGKILL)

    async def none_is_left():
        return not await processes_under(tmp_path)

    await eventually(none_is_left)


@pytest.mark.cluster
async def test_a_sandbox_brings_back_an_exported_cluster_and_grows_it(tmp_path, monkeypatch):
    # The oldest release is the strictest about the chart's CEL, and no other test in CI runs it.
    monkeypatch.setenv("GPUDECK_KUBERNETES_VERSION", min(RELEASES))
    released = Path(__file__).parents[1] / "unit" / "released" / "exported-cluster-v1.yaml"
    async with sandbox(read_cluster(released), tmp_path) as box:
        lab = Lab(box.plane, box.client, "vision")
        assert (await lab.running("chat")).shares == {"main": [(0, 9216)]}
        assert (await lab.running("waiter")).node == "t4-auto-1"
        (report,) = (await lab.ask(gpudeck.teams)).teams
        assert (report.name, report.budgets[0].used) == ("vision", 18 * 1024)


@pytest.mark.cluster
async def test_an_exported_pod_waits_in_a_sandbox_for_the_same_rule(tmp_path):
    only_a = {"nodeSelector": {HOSTNAME: "a"}}
    spread = spread_over("web")
    spread["topologySpreadConstraints"][0]["nodeAffinityPolicy"] = "Ignore"
    far_reason = "PersistentVolume's" if chosen_release() >= "1.33" else "volume node affinity"
    waiters = {
        "free ports": pod("port", asking(None, host_port=80), **only_a),
        "anti-affinity": pod("apart", **kept_apart("web"), **only_a),
        "topology spread": pod("spread", **spread, **only_a),
        far_reason: pod("far", **mounting("far"), **only_a),
        "max volume count": pod("disk", **mounting("free"), **only_a),
    }
    holder = pod("holder", asking(None, host_port=80), nodeName="a", **mounting("held"), **spread)
    objects = [holder, *waiters.values(), attach_limit("a", 1)]
    objects += bound_claim("held", namespace="default") + bound_claim("free", namespace="default")
    objects += bound_claim("far", namespace="default", node="b")
    objects[-2]["spec"].pop("csi")
    described = parse_cluster({"nodes": [node("a"), node("b")], "objects": objects})
    exported = json.loads(msgspec.json.encode(cluster_file(of_cluster_file(described))))
    async with sandbox(parse_cluster(exported), tmp_path) as box:
        lab = Lab(box.plane, box.client, "default")
        await lab.running("holder")
        for reason, waiter in waiters.items():
            await lab.waiting(waiter["metadata"]["name"], reason)


async def test_a_sandbox_never_replaces_somebodys_kubeconfig(tmp_path):
    (tmp_path / "kubeconfig").write_text("precious")
    ran = await run(BIN / "gpudeck", "sandbox", CASE / "cluster.yaml", "--dir", tmp_path)
    assert (ran.status, (tmp_path / "kubeconfig").read_text()) == (1, "precious")
    assert "choose another --dir" in ran.err


async def test_without_the_binaries_the_demo_says_so_and_points_to_plan(tmp_path):
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "GPUDECK_CONDA_CHANNEL": tmp_path.as_uri()}
    ran = await run(BIN / "gpudeck", "demo", env=env)
    assert ran.status == 1
    assert "cannot get the control plane" in ran.err.splitlines()[-1]
    assert "gpudeck plan" in ran.err.splitlines()[-1]


@pytest.mark.cluster
async def test_the_demo_runs_from_a_wheel_built_from_the_source_distribution(tmp_path):
    built = await run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    assert built.status == 0, built.err
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    assert (
        await run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, wheel)
    ).status == 0
    ran = await run(site / "bin" / "gpudeck", "demo", env=os.environ | {"PYTHONPATH": str(site)})
    assert ran.status == 0, ran.err
    assert str(site) in ran.out
    for shown in (
        "7591/7611",
        "the largest has 6,072 MiB",
        "no card is wholly free",
        "VOLCANO_GPU_ALLOCATED=1",
        "GPUDECK_CARD_INDEXES=3,7",
        "speech/serve (whole)",
        "team speech would pass its limit of 2 cards",
        "llama-2 (whole)",
        "its gang bert needs 3 members to start together",
        "What to try next",
    ):
        assert shown in " ".join(ran.out.split())
    assert max(len(line) for line in ran.out.splitlines() if str(site) not in line) <= 100
