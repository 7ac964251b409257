import pytest

from tests.builders import cards, container, deployment, node, pod, sidecar
from tests.waiting import eventually


async def test_spread_keeps_replicas_on_different_cards(lab):
    # The large card stays the emptiest, so only knowing the replicas can keep them apart.
    await lab.add_nodes(node("gpu", cards("80Gi"), cards(count=2)))
    for index in "12":
        await lab.place(pod(f"filler-{index}", "12Gi", options={"cards": index}))
    await lab.create(deployment(pod("web", "1Gi", options={"policy": "spread"}), replicas=3))
    pods = await lab.settled(running=5)
    assert sorted(each.indexes for each in pods if each.name.startswith("web")) == [[0], [1], [2]]


async def test_several_cards_are_linked_peers_or_else_on_one_numa_node(lab):
    linked = [cards(linkGroup=index % 2) for index in range(4)]
    await lab.add_nodes(
        node("linked", *linked), node("a-plain", *(cards(numaNode=index % 2) for index in range(4)))
    )
    await lab.place(pod("single", 1, nodeName="linked"))
    pairs = [await lab.place(pod(f"pair-{number}", 2)) for number in range(2)]
    assert [(each.node, each.indexes) for each in pairs] == [
        ("linked", [1, 3]),
        ("a-plain", [0, 2]),
    ]


async def test_the_live_scheduler_learns_which_model_is_scarce_and_again_after_a_restart(lab):
    # Best fit would always take the A10s, which are the smaller.
    await lab.add_nodes(
        node("a10", cards("22Gi", 8, "A10")), node("l4", cards("24Gi", 8, "L4"), count=6)
    )
    await lab.create(*(pod(f"particular-{n}", "1Gi", options={"models": "A10"}) for n in range(40)))
    await lab.settled(running=40)

    async def spares_them():
        placed = await lab.place(pod("anywhere", 1))
        await lab.delete("anywhere", gracePeriodSeconds=0)
        return placed.node != "a10"

    await eventually(spares_them)
    await lab.restart_scheduler()
    await eventually(spares_them)


async def test_a_node_with_a_soft_taint_is_used_last(lab):
    await lab.add_nodes(node("a-draining", cards()), node("b", cards()))
    await lab.kubectl("taint", "node", "a-draining", "leaving:PreferNoSchedule")
    assert [(await lab.place(pod(name, 1))).node for name in ("first", "second")] == [
        "b",
        "a-draining",
    ]


@pytest.mark.tour
async def test_each_container_gets_its_own_share_or_no_card(lab):
    (gpu,) = await lab.add_nodes(node("gpu", cards()))
    containers = container("one", "1Gi"), container("none"), container("two", "2Gi")
    for name, init in (("plain", []), ("meshed", [sidecar("proxy")])):
        placed = await lab.place(pod(name, *containers, init=init))
        assert placed.shares == {"one": [(0, 1024)], "two": [(0, 2048)]}
        assert placed.env("two")["NVIDIA_VISIBLE_DEVICES"] == gpu.cards[0].uuid
        assert placed.env("two")["GPUDECK_MEMORY_MIB"] == "2048"
        assert placed.env("none") == {"NVIDIA_VISIBLE_DEVICES": "void"}
    assert placed.env("proxy") == {"NVIDIA_VISIBLE_DEVICES": "void"}
