"""What doctor says of pods that the container runtime refuses to start."""

from dataclasses import replace

from gpudeck.model.clusters import parse_cluster
from gpudeck.model.grants import Grant, Share
from gpudeck.operations.doctor import nodes, runtime
from gpudeck.operations.doctor.findings import Context
from gpudeck.snapshots.described import of_cluster_file
from tests.builders import cards, node, pod, slim

GRANT = {"gpudeck.io/grant": Grant.of({"main": (Share("GPU-a", 0, 1),)}).encode()}
TENANT = pod("tenant", "1Mi", annotations=GRANT, nodeName="gpu")
AGENT = pod("agent", labels={"app.kubernetes.io/component": "agent"}, nodeName="gpu")
DELETED = {"deletionTimestamp": "2026-01-01T00:00:00Z"}


async def findings(check, manifest, **metadata):
    state = {"waiting": {"reason": "RunContainerError", "message": "no such device"}}
    refused = manifest | {
        "metadata": manifest["metadata"] | {"namespace": "gpudeck", **metadata},
        "status": {"containerStatuses": [{"name": "main", "state": state}]},
    }
    cluster = of_cluster_file(parse_cluster({"nodes": [node("gpu", cards())]}))
    context = Context(None, replace(cluster, pods=[slim(refused)], heartbeats=[]), "gpudeck", "lab")
    return [f"{each.subject}: {each.problem}" async for each in check(context)]


async def test_a_refused_tenant_is_reported_until_it_is_deleted():
    assert await findings(runtime.containers, TENANT) == [
        "gpudeck/tenant: the runtime refuses to start it: no such device"
    ]
    assert await findings(runtime.containers, TENANT, **DELETED) == []


async def test_a_refused_agent_that_is_deleted_is_only_silent():
    assert await findings(nodes.agents, AGENT) == [
        "gpu: the runtime refuses to start the agent: no such device"
    ]
    assert await findings(nodes.agents, AGENT, **DELETED) == [
        "gpu: the agent is silent, so the node takes no new pods"
    ]
