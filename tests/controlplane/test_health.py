import json
import shlex
import signal
from dataclasses import replace

import pytest

import gpudeck
from gpudeck.agent.hardware.source import SourceError, Xid
from gpudeck.model.clusters import parse_cluster
from tests.builders import cards, deployment, node, pod
from tests.waiting import eventually


@pytest.fixture
async def source(lab):
    """The four cards of the node gpu, under an agent that checks them often."""
    lab.box.nodes.check_period_s = 0.5
    await lab.add_nodes(node("gpu", cards(count=4)))
    return lab.box.nodes.sources["gpu"]


def on(index, name, limits="1Gi"):
    return pod(name, limits, options={"cards": str(index)})


@pytest.mark.tour
async def test_a_failing_card_is_taken_out_alone_its_pods_are_told_and_it_is_brought_back(
    lab, source
):
    await lab.place(on(2, "tenant"))
    working, source.cards[2] = source.cards[2], SourceError("NVML: GPU is lost")
    source.xids.append(Xid(source.cards[0].uuid, 31))
    (told,) = await eventually(lambda: lab.events("CardOutOfService", lab.namespace))
    assert told == f"Card 2 ({working.uuid}) of gpu takes no new pods: NVML: GPU is lost."

    async def is_told_on_the_node():
        return f"{told} It has 1 pod." in await lab.events("CardOutOfService")

    await eventually(is_told_on_the_node)
    assert (await lab.place(pod("the-rest", 3))).indexes == [0, 1, 3]
    await lab.create(on(2, "waiter"))
    await lab.waiting("waiter", "out of service")
    assert [each["problem"] for each in await lab.findings("agents")] == [
        "card 2: NVML: GPU is lost"
    ]
    source.cards[2] = working
    await lab.running("waiter")


async def test_a_cordon_keeps_new_pods_off_and_outlasts_restarts(lab, source):
    await lab.place(on(1, "tenant"))
    assert "card 1" in (await lab.gpudeck("cordon", "gpu", "1")).out
    lab.box.nodes.stop_agent("gpu")
    await lab.box.nodes.start_agent("gpu")
    await lab.restart_scheduler()
    await lab.create(on(1, "waiter"))
    await lab.waiting("waiter", "out of service")
    await lab.running("tenant")
    assert "out of service: cordoned" in (await lab.gpudeck("status")).out
    assert "it has 0, 1, 2, 3" in (await lab.gpudeck("uncordon", "gpu", "9")).err
    await lab.gpudeck("uncordon", "gpu", source.cards[1].uuid.lower())
    await lab.running("waiter")


@pytest.mark.usefixtures("source")
async def test_a_silent_agents_node_takes_no_pods_until_it_speaks_again(lab):
    await lab.place(pod("holder", 4))
    await lab.create(pod("waiter", 1))
    lab.box.nodes.stop_agent("gpu")

    await lab.waiting("waiter", "agent on the node is silent")
    await lab.delete("holder")
    await lab.settled(running=0, waiting=1)
    # doctor has not seen the heartbeat stop, and goes by its date.
    await lab.client.patch(
        "/apis/coordination.k8s.io/v1/namespaces/gpudeck/leases/agent-gpu",
        {"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}},
    )
    assert "the agent is silent" in (await lab.findings("agents"))[0]["problem"]
    await lab.box.nodes.start_agent("gpu")
    await lab.running("waiter")


@pytest.mark.settings(lostCardPolicy="evict")
async def test_pods_whose_card_was_swapped_are_flagged_and_a_controllers_are_replaced(lab, source):
    await lab.place(on(0, "bare"))
    await lab.create(deployment(on(0, "managed")))
    await lab.settled(running=2)
    old, new = source.cards[0].uuid, "GPU-00000000-0000-0000-0000-00000000beef"
    source.cards[0] = replace(source.cards[0], uuid=new)

    async def is_replaced():
        held = {
            each.name[:4]: each.grant["main"][0]["uuid"] for each in await lab.pods() if each.node
        }
        return held == {"bare": old, "mana": new}

    await eventually(is_replaced)
    assert (
        len(
            [
                each
                for each in await lab.events("CardOutOfService", lab.namespace, at_least=2)
                if "vanished" in each
            ]
        )
        == 2
    )


@pytest.mark.settings(lostCardPolicy="evict")
async def test_pods_of_a_node_that_registers_again_with_other_cards_are_replaced(lab):
    await lab.add_nodes(node("gpu", cards(uuid="GPU-old")))
    await lab.place(pod("bare", "1Gi"))
    await lab.create(deployment(pod("managed", "1Gi"), 3))
    await lab.settled(running=4)
    await lab.box.nodes.remove("gpu")
    await lab.box.nodes.add(*parse_cluster({"nodes": [node("gpu", cards(uuid="GPU-new"))]}).nodes)

    async def are_replaced():
        held = [bound.grant["main"][0]["uuid"] for bound in await lab.pods() if bound.node]
        return held == ["GPU-old", *["GPU-new"] * 3]

    await eventually(are_replaced)
    for kubeconfig in (None, await lab.user("view")):
        (note,) = (await lab.ask(gpudeck.status, kubeconfig=kubeconfig)).unknown
        assert (note.name, note.reason) == ("bare", "gpu no longer lists the pod's card GPU-old")


@pytest.mark.parametrize("comes_first", [True, False], ids=["before gpudeck", "after gpudeck"])
async def test_a_node_where_another_plugin_hands_out_the_cards_is_declined(lab, comes_first):
    await lab.add_nodes(node("gpu", cards(count=2)))

    async def advertise(count):
        listed = {"nvidia.com/gpu": count}
        await lab.client.patch(
            "/api/v1/nodes/gpu/status", {"status": {"capacity": listed, "allocatable": listed}}
        )

    await advertise("2")
    if comes_first:
        await lab.restart_scheduler()
    await lab.place(pod("theirs", {"nvidia.com/gpu": 1}))
    await lab.create(pod("ours", "1Gi"))
    await lab.waiting("ours", "another plugin hands out the node's cards as nvidia.com/gpu")
    assert [each["subject"] for each in await lab.findings("rival plugins")] == ["gpu"]
    # With the plugin gone, its pod still holds a card, and nothing says which.
    await advertise("0")
    await lab.waiting("ours", "no card has 1 GiB free")
    assert [each["subject"] for each in await lab.findings("grants")] == [f"{lab.namespace}/theirs"]
    await lab.delete("theirs")
    await lab.running("ours")


async def test_doctors_command_for_stale_capacity_mends_it(lab):
    await lab.add_nodes(node("gpu", cards()))
    stale = {"aliyun.com/gpu-mem": "0"}
    await lab.client.patch(
        "/api/v1/nodes/gpu/status", {"status": {"capacity": stale, "allocatable": stale}}
    )
    (finding,) = await lab.findings("stale capacity")
    await lab.create(pod("waiter", "1Gi"))
    await lab.waiting("waiter", "a capacity of 0 for aliyun.com/gpu-mem")
    await lab.kubectl(*shlex.split(finding["mend"].replace("NODE", "gpu"))[1:])
    await lab.running("waiter")


@pytest.mark.settings(runtimeClassName="absent", nodeSelector={"gpus": "deck"})
async def test_doctor_reports_each_broken_part_with_its_fix(lab):
    await lab.add_nodes(node("no-agent", labels={"gpus": "deck"}), node("not-ours"))
    await lab.kubectl(
        "create", "quota", "gpus", "--hard=requests.gpudeck.io/memory=8Gi,requests.gpudeck.io/gpu=0"
    )
    await lab.scheduler.stop(signal.SIGTERM)
    ran = await lab.gpudeck("doctor", "-o", "json")
    failed = {
        each["name"]: each["findings"] for each in json.loads(ran.out)["checks"] if each["findings"]
    }
    assert ran.status == 3
    assert failed.keys() == {"webhook", "scheduler", "agents", "runtime class", "quotas"}
    assert [each["subject"] for each in failed["agents"]] == ["no-agent", ""]
    assert (
        "requests.gpudeck.io/memory-percent, requests.gpudeck.io/compute, "
        "requests.aliyun.com/gpu-mem"
        in next(each["mend"] for each in failed["quotas"] if each["subject"] == lab.namespace)
    )
    assert "Fix: create it with the handler" in (await lab.gpudeck("doctor")).out
