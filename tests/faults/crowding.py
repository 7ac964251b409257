"""Pods that once stopped everybody. Each is there for as long as its context lasts."""

import asyncio
from contextlib import asynccontextmanager

from gpudeck.dialects.options import TOUCH_ANNOTATION
from tests import awkward
from tests.builders import pod
from tests.faults.checker import AWKWARD
from tests.faults.churn import PODS, surely

_AT_ONCE = 16


@asynccontextmanager
async def _present(rig, kind, manifests):
    async def create(remaining):
        for each in remaining:
            labelled = each | {"metadata": each["metadata"] | {"labels": {AWKWARD: kind}}}
            await surely(lambda labelled=labelled: rig.client.create(PODS, labelled))

    remaining = iter(manifests)
    await asyncio.gather(*(create(remaining) for _ in range(_AT_ONCE)))
    yield
    options, query = {"gracePeriodSeconds": 0}, {"labelSelector": AWKWARD}
    await surely(lambda: rig.client.call("DELETE", PODS, options, query=query, timeout_s=300))


def huge_cpu(rig):
    return _present(rig, "huge-cpu", [awkward.huge_cpu("huge", "gpu-b-0")])


def hard_to_pack(rig):
    return _present(rig, "hard-to-pack", [awkward.hard_to_pack("hard")])


@asynccontextmanager
async def full_annotations(rig):
    async with _present(rig, "full-annotations", [pod("full", "99Gi")]):
        # A touch may have come first, and would leave the padding no room.
        notes = awkward.padding_for({}) | {TOUCH_ANNOTATION: None}
        await surely(lambda: rig.client.patch(f"{PODS}/full", {"metadata": {"annotations": notes}}))
        yield


def many_containers(rig):
    return _present(rig, "many-containers", [awkward.many_containers("many", "99Gi")])


def many_waiters(rig):
    return _present(rig, "many-waiters", (pod(f"waiter-{n}", "99Gi") for n in range(rig.waiters)))


# These did their harm to a leader that was starting.
ACROSS_A_RESTART = [huge_cpu, full_annotations]
OTHERS = [hard_to_pack, many_containers, many_waiters]
