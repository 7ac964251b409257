import asyncio
import json
import os
import signal

import pytest

from tests.builders import budget, cards, container, deployment, node, pod
from tests.lab import granted_mib
from tests.waiting import eventually

SPREAD = {"policy": "spread"}


async def defrag(lab, *flags):
    return await lab.gpudeck("defrag", *flags)


async def gains(lab, *flags):
    return json.loads((await defrag(lab, "-o", "json", *flags)).out)["gains"]


async def expectations(lab):
    nodes = (await lab.get("/api/v1/nodes"))["items"]
    return [each for each in nodes if "gpudeck.io/expected" in each["metadata"]["annotations"]]


@pytest.mark.tour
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


def repelling(app):
    term = {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": "kubernetes.io/hostname"}
    return {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


async def one_move_from_fitting(lab, service=None, **of_the_waiter):
    """The service is alone on a's card, and would fit beside the bare pod on b's."""
    await lab.add_nodes(node("a", cards(), labels={"zone": "a"}))
    await lab.create(service or deployment(pod("service", "6Gi")))
    (replica,) = await lab.settled(running=1)
    await lab.add_nodes(node("b", cards()))
    await lab.place(pod("bare", "6Gi", nodeName="b"))
    await lab.create(pod("whole", 1, **of_the_waiter))
    await lab.waiting("whole", "no card is wholly free")
    return replica


async def test_a_pod_does_not_move_to_where_another_pod_forbids_it(lab):
    await one_move_from_fitting(lab)
    assert len(await gains(lab)) == 1
    await lab.place(pod("loner", nodeName="b", affinity=repelling("service")))
    assert await gains(lab) == []


async def test_no_room_is_made_where_the_waiter_is_forbidden(lab):
    await one_move_from_fitting(lab, labels={"app": "whole"})
    await lab.place(pod("loner", nodeName="a", affinity=repelling("whole")))
    assert await gains(lab, "--goal=waiting") == []


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (
            "label namespace {} pod-security.kubernetes.io/enforce=restricted",
            "violates PodSecurity",
        ),
        ("create quota none --hard=pods=0", "exceeded quota: none"),
        ("cordon a", None),
    ],
)
async def test_a_pod_stays_if_its_replacement_could_not_be_made_or_go_back(lab, change, why):
    replica = await one_move_from_fitting(lab, tolerations=[{"operator": "Exists"}])
    await lab.kubectl(*change.format(lab.namespace).split())

    async def is_left():
        plan = json.loads((await defrag(lab, "-o", "json")).out)
        assert plan["gains"] == []
        notes = " ".join(plan["notes"])
        return not why or (f"{replica.name} stays: " in notes and why in notes)

    await eventually(is_left)


async def test_a_move_is_checked_against_the_template_and_a_full_quota_is_no_obstacle(lab):
    await one_move_from_fitting(lab, deployment(pod("service", "6Gi")) | {"kind": "ReplicaSet"})
    await lab.kubectl("create", "quota", "full", "--hard=pods=3")

    async def is_counted():
        return "3/3" in (await lab.kubectl("get", "quota")).out

    await eventually(is_counted)
    assert len(await gains(lab)) == 1
    change = {"spec": {"template": {"spec": {"nodeSelector": {"zone": "a"}}}}}
    await lab.kubectl("patch", "replicaset", "service", "-p", json.dumps(change))
    assert "its template has changed" in (await defrag(lab)).out
    await lab.kubectl("delete", "quota", "full")
    assert "its replacement could not run on b" in (await defrag(lab)).out


async def test_a_stateful_sets_pod_moves_for_a_waiter_with_a_host_port(lab):
    port = container("main", 1, ports=[{"containerPort": 80, "hostPort": 80}])
    await one_move_from_fitting(lab, deployment(pod("service", "6Gi")) | {"kind": "StatefulSet"})
    await lab.delete("whole")
    await lab.place(pod("rival", port | {"resources": {}}, nodeName="a"))
    await lab.create(pod("whole", port))
    await lab.waiting("whole", "free ports")
    assert "its host ports may keep it out too" in (await defrag(lab, "--goal=waiting")).out
    await lab.delete("rival", gracePeriodSeconds=0)
    await lab.waiting("whole", "2 no card is wholly free")
    ran = await defrag(lab, "--apply")
    assert ran.status == 0, ran.err
    assert [(await lab.running(name)).node for name in ("service-0", "whole")] == ["b", "a"]
    await lab.kubectl("delete", "statefulset", "service")


async def test_a_move_that_fails_goes_back_and_the_waiter_does_not_get_the_room(lab):
    replica = await one_move_from_fitting(lab)
    await lab.patch(replica.name, {"metadata": {"finalizers": ["example.com/slow"]}})
    # With the controller paused, the node is spoilt after the eviction and before the replacement.
    os.kill(lab.plane.controller_manager.pid, signal.SIGSTOP)
    try:
        moving = asyncio.create_task(defrag(lab, "--apply", "--timeout-seconds=6"))
        await eventually(lambda: lab.events("Moved", lab.namespace))
        await lab.kubectl("taint", "node", "b", "spoilt:NoSchedule")
        await lab.patch(replica.name, {"metadata": {"finalizers": None}})
    finally:
        os.kill(lab.plane.controller_manager.pid, signal.SIGCONT)
    ran = await moving
    assert ran.status == 1
    assert f"Sending the replacement of {lab.namespace}/{replica.name} back to a" in ran.err
    nodes = {each.name.split("-")[0]: each.node for each in await lab.settled(running=2, waiting=1)}
    assert nodes == {"service": "a", "bare": "b", "whole": None}
    assert await expectations(lab) == []
