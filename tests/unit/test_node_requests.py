"""When gpudeck asks the autoscaler for a node, and when gpudeck withdraws the request."""

from gpudeck.operations.status import status_of
from tests.builders import cards, cpus, gang, names, node, pod, shape
from tests.unit.elastic import TIMEOUT, Elastic
from tests.unit.virtual_time import in_virtual_time

A100 = shape("a100", cards("40Gi", model="A100"))
NEVER_SECONDS = 100 * TIMEOUT


@in_virtual_time
async def test_each_pod_that_finds_the_nodes_full_gets_one_node_and_no_second():
    cloud = Elastic(shape(), A100)
    for count, manifest in enumerate((pod("a-first", cpus(60, 1)), pod("a-second", 1)), 1):
        assert len(await cloud.after(manifest, seconds=2 * TIMEOUT)) == count
        assert (cloud.bought, cloud.placeholders) == ({"t4": count}, {})


@in_virtual_time
async def test_free_memory_on_several_cards_is_no_room_and_pods_are_packed():
    cloud = Elastic(shape(), A100, nodes=[node("own", cards(count=4))])
    assert len(await cloud.after(*(pod(f"a-old{number}", "10Gi") for number in range(4)))) == 4
    assert len(await cloud.after(pod("a-wide", "10Gi"), seconds=2 * TIMEOUT)) == 5
    assert cloud.bought == {"t4": 1}
    replicas = [pod(f"a-nine{number}", "9Gi") for number in range(3)]
    assert len(await cloud.after(*replicas, seconds=2 * TIMEOUT)) == 8
    assert (cloud.bought, cloud.placeholders) == ({"t4": 4}, {})


@in_virtual_time
async def test_a_placeholder_is_withdrawn_when_its_pod_goes_or_finds_room():
    cloud = Elastic(shape(), A100, nodes=[node("own", cards())])
    cloud["t4"].agent_s = NEVER_SECONDS
    await cloud.after(pod("a-holder", 1))
    await cloud.after(pod("a-one", 1), pod("a-two", 1), seconds=30)
    assert (len(cloud.placeholders), cloud.node_names) == (2, ["own", "t4-1", "t4-2"])
    cloud.delete("a-one")
    await cloud.after()
    assert len(cloud.placeholders) == 1
    cloud.delete("a-holder")
    assert await cloud.after() == {"a-two"}
    assert cloud.placeholders == {}
    await cloud.after(seconds=2 * TIMEOUT)
    assert (cloud.bought, cloud.node_names) == ({"t4": 2}, ["own"])


@in_virtual_time
async def test_a_gangs_first_node_is_neither_removed_nor_given_away():
    cloud = Elastic(shape())
    cloud["t4"].most = 1
    members = gang("a-job", 2, 1)
    await cloud.after(*members, seconds=35)
    (first_node,) = status_of(cloud.snapshot()).nodes
    assert [room.purpose for card in first_node.cards for room in card.kept] == ["new-node"]
    # The autoscaler removes a node that has been unneeded for 30 s.
    assert await cloud.after(pod("a-other", "1Gi"), seconds=40) == set()
    assert cloud.node_names == ["t4-1"]
    cloud["t4"].most = 2
    assert await cloud.after(seconds=40) == names(members)
    assert cloud.bought == {"t4": 2}


@in_virtual_time
async def test_a_group_at_its_maximum_gives_way_to_the_next_shape():
    cloud = Elastic(shape(), A100)
    cloud["t4"].most = 0
    pods = pod("a-any", "1Gi"), pod("a-picky", "1Gi", options={"models": "T4"})
    assert await cloud.after(*pods, seconds=TIMEOUT + 50) == {"a-any"}
    assert cloud.bought == {"a100": 1}
    assert "no node came within 2m: its group may be at its maximum" in str(cloud.told("a-picky"))


@in_virtual_time
async def test_the_autoscaler_empties_no_node_by_itself():
    """No node lists what the pods ask for, so the autoscaler sees no room to move a pod into."""
    cloud = Elastic(shape(), A100)
    await cloud.after(pod("a-large", "36Gi"), pod("a-chat", "4Gi"), seconds=50)
    await cloud.after(pod("a-small", "9Gi"), seconds=50)
    cloud.delete("a-large")
    assert await cloud.after(seconds=2 * TIMEOUT) == {"a-chat", "a-small"}
    assert cloud.node_names == ["a100-1", "t4-1"]
