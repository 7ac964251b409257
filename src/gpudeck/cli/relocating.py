"""Carries out defrag's moves: keep the room, evict one pod, and see its replacement start there."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from http import HTTPStatus

from gpudeck.cli.moving import Stage
from gpudeck.cli.output import printable
from gpudeck.cli.snapshot import Snapshot
from gpudeck.kube.client import Client
from gpudeck.kube.errors import ApiError
from gpudeck.kube.events import record_event
from gpudeck.kube.evictions import evict
from gpudeck.kube.objects import NODES, UNFINISHED, Node, Pod
from gpudeck.kube.watching import list_all, pods_on
from gpudeck.model.errors import InputError
from gpudeck.model.expectations import EXPECTED_ANNOTATION, Expectation, Expectations
from gpudeck.placement.engine import Placement
from gpudeck.placement.moves import Move
from gpudeck.scheduler.reading import expectations_of, holding_of, workload_of

_POLL_SECONDS = 0.5
# For the scheduler to hear of an expectation before it hears of the replacement.
_NOTICE_SECONDS = 1.0


class Relocation:
    def __init__(self, client: Client, start: Snapshot, timeout_s: int) -> None:
        self._client = client
        self._start = start
        self._timeout_s = timeout_s
        self._expected: dict[str, list[Expectation]] = {}

    async def carry_out(self, stages: Sequence[Stage]) -> None:
        for node in self._start.nodes:
            for each in expectations_of(node):
                if each.until > datetime.now(UTC):
                    raise InputError(
                        f"another defrag is at work on {node.metadata.name}; if it is not, "
                        f"remove the node's annotation {EXPECTED_ANNOTATION}"
                    )
        for stage in stages:
            # A freed card is kept too, or new pods would fill it as fast as it is emptied.
            owner = stage.waiter.metadata.uid if stage.waiter else ""
            async with self._keeping(stage.gain.room, owner, waits=2 * len(stage.gain.moves) + 1):
                for move in stage.gain.moves:
                    await self._move(move)
                if stage.waiter:
                    await self._see_placed(stage.waiter)
        _say("Done.")

    async def _move(self, move: Move) -> None:
        old, workload = self._start.view.pods.occupants[move.uid], move.source.workload

        async def siblings() -> dict[str, Pod]:
            path = f"/api/v1/namespaces/{old.metadata.namespace}/pods"
            pods = await list_all(self._client, path, Pod, UNFINISHED)
            return {pod.metadata.uid: pod for pod in pods if workload_of(pod) == workload}

        async def is_evicted() -> str:
            try:
                await evict(self._client, old)
            except ApiError as error:
                if error.status != HTTPStatus.TOO_MANY_REQUESTS:
                    raise
                return f"the disruption budget of {old.full_name} does not let it go"
            return ""

        async def is_replaced() -> str:
            now = await siblings()
            new = [pod for uid, pod in now.items() if uid not in before and not pod.is_leaving]
            planned = [pod for pod in new if self._is_at(pod, move.target)]
            if new and not planned and all(pod.spec.node_name for pod in new):
                raise InputError(f"stopped: {new[0].full_name} did not go to its planned card")
            if not any(pod.is_ready for pod in planned):
                why = next((f": {pod.why_unscheduled}" for pod in new if pod.why_unscheduled), "")
                return f"the replacement of {old.full_name} did not start{why}"
            return f"{old.full_name} has not gone" if move.uid in now else ""

        async with self._keeping(move.target, move.uid, waits=2, workload=workload):
            await self._check_room(move)
            before = await siblings()
            if move.uid not in before:
                raise InputError(f"stopped: {old.full_name} is no longer there; plan again")
            _say(f"Moving {old.full_name} to {move.target.node}.")
            await self._until(is_evicted)
            news = f"Evicted by gpudeck defrag, so that its replacement runs on {move.target.node}."
            await record_event(self._client, "Pod", old.metadata, "Moved", news)
            await self._until(is_replaced)

    async def _see_placed(self, waiter: Pod) -> None:
        async def is_placed() -> str:
            now = await self._client.find(waiter.path, Pod)
            is_waiting = now is not None and not now.spec.node_name
            return f"{waiter.full_name} still waits" if is_waiting else ""

        await self._until(is_placed)

    async def _check_room(self, move: Move) -> None:
        """Another pod may have taken it since the plan was made."""
        name = move.target.node
        node = await self._client.get(f"{NODES}/{name}", Node)
        ledger = Snapshot(
            self._start.settings, [node], await pods_on(self._client, name)
        ).view.ledger
        ledger.put(move.uid, move.target.claim)
        if not ledger.is_sound(move.target.claim) or min(ledger.room(name)) < 0:
            raise InputError(f"stopped: the planned room on {name} is no longer free; plan again")

    def _is_at(self, pod: Pod, target: Placement) -> bool:
        cards = {each.card for each in holding_of(pod, self._start.settings).charges}
        planned = {each.card for each in target.claim.charges}
        return pod.spec.node_name == target.node and cards <= planned

    @asynccontextmanager
    async def _keeping(
        self, room: Placement, pod: str, *, waits: int, workload: str = ""
    ) -> AsyncIterator[None]:
        indexes = {share.uuid: share.index for share in room.grant.shares}
        shares = (each.as_share(indexes) for each in room.claim.charges)
        until = datetime.now(UTC) + timedelta(seconds=self._timeout_s * waits)
        expected = self._expected.setdefault(room.node, [])
        expected.append(Expectation(pod, tuple(shares), until, workload))
        try:
            await self._publish(room.node)
            await asyncio.sleep(_NOTICE_SECONDS)
            yield
        finally:
            expected.pop()
            await self._publish(room.node)

    async def _publish(self, node: str) -> None:
        expected = tuple(self._expected[node])
        written = Expectations(1, expected).encode() if expected else None
        patch = {"metadata": {"annotations": {EXPECTED_ANNOTATION: written}}}
        await self._client.patch(f"{NODES}/{node}", patch)

    async def _until(self, what_is_amiss: Callable[[], Awaitable[str]]) -> None:
        loop = asyncio.get_running_loop()
        deadline_s = loop.time() + self._timeout_s
        while amiss := await what_is_amiss():
            if loop.time() > deadline_s:
                raise InputError(f"stopped after {self._timeout_s} s: {amiss}")
            await asyncio.sleep(_POLL_SECONDS)


def _say(news: str) -> None:
    print(printable(news), file=sys.stderr, flush=True)
