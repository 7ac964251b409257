"""What doctor says of pods that the container runtime refuses to start."""

from dataclasses import replace

import pytest

from gpudeck.cluster.described import of_cluster_file
from gpudeck.model.clusters import parse_cluster
from gpudeck.model.grants import Grant, Share
from gpudeck.operations.doctor import nodes, runtime
from gpudeck.operations.doctor.findings import Context
from tests.builders import cards, node, pod, slim

GRANT = {"gpudeck.io/grant": Grant.of({"main": (Share("GPU-a", 0, 1),)}).encode()}
TENANT = pod("tenant", "1Mi", annotations=GRANT, nodeName="gpu")
AGENT = pod("agent", labels={"app.kubernetes.io/component": "agent"}, nodeName="gpu")


async def subjects(check, manifest, **metadata):
    state = {"waiting": {"reason": "RunContainerError", "message": "no such device"}}
    refused = manifest | {
        "metadata": manifest["metadata"] | {"namespace": "gpudeck", **metadata},
        "status": {"containerStatuses": [{"name": "main", "state": state}]},
    }
    cluster = of_cluster_file(parse_cluster({"nodes": [node("gpu", cards())]}))
    context = Context(None, replace(cluster, pods=[slim(refused)], heartbeats=[]), "gpudeck", "lab")
    return [each.subject async for each in check(context) if "no such device" in each.problem]


@pytest.mark.parametrize(
    ("check", "manifest", "subject"),
    [(runtime.containers, TENANT, "gpudeck/tenant"), (nodes.agents, AGENT, "gpu")],
)
async def test_a_refused_pod_is_reported_until_it_is_deleted(check, manifest, subject):
    assert await subjects(check, manifest) == [subject]
    assert await subjects(check, manifest, deletionTimestamp="2026-01-01T00:00:00Z") == []
