"""Other systems' manifests, used with kubectl as their owners do."""

import json

import pytest

from tests.builders import cards, container, node, pod
from tests.waiting import eventually

HAMI = {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 2500}
OWN_VARIABLES = [{"name": "A", "value": "1"}, {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]
ON_LINUX = {"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]}
AFFINITY = {
    "nodeAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [ON_LINUX]}
    }
}


def filled(value):
    """Without the builders' empty fields, over which two managers conflict in any object."""
    if isinstance(value, dict):
        inner = {key: filled(each) for key, each in value.items()}
        return {key: each for key, each in inner.items() if each not in ({}, [])}
    return list(map(filled, value)) if isinstance(value, list) else value


def manifests(prefix):
    both = container("main", HAMI | {"cpu": 1}, env=OWN_VARIABLES)
    return [
        pod(f"{prefix}-hami", HAMI, schedulerName="default-scheduler"),
        # In any pod, a server-side apply takes a bare number for a change of the stored string.
        pod(f"{prefix}-volcano", {"volcano.sh/gpu-memory": "2500"}, schedulerName="volcano"),
        pod(
            f"{prefix}-renamed",
            {"nvidia.com/vgpu": 1, "nvidia.com/gpumem": 700, "nvidia.com/gpucores": 10},
        ),
        pod(
            f"{prefix}-all",
            both,
            container("log"),
            init=[container("fetch", HAMI)],
            nodeName="gpu",
            affinity=AFFINITY,
            tolerations=[{"key": "own", "operator": "Exists"}],
        ),
        pod(f"{prefix}-waits", {"volcano.sh/vgpu-number": 9}, nodeName="gpu"),
    ]


@pytest.mark.settings(
    toleratedTaints=["pool"],
    resourceAliases={"nvidia.com/vgpu": "nvidia.com/gpu"},
    enforcement="limiter",
)
async def test_an_unchanged_manifest_is_applied_again_and_a_changed_amount_is_not(lab):
    async def kubectl(verb, *flags, items):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": filled(items)})
        return await lab.kubectl(verb, "-f", "-", *flags, stdin=listed)

    await lab.add_nodes(node("gpu", cards(count=2)))
    by_client, by_server = manifests("client"), manifests("server")
    for items, flags in ((by_client, ()), (by_server, ("--server-side",))):
        assert (await kubectl("apply", *flags, items=items)).status == 0
    specs = {each.name: each["spec"] for each in await lab.settled(running=8, waiting=2)}
    for verb, flags, items in (
        ("apply", (), by_client),
        ("diff", (), by_client),
        ("apply", ("--server-side",), by_client + by_server),
        ("diff", ("--server-side",), by_server),
        ("apply", ("--server-side", "--field-manager=other"), by_server),
    ):
        ran = await kubectl(verb, *flags, items=items)
        assert ran.status == 0, f"{verb} {flags}: {ran.out} {ran.err}"
    assert {each.name: each["spec"] for each in await lab.pods()} == specs

    more = pod("client-hami", HAMI | {"nvidia.com/gpumem": 9000})
    assert "may not change fields" in (await kubectl("apply", items=[more])).err
    by_client[0]["spec"]["containers"][0]["image"] = "newer"
    assert (await kubectl("apply", items=by_client[:1])).status == 0
    assert (await lab.pod("client-hami"))["spec"]["containers"][0]["image"] == "newer"


async def test_a_plain_nvidia_pod_that_nothing_places_is_told_of_the_setting(lab):
    async def warning(*flags):
        manifest = json.dumps(pod("plain", {"nvidia.com/gpu": 1}))
        ran = await lab.kubectl("create", "-f", "-", *flags, stdin=manifest)
        assert ran.status == 0, ran.err
        return ran.err

    await lab.add_nodes(node("gpu", cards()), node("nvidias"))
    assert "set takeNvidiaGpu" in await warning()
    await lab.waiting("plain", "Insufficient nvidia.com/gpu")
    assert "set takeNvidiaGpu" in (await lab.gpudeck("explain", f"{lab.namespace}/plain")).out
    assert ["takeNvidiaGpu" in each["mend"] for each in await lab.findings("grants")] == [True]

    await lab.delete("plain")
    offered = {side: {"nvidia.com/gpu": "1"} for side in ("capacity", "allocatable")}
    await lab.client.patch("/api/v1/nodes/nvidias/status", {"status": offered})

    async def is_silent():
        return await warning("--dry-run=server") == ""

    await eventually(is_silent)
    # That warning is not worth a pod that cannot be created.
    await lab.scheduler.stop()
    assert await warning() == ""


async def test_a_native_pod_of_a_volcano_gang_runs_and_hamis_cordon_holds(lab):
    (gpu,) = await lab.add_nodes(node("gpu", cards(count=2)))
    await lab.kubectl("annotate", "node", "gpu", f"hami.io/device-cordon={gpu.cards[0].uuid}")
    gang = {"scheduling.k8s.io/group-name": "g"}
    assert (
        await lab.place(pod("member", 1, annotations=gang, schedulerName="volcano"))
    ).indexes == [1]
    await lab.create(pod("next", 1))
    await lab.waiting("next", "wholly free")
    assert (await lab.gpudeck("uncordon", "gpu", "0")).status == 0
    assert (await lab.running("next")).indexes == [0]
