import json
from dataclasses import replace

from gpudeck.admission.certificates.rotation import WEBHOOKS_PATH
from tests.builders import deployment, pod
from tests.kubelet.conftest import container_ids, kubelet_restart, real, real_pod, restarted
from tests.kubelet.machine import NODE
from tests.kubelet.test_2_limits import STAY, cuda, quick, results
from tests.limiter.rig import OUT_OF_MEMORY
from tests.waiting import eventually


async def test_pods_outlive_a_restart_of_the_kubelet_and_of_the_agent(lab):
    staged = pod("staged", real("main", "8Gi"), init=[real("init", "8Gi", seconds=0)])
    before = [await lab.place(manifest) for manifest in (staged, real_pod("plain", "8Gi"))]
    await kubelet_restart(lab)
    (agent,) = await lab.site.own_pods("agent")
    await lab.site.home.delete(agent.name)
    await lab.site.until_serving()
    assert (await lab.place(real_pod("third", "8Gi"))).indexes == before[0].indexes
    for earlier in before:
        now = await lab.pod(earlier.name)
        assert (container_ids(now), now.grant) == (container_ids(earlier), earlier.grant)


async def test_with_gpudeck_stopped_pods_survive_a_kubelet_restart_and_a_reboot(lab):
    site = lab.site
    init = [real("init", "2Gi", seconds=0), real("sidecar", "1Gi", restartPolicy="Always")]
    bare = await lab.place(pod("bare", real("main", "8Gi"), init=init, options={"cards": "5"}))
    await lab.create(deployment(real_pod("managed", 1, options={"cards": "2"})))
    (managed,) = (running for running in await lab.settled(running=2) if running.name != "bare")
    limited = await lab.place(
        quick("limited", cuda("main", "1Gi", "start() or take(2048)", STAY), card="5")
    )
    await site.home.kubectl("scale", "deployment/gpudeck-scheduler", "--replicas=0")
    await site.home.kubectl(
        "patch",
        "daemonset/gpudeck-agent",
        '-p={"spec":{"template":{"spec":{"nodeSelector":{"stopped":"yes"}}}}}',
    )

    async def is_stopped():
        return not await site.home.pods()

    await eventually(is_stopped)
    assert "failed calling webhook" in await lab.refusal(real_pod("new", "1Gi"))
    await kubelet_restart(lab)
    assert container_ids(await lab.pod("bare")) == container_ids(bare)

    # The cards come back in another order. Grants follow UUIDs.
    site.machine.pull_plug()
    reordered = [replace(card, bus=bus) for bus, card in enumerate(reversed(site.cards))]
    site.driver.show(reordered)
    await site.machine.boot()
    for survivor, index in ((bare, 5), (managed, 2)):
        await restarted(lab, survivor)
        assert await lab.cards_inside(survivor.name, cards=reordered) == [site.cards[index].uuid]
    await restarted(lab, limited)
    assert await results(lab, "limited", 1) == [OUT_OF_MEMORY]

    await site.home.kubectl("scale", "deployment/gpudeck-scheduler", "--replicas=1")
    await site.home.kubectl(
        "patch",
        "daemonset/gpudeck-agent",
        '-p={"spec":{"template":{"spec":{"nodeSelector":{"stopped":null}}}}}',
    )
    await site.until_serving()

    async def has_read_the_cards():
        return (await site.inventory())["cards"][0]["uuid"] == reordered[0].uuid

    await eventually(has_read_the_cards)
    site.driver.unload()

    async def misses_the_driver():
        return "problem" in await site.inventory()

    await eventually(misses_the_driver)
    await lab.create(real_pod("after", 6))
    await lab.waiting("after", "the driver cannot be used")
    site.driver.show(reordered)
    try:
        free = [card.uuid for card in reversed(site.cards) if card.bus not in (2, 5)]
        assert await lab.cards_inside("after", cards=reordered) == free
        assert (await lab.inside("after"))["GPUDECK_CARD_UUIDS"] == ",".join(free)
    finally:
        site.driver.show(site.cards)


async def test_a_gpu_pod_that_missed_the_webhook_never_runs(lab):
    webhooks = await lab.get(WEBHOOKS_PATH)
    elsewhere = [
        {"name": "pods.gpudeck.io", "objectSelector": {"matchLabels": {"nowhere": "true"}}}
    ]
    await lab.client.patch(WEBHOOKS_PATH, {"webhooks": elsewhere}, strategy="strategic-merge")

    async def is_missed():
        return b'"default-scheduler"' in await lab.client.call(
            "POST", lab.pods_path, real_pod("probe", 1), query={"dryRun": "All"}
        )

    try:
        await eventually(is_missed)
        await lab.create(real_pod("missed", "1Gi"))
        await lab.waiting("missed", "Insufficient gpudeck.io/memory")
        assert "was not granted" in await lab.refusal(real_pod("pinned", "1Gi", nodeName=NODE))
        checks = {
            check["name"]: check
            for check in json.loads((await lab.gpudeck("doctor", "-o", "json")).out)["checks"]
        }
        assert checks["webhook"]["status"] == "failed"
        assert [finding["subject"] for finding in checks["grants"]["findings"]] == [
            f"{lab.namespace}/missed"
        ]
    finally:
        await lab.client.patch(WEBHOOKS_PATH, {"webhooks": webhooks["webhooks"]})
