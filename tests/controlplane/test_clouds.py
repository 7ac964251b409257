"""Tainted pools, and the other software that a cloud's cluster has."""

import json

import pytest

from gpudeck.kube.apply import apply
from gpudeck.sandbox.controlplane import answers
from tests.builders import GPUSHARE_MEMORY, VOLCANO_NUMBER, cards, container, node, pod
from tests.waiting import eventually

POOL = [{"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}]
IN_EACH_DIALECT = {
    "native": "1Gi",
    "gpushare": {GPUSHARE_MEMORY: 1},
    "volcano": {VOLCANO_NUMBER: 1},
    "hami": {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 1024},
    "vgpu": {"volcano.sh/vgpu-number": 1, "volcano.sh/vgpu-memory": 1024},
}


@pytest.mark.settings(toleratedTaints=["nvidia.com/gpu"])
async def test_gpu_pods_of_every_dialect_tolerate_the_pools_taint_as_plan_foretells(lab):
    await lab.add_nodes(node("gpu", cards(count=2), taints=POOL))
    manifests = [pod(name, limits) for name, limits in IN_EACH_DIALECT.items()] + [pod("plain")]
    planned = await lab.gpudeck("plan", "-f", "-", "-o", "json", stdin=json.dumps(manifests))
    assert [each["node"] for each in json.loads(planned.out)["pods"]] == ["gpu"] * 5 + [None]
    await lab.create(*manifests)
    await lab.settled(running=5, waiting=1)
    await lab.waiting("plain", "untolerated taint")


async def test_a_privileged_gpu_container_gets_a_warning_from_kubectl_and_from_plan(lab):
    await lab.add_nodes(node("gpu", cards()))
    manifest = json.dumps(pod("p", container("main", "1Gi", securityContext={"privileged": True})))
    for ran in (
        await lab.gpudeck("plan", "-f", "-", stdin=manifest),
        await lab.kubectl("create", "-f-", stdin=manifest),
    ):
        assert ran.status == 0
        assert "container main is privileged, so it sees every card" in ran.err


async def test_doctor_reports_the_operators_nri_mode(lab):
    assert await lab.verdict("nri mode") == ("ok", [])
    definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "group": "nvidia.com",
        "scope": "Cluster",
        "names": {"kind": "ClusterPolicy", "plural": "clusterpolicies"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": anything}],
    }
    name, policies = "clusterpolicies.nvidia.com", "/apis/nvidia.com/v1/clusterpolicies"
    await lab.client.create(definitions, {"metadata": {"name": name}, "spec": definition})
    try:
        await eventually(lambda: answers(lab.client, policies))
        policy = {"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "metadata": {"name": "p"}}
        await lab.client.create(policies, policy | {"spec": {"cdi": {"enabled": True}}})
        assert await lab.verdict("nri mode") == ("ok", [])
        await lab.client.patch(f"{policies}/p", {"spec": {"cdi": {"nriPluginEnabled": True}}})
        status, (finding,) = await lab.verdict("nri mode")
        assert (status, finding["subject"]) == ("failed", "p")
    finally:
        await lab.client.call("DELETE", f"{definitions}/{name}")


async def test_doctor_reports_nvidias_dra_driver_on_gpudecks_nodes_only(lab):
    await lab.add_nodes(node("shared", cards()), node("linked", cards()), node("theirs"))
    assert await lab.verdict("dra driver") == ("ok", [])
    slices = "/apis/resource.k8s.io/v1/resourceslices"
    if not await answers(lab.client, slices):
        pytest.skip("this release of Kubernetes has DRA turned off")
    for name, driver in (("shared", "gpu"), ("theirs", "gpu"), ("linked", "compute-domain")):
        pool = {"name": name, "resourceSliceCount": 1}
        spec = {"driver": f"{driver}.nvidia.com", "nodeName": name, "pool": pool}
        await lab.client.create(slices, {"metadata": {"name": name}, "spec": spec})
    try:
        assert [each["subject"] for each in await lab.findings("dra driver")] == ["shared"]
    finally:
        await lab.client.call("DELETE", slices)


async def test_doctor_reports_nodes_that_cluster_autoscaler_would_count_as_unready(lab):
    gke = {"cloud.google.com/gke-accelerator": "nvidia-tesla-t4"}
    await lab.add_nodes(
        node("aws", cards(), labels={"k8s.amazonaws.com/accelerator": "nvidia-tesla-t4"}),
        node("gke", cards(), labels=gke),
        node("excused", cards(), labels=gke | {"cloud.google.com/gke-gpu-dra-driver": "true"}),
        node("unlabelled", cards()),
    )
    status, findings = await lab.verdict("autoscaler")
    assert (status, [each["subject"] for each in findings]) == ("warning", ["aws", "gke"])
    metadata = {"name": "cluster-autoscaler-status", "namespace": "kube-system"}
    await apply(lab.client, {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})
    try:
        assert (await lab.verdict("autoscaler"))[0] == "failed"
    finally:
        await lab.kubectl("delete", "configmap", metadata["name"], "--namespace=kube-system")


async def test_the_probe_says_that_a_sandbox_runs_no_containers(lab):
    await lab.add_nodes(node("gpu", cards()))
    assert await lab.verdict("gpu pod", "--probe") == ("skipped", [])
    assert await lab.pods() == []
