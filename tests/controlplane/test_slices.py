"""MIG slices on the real control plane, under the chart's own configuration."""

from dataclasses import replace

import pytest

from tests.builders import cards, cut, deployment, node, pod, slices
from tests.waiting import eventually

pytestmark = pytest.mark.settings(dialects=["hami", "mig"], lostCardPolicy="evict")


@pytest.fixture
async def lab(lab):
    lab.box.nodes.check_period_s = 0.2
    await lab.add_nodes(node("gpu", cut("3g.40gb", "1g.10gb"), cards()))
    return lab


async def test_slices_and_plain_cards_mix_on_one_node(lab):
    await lab.place(pod("whole", 1))
    named = await lab.place(pod("named", slices("1g.10gb")))
    by_memory = await lab.place(pod("by-memory", "2Gi"))
    seen = [each.env()["NVIDIA_VISIBLE_DEVICES"] for each in (named, by_memory)]
    assert [each[:4] for each in {*seen}] == ["MIG-", "MIG-"]
    assert by_memory.env()["GPUDECK_MEMORY_MIB"] == "39424"
    await lab.create(pod("waits", slices("1g.10gb")))
    await lab.waiting("waits", "no 1g.10gb slice is free")
    shown = (await lab.gpudeck("status")).out
    assert "NVIDIA A100 MIG 1g.10gb" in shown
    assert "Free MIG slices: 0." in shown
    assert "0 3g.40gb" in (await lab.gpudeck("top")).out
    await lab.delete("named")
    assert (await lab.running("waits")).env()["NVIDIA_VISIBLE_DEVICES"] == seen[0]


async def test_a_cordon_of_the_card_closes_its_slices(lab):
    await lab.gpudeck("cordon", "gpu", "0")
    await lab.place(pod("plain", "1Gi"))
    await lab.create(pod("waits", slices("1g.10gb")))
    await lab.waiting("waits", "out of service")
    await lab.gpudeck("uncordon", "gpu", "0")
    await lab.running("waits")


async def test_a_workload_moves_to_the_slices_that_a_reboot_brings(lab):
    await lab.create(deployment(pod("web", slices("1g.10gb"))))

    async def runs_on(suffix):
        seen = [each.env()["NVIDIA_VISIBLE_DEVICES"] for each in await lab.pods() if each.node]
        return len(seen) == 1 and seen[0].endswith(suffix)

    await eventually(lambda: runs_on(""))
    readings = lab.box.nodes.sources["gpu"].cards
    renamed = tuple(replace(each, uuid=f"{each.uuid}-new") for each in readings[0].slices)
    readings[0] = replace(readings[0], slices=renamed)
    await eventually(lambda: runs_on("-new"))
