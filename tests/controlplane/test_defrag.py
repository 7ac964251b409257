import json

from tests.builders import budget, cards, deployment, node, pod
from tests.lab import granted_mib

SPREAD = {"policy": "spread"}


async def defrag(lab, *flags):
    return await lab.gpudeck("defrag", *flags)


async def gains(lab, *flags):
    return json.loads((await defrag(lab, "-o", "json", *flags)).out)["gains"]


async def expectations(lab):
    nodes = (await lab.get("/api/v1/nodes"))["items"]
    return [each for each in nodes if "gpudeck.io/expected" in each["metadata"]["annotations"]]


async def test_one_move_lets_a_waiting_whole_card_pod_run(lab):
    await lab.add_nodes(node("a", cards()), node("b", cards()))
    # Left to itself, each replacement would go straight back to the card that was freed.
    await lab.create(deployment(pod("small", "6Gi", options=SPREAD), replicas=2))
    await lab.settled(running=2)
    await lab.create(pod("whole", 1))
    await lab.waiting("whole", "no card is wholly free")
    (gain,) = await gains(lab)
    assert (len(gain["moves"]), gain["pod"]) == (1, f"{lab.namespace}/whole")
    explained = await lab.gpudeck("explain", "whole", "-n", lab.namespace)
    assert f"Move {lab.namespace}/{gain['moves'][0]['name']} to" in explained.out
    assert len(await lab.settled(running=2, waiting=1)) == 3

    ran = await defrag(lab, "--apply")
    assert (ran.status, ran.out.splitlines()[-1]) == (0, "1 move, for 1 more pod."), ran.err
    assert (await lab.running("whole")).node == gain["room"]["node"]
    assert sorted(granted_mib(await lab.settled(running=3)).values()) == [12288, 16384]
    assert await expectations(lab) == []


async def test_cards_are_freed_one_move_at_a_time_within_a_budget(lab):
    await lab.add_nodes(node("gpu", cards(count=3)))
    await lab.create(
        deployment(pod("small", "5Gi", options=SPREAD), replicas=3), budget("small", minAvailable=2)
    )
    await lab.settled(running=3)
    await lab.budget_allows("small", 1)
    ran = await defrag(lab, "--apply")
    assert (ran.status, ran.out.splitlines()[-1]) == (0, "2 moves, for 2 more whole cards."), (
        ran.err
    )
    assert list(granted_mib(await lab.settled(running=3)).values()) == [15360]
    assert len(await lab.events("Moved", lab.namespace)) == 2


async def test_bare_pods_those_that_opt_out_and_those_a_budget_keeps_are_not_moved(lab):
    await lab.add_nodes(node("gpu", cards(count=3)))
    await lab.create(
        pod("bare", "2Gi", options=SPREAD),
        deployment(pod("fixed", "2Gi", options=SPREAD | {"movable": "false"})),
        deployment(pod("kept", "2Gi", options=SPREAD)),
        budget("kept", minAvailable=1),
    )
    assert len(granted_mib(await lab.settled(running=3))) == 3
    await lab.budget_allows("kept", 0)
    assert await gains(lab) == []
    await lab.kubectl("delete", "poddisruptionbudget", "kept")
    (gain,) = await gains(lab)
    assert gain["moves"][0]["name"].startswith("kept-")


async def test_it_stops_when_a_replacement_does_not_start(lab):
    await lab.add_nodes(node("gpu", cards(count=3)))
    await lab.create(deployment(pod("small", "5Gi", options=SPREAD), replicas=3))
    await lab.settled(running=3)
    await lab.kubectl("create", "quota", "none", "--hard=pods=0")
    ran = await defrag(lab, "--apply", "--timeout-seconds=2")
    assert ran.status == 1
    assert "stopped after 2 s: the replacement of" in ran.err
    assert len(await lab.pods()) == 2
    assert await expectations(lab) == []
