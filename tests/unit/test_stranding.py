"""Which idle cards doctor calls stranded."""

import pytest

from gpudeck.model.clusters import parse_cluster
from gpudeck.model.grants import Grant, Share
from gpudeck.operations.doctor.findings import Context
from gpudeck.operations.doctor.stranding import stranded_cards
from gpudeck.snapshots.described import of_cluster_file
from tests.builders import cards, container, node, pod

T4 = node("t4", cards(count=4), cpu=48, memory="192Gi")
A100 = node("a100", cards("80Gi", 8, "NVIDIA A100"), cpu=96, memory="1100Gi", labels={"big": "y"})


def running(name, on, memory, count=0, **fields):
    main = container("main", count or None)
    main["resources"]["requests"] = {"memory": memory}
    (host,) = parse_cluster({"nodes": [on]}).nodes
    shares = tuple(Share(card.uuid, card.index, 1, whole=True) for card in host.cards[:count])
    granted = {"gpudeck.io/grant": Grant.of({"main": shares}).encode()} if count else {}
    return pod(name, main, nodeName=host.name, annotations=granted, **fields)


async def findings(*pods):
    snapshot = of_cluster_file(parse_cluster({"nodes": [T4, A100], "objects": list(pods)}))
    return [found async for found in stranded_cards(Context(None, snapshot, "gpudeck", "lab"))]


async def test_an_empty_node_strands_nothing_however_large_the_pods_elsewhere():
    assert await findings(running("llama", A100, "400Gi", 8, options={"models": "A100"})) == []
    assert await findings(running("llama", A100, "400Gi", 1)) == []


@pytest.mark.parametrize(
    ("count", "fields"),
    [(1, {"options": {"models": "A100"}}), (1, {"nodeSelector": {"big": "y"}}), (8, {})],
    ids=["another model", "another node", "more cards"],
)
async def test_a_pod_that_could_not_use_the_idle_cards_does_not_count(count, fields):
    tenant = running("llama", A100, "100Gi", count, **fields)
    assert await findings(tenant, running("cache", T4, "150Gi")) == []


async def test_the_advice_names_whichever_pods_took_the_memory():
    (found,) = await findings(running("llama", A100, "100Gi", 1), running("cache", T4, "150Gi"))
    assert (found.subject, found.problem) == (
        "t4",
        "4 idle cards stranded: the node lacks the 100 GiB of memory that a usual GPU pod requests",
    )
    assert found.fix.startswith("pods that want no card")
    (found,) = await findings(running("greedy", T4, "150Gi", 1))
    assert (found.problem[:12], found.fix[:17]) == ("3 idle cards", "have its GPU pods")
