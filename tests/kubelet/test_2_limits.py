"""The limiter inside real containers, over the stand-in for CUDA."""

import json

import pytest

from gpudeck import __version__
from tests.builders import container, pod
from tests.kubelet import images
from tests.kubelet.conftest import RESTRICTED, real_pod
from tests.limiter.rig import OUT_OF_MEMORY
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
    """The stand-in for CUDA shows the first card, whatever was granted."""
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


@pytest.fixture(scope="module")
async def with_limiter(site):
    await site.install(enforcement="limiter")


async def test_a_container_is_refused_past_its_share_while_its_neighbour_goes_on(lab, with_limiter):
    await check_a_container_is_refused_while_its_neighbour_goes_on(lab)
    assert await lab.verdict("gpu pod", "--probe") == ("ok", [])


async def test_the_limiter_follows_a_resize_with_no_restart(lab, with_limiter):
    await check_the_limiter_follows_a_resize(lab)


async def check_the_limiter_follows_a_resize(lab):
    until_it_fits = (
        "next(0 for _ in iter(int, 1) if not (__import__('time').sleep(0.2) or take(6144)))"
    )
    await lab.create(
        quick(
            "notebook",
            cuda("main", "4Gi", "start() or take(6144)", until_it_fits, "memory()", STAY),
        )
    )
    assert await results(lab, "notebook", 1) == [OUT_OF_MEMORY]
    ran = await lab.gpudeck("resize", f"{lab.namespace}/notebook", "--memory=8Gi")
    assert ran.status == 0, ran.err
    assert await results(lab, "notebook", 3) == [OUT_OF_MEMORY, 0, [1920, 8192]]


async def test_every_image_starts_and_status_says_where_the_limiter_works(lab, with_limiter):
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
    processes = [(each.indexes[0], await site.machine.pid_of(each), 100) for each in users]

    async def is_told():
        report = json.loads((await lab.gpudeck("status", "-o", "json")).out)
        holders = (each for card in report["nodes"][0]["cards"] for each in card["pods"])
        assert {each["name"]: (each["protection"], each["caveat"]) for each in holders} == {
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


async def test_a_pod_keeps_its_limiter_through_an_upgrade_and_a_rollback(lab, with_limiter):
    step = f"print([take(512), {CHILD.format('start() or take(512)')}, free() or 0], flush=True)"
    loop = f"start() or [{step} or __import__('time').sleep(0.5) for _ in iter(int, 1)]"
    await lab.create(quick("busy", cuda("main", "1Gi", loop)))
    await results(lab, "busy", 1)
    await lab.site.install(enforcement="limiter", overSharePolicy="evict")
    # To the first installation, which has no limiter, and which the later tests expect.
    await lab.site.helm("rollback", "gpudeck", "1", "--wait")
    await lab.site.until_rolled_out()
    told = await results(lab, "busy", len(await results(lab, "busy", 1)) + 2)
    assert told == [[0, OUT_OF_MEMORY, 0]] * len(told)
    assert (await lab.pod("busy"))["status"]["containerStatuses"][0]["restartCount"] == 0
