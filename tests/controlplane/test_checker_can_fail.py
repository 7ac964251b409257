"""The fault runs' checker, over a scheduler that has one of its safeguards switched off."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager

import pytest

from gpudeck.sandbox.controlplane import answers
from gpudeck.sandbox.installation import Replica
from tests.builders import cards, node, pod
from tests.faults.checker import Card, Checker, history
from tests.faults.churn import needing
from tests.waiting import eventually

# Nothing in the product can switch these off, so the test patches its own process.
PATCHED = """
from gpudeck.cli.main import main
from gpudeck.decisions import cycle, feed
from gpudeck.placement import holds
from gpudeck.scheduler import leadership
async def no_pods(*_): return []
def hold_nothing(self, uid, allocation, *, expires_s): self._holds[uid] = holds._Hold(expires_s)
{}
main()
"""
WITHOUT_HOLDS = "holds.Holds.hold = hold_nothing"
# A new leader that has rebuilt its queue binds the pods that fit, which fences those pods too.
WITHOUT_FENCE = """
leadership.Leadership._fence = no_pods
cycle.Cycle.restore = feed.Feed.admit_strays = lambda _: None
"""


@asynccontextmanager
async def checked(lab, patch):
    """Gives the violations, once the block has ended."""
    (simulated,) = await lab.add_nodes(node("gpu", cards(), labels={"pool": "gpu"}))
    checker = Checker(lambda: {card.uuid: Card("gpu", 16384) for card in simulated.cards})
    since = (await lab.get(lab.pods_path))["metadata"]["resourceVersion"]
    process = lab.scheduler.process
    usual = process.command
    process.command = [usual[0], "-c", PATCHED.format(patch), *usual[3:]]
    try:
        yield checker.violations
    finally:
        process.command = usual
        lab.relay.reset()
        await lab.restart_scheduler()
    await lab.create(pod("the-end"))
    async for change in history(lab.plane.admin, since=since, path=lab.pods_path):
        checker.see(*change)


def whole(name):
    return needing(pod("", 1), name, 1, 0)


async def test_with_no_holds_a_burst_overbooks(lab):
    async with checked(lab, WITHOUT_HOLDS) as violations:
        await lab.restart_scheduler()
        await lab.create(needing(pod("", "1Gi"), "first", 1, 1024))
        await lab.running("first")
        lab.relay.watch_delay_s = 2
        await lab.create(*(needing(pod("", "9Gi"), name, 1, 9216) for name in "ab"))
        await lab.settled(running=3)
    assert "is overbooked by" in violations[0]


@pytest.mark.parametrize("is_fenced", [False, True])
async def test_a_paused_leaders_binding_overbooks_but_for_the_fence(lab, is_fenced):
    relayed = lab.plane.home / "relayed.kubeconfig"
    old = Replica("unfenced-leader", lab.plane, lab.client, relayed)
    old.process.command.append("--lease-seconds=3")
    paused, resumed, answered = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def pause(request, forward):
        if request.path.endswith("/late/binding") and not paused.is_set():
            os.kill(old.process.pid, signal.SIGSTOP)
            paused.set()
            await resumed.wait()
            answer = await forward()
            answered.set()
            return answer
        return await forward()

    async def is_either_bound():
        return any(found.node for found in await lab.pods())

    async with checked(lab, "" if is_fenced else WITHOUT_FENCE) as violations:
        await lab.scheduler.stop(signal.SIGTERM)
        await old.start()
        try:
            await old.until_leading()
            await lab.scheduler.start()
            await eventually(lambda: answers(lab.scheduler.status, "/readyz"))
            lab.relay.intercept = pause
            await lab.create(whole("late"))
            await paused.wait()
            await lab.scheduler.until_leading()
            await lab.create(whole("prompt"))
            await eventually(is_either_bound)
            resumed.set()
            await answered.wait()
        finally:
            await old.stop()
    assert ["is overbooked by" in each for each in violations[:1]] == ([] if is_fenced else [True])


@pytest.mark.parametrize("key", ["gpudeck.io/grant", "env.gpudeck.io/main.NVIDIA_VISIBLE_DEVICES"])
async def test_a_changed_grant_is_seen(lab, key):
    (simulated,) = await lab.add_nodes(node("gpu", cards(), labels={"pool": "gpu"}))
    checker = Checker(lambda: {card.uuid: Card("gpu", 16384) for card in simulated.cards})
    placed = await lab.place(whole("placed"))
    checker.see("ADDED", placed)
    assert checker.violations == []
    placed["metadata"]["annotations"][key] += " "
    checker.see("MODIFIED", placed)
    assert "its grant changed" in checker.violations[0]
