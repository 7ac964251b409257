import json

from tests.builders import allowing, team
from tests.kubelet.conftest import real_pod, restarted
from tests.kubelet.machine import NODE
from tests.kubelet.test_2_limits import STAY, cuda, results
from tests.limiter.rig import OUT_OF_MEMORY
from tests.unit.test_stored_formats import RELEASED
from tests.waiting import eventually


async def test_doctor_names_the_missing_runtime(lab):
    await lab.site.install(runtimeClassName="")

    async def named():
        return [
            finding
            for finding in await lab.findings("agents")
            if "Library Not Found" in finding["problem"]
        ]

    (finding,) = await eventually(named)
    assert "set runtimeClassName" in finding["mend"]


async def test_where_nvidias_runtime_is_the_default_doctor_says_so_and_hide_cards_fixes_it(lab):
    site = lab.site
    site.machine.pull_plug()
    await site.machine.boot(default_runtime="nvidia")
    await site.install()
    await lab.create(real_pod("exposed"))
    assert (await lab.inside("exposed"))["DRIVER"] == "yes"
    (finding,) = await lab.findings("hidden cards", "--probe")
    assert finding["subject"] == NODE
    await site.install(runtimeClassName="")
    await lab.create(real_pod("hidden"), real_pod("granted", "1Gi"))
    assert "DRIVER" not in await lab.inside("hidden")
    assert (await lab.inside("granted"))["DRIVER"] == "yes"
    assert await lab.findings("hidden cards") == []


async def test_uninstalling_leaves_nothing_but_the_teams_and_what_running_pods_need(lab):
    site = lab.site
    # Earlier tests have left the limiter in namespaces that have no pod any more.
    survivor = await lab.place(real_pod("survivor", "1Gi", options={"cards": "6"}))
    assert (await lab.gpudeck("cordon", NODE, "0")).status == 0
    await lab.apply(team("kept", allowing(1)))
    await site.helm("uninstall", "gpudeck", "--wait")
    assert (await lab.kubectl("get", "teams", "--output=name")).out == "team.gpudeck.io/kept\n"
    kinds = (
        "mutatingwebhookconfigurations,validatingadmissionpolicies,"
        "validatingadmissionpolicybindings,clusterroles,clusterrolebindings,roles,rolebindings,"
        "configmaps,secrets,leases,priorityclasses"
    )
    listed = await lab.kubectl("get", kinds, "--all-namespaces", "--output=name")
    assert listed.status == 0
    left = [name for name in listed.out.split() if "gpudeck" in name or "/agent-" in name]
    assert left == ["configmap/gpudeck-limiter"]
    assert (await lab.kubectl("get", *left)).status == 0
    metadata = (await lab.get(f"/api/v1/nodes/{NODE}"))["metadata"]
    assert "gpudeck" not in json.dumps([metadata["annotations"], metadata["labels"]])
    await lab.place(real_pod("ordinary"))
    await site.machine.run("kill", "-KILL", await site.machine.pid_of(survivor))
    await restarted(lab, survivor)
    assert await lab.cards_inside("survivor") == [site.cards[6].uuid]


def limited_by_an_init_container(neighbour):
    """As release 0.1 bound it, though the tag of its init container now leads to today's image."""
    written = json.loads((RELEASED / "limited-pod-v1.json").read_text())
    program = cuda("main", None, "start() or memory()", "take(6144)", STAY)
    spec = written["spec"]
    spec["containers"][0] |= {"image": program["image"], "command": program["command"]}
    spec["initContainers"][0]["image"] = program["image"]
    spec |= {"nodeName": NODE, "terminationGracePeriodSeconds": 0}
    written["metadata"]["annotations"] = neighbour.annotations
    return written


async def test_pods_that_earlier_releases_bound_are_counted_and_restart_after_an_upgrade(lab):
    site = lab.site
    site.machine.set_runtime("jit-cdi")
    old = await lab.place(json.loads((RELEASED / "bound-pod-v1.json").read_text()))
    limited = await lab.place(limited_by_an_init_container(old))
    await site.install()
    assert await results(lab, "limited", 2) == [[3968, 4096], OUT_OF_MEMORY]
    site.machine.pull_plug()
    await site.machine.boot(default_runtime="nvidia")
    await restarted(lab, limited)
    assert await results(lab, "limited", 2) == [[3968, 4096], OUT_OF_MEMORY]
    await restarted(lab, old)
    await site.until_serving()
    await lab.create(real_pod("too-large", "73Gi", options={"cards": "3"}))
    await lab.waiting("too-large", "no card has 73 GiB free")
    for mode in ("jit-cdi", "legacy"):
        site.machine.set_runtime(mode)
        old = await lab.pod(old.name)
        await site.machine.run("kill", "-KILL", await site.machine.pid_of(old))
        await restarted(lab, old)
        inside = await lab.inside(old.name)
        assert (inside["DEVICES"], inside["GPUDECK_MEMORY_MIB"]) == ("nvidia3", "4096")
