"""Wakes waiting pods when the ledger has room for them.

kube-scheduler retries a pod when it sees another leave. If it sees that before we do, we refuse
the pod again, and it would then sleep for five minutes.
"""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from gpudeck.kube.client import Client
from gpudeck.kube.errors import KubeError
from gpudeck.kube.objects import Node, Pod
from gpudeck.kube.selectors import obstacle
from gpudeck.model.errors import InputError
from gpudeck.model.requests import Request
from gpudeck.placement.policies import Applicant
from gpudeck.placement.reasons import refusals
from gpudeck.scheduler.reading import applicant_of
from gpudeck.scheduler.touching import AT_ONCE, touch
from gpudeck.scheduler.view import View

log = logging.getLogger(__name__)

# Long enough for the pods just woken to take the room, so that the rest are left asleep.
_PAUSE_SECONDS = 0.2
# We may hear of a node before kube-scheduler does, or before we hear that a pod was turned away.
_SECOND_OFFER_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class _Waiter:
    pod: Pod
    request: Request
    nodes: frozenset[str]
    """Those that kube-scheduler offered, and those that have become eligible since."""
    reasons: frozenset[str]


class Waker:
    def __init__(self, view: View, client: Client) -> None:
        self._view = view
        self._client = client
        self._waiters: dict[str, _Waiter] = {}
        self._last_nodes: frozenset[str] = frozenset()
        self._openings = view.ledger.openings
        self._host_changes = view.ledger.host_changes
        self._due = asyncio.Event()
        self._due_again: list[Node] = []
        self._called: set[str] = set()
        view.nodes.changed.clear()

    def add(self, pod: Pod, request: Request, reasons: Mapping[str, str]) -> None:
        """`reasons` are those that it was given, by node."""
        # Most pods are offered the same nodes, and can share one set of them.
        if (offered := frozenset(reasons)) != self._last_nodes:
            self._last_nodes = offered
        self._waiters[pod.metadata.uid] = _Waiter(
            pod, request, self._last_nodes, frozenset(reasons.values())
        )

    def discard(self, uid: str) -> None:
        self._waiters.pop(uid, None)

    def call(self, uid: str) -> None:
        """Wakes a pod whatever the ledger says."""
        self._called.add(uid)
        self._due.set()

    def notice(self) -> None:
        if self._view.ledger.openings != self._openings or self._view.nodes.changed:
            self._due.set()

    async def run(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            self._openings = self._view.ledger.openings
            self._offer_changed_nodes()
            called = [self._called.pop() for _ in range(min(AT_ONCE, len(self._called)))]
            unbound = self._view.pods.unbound
            woken = {uid: unbound[uid] for uid in called if uid in unbound} | {
                each.pod.metadata.uid: each.pod for each in self._with_room() or self._misinformed()
            }
            if woken or self._called:
                await asyncio.gather(*map(self._wake, woken.values()))
                self._due.set()
            await asyncio.sleep(_PAUSE_SECONDS)

    def _offer_changed_nodes(self) -> None:
        """Before 1.32, kube-scheduler ignores a node's change for pods whose resources it lacks.

        That covers pods that it turned away itself, and so never brought to the extender.
        """
        view = self._view
        fresh = list(view.nodes.changed.values())
        view.nodes.changed.clear()
        if fresh:
            asyncio.get_running_loop().call_later(_SECOND_OFFER_SECONDS, self._offer_again, fresh)
        changed = [
            node
            for node in fresh + self._due_again
            if (host := view.ledger.hosts.get(node.metadata.name)) and host.cards
        ]
        self._due_again = []
        if not changed:
            return
        pods = {
            uid: pod
            for uid, pod in view.pods.unbound.items()
            if pod.why_unscheduled and uid not in view.holds
        }
        for uid, pod in (pods | {uid: each.pod for uid, each in self._waiters.items()}).items():
            eligible = frozenset(
                node.metadata.name for node in changed if not obstacle(pod.spec, node)
            )
            if waiter := self._waiters.get(uid):
                if not eligible <= waiter.nodes:
                    self._waiters[uid] = replace(waiter, nodes=waiter.nodes | eligible)
            elif eligible:
                with suppress(InputError):
                    request = applicant_of(pod, view.settings).request
                    self._waiters[uid] = _Waiter(pod, request, eligible, frozenset())

    def _offer_again(self, nodes: list[Node]) -> None:
        self._due_again += nodes
        self._due.set()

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

    def _misinformed(self) -> list[_Waiter]:
        """Those whose reason is no longer the true one, since a node or a card has changed."""
        ledger = self._view.ledger
        if ledger.host_changes == self._host_changes:
            return []

        @cache
        def reasons(request: Request, nodes: frozenset[str]) -> set[str]:
            return set(refusals(ledger, request, list(nodes)).values())

        stale = [
            each
            for each in self._waiters.values()
            if reasons(each.request, each.nodes) != each.reasons
        ]
        if len(stale) <= AT_ONCE:
            self._host_changes = ledger.host_changes
        return stale[:AT_ONCE]

    async def _wake(self, pod: Pod) -> None:
        self.discard(pod.metadata.uid)
        try:
            await touch(self._client, pod)
        except KubeError as error:
            log.warning("cannot wake %s: %s", pod.path, error)
            self.call(pod.metadata.uid)
            await asyncio.sleep(1)
