"""Wakes waiting pods when the ledger has room for them.

kube-scheduler retries a pod when it sees another leave. If it sees that before we do, we refuse
the pod again, and it would then sleep for five minutes.
"""

import asyncio
import logging
from dataclasses import dataclass
from functools import cache

from gpudeck.kube.client import Client
from gpudeck.kube.errors import KubeError
from gpudeck.kube.objects import Pod
from gpudeck.model.requests import Request
from gpudeck.placement.policies import Applicant
from gpudeck.scheduler.touching import AT_ONCE, touch
from gpudeck.scheduler.view import View

log = logging.getLogger(__name__)

# Long enough for the pods just woken to take the room, so that the rest are left asleep.
_PAUSE_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class _Waiter:
    pod: Pod
    request: Request
    nodes: frozenset[str]
    """Those that kube-scheduler offered. It retries by itself when others become eligible."""


class Waker:
    def __init__(self, view: View, client: Client) -> None:
        self._view = view
        self._client = client
        self._waiters: dict[str, _Waiter] = {}
        self._last_nodes: frozenset[str] = frozenset()
        self._openings = view.ledger.openings
        self._due = asyncio.Event()

    def add(self, pod: Pod, request: Request, nodes: list[str]) -> None:
        # Most pods are offered the same nodes, and can share one set of them.
        if (offered := frozenset(nodes)) != self._last_nodes:
            self._last_nodes = offered
        self._waiters[pod.metadata.uid] = _Waiter(pod, request, self._last_nodes)

    def discard(self, uid: str) -> None:
        self._waiters.pop(uid, None)

    def notice(self) -> None:
        if self._view.ledger.openings != self._openings:
            self._due.set()

    async def run(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            self._openings = self._view.ledger.openings
            if woken := self._with_room():
                await asyncio.gather(*map(self._wake, woken))
                self._due.set()
            await asyncio.sleep(_PAUSE_SECONDS)

    def _with_room(self) -> list[_Waiter]:
        view = self._view
        mask_of = cache(view.ledger.table.mask_of)

        @cache
        def fits(request: Request, nodes: frozenset[str]) -> bool:
            return view.engine.place(Applicant(request), mask_of(nodes)) is not None

        fitting = [each for each in self._waiters.values() if fits(each.request, each.nodes)]
        fitting.sort(
            key=lambda each: (-each.pod.spec.priority, each.pod.metadata.creation_timestamp or "")
        )
        return fitting[:AT_ONCE]

    async def _wake(self, waiter: _Waiter) -> None:
        uid = waiter.pod.metadata.uid
        self.discard(uid)
        try:
            await touch(self._client, waiter.pod)
        except KubeError as error:
            log.warning("cannot wake %s: %s", waiter.pod.path, error)
            self._waiters.setdefault(uid, waiter)
            await asyncio.sleep(1)
