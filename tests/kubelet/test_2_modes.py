"""NVIDIA's runtime in each of its modes, and what doctor says when it refuses."""

from dataclasses import replace

import pytest

from gpudeck.kube.apply import apply
from tests.builders import NVIDIA_RUNTIME, pod
from tests.kubelet.conftest import real, real_pod, second_machine
from tests.kubelet.machine import NODE
from tests.nvml.standin import GPU_IS_LOST, StandIn
from tests.waiting import eventually

# The last is the one that the other tests expect.
MODES = ["legacy", "jit-cdi", "cdi"]


async def check_a_container_has_just_its_cards(lab, mode):
    await lab.site.switch_runtime(mode)
    await lab.create(pod("pair", real("main", 2), real("plain"), options={"cards": "6,1"}))
    uuids = [lab.site.cards[index].uuid for index in (1, 6)]
    assert await lab.cards_inside("pair") == uuids
    visible = (await lab.inside("pair"))["NVIDIA_VISIBLE_DEVICES"]
    assert visible == (",".join(uuids) if mode == "legacy" else "void")
    assert (await lab.inside("pair", "plain"))["DEVICES"] == ""
    assert await lab.verdict("gpu pod", "--probe") == ("ok", [])


async def probe_finding(lab):
    status, (finding,) = await lab.verdict("gpu pod", "--probe")
    assert (status, finding["subject"]) == ("failed", NODE)
    return finding


@pytest.mark.parametrize("mode", MODES)
async def test_a_container_has_just_its_cards_in_each_mode(lab, mode):
    await check_a_container_has_just_its_cards(lab, mode)


async def test_one_fleet_has_nodes_in_different_modes(lab, tmp_path_factory):
    site, driver = lab.site, StandIn(tmp_path_factory.mktemp("other-driver"))
    driver.folder.chmod(0o755)
    cards = [replace(card, uuid=f"{card.uuid[:-1]}1") for card in site.cards[:2]]
    driver.show(cards)
    home = tmp_path_factory.mktemp("legacy")
    async with second_machine(lab, home, driver, site.archives, mode="legacy"):
        for name, own in ((NODE, site.cards), ("other", cards)):
            await lab.create(real_pod(name, "1Gi", nodeName=name, options={"cards": "1"}))
            assert await lab.cards_inside(name, cards=own) == [own[1].uuid]
        assert await lab.verdict("gpu pod", "--probe") == ("ok", [])


@pytest.fixture
async def stale_mode(lab):
    """The runtime has changed its mode since the agent looked."""
    await lab.site.switch_runtime("legacy")
    lab.site.machine.set_runtime("cdi")
    yield
    await lab.site.switch_runtime("cdi")


@pytest.mark.usefixtures("stale_mode")
async def test_doctor_and_explain_give_the_runtimes_words_when_it_refuses_gpu_pods(lab):
    async def is_alone():
        return [left.name for left in await lab.pods()] == ["refused"]

    await lab.create(real_pod("refused", "1Gi"))
    await eventually(lambda: lab.findings("containers"), "the refusal")
    finding = await probe_finding(lab)
    assert "unresolvable CDI devices management.nvidia.com/gpu=GPU-" in finding["problem"]
    assert "delete gpudeck's agent" in finding["mend"]
    status, (refused,) = await lab.verdict("containers")
    assert (status, refused["subject"]) == ("warning", f"{lab.namespace}/refused")
    assert "unresolvable" in (await lab.gpudeck("explain", f"{lab.namespace}/refused")).out
    await eventually(is_alone, "the probe's removal")


async def test_the_probe_fails_where_a_pod_would_see_no_card(lab):
    lab.site.machine.set_runtime("cdi", unprivileged=False)
    try:
        assert "sees no card: error: no card can be seen" in (await probe_finding(lab))["problem"]
    finally:
        lab.site.machine.set_runtime("cdi")


async def test_the_probe_fails_where_the_runtime_class_leads_nowhere(lab):
    async def lead_to(handler):
        await lab.client.call("DELETE", "/apis/node.k8s.io/v1/runtimeclasses/nvidia")
        await apply(lab.client, NVIDIA_RUNTIME | {"handler": handler})

    await lead_to("absent")
    try:
        assert 'no runtime for "absent"' in (await probe_finding(lab))["problem"]
    finally:
        await lead_to("nvidia")


async def test_the_probe_passes_a_pools_taint_and_a_teams(lab):
    await lab.kubectl("taint", "node", NODE, "nvidia.com/gpu=present:NoSchedule", "team:NoSchedule")
    try:
        assert await lab.verdict("gpu pod", "--probe") == ("ok", [])
    finally:
        await lab.kubectl("taint", "node", NODE, "nvidia.com/gpu-", "team-")


async def test_a_card_off_the_bus_leaves_the_others_in_service_or_doctor_says_why_not(lab):
    site = lab.site
    site.driver.show([*site.cards[:7], replace(site.cards[7], error=GPU_IS_LOST)])
    try:
        await site.switch_runtime("cdi")
        await lab.create(real_pod("beside", "1Gi", options={"cards": "6"}))
        assert await lab.cards_inside("beside") == [site.cards[6].uuid]
        site.machine.set_runtime("jit-cdi")
        await site.restart_agent()

        async def refusals():
            return [
                finding
                for finding in await lab.findings("agents")
                if "refuses" in finding["problem"]
            ]

        (finding,) = await eventually(refusals)
        assert "GPU is lost" in finding["problem"]
        assert "fallen off the bus" in finding["mend"]
    finally:
        site.driver.show(site.cards)
        await site.switch_runtime("cdi")


@pytest.mark.parametrize("label", ["operator-validator", "client"])
async def test_the_agent_leaves_for_a_driver_upgrade_and_tenants_stay(lab, label):
    tenant, key = await lab.place(real_pod("tenant", "1Gi")), f"nvidia.com/gpu.deploy.{label}"

    async def count_is(count):
        return len(await lab.site.own_pods("agent")) == count

    await lab.kubectl("label", "node", NODE, "--overwrite", f"{key}=paused-for-driver-upgrade")
    await eventually(lambda: count_is(0))
    await lab.kubectl("label", "node", NODE, "--overwrite", f"{key}=true")
    await eventually(lambda: count_is(1))
    await lab.place(real_pod("after", "1Gi"))
    assert (await lab.pod("tenant"))["status"] == tenant["status"]
