"""Replicas in virtual time, over an API server that has a Lease and one waiting pod."""

import asyncio
import json
from contextlib import asynccontextmanager

from gpudeck.kube.client import decode
from gpudeck.kube.errors import ApiError, Unreachable
from gpudeck.kube.leases import Election
from gpudeck.model.settings import Settings
from gpudeck.scheduler.leadership import Leadership
from gpudeck.serving.loops import Loop
from tests.builders import pod
from tests.unit.virtual_time import FakeClock, in_virtual_time

WAITER = pod("waiter", "1Gi", schedulerName="gpudeck")


class Replica:
    """It is its own client. `stored` is shared, and holds the Lease."""

    def __init__(self, name, stored):
        self.stored, self.is_cut_off, self.may_touch, self.touches = stored, False, True, 0
        clock, loop = FakeClock(), Loop(asyncio.get_running_loop())
        election = Election(
            self,
            clock,
            namespace="gpudeck",
            name="lease",
            identity=name,
            duration_s=15,
            annotations=dict,
        )
        self.leadership = Leadership(self, "gpudeck", Settings(), election, loop, clock)
        self.task = asyncio.create_task(self.leadership.run())

    @property
    def serves(self):
        return self.leadership.leader is not None

    def _lease(self):
        if self.is_cut_off:
            raise Unreachable("no answer")
        return self.stored.get("lease")

    async def get(self, path, kind):
        return kind()

    async def find(self, path, kind, **_):
        stored = WAITER if "/pods/" in path else self._lease()
        return decode(json.dumps(stored), kind) if stored else None

    async def create(self, path, body, **_):
        if self._lease():
            raise ApiError(409, "it already exists")
        return self._store(body["spec"], 1)

    async def patch(self, path, body, **_):
        if "/pods/" in path:
            if not self.may_touch:
                raise Unreachable("no answer")
            self.touches += 1
            return json.dumps(WAITER)
        version = self._lease()["metadata"]["resourceVersion"]
        if body["metadata"]["resourceVersion"] != version:
            raise ApiError(409, "the object has been modified")
        return self._store(self._lease()["spec"] | body["spec"], int(version) + 1)

    def _store(self, spec, version):
        self.stored["lease"] = {"metadata": {"resourceVersion": str(version)}, "spec": spec}
        return json.dumps(self.stored["lease"])

    async def call(self, method, path, **_):
        items = [WAITER] if path.endswith("/pods") else []
        return json.dumps({"metadata": {"resourceVersion": "1"}, "items": items})

    @asynccontextmanager
    async def open(self, *_, **__):
        yield await asyncio.Event().wait()


async def two_replicas():
    first = Replica("first", stored := {})
    await asyncio.sleep(1)
    second = Replica("second", stored)
    await asyncio.sleep(120)
    assert (first.serves, first.touches, second.serves, second.touches) == (True, 1, False, 0)
    return first, second


@in_virtual_time
async def test_a_leader_that_is_cut_off_stops_well_before_the_standby_starts():
    first, second = await two_replicas()
    first.is_cut_off, serving = True, []
    for _ in range(20):
        await asyncio.sleep(1)
        serving.append(first.serves + 2 * second.serves)
    assert (serving[:8], serving[11:14], serving[17:]) == ([1] * 8, [0] * 3, [2] * 3)
    first.is_cut_off = False
    await asyncio.sleep(120)
    assert (first.serves, second.serves, second.touches) == (False, True, 1)


@in_virtual_time
async def test_a_leader_that_is_stopped_hands_over_at_once():
    first, second = await two_replicas()
    first.task.cancel()
    await asyncio.sleep(1.5)
    assert (first.serves, second.serves) == (False, True)


@in_virtual_time
async def test_a_new_leader_serves_only_after_it_has_touched_the_waiting_pods_and_says_so():
    replica = Replica("only", {})
    replica.may_touch = False
    await asyncio.sleep(14)
    assert (replica.serves, replica.leadership.why_not_serving) == (False, "")
    await asyncio.sleep(2)
    assert replica.leadership.why_not_serving == "it is still touching the waiting pods"
    replica.may_touch = True
    await asyncio.sleep(5)
    assert (replica.serves, replica.leadership.why_not_serving) == (True, "")
