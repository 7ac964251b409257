"""What containers really see.

The files are numbered, since later ones disturb the node more. From number 4 on, each file begins
by installing the chart with the values that it needs, and so no file has to undo its own.
"""

import asyncio
import json
from dataclasses import replace

import pytest

from tests.builders import GPUSHARE_MEMORY, VOLCANO_MEMORY, pod
from tests.kubelet.conftest import RESTRICTED, real, real_pod
from tests.kubelet.images import WORKLOAD
from tests.kubelet.machine import NODE
from tests.waiting import eventually


async def test_one_install_leads_to_two_pods_sharing_a_card_in_mib(lab):
    await lab.create(
        real_pod("gpushare", {GPUSHARE_MEMORY: 1500}), real_pod("volcano", {VOLCANO_MEMORY: 80420})
    )
    first, second = await lab.inside("gpushare"), await lab.inside("volcano")
    for name in ("gpushare", "volcano"):
        assert await lab.cards_inside(name) == [lab.site.cards[0].uuid]
    assert (first["ALIYUN_COM_GPU_MEM_CONTAINER"], first["ALIYUN_COM_GPU_MEM_DEV"]) == (
        "1500",
        "81920",
    )
    assert (second["VOLCANO_GPU_ALLOCATED"], second["DRIVER"]) == ("80420", "yes")
    assert "81920/655360" in (await lab.inspect()).out
    node = await lab.get(f"/api/v1/nodes/{NODE}")
    assert not [name for name in node["status"]["capacity"] if "/" in name]
    # Through the API server's proxy, to the scheduler's real pod.
    told = await lab.gpudeck("explain", "volcano", kubeconfig=await lab.user("view"))
    assert f"volcano is on {NODE}." in told.out, told.err


async def test_forty_equal_pods_at_once_each_see_their_own_grant(lab):
    indexes = {f"equal-{number}": (number * 5) % 8 for number in range(40)}
    await lab.create(
        *(real_pod(name, "4Gi", options={"cards": str(index)}) for name, index in indexes.items())
    )
    for name, index in indexes.items():
        inside, (share,) = await lab.inside(name), (await lab.pod(name)).grant["main"]
        assert await lab.cards_inside(name) == [share["uuid"]] == [lab.site.cards[index].uuid]
        assert inside["GPUDECK_MEMORY_MIB"] == "4096"


async def test_each_container_sees_its_own_cards_beside_a_crashing_neighbour(lab):
    await lab.create(pod("crashing", real("main", "30Gi", seconds=0)))
    await lab.inside("crashing")
    init = [real("init", "1Gi", seconds=0), real("sidecar", restartPolicy="Always")]
    await lab.create(
        pod("pair", real("main", 2), real("plain"), init=init, options={"cards": "7,3"}),
        real_pod("small", "1Gi"),
    )
    inside, cards = await lab.inside("pair"), lab.site.cards
    assert await lab.cards_inside("pair") == [cards[3].uuid, cards[7].uuid]
    assert (inside["GPUDECK_CARD_INDEXES"], inside["CUDA_DEVICE_ORDER"]) == ("3,7", "PCI_BUS_ID")
    assert (await lab.inside("pair", "init"))["GPUDECK_MEMORY_MIB"] == "1024"
    assert (await lab.inside("small"))["GPUDECK_MEMORY_MIB"] == "1024"
    for name in ("plain", "sidecar"):
        assert "DRIVER" not in await lab.inside("pair", name)


async def test_a_pod_runs_under_restricted_pod_security(lab):
    await lab.open(**{"pod-security.kubernetes.io/enforce": "restricted"})

    async def is_enforced():
        tried = await lab.kubectl(
            "create", "--dry-run=server", "-f-", stdin=json.dumps(real_pod("lax"))
        )
        return "violates PodSecurity" in tried.err

    await eventually(is_enforced)
    await lab.create(pod("strict", real("main", "1Gi", securityContext=RESTRICTED)))
    assert (await lab.inside("strict"))["DRIVER"] == "yes"


async def test_a_debug_container_and_a_pod_with_no_request_see_no_card(lab):
    await lab.create(real_pod("no-request"))
    await lab.place(real_pod("target", "1Gi"))
    flags = (
        f"--image={WORKLOAD}",
        "--container=debugger",
        "--env=NVIDIA_VISIBLE_DEVICES=all",
        "--profile=baseline",
    )
    debugged = await lab.kubectl(
        "debug", "target", *flags, "--", *real("debugger", seconds=0)["command"]
    )
    assert debugged.status == 0, debugged.err
    assert "DRIVER" not in await lab.inside("target", "debugger")
    assert "DRIVER" not in await lab.inside("no-request")


async def test_memory_held_on_the_host_is_not_offered_and_a_pods_own_is_not_subtracted_twice(lab):
    site = lab.site
    tenant = await lab.place(real_pod("tenant", "40Gi", options={"cards": "1"}))
    cards = [replace(card) for card in site.cards]
    cards[0].used_mib, cards[1].used_mib = 50 * 1024, 39 * 1024 + 9
    site.driver.show(
        cards, processes=[(0, 1, 50 * 1024), (1, await site.machine.pid_of(tenant), 39 * 1024)]
    )

    async def shows(foreign_mib):
        return [
            card.get("foreignMiB", 0) for card in (await site.inventory())["cards"][:2]
        ] == foreign_mib

    try:
        await eventually(lambda: shows([50 * 1024, 0]))
        assert (await lab.place(real_pod("rest", "40Gi", options={"cards": "0,1"}))).indexes == [1]
    finally:
        site.driver.show(site.cards)
    await eventually(lambda: shows([0, 0]))


async def test_nobody_but_its_own_kube_scheduler_reaches_the_extender(lab):
    replicas = await lab.site.own_pods("scheduler")
    assert len(replicas) == 2
    for replica in replicas:
        _, writer = await asyncio.open_connection(replica["status"]["podIP"], 8443)
        writer.close()
        with pytest.raises(ConnectionRefusedError):
            await asyncio.open_connection(replica["status"]["podIP"], 8765)


async def test_doctor_finds_nothing_wrong(lab):
    ran = await lab.gpudeck("doctor", "--probe", "-o", "json", "-n", lab.namespace)
    assert ran.status == 0, ran.out + ran.err
    assert {check["status"] for check in json.loads(ran.out)["checks"]} == {"ok"}, ran.out


async def test_a_rolling_restart_hands_over_while_pods_are_created(lab):
    home = lab.site.home
    old = {replica.name for replica in await lab.site.own_pods("scheduler")}
    await home.kubectl("rollout", "restart", "deployment/gpudeck-scheduler")
    created = 0
    while old & {replica.name for replica in await lab.site.own_pods("scheduler")}:
        created += 1
        await lab.place(real_pod(f"during-{created}", "1Gi"))
    assert created > 1
