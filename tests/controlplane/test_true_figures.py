"""Room that no pod can have is free nowhere: not in `status`, `plan`, the metrics or the page."""

import re

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

import gpudeck
from tests.builders import cards, node, pod
from tests.controlplane.browser import dashboard
from tests.lab import BIN, in_terminal
from tests.waiting import eventually


async def test_cards_of_a_cordoned_unready_or_silent_node_are_not_free(lab):
    large = (node(name, cards("80Gi", model="A100")) for name in ("cordoned", "unready", "silent"))
    await lab.add_nodes(node("sound", cards(count=2)), *large)
    await lab.place(pod("share", "6Gi", options={"models": "T4"}))
    await lab.kubectl("cordon", "cordoned")
    unready = {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}
    await lab.client.patch("/api/v1/nodes/unready/status", unready, strategy="strategic-merge")
    lab.box.nodes.stop_agent("silent")
    await lab.client.call(
        "DELETE", "/apis/coordination.k8s.io/v1/namespaces/gpudeck/leases/agent-silent"
    )
    viewer = await lab.user("view")

    async def status_agrees(kubeconfig):
        report = await lab.ask(gpudeck.status, kubeconfig=kubeconfig)
        assert {each.name: each.closed for each in report.nodes} == {
            "cordoned": "node is cordoned",
            "silent": "gpudeck's agent on the node is silent",
            "sound": None,
            "unready": "node is not ready",
        }
        assert [card.free_mib for each in report.nodes for card in each.cards] == [
            0,
            0,
            10240,
            16384,
            0,
        ]
        return report.free_whole_cards, report.largest_free_share_mib

    for kubeconfig in (None, viewer):
        assert await eventually(lambda own=kubeconfig: status_agrees(own)) == (1, 16384)
        plan = await lab.ask(gpudeck.plan, pod("whole", 1), kubeconfig=kubeconfig)
        assert (plan.pods[0].node, plan.more[0].count) == ("sound", 0)

    families = text_string_to_metric_families(
        (await lab.scheduler.status.call("GET", "/metrics")).decode()
    )
    of_a100 = {
        each.name.removeprefix("gpudeck_cluster_"): each.value
        for family in families
        for each in family.samples
        if each.name.startswith("gpudeck_cluster_")
        and each.labels["model"] == "A100"
        and each.value
    }
    assert of_a100 == {"cards": 3, "unavailable_cards": 3}
    async with (
        dashboard(lab.plane.kubeconfig) as (url, _),
        aiohttp.request("GET", f"{url}state") as answer,
    ):
        totals = (await answer.json())["totals"]
    assert (totals["idleCards"], totals["largestFreeMiB"], totals["sickCards"]) == (1, 16384, 3)


async def test_a_large_fleet_opens_with_its_models_and_fits_100_columns(lab):
    tainted = node("a10", cards("24Gi", model="NVIDIA A10G"), count=2, taints=[{"key": "gpu"}])
    await lab.add_nodes(node("h100", cards("80Gi", 2, "NVIDIA H100 80GB HBM3"), count=9), tainted)
    await lab.kubectl("cordon", "h100-8")
    await lab.place(pod("a-pod-with-a-name-that-is-as-long-as-any-7d89f-x2x4z", "6Gi"))
    await lab.create(pod("waiter", 1, options={"models": "A10G"}))
    await lab.waiting("waiter", "untolerated taint")

    async def printed(*words):
        flag = f"--kubeconfig={lab.plane.kubeconfig}"
        lines = await in_terminal(BIN / "gpudeck", *words, flag, columns=100)
        assert max(map(len, lines)) <= 100
        return lines

    summary = await printed("status")
    assert summary[:4] == [
        "MODEL                  NODES  CARDS  UNAVAILABLE  IDLE  GRANTED  FREE GiB  LARGEST SHARE",
        "NVIDIA A10G            2      2      0            2     0%       48        24 GiB",
        "NVIDIA H100 80GB HBM3  9      18     2            15    0%       1,274     80 GiB",
        "All                    11     20     2            17    0%       1,322     80 GiB",
    ]
    assert "h100-8              node is cordoned" in summary
    assert "h100-0" not in summary
    assert "h100-0" in (wide := await printed("status", "-o", "wide"))
    assert sum(bool(re.search(r"GPU-[-0-9a-f]{36}$", each)) for each in wide) == 20

    told = await printed("explain", f"{lab.namespace}/waiter")
    assert "the cards of 2 nodes have room for it, but each has the taint gpu" in told[0]
    assert "  Tolerate the taint gpu:NoSchedule, for the cards of a10-0 or 1 more node." in told
    await lab.patch(
        "waiter",
        {
            "spec": {
                "tolerations": [
                    *(await lab.pod("waiter"))["spec"]["tolerations"],
                    {"key": "gpu", "effect": "NoSchedule"},
                ]
            }
        },
    )
    await lab.running("waiter")
