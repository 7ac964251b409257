import asyncio

import pytest

from gpudeck.sandbox import nodes
from tests.builders import pod, slim


class Quiet:
    def __init__(self, *_):
        self.calls = asyncio.Queue()

    async def run(self):
        pass

    async def call(self, *call):
        self.calls.put_nowait(call)


@pytest.mark.parametrize("grace_s", [30, 0])
async def test_a_deletion_is_finished_whatever_its_grace_period(monkeypatch, grace_s):
    """An API server that fails halfway through a deletion leaves the pod with a period of 0."""
    monkeypatch.setattr(nodes, "Watch", Quiet)
    written = pod("leaving", 1) | {"status": {"phase": "Running"}}
    written["metadata"] |= {
        "uid": "first",
        "deletionTimestamp": "2026-01-01T00:00:00Z",
        "deletionGracePeriodSeconds": grace_s,
    }
    kubelets = nodes.Kubelets(client := Quiet())
    kubelets.put(leaving := slim(written))
    running = asyncio.create_task(kubelets.run())
    async with asyncio.timeout(10):
        call = await client.calls.get()
    running.cancel()
    options = {"gracePeriodSeconds": 0, "preconditions": {"uid": "first"}}
    assert call == ("DELETE", leaving.path, options)
