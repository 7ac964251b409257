"""The default scheduler, which is a process of its own, cannot take what an eviction frees."""

import asyncio
import json

import pytest
from aiohttp import web

from gpudeck.decisions.stand_ins import StandIn, manifest
from gpudeck.kube.errors import ApiError
from gpudeck.kube.objects import Metadata
from gpudeck.sandbox.controlplane import answers
from tests.builders import GPU, allowing, cards, container, cpus, gang, node, pod, simulated, team
from tests.waiting import eventually

pytestmark = pytest.mark.usefixtures("priorities")
OWN_PODS = "/api/v1/namespaces/gpudeck/pods"
PRIORITY_CLASS = "/apis/scheduling.k8s.io/v1/priorityclasses/gpudeck-stand-in"
SLOW = {"metadata": {"finalizers": ["example.com/slow"]}}
GONE = {"metadata": {"finalizers": None}}


async def stand_ins(lab, count):
    """Returns them once that many exist, and each is nominated."""

    async def look():
        listed = await lab.get(f"{OWN_PODS}?labelSelector=gpudeck.io/stand-in-for")
        assert len(listed["items"]) == count
        assert all("nominatedNodeName" in found["status"] for found in listed["items"])
        return listed

    return (await eventually(look))["items"]


async def bound(lab):
    return {found.name for found in await lab.pods() if found.node}


async def add_rivals(lab, count, **fields):
    """Pods that want a whole node's CPU and no card, and so wait for the default scheduler."""
    rivals = await lab.neighbour()
    await rivals.create(*(pod(f"cpu-{number}", cpus(32), **fields) for number in range(count)))
    await rivals.settled(running=0, waiting=count)
    return rivals


async def test_a_gang_gets_the_nodes_that_were_cleared_for_it(lab):
    await lab.add_nodes(node("gpu", cards(count=2), cpu=32, count=4))
    # The victims end at different times, so the first node stands empty for a while.
    slow = [simulated(stops_after=f"{number}s") for number in range(1, 5)]
    await lab.create(*(pod(f"low-{n}", cpus(32, 2), annotations=slow[n]) for n in range(4)))
    await lab.settled(running=4)
    rivals = await add_rivals(lab, 4)
    await lab.create(*gang("job", 2, cpus(32, 2), priorityClassName="high"))
    await asyncio.gather(lab.running("job-0"), lab.running("job-1"))
    assert len(await lab.events("Preempted", lab.namespace, at_least=2)) == 2
    await stand_ins(lab, 0)
    assert (len(await bound(lab)), await bound(rivals)) == (4, set())


async def test_a_reclaiming_pod_gets_the_cpu_whatever_its_rivals_priority(lab):
    await lab.add_nodes(node("gpu", cards(), cpu=32))
    borrower = await lab.neighbour()
    await lab.set_team(team("lender", allowing(1), namespaces=[lab.namespace]))
    await lab.set_team(team("borrower", allowing(0, 1), namespaces=[borrower.namespace]))
    await borrower.place(pod("web", cpus(32, 1), priorityClassName="top"))
    # A rival that may preempt would remove the pod once the pod is bound, as it would any other.
    rivals = await add_rivals(lab, 2, priorityClassName="polite")
    await lab.place(pod("owner", cpus(8, 1)))
    await stand_ins(lab, 0)
    assert await bound(rivals) == set()
    # The node is the default scheduler's again once the pod has left.
    await lab.delete("owner")
    await rivals.settled(running=1, waiting=1)


async def test_every_other_resource_and_a_host_port_are_kept_too(lab):
    offered = {"rdma/hca": 1, "ephemeral-storage": "100Gi", "hugepages-2Mi": "1Gi"}
    await lab.add_nodes(node("gpu", cards(), cpu=32, memory="64Gi", resources=offered))
    amounts = offered | {"memory": "60G"}
    port = [{"hostPort": 29500, "containerPort": 29500}]
    await lab.place(pod("low", 1))
    await lab.patch("low", SLOW)
    main = container("main", amounts | {GPU: 1}, ports=port)
    await lab.create(pod("urgent", main, priorityClassName="high"))
    await stand_ins(lab, 1)
    rivals = await lab.neighbour()
    for number, (name, amount) in enumerate(amounts.items()):
        await rivals.create(pod(f"rival-{number}", {name: amount, "cpu": 1}))
        await rivals.waiting(f"rival-{number}", f"Insufficient {name}")
    await rivals.create(pod("listener", container("main", ports=port)))
    await rivals.waiting("listener", "free ports")
    await lab.patch("low", GONE)
    await lab.running("urgent")


@pytest.mark.parametrize("limits", [1, None], ids=["gpudeck evicts", "kube-scheduler deletes"])
async def test_the_room_is_kept_through_a_change_of_leader(lab, limits):
    await lab.add_nodes(node("gpu", cards(count=2), cpu=32))
    await lab.place(pod("low", cpus(32, limits)))
    await lab.patch("low", SLOW)
    rivals = await add_rivals(lab, 1)
    await lab.create(pod("urgent", cpus(8, 1), priorityClassName="high"))
    await lab.events("Preempted", lab.namespace, at_least=1)
    (before,) = await stand_ins(lab, 1)
    assert lab.namespace not in json.dumps(before)
    assert "urgent" not in json.dumps(before)
    await lab.restart_scheduler()
    await asyncio.sleep(1)
    (after,) = await stand_ins(lab, 1)
    assert after["metadata"]["uid"] == before["metadata"]["uid"]

    await lab.scheduler.stop()
    await lab.patch("low", GONE)
    # The default scheduler has tried this pod only after it has seen the victim go.
    await rivals.create(pod("witness", cpus(32)))
    await rivals.waiting("witness", "Insufficient cpu")
    await rivals.place(pod("modest", cpus(24)))
    await lab.start_scheduler()
    await lab.running("urgent")
    await stand_ins(lab, 0)
    assert await bound(rivals) == {"modest"}


async def test_a_stand_in_that_is_refused_delays_nothing_and_is_counted(lab):
    await lab.add_nodes(node("gpu", cards(), cpu=32))
    await lab.place(pod("low", cpus(1, 1)))
    before = await lab.metric('gpudeck_stand_ins_total{result="failed"}')

    async def refuse(request, forward):
        is_creation = (request.method, request.path) == ("POST", OWN_PODS)
        return web.Response(status=403) if is_creation else await forward()

    lab.relay.intercept = refuse
    await lab.place(pod("urgent", cpus(8, 1), priorityClassName="high"))
    assert await lab.metric('gpudeck_stand_ins_total{result="failed"}') > before


async def test_no_stand_in_can_run_or_outlive_its_pod_or_the_installation(lab):
    await lab.add_nodes(node("gpu", cards(count=2), cpu=32))
    await lab.place(pod("low", cpus(1, 2)))
    await lab.patch("low", SLOW)
    await lab.create(*(pod(name, cpus(8, 1), priorityClassName="high") for name in ("one", "two")))
    await stand_ins(lab, 2)
    await lab.delete("two")
    (standing,) = await stand_ins(lab, 1)

    own = lab.client.acting_as(await lab.box.installation.access_as("gpudeck-scheduler"))
    name = standing["metadata"]["name"]
    binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": "gpu"}}
    with pytest.raises(ApiError, match="binds only the probes"):
        await own.create(f"{OWN_PODS}/{name}/binding", binding)
    owner = Metadata("gpudeck-stand-in", uid="any")
    written = manifest(StandIn("any", "gpu", ()), owner=owner, image="none")
    for change in ({"affinity": None}, {"nodeName": "gpu"}):
        with pytest.raises(ApiError, match="that no node can meet"):
            await own.create(OWN_PODS, written | {"spec": written["spec"] | change})

    await lab.scheduler.stop()
    await lab.client.call("DELETE", PRIORITY_CLASS)
    await stand_ins(lab, 0)
    await lab.box.installation.configure(lab.box.installation.settings)
    assert await answers(lab.client, PRIORITY_CLASS)
