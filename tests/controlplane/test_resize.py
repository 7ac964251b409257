"""`gpudeck resize`, as a tenant, and against each race that could overbook a card."""

import asyncio
import json
import os
import signal
from contextlib import suppress
from dataclasses import replace

import aiohttp
import pytest
from aiohttp import web

from gpudeck.agent.watchdog import CHECKS_SHRUNK
from gpudeck.model.usage import USAGE_ANNOTATION, Usage
from tests.builders import GPUSHARE_MEMORY, allowing, cards, container, node, pod, quota, team
from tests.controlplane.test_watchdog import run_on_card
from tests.lab import granted_mib
from tests.waiting import eventually

REQUEST = "gpudeck.io/resize"
HEARTBEAT = "/apis/coordination.k8s.io/v1/namespaces/gpudeck/leases/agent-gpu"


@pytest.fixture
async def lab(lab):
    lab.box.nodes.check_period_s = 0.2
    await lab.add_nodes(node("gpu", cards()))
    return lab


async def ask(lab, name, gib, container="main"):
    written = json.dumps({"v": 1, "container": container, "memoryMiB": gib * 1024})
    await lab.patch(name, {"metadata": {"annotations": {REQUEST: written}}})


async def answer(lab, name):
    async def look():
        now = await lab.pod(name)
        assert REQUEST not in now.annotations
        return next(
            each for each in now["status"]["conditions"] if each["type"] == "gpudeck.io/Resized"
        )

    return (await eventually(look))["message"]


async def reports_of_unknown_use(lab, owner, *, count):
    """Returns what the agent says of the pod, in `count` heartbeats that do not know its use."""
    reports_by_version = {}

    async def has_enough():
        metadata = (await lab.get(HEARTBEAT))["metadata"]
        for report in Usage.decode(metadata["annotations"][USAGE_ANNOTATION]).containers:
            if report.pod == owner["metadata"]["uid"] and report.used_mib is None:
                reports_by_version[metadata["resourceVersion"]] = report
        return len(reports_by_version) >= count

    await eventually(has_enough, "the agent's reports")
    return reports_by_version.values()


def is_growth(request, body):
    return request.method == "PATCH" and b"firstMiB" in body


async def test_a_tenant_grows_and_shrinks_its_own_pod_and_no_other(lab):
    other, tenant = await lab.neighbour(), await lab.user("edit")
    await other.place(pod("theirs", "2Gi"))
    notebook = await lab.place(pod("notebook", {GPUSHARE_MEMORY: 4}))

    async def resize(name, *flags):
        return await lab.gpudeck("resize", name, *flags, kubeconfig=tenant)

    assert (
        await resize("notebook", "--memory=12Gi")
    ).out == f"Container main of {lab.namespace}/notebook has 12 GiB.\n"
    variables = (await lab.pod("notebook")).env()
    assert (variables["GPUDECK_MEMORY_MIB"], variables["ALIYUN_COM_GPU_MEM_CONTAINER"]) == (
        "12288",
        "12",
    )
    assert (
        "it needs 3 GiB more, and its card has 2 GiB free"
        in (await resize("notebook", "--memory=15Gi")).err
    )
    assert "forbidden" in (await resize(f"{other.namespace}/theirs", "--memory=1Gi")).err
    forged = (
        "annotate",
        "--overwrite",
        "pod",
        "notebook",
        "gpudeck.io/grant={}",
        f"--kubeconfig={tenant}",
    )
    assert "only gpudeck's scheduler sets" in (await lab.kubectl(*forged)).err

    run_on_card(lab, (notebook, "main", 9000, 0))
    await lab.create(pod("waiter", "6Gi"))
    stuck = await resize("notebook", "--memory=6Gi", "--timeout-seconds=2")
    assert (stuck.status, "freed once it is seen to use at most 6 GiB" in stuck.err) == (1, True)
    now = await lab.pod("notebook")
    assert (now.shares, now.env()["GPUDECK_MEMORY_MIB"]) == ({"main": [(0, 12288)]}, "6144")
    assert (await lab.pod("waiter")).node is None
    source = lab.box.nodes.sources["gpu"]
    source.cards[0] = replace(source.cards[0], processes=None)
    # Unknown use proves nothing, however often the agent checks.
    reports = await reports_of_unknown_use(lab, notebook, count=CHECKS_SHRUNK + 1)
    assert {report.shrunk for report in reports} == {""}
    assert (await lab.pod("notebook")).shares == {"main": [(0, 12288)]}
    run_on_card(lab, (notebook, "main", 6000, 0))
    await lab.running("waiter")
    assert granted_mib(await lab.pods()) == {("gpu", 0): 12288}


@pytest.mark.tour
async def test_growth_keeps_to_the_teams_limit_and_cannot_get_around_a_quota(lab):
    await lab.place(pod("pair", container("main", "4Gi"), container("side", "1Gi")))
    await lab.set_team(team(lab.namespace, allowing("6Gi", "8Gi")))
    assert (
        "with -c: main, side"
        in (await lab.gpudeck("resize", "pair", "--memory=2Gi", "-n", lab.namespace)).err
    )
    for gib, expected in (
        (8, f"team {lab.namespace} would pass its limit"),
        (7, "container main has 7 GiB"),
    ):
        await ask(lab, "pair", gib)
        assert await answer(lab, "pair") == expected
    ran = await lab.gpudeck("resize", f"{lab.namespace}/pair", "-c", "main", "--memory=2Gi")
    assert ran.status == 0, ran.err
    await lab.create(quota({"requests.gpudeck.io/memory": "100Gi"}))
    for gib, expected in ((5, "the quota gpus would not count the growth"), (4, "has 4 GiB")):
        await ask(lab, "pair", gib)
        assert expected in await answer(lab, "pair")
    await lab.patch("pair", {"metadata": {"annotations": {REQUEST: "8Gi"}}})
    assert "the resize request is damaged" in await answer(lab, "pair")


async def test_two_growths_and_a_new_pod_race_for_room_that_fits_one(lab):
    await lab.create(pod("first", "4Gi"), pod("second", "4Gi"))
    await lab.settled(running=2)
    lab.relay.watch_delay_s = 1
    await asyncio.gather(ask(lab, "first", 10), ask(lab, "second", 10))

    async def has_one_grown():
        return granted_mib(await lab.pods()) != {("gpu", 0): 8192}

    # The new pod then reaches filter before the lagging watch shows the growth.
    await eventually(has_one_grown)
    await lab.create(pod("third", "6Gi"))
    for name in ("first", "second"):
        await answer(lab, name)

    async def is_decided():
        third = await lab.pod("third")
        return third.node or "nodes are available" in third.reason

    await eventually(is_decided)
    assert granted_mib(await lab.pods()) == {("gpu", 0): 14336}


@pytest.mark.parametrize("is_deposed", [False, True])
async def test_a_growth_that_lands_late_finds_its_room_kept_or_is_void(
    lab, start_leader, is_deposed
):
    await lab.place(pod("notebook", "4Gi"))
    leader = await start_leader(lease_seconds=3) if is_deposed else None
    is_sent, may_land, has_landed = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def hold_back(request, forward):
        if not is_growth(request, await request.read()):
            return await forward()
        # Later attempts get nowhere, so that only the first can take the room.
        if is_sent.is_set():
            return web.Response(status=429)
        is_sent.set()
        if leader:
            os.kill(leader.process.pid, signal.SIGSTOP)
        else:
            request.transport.close()
        await may_land.wait()
        with suppress(aiohttp.ClientError):
            await forward()
        has_landed.set()
        return web.Response(status=504)

    lab.relay.intercept = hold_back
    await ask(lab, "notebook", 12)
    await is_sent.wait()
    await lab.place(pod("other", "10Gi"))
    may_land.set()
    await has_landed.wait()
    lab.relay.reset()
    if leader:
        os.kill(leader.process.pid, signal.SIGCONT)
    assert granted_mib(await lab.pods()) == {("gpu", 0): 14336}


async def test_a_limit_range_bounds_a_resize_and_a_leader_that_may_not_read_it_refuses(lab):
    limits = [{"type": "Container", "max": {"gpudeck.io/memory": "4Gi"}}]
    kind = {"apiVersion": "v1", "kind": "LimitRange"}
    await lab.create(kind | {"metadata": {"name": "small"}, "spec": {"limits": limits}})
    await lab.place(pod("notebook", "2Gi"))
    refused = await lab.gpudeck("resize", f"{lab.namespace}/notebook", "--memory=12Gi")
    assert refused.status == 1
    assert "LimitRange small allows a container at most 4Gi" in " ".join(refused.err.split())
    await ask(lab, "notebook", 4)
    assert await answer(lab, "notebook") == "container main has 4 GiB"

    # A rollback puts back the earlier release's role while this leader still serves.
    role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/gpudeck-scheduler"
    rules = (await lab.get(role))["rules"]
    earlier = [rule for rule in rules if "limitranges" not in rule["resources"]]

    async def is_told_to_wait():
        await ask(lab, "notebook", 12)
        return "ask again later" in await answer(lab, "notebook")

    await lab.client.patch(role, {"rules": earlier})
    try:
        await eventually(is_told_to_wait)
        await lab.place(pod("another", "1Gi"))
    finally:
        await lab.client.patch(role, {"rules": rules})
