"""`delivery: dra`, in which GPU pods run under plain runc, and CDI gives them their cards."""

import asyncio
import json
import time

import pytest

from gpudeck.kube.paths import CLAIMS, path_to
from gpudeck.sandbox import binaries
from tests.builders import pod
from tests.kubelet.conftest import container_ids, kubelet_restart, real, real_pod, restarted
from tests.kubelet.machine import NODE
from tests.kubelet.test_2_limits import (
    check_a_container_is_refused_while_its_neighbour_goes_on,
    check_the_limiter_follows_a_resize,
)
from tests.waiting import eventually

pytestmark = pytest.mark.skipif(
    binaries.chosen_release() < "1.34", reason="DRA came with Kubernetes 1.34"
)


@pytest.fixture(scope="module", autouse=True)
async def dra(site):
    site.machine.write_cdi_spec(site.cards)
    await site.install(delivery="dra")


async def test_each_container_has_just_its_cards_and_a_second_pod_gets_none(lab):
    init = [real("init", "2Gi", seconds=0), real("sidecar", "1Gi", restartPolicy="Always")]
    written = pod("staged", real("main", 2), real("plain"), init=init)
    staged = await lab.place(written)
    assert "runtimeClassName" not in staged["spec"]
    for name, shares in staged.grant.items():
        assert await lab.cards_inside("staged", name) == [share["uuid"] for share in shares]
    assert (await lab.inside("staged", "plain"))["DEVICES"] == ""

    claim = staged["status"]["resourceClaimStatuses"][0]["resourceClaimName"]
    for name, pinned in (("scheduled", {}), ("pinned", {"nodeName": NODE})):
        entry = {"name": "theirs", "resourceClaimName": claim}
        second = real_pod(name, resourceClaims=[entry], **pinned)
        second["spec"]["containers"][0]["resources"]["claims"] = [{"name": "theirs"}]
        await lab.create(second)

    async def are_refused():
        events = (await lab.kubectl("get", "events")).out
        assert "only for the pod that it was made for" in events
        return any(
            "pod/pinned" in event and "not allowed" in event for event in events.splitlines()
        )

    await eventually(are_refused)
    assert {
        listed.name for listed in await lab.pods() if listed["status"]["phase"] == "Running"
    } == {"staged"}
    await lab.client.call("DELETE", lab.pods_path, {"gracePeriodSeconds": 1})

    async def are_gone():
        return not (await lab.get(path_to(CLAIMS, lab.namespace)))["items"]

    await eventually(are_gone, "the removal of the claims")


async def test_the_limiter_works(lab):
    await check_a_container_is_refused_while_its_neighbour_goes_on(lab)


async def test_the_limiter_follows_a_resize(lab):
    await check_the_limiter_follows_a_resize(lab)


async def test_each_pod_of_a_burst_and_of_a_gang_gets_its_own_card(lab):
    in_gang = {"gang": "job", "gang-size": "3"}
    names = [f"pod-{number}" for number in range(6)]
    await lab.create(
        *(real_pod(name, 1, options=in_gang if name in names[:3] else {}) for name in names)
    )
    for name in names:
        (share,) = (await lab.running(name)).grant["main"]
        assert await lab.cards_inside(name) == [share["uuid"]]


async def test_pods_outlive_restarts_and_a_reboot(lab):
    site = lab.site
    before = await lab.place(real_pod("kept", "8Gi", options={"cards": "5"}))
    await site.restart_agent()
    await kubelet_restart(lab)
    assert container_ids(await lab.pod("kept")) == container_ids(before)
    await site.machine.run("kill", "-KILL", await site.machine.pid_of(before))
    await restarted(lab, before)
    assert await lab.cards_inside("kept") == [site.cards[5].uuid]

    before = await lab.pod("kept")
    site.machine.pull_plug()
    await site.machine.boot()
    await site.until_serving()

    async def is_back():
        # A change to the pod spares the kubelet's wait of over a minute after a failed attempt.
        await lab.patch("kept", {"metadata": {"annotations": {"retry": str(time.monotonic())}}})
        await asyncio.sleep(1)
        now = await lab.pod("kept")
        return container_ids(now) != container_ids(before)

    await eventually(is_back, "a restart")
    await restarted(lab, before)
    assert await lab.cards_inside("kept") == [site.cards[5].uuid]
    await lab.place(real_pod("after", 1))
    assert len(await lab.cards_inside("after")) == 1
    checks = json.loads((await lab.gpudeck("doctor", "-o", "json")).out)["checks"]
    assert [check for check in checks if check["status"] == "failed"] == []
