"""The expected text is what gpushare's own command prints. `|` marks the end of each line."""

from textwrap import dedent

import msgspec
import pytest

from gpudeck.compat.inspect import render
from gpudeck.kube.objects import Node
from gpudeck.model.cards import Card, Inventory
from gpudeck.model.settings import Settings
from gpudeck.snapshots.snapshot import Snapshot
from tests.builders import GPUSHARE_COUNT, GPUSHARE_MEMORY, pod, slim


def gpushare_node(count):
    return {}, {GPUSHARE_MEMORY: str(15 * count), GPUSHARE_COUNT: str(count)}


def gpudeck_node(count):
    cards = tuple(Card(f"GPU-{index}", index, "Tesla T4", 15360) for index in range(count))
    return {"gpudeck.io/inventory": Inventory.of(cards).encode()}, {}


@pytest.fixture(params=[gpushare_node, gpudeck_node])
def cluster(request):
    def node(name, address, count):
        annotations, allocatable = request.param(count)
        status = {
            "allocatable": allocatable,
            "addresses": [{"type": "InternalIP", "address": address}],
        }
        return msgspec.convert(
            {"metadata": {"name": name, "annotations": annotations}, "status": status}, Node
        )

    return Snapshot(
        Settings(),
        [node("node-a", "192.0.2.1", 2), node("node-b", "192.0.2.2", 1)],
        [bound("web-0", 6, 0), bound("web-1", 3, 1)],
    )


def bound(name, units, index):
    noted = {} if index is None else {"ALIYUN_COM_GPU_MEM_IDX": str(index)}
    manifest = pod(name, {GPUSHARE_MEMORY: units}, annotations=noted, nodeName="node-a")
    manifest["metadata"] |= {"uid": name, "namespace": "default"}
    return slim(manifest)


def printed(text):
    return dedent(text).removeprefix("\n").replace("|", "")


def test_the_summary(cluster):
    assert render(cluster) == printed("""
        NAME    IPADDRESS  GPU0(Allocated/Total)  GPU1(Allocated/Total)  GPU Memory(GiB)|
        node-a  192.0.2.1  6/15                   3/15                   9/30|
        node-b  192.0.2.2  0/15                   0/0                    0/15|
        ----------------------------------------------------|
        Allocated/Total GPU Memory In Cluster:|
        9/45 (20%)  |
        """)


def test_the_details(cluster):
    assert render(cluster, node="node-a", details=True) == printed("""
        |
        NAME:       node-a|
        IPADDRESS:  192.0.2.1|
        |
        NAME         NAMESPACE  GPU0(Allocated)  GPU1(Allocated)  |
        web-0        default    6                0                |
        web-1        default    0                3                |
        Allocated :  9 (30%)    |
        Total :      30         |
        ------------------------------------------------|
        |
        |
        Allocated/Total GPU Memory In Cluster:  9/30 (30%)  |
        """)


def test_a_pod_without_a_card_is_pending(cluster):
    cluster.pods.append(bound("web-2", 4, None))
    assert render(cluster, node="node-a") == printed("""
        NAME    IPADDRESS  GPU0(Allocated/Total)  GPU1(Allocated/Total)  PENDING(Allocated)  GPU Memory(GiB)|
        node-a  192.0.2.1  6/15                   3/15                   4                   13/30|
        -------------------------------------------------------|
        Allocated/Total GPU Memory In Cluster:|
        13/30 (43%)  |
        """)  # noqa: E501


def test_a_cluster_without_cards():
    assert render(Snapshot(Settings(), [], [])) == printed("""
        NAME  IPADDRESS  GPU Memory()|
        |
        Allocated/Total GPU Memory In Cluster:|
        0/0 (0%)  |
        """)


def test_a_pod_on_a_card_that_its_node_lacks_is_on_an_unknown_card(cluster):
    cluster.pods.append(lost := bound("lost", 2, 7))
    has_inventory = bool(cluster.state.ledger.hosts["node-a"].cards)
    why = "its annotations name card 7, which its node does not have"
    assert cluster.why_unknown(lost) == (why if has_inventory else "")
    assert cluster.why_unknown(cluster.pods[0]) == ""
