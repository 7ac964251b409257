"""A record that is damaged, or that a later release wrote, closes only what it describes."""

import json

import pytest

from tests.builders import cards, node, pod

UNREADABLE = pytest.mark.parametrize(
    ("text", "cause"), [('{"v": 1, "con', "is damaged"), ('{"v": 2}', "has version 2")]
)


@UNREADABLE
async def test_a_grant_keeps_its_memory_on_every_card_of_its_node(lab, text, cause):
    await lab.add_nodes(node("gpu", cards(count=2)))
    await lab.create(pod("odd", "10Gi", nodeSelector={"no": "node"}))
    scheduler = lab.client.acting_as(await lab.box.installation.access_as("gpudeck-scheduler"))
    metadata = {"name": "odd", "annotations": {"gpudeck.io/grant": text}}
    binding = {"metadata": metadata, "target": {"name": "gpu"}}
    await scheduler.create(f"{lab.pods_path}/odd/binding", binding)
    await lab.running("odd")
    await lab.place(pod("fits", "6Gi"))
    await lab.create(pod("large", "7Gi"))
    await lab.waiting("large", "no card has 7 GiB free")
    (note,) = json.loads((await lab.gpudeck("status", "-o", "json")).out)["unknown"]
    assert (note["name"], cause in note["reason"]) == ("odd", True)
    assert cause in (await lab.gpudeck("explain", f"{lab.namespace}/odd")).out
    await lab.delete("odd")
    await lab.running("large")


@UNREADABLE
@pytest.mark.parametrize("key", ["gpudeck.io/inventory", "gpudeck.io/adopted"])
async def test_a_nodes_record_closes_that_node_until_its_agent_mends_it(lab, key, text, cause):
    await lab.add_nodes(node("odd", cards()), node("sound", cards()))
    lab.box.nodes.stop_agent("odd")
    notes = {key: text, "gpudeck.io/expected": text}
    await lab.client.patch("/api/v1/nodes/odd", {"metadata": {"annotations": notes}})
    assert cause in (await lab.gpudeck("status")).out
    await lab.create(pod("first", 1), pod("second", 1))
    pods = await lab.settled(running=1, waiting=1)
    assert {each.node for each in pods} == {"sound", None}
    assert any(cause in each.reason for each in pods)
    await lab.box.nodes.start_agent("odd")
    await lab.settled(running=2)
