"""Shares at the default settings inside real containers, over the stand-in for CUDA."""

import json
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace

from gpudeck import __version__
from tests.builders import container, deployment, pod
from tests.kubelet import images
from tests.kubelet.conftest import RESTRICTED, real_pod, restarted
from tests.kubelet.machine import NODE
from tests.limiter.rig import OUT_OF_MEMORY
from tests.limiter.standin import DEFECTS
from tests.waiting import eventually

PYTHON = "/opt/gpudeck/bin/python"
STAY = "__import__('signal').pause()"
# A child with nothing in its environment but the way to the stand-in driver.
CHILD = (
    "json.loads(__import__('subprocess').check_output("
    "[sys.executable, '/driver/tenant.py', {!r}], "
    "env={{'LD_LIBRARY_PATH': '/driver', 'STANDIN_CUDA_STATE': '/dev/shm/cuda'}}))"
)


def cuda(name, limits, *expressions):
    command = [PYTHON, "/driver/tenant.py", *expressions]
    image = f"{images.GPUDECK}:{__version__}"
    return container(name, limits, image=image, command=command, securityContext=RESTRICTED)


def quick(name, *containers, card="0"):
    return pod(name, *containers, options={"cards": card}, terminationGracePeriodSeconds=0)


async def results(lab, name, count, container="main"):
    async def look():
        ran = await lab.kubectl("logs", name, "-c", container)
        assert len(ran.out.splitlines()) >= count, ran
        return [json.loads(line) for line in ran.out.splitlines()]

    return await eventually(look)


async def check_a_container_is_refused_while_its_neighbour_goes_on(lab):
    await lab.open(**{"pod-security.kubernetes.io/enforce": "restricted"})
    steps = ("start()", "take(6144)", "take(2048)", CHILD.format("start() or take(2048)"), STAY)
    await lab.create(
        quick(
            "greedy", cuda("main", "4Gi", *steps), cuda("other", "1Gi", "start() or memory()", STAY)
        ),
        quick("neighbour", cuda("main", "4Gi", "start() or take(3072)", STAY)),
    )
    assert await results(lab, "greedy", 4) == [0, OUT_OF_MEMORY, 0, OUT_OF_MEMORY]
    assert await results(lab, "greedy", 1, "other") == [[896, 1024]]
    assert await results(lab, "neighbour", 1) == [0]


async def test_a_container_is_refused_past_its_share_while_its_neighbour_goes_on(lab):
    await check_a_container_is_refused_while_its_neighbour_goes_on(lab)
    assert await lab.verdict("gpu pod", "--probe") == ("ok", [])


async def test_the_limiter_follows_a_resize_with_no_restart(lab):
    await check_the_limiter_follows_a_resize(lab)


async def check_the_limiter_follows_a_resize(lab):
    """The program sleeps meanwhile, as a notebook does, and gets just one try afterwards."""
    wait = "__import__('signal').sigwait([10])"
    block = "bool(__import__('signal').pthread_sigmask(0, [10]))"
    steps = (f"{block} or start() or take(6144)", f"{wait} and take(6144)", "memory()", STAY)
    before = await lab.place(quick("notebook", cuda("main", "4Gi", *steps)))
    assert await results(lab, "notebook", 1) == [OUT_OF_MEMORY]
    site, pid = lab.site, await lab.site.machine.pid_of(before)
    site.driver.show(site.cards, processes=[(0, pid, 100)])
    try:
        ran = await lab.gpudeck("resize", f"{lab.namespace}/notebook", "--memory=8Gi")
        await site.machine.run("kill", "-USR1", pid)
    finally:
        site.driver.show(site.cards)
    assert ran.status == 0, ran.err
    assert await results(lab, "notebook", 3) == [OUT_OF_MEMORY, 0, [1920, 8192]]
    # The kubelet has replaced the file that /etc/ld.so.preload was mounted from.
    await site.machine.run("kill", "-KILL", pid)
    await restarted(lab, before)
    assert await results(lab, "notebook", 1) == [0]


async def test_a_limited_pod_needs_no_other_image_and_no_flag_for_a_drain(lab):
    await lab.create(deployment(real_pod("web", "1Gi", terminationGracePeriodSeconds=0)))
    (web,) = await lab.settled(running=1)
    assert "env.gpudeck.io/main.ld.so.preload" in web.annotations
    assert [declared["image"] for declared in web["spec"]["containers"]] == [images.WORKLOAD]
    assert "initContainers" not in web["spec"]
    ran = await lab.kubectl("drain", NODE, "--pod-selector=app=web", "--dry-run=server")
    assert (ran.status, f"evicting pod {lab.namespace}/{web.name}" in ran.out) == (0, True), ran


@asynccontextmanager
async def small_cards(site):
    """Of 7,611 MiB. It yields a function that has NVML show what pods use of the first card."""
    cards = [replace(card, total_mib=7611) for card in site.cards]

    async def show(*uses):
        processes = [(0, await site.machine.pid_of(user), mib) for user, mib in uses]
        first = replace(cards[0], used_mib=sum(mib for _, mib in uses))
        site.driver.show([first, *cards[1:]], processes=processes)

    async def are_published(total_mib):
        return (await site.inventory())["cards"][0]["memoryMiB"] == total_mib

    await show()
    try:
        await eventually(lambda: are_published(7611))
        yield show
    finally:
        site.driver.show(site.cards)
        await eventually(lambda: are_published(site.cards[0].total_mib))


@contextmanager
def upgraded_driver(driver, *, defect):
    driver.tell("defect", DEFECTS[defect])
    driver.tell("driver", 595)
    try:
        yield
    finally:
        driver.tell("defect", DEFECTS["sound"])
        driver.tell("driver", 580)


def tensorflow(name):
    """It takes all but 384 MiB of the 7,611 MiB card, or of whatever less it is shown."""
    steps = ("start() or (mib := min(7611, memory()[1]) - 384)", "take(mib)", STAY)
    return pod(name, cuda("main", "2000Mi", *steps), terminationGracePeriodSeconds=0)


async def test_on_a_proven_node_a_greedy_program_takes_only_its_share(lab):
    async with small_cards(lab.site):
        pods = [await lab.place(tensorflow(name)) for name in ("first", "second")]
        for tenant in pods:
            assert (tenant.indexes, await results(lab, tenant.name, 2)) == ([0], [1616, 0])


async def test_where_a_new_driver_fails_the_probe_a_granted_share_is_still_there(lab):
    site = lab.site
    with upgraded_driver(site.driver, defect="bypass"):
        await site.until_probed("the probe of the limiter failed")
        async with small_cards(site) as show:
            greedy = await lab.place(tensorflow("greedy"))
            assert await results(lab, "greedy", 2) == [7227, 0]
            await show((greedy, 7227))

            async def is_seen():
                return "5,227 MiB used beyond the shares" in (await lab.gpudeck("status")).out

            await eventually(is_seen)
            assert (await lab.place(real_pod("next", "2000Mi"))).indexes == [1]

            await show((greedy, 1000))
            await lab.place(real_pod("neighbour", "2000Mi", options={"cards": "0"}))
            await show((greedy, 7227))
            await lab.settled(running=2)
            assert {left.name for left in await lab.pods()} == {"next", "neighbour"}
    await site.until_probed()


async def test_every_image_starts_and_status_says_where_the_limiter_works(lab):
    preloaded = "__import__('os').path.exists('/etc/ld.so.preload')"
    await lab.create(
        quick("glibc", cuda("main", "1Gi", "start()", STAY)),
        quick("whole", cuda("main", 1, preloaded, STAY), card="7"),
        quick("musl", container("main", "1Gi", image=images.MUSL)),
        real_pod("static", "1Gi"),
    )
    assert (await results(lab, "whole", 1), await results(lab, "glibc", 1)) == ([False], [0])
    pods = {name: await lab.running(name) for name in ("glibc", "static", "musl")}
    site = lab.site
    users = [pods["glibc"], pods["static"]]
    processes = [(user.indexes[0], await site.machine.pid_of(user), 100) for user in users]

    async def is_told():
        report = json.loads((await lab.gpudeck("status", "-o", "json")).out)
        holders = (holder for card in report["nodes"][0]["cards"] for holder in card["pods"])
        assert {holder["name"]: (holder["protection"], holder["caveat"]) for holder in holders} == {
            "glibc": ("limiter", None),
            "whole": ("whole", None),
            "musl": ("watchdog", "no process of it has been seen with the limiter"),
            "static": ("watchdog", "a process of it uses the card without the limiter"),
        }
        return True

    site.driver.show(site.cards, processes=processes)
    try:
        await eventually(is_told)
    finally:
        site.driver.show(site.cards)


async def test_a_pod_keeps_its_limiter_through_an_upgrade_and_a_rollback(lab):
    step = f"print([take(512), {CHILD.format('start() or take(512)')}, free() or 0], flush=True)"
    loop = f"start() or [{step} or __import__('time').sleep(0.5) for _ in iter(int, 1)]"
    await lab.create(quick("busy", cuda("main", "1Gi", loop)))
    await results(lab, "busy", 1)
    await lab.site.install(enforcement="watchdog")
    # To the first installation, which the later tests expect.
    await lab.site.helm("rollback", "gpudeck", "1", "--wait")
    await lab.site.until_rolled_out()
    told = await results(lab, "busy", len(await results(lab, "busy", 1)) + 2)
    assert told == [[0, OUT_OF_MEMORY, 0]] * len(told)
    assert (await lab.pod("busy"))["status"]["containerStatuses"][0]["restartCount"] == 0
