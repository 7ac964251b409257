import asyncio
import json
import os
import signal

import pytest

import gpudeck
from gpudeck.sandbox import binaries
from tests.builders import budget, cards, claim_template, container, deployment, node, pod
from tests.controlplane.storage import create_claim
from tests.lab import granted_mib
from tests.waiting import eventually
from tests.whole_pods import HOSTNAME, ZONE, asking, beside, kept_apart, mounting

NIC = "rdma/hca"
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
    assert await gains(lab, "--goal=waiting") == []
    await lab.delete("rival", gracePeriodSeconds=0)
    await lab.waiting("whole", "2 no card is wholly free")
    ran = await defrag(lab, "--apply")
    assert ran.status == 0, ran.err
    assert [(await lab.running(name)).node for name in ("service-0", "whole")] == ["b", "a"]
    await lab.kubectl("delete", "statefulset", "service")


async def test_a_pod_moves_within_its_volumes_zone_and_away_from_its_replica(lab):
    resources = {"resources": {NIC: "1"}}
    await lab.add_nodes(node("home", cards(), labels={ZONE: "a"}, **resources))
    await create_claim(lab, "data", zone="a", mode="ReadWriteOncePod")
    main = asking("6Gi", cpu=4, host_port=80, **{NIC: 1})
    await lab.create(deployment(pod("db", main, **kept_apart("db"), **mounting("data"))))
    await lab.settled(running=1)
    # Each of the other nodes has a fuller card than "right", and one thing against the pod.
    for name, zone, holder in (
        ("far", "b", pod("far", "9Gi")),
        ("replica", "a", pod("replica", "9Gi", labels={"app": "db"})),
        ("port", "a", pod("port", asking("9Gi", host_port=80))),
        ("nic", "a", pod("nic", asking("9Gi", **{NIC: 1}))),
        ("right", "a", pod("right", "1Gi")),
    ):
        await lab.add_nodes(node(name, cards(), labels={ZONE: zone}, **resources))
        holder["spec"]["nodeSelector"] = {HOSTNAME: name}
        await lab.place(holder)
    await create_claim(lab, "local", node="home")
    await lab.create(pod("whole", 1, **mounting("local")))
    await lab.waiting("whole", "no card is wholly free")

    await lab.place(pod("follower", **beside("db"), nodeSelector={HOSTNAME: "home"}))
    assert await gains(lab) == []
    await lab.delete("follower", gracePeriodSeconds=0)
    tenant = await lab.user("view")

    async def is_offered():
        explained = await lab.ask(gpudeck.explain, "whole", kubeconfig=tenant)
        return any("to right card 0" in remedy for remedy in explained.waiting.remedies)

    await eventually(is_offered)
    ran = await defrag(lab, "--apply", "--goal=waiting")
    assert ran.status == 0, ran.err
    nodes = {made.name.split("-")[0]: made.node for made in await lab.settled(running=7)}
    assert (nodes["db"], nodes["whole"]) == ("right", "home")


async def one_port_from_fitting(lab):
    """The waiter can use only a, which has a free card. The service has its port there."""
    await lab.add_nodes(node("a", cards(count=2)))
    await lab.create(deployment(pod("service", asking("6Gi", host_port=80))))
    (replica,) = await lab.settled(running=1)
    await lab.add_nodes(node("b", cards()))
    await lab.place(pod("bare", "6Gi", nodeName="b"))
    await lab.create(pod("whole", asking("4Gi", host_port=80), nodeSelector={HOSTNAME: "a"}))
    await lab.waiting("whole", "free ports")
    return replica


async def test_a_pod_moves_for_a_waiter_that_needs_only_its_host_port(lab):
    await one_port_from_fitting(lab)
    ran = await defrag(lab, "--apply")
    assert ran.status == 0, ran.err
    nodes = {made.name.split("-")[0]: made.node for made in await lab.settled(running=3)}
    assert nodes == {"service": "b", "bare": "b", "whole": "a"}


@pytest.mark.skipif(binaries.chosen_release() < "1.34", reason="DRA came with Kubernetes 1.34")
async def test_room_is_made_and_offered_for_a_pod_with_a_claim_of_another_driver(lab):
    kind = {"apiVersion": "resource.k8s.io/v1"}
    pool = {"name": "net", "generation": 1, "resourceSliceCount": 1}
    published = {"driver": "net.example.com", "allNodes": True, "pool": pool}
    selector = {"cel": {"expression": "device.driver == 'net.example.com'"}}
    await lab.apply(
        kind
        | {"kind": "DeviceClass", "metadata": {"name": "net"}, "spec": {"selectors": [selector]}},
        kind
        | {
            "kind": "ResourceSlice",
            "metadata": {"name": "net"},
            "spec": published | {"devices": [{"name": "nic-0"}]},
        },
    )
    await lab.create(claim_template(name="net", deviceClassName="net"))
    claims = [{"name": "net", "resourceClaimTemplateName": "net"}]
    try:
        await one_move_from_fitting(lab, resourceClaims=claims)
        assert "still not schedulable" in (await lab.pod("whole")).reason
        explained = await lab.ask(gpudeck.explain, f"{lab.namespace}/whole")
        assert explained.waiting.remedies[-1].startswith(f"Move {lab.namespace}/service-")
        ran = await defrag(lab, "--apply")
        assert (ran.status, ran.out.splitlines()[-1]) == (0, "1 move, for 1 more pod."), ran.err
        assert (await lab.running("whole")).node == "a"
    finally:
        await lab.client.call("DELETE", "/apis/resource.k8s.io/v1/resourceslices/net")


@pytest.mark.parametrize("arrange", [one_move_from_fitting, one_port_from_fitting])
async def test_a_move_that_fails_goes_back_and_the_waiter_does_not_get_the_room(lab, arrange):
    replica = await arrange(lab)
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
