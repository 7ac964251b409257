import base64
import json
import ssl
from datetime import UTC, datetime, timedelta

import pytest
from aiohttp import web

from gpudeck.admission.certificates.issuing import issue
from gpudeck.kube.apply import apply, collection_of
from gpudeck.kube.errors import ApiError
from gpudeck.sandbox.processes import free_ports
from gpudeck.serving.http import listening
from tests.builders import (
    COMPUTE,
    GPU,
    GPUSHARE_MEMORY,
    MEMORY,
    NVIDIA_RUNTIME,
    VOLCANO_MEMORY,
    cards,
    container,
    deployment,
    node,
    pod,
)
from tests.waiting import eventually

ALL_CARDS = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]


async def test_a_preset_node_name_ends_in_a_counted_grant_on_that_node(lab):
    await lab.add_nodes(node("a", cards()), node("b", cards()))
    created = await lab.kubectl("create", "-f-", stdin=json.dumps(pod("pinned", 1, nodeName="b")))
    assert "Warning: nodeName became an affinity for b" in created.err
    assert (await lab.running("pinned")).node == "b"
    await lab.create(pod("pinned-too", 1, nodeName="b"))
    await lab.waiting("pinned-too", "no card is wholly free")


async def test_a_copy_of_a_running_pod_gets_a_grant_of_its_own(lab):
    (gpu,) = await lab.add_nodes(node("gpu", cards(count=2)))
    copy = await lab.place(pod("original", {GPUSHARE_MEMORY: 10}))
    copy["metadata"] = {"name": "copy", "annotations": copy.annotations}
    created = await lab.kubectl("create", "-f-", stdin=json.dumps(copy))
    assert "Warning: gpudeck.io/grant was dropped" in created.err
    placed = await lab.running("copy")
    assert placed.env()["NVIDIA_VISIBLE_DEVICES"] == gpu.cards[1].uuid
    assert placed.annotations["ALIYUN_COM_GPU_MEM_IDX"] == "1"
    assert len(placed["spec"]["containers"][0]["env"]) == len(placed.env())


@pytest.mark.tour
async def test_a_pod_cannot_choose_its_own_visible_devices(lab):
    (gpu,) = await lab.add_nodes(node("gpu", cards()))
    main = container("main", "1Gi", env=ALL_CARDS, securityContext={"privileged": True})
    greedy = pod("greedy", main, container("helper", env=ALL_CARDS))
    created = await lab.kubectl("create", "-f-", stdin=json.dumps(greedy))
    assert created.err.count("NVIDIA_VISIBLE_DEVICES was replaced") == 2
    placed = await lab.running("greedy")
    assert placed.env()["NVIDIA_VISIBLE_DEVICES"] == gpu.cards[0].uuid
    assert placed.env("helper")["NVIDIA_VISIBLE_DEVICES"] == "void"


async def test_containers_that_a_later_webhook_injects_are_wired_too(lab, tmp_path):
    await lab.add_nodes(node("gpu", cards()))
    injected = [container("proxy", env=ALL_CARDS), container("profiler", "2Gi")]

    async def inject(request):
        patch = [{"op": "add", "path": "/spec/containers/0", "value": each} for each in injected]
        review = await request.json()
        encoded = base64.b64encode(json.dumps(patch).encode()).decode()
        review["response"] = {
            "uid": review.pop("request")["uid"],
            "allowed": True,
            "patchType": "JSONPatch",
            "patch": encoded,
        }
        return web.json_response(review)

    pair = issue(["127.0.0.1"], now=datetime.now(UTC), lifetime=timedelta(hours=1))
    (tmp_path / "pair.pem").write_bytes(pair.certificate + pair.key)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "pair.pem")
    (port,) = free_ports(1)
    webhook = {
        "name": "mesh.example.com",
        "clientConfig": {"url": f"https://127.0.0.1:{port}/", "caBundle": pair.authority},
        "rules": [
            {
                "apiGroups": [""],
                "apiVersions": ["v1"],
                "operations": ["CREATE"],
                "resources": ["pods"],
            }
        ],
        "objectSelector": {"matchLabels": {"mesh": "on"}},
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    # Webhooks run in the order of their names.
    mesh = {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": "zz-mesh"},
        "webhooks": [webhook],
    }
    meshed = pod("meshed", "1Gi", labels={"mesh": "on"})

    async def is_in_force():
        return b"proxy" in await lab.client.call(
            "POST", lab.pods_path, meshed, query={"dryRun": "All"}
        )

    async with listening([web.post("/", inject)], "127.0.0.1", port, tls=tls):
        await apply(lab.client, mesh)
        await eventually(is_in_force)
        placed = await lab.place(meshed)
        await lab.client.call("DELETE", f"{collection_of(mesh)}/zz-mesh")
    assert placed.shares == {"main": [(0, 1024)], "profiler": [(0, 2048)]}
    assert placed.env("profiler")["GPUDECK_MEMORY_MIB"] == "2048"
    assert placed.env("proxy") == {"NVIDIA_VISIBLE_DEVICES": "void"}


@pytest.mark.tour
async def test_while_gpudeck_is_down_only_gpu_pods_are_held_back(lab):
    await lab.add_nodes(node("gpu", cards()))
    await lab.place(pod("holder", 1))
    await lab.create(pod("waiter", "1Gi"))
    await lab.waiting("waiter", "no card has 1 GiB free")
    await lab.scheduler.stop()
    await lab.delete("holder")
    assert 'failed calling webhook "pods.gpudeck.io"' in await lab.refusal(pod("new", "1Gi"))
    await lab.create(deployment(pod("web", "1Gi")))
    await lab.place(pod("cpu-only", options={"models": "T4"}))
    await lab.waiting("waiter", "no card has 1 GiB free")
    await lab.start_scheduler()
    await lab.settled(running=3)


@pytest.mark.tour
async def test_each_amount_has_one_meaning_or_is_refused_with_the_right_form(lab):
    await lab.add_nodes(node("gpu", cards("80Gi")))
    assert (await lab.place(pod("suffix", "16Gi"))).shares == {"main": [(0, 16384)]}
    assert (await lab.place(pod("no-count", {VOLCANO_MEMORY: 16384}))).shares == {
        "main": [(0, 16384)]
    }
    assert (await lab.place(pod("zero", {GPU: 0}))).env() == {"NVIDIA_VISIBLE_DEVICES": "void"}
    for manifest, advice in [
        (pod("bare", {MEMORY: 16384}), "did you mean 16384Mi?"),
        (pod("canonical", {MEMORY: 8000}), "did you mean 8000Mi?"),
        (pod("nothing", {MEMORY: 0}), "write a size such as"),
        (pod("huge", "7Ei"), "more than 16Ti"),
        (pod("suffixed", {GPUSHARE_MEMORY: "16Gi"}), "for 16Gi write 16"),
        (pod("compute", {COMPUTE: 30}), "goes with a share"),
        (pod("resource", {"gpudeck.io/memroy": "1Gi"}), "did you mean gpudeck.io/memory?"),
        (pod("key", "1Gi", options={"model": "T4"}), "did you mean gpudeck.io/models?"),
        (pod("misplaced", options={"memory": "1Gi"}), "move it to a container's resources.limits"),
    ]:
        assert advice in await lab.refusal(manifest)


@pytest.mark.settings(
    runtimeClassName="nvidia",
    dialects=["gpushare"],
    namespaceSelector={"matchLabels": {"gpus": "deck"}},
)
async def test_settings_choose_the_runtime_the_dialects_and_the_namespaces(lab):
    await lab.add_nodes(node("gpu", cards()))
    await apply(lab.client, NVIDIA_RUNTIME)
    sneaking = pod("sneaking", "1Gi", schedulerName="gpudeck")
    assert "was not granted" in await lab.refusal(sneaking)
    sneaking["spec"]["containers"][0]["env"] = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
    await lab.create(pod("outside", "1Gi"), sneaking)
    await lab.waiting("outside", "Insufficient gpudeck.io/memory")
    await lab.waiting("sneaking", "did not pass through gpudeck's webhook")
    await lab.open(gpus="deck")

    async def is_taken():
        try:
            await lab.client.call(
                "POST", lab.pods_path, pod("probe", {MEMORY: 1}), query={"dryRun": "All"}
            )
        except ApiError:
            return True

    await eventually(is_taken)
    assert (await lab.place(pod("inside", {GPUSHARE_MEMORY: 1})))["spec"][
        "runtimeClassName"
    ] == "nvidia"
    await lab.create(pod("other-dialect", {VOLCANO_MEMORY: 1024}))
    await lab.waiting("other-dialect", "Insufficient volcano.sh/gpu-memory")
