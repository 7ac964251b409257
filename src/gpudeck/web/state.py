"""What the dashboard shows, kept current by watches."""

import asyncio
import time
from typing import Any

import msgspec
from msgspec.structs import replace

from gpudeck.cluster.installation import find_installation
from gpudeck.cluster.snapshot import Snapshot, by_name, if_allowed
from gpudeck.kube.client import Client
from gpudeck.kube.leases import Lease
from gpudeck.kube.objects import UNFINISHED, Node, Pod
from gpudeck.kube.paths import NODES, PODS
from gpudeck.kube.watching import Everything, Watch
from gpudeck.model.settings import Settings
from gpudeck.operations.status import NodeReport, Note, Status, brief, status_of
from gpudeck.web.routes import Filters

NODES_ON_A_PAGE = 48
_WAITING_SHOWN = 50
# No event shows that an agent has stopped, so the report is rebuilt even if nothing changed.
_STALE_SECONDS = 10.0


class _Totals(msgspec.Struct, rename="camel"):
    nodes: int
    cards: int
    idle_cards: int
    sick_cards: int
    memory_mib: int = msgspec.field(name="memoryMiB")
    granted_mib: int = msgspec.field(name="grantedMiB")
    largest_free_mib: int = msgspec.field(name="largestFreeMiB")
    waiting: int


class _State(msgspec.Struct, rename="camel"):
    totals: _Totals
    nodes: list[NodeReport]
    waiting: list[Note]
    page: int
    pages: int
    models: list[str]
    namespaces: list[str]
    problem: str


class LiveCluster:
    def __init__(self) -> None:
        self._nodes, self._pods = Everything[Node](), Everything[Pod]()
        self._heartbeats: Everything[Lease] | None = None
        self._settings = Settings()
        self._watches: list[Watch[Any]] = []
        self._report: Status | None = None
        self._reported: tuple[int, float] = (-1, 0.0)
        self._next_rebuild_s = 0.0
        self._refresh: asyncio.Task[None] | None = None

    async def start(self, client: Client, tasks: asyncio.TaskGroup) -> None:
        # A watch would try for ever where a list says what is wrong.
        for path in (NODES, PODS):
            await client.call("GET", path, query={"limit": "1"})
        self._watches = [
            Watch(client, NODES, Node, self._nodes),
            Watch(client, PODS, Pod, self._pods, UNFINISHED),
        ]
        if installed := await find_installation(client):
            self._settings = installed.settings
            path, kind, query = installed.heartbeats
            if await if_allowed(client.call("GET", path, query={"limit": "1"})):
                self._heartbeats = Everything()
                self._watches.append(Watch(client, path, kind, self._heartbeats, query))
        for watch in self._watches:
            tasks.create_task(watch.run())
        for watch in self._watches:
            await watch.synced.wait()
        await self._rebuild_report()

    async def state(self, filters: Filters) -> _State:
        """From the latest report, so that a filter answers at once on a large cluster too."""
        changes, reported_s = self._reported
        now_s = time.monotonic()
        is_due = changes != self._changes() or now_s - reported_s > _STALE_SECONDS
        if is_due and now_s > self._next_rebuild_s and (not self._refresh or self._refresh.done()):
            self._refresh = asyncio.create_task(self._rebuild_report())
            await asyncio.wait([self._refresh], timeout=0.3)
        assert self._report
        return _narrowed(self._report, filters, max(each.failure for each in self._watches))

    def _changes(self) -> int:
        return sum(each.changes for each in (self._nodes, self._pods, self._heartbeats) if each)

    async def _rebuild_report(self) -> None:
        self._reported = self._changes(), (started_s := time.monotonic())
        now = Snapshot(
            self._settings,
            by_name(self._nodes.items.values()),
            by_name(self._pods.items.values()),
            list(self._heartbeats.items.values()) if self._heartbeats else None,
        )
        self._report = await asyncio.to_thread(status_of, now)
        self._next_rebuild_s = 2 * time.monotonic() - started_s


def _narrowed(report: Status, filters: Filters, problem: str) -> _State:
    every_card = [card for node in report.nodes for card in node.cards]
    nodes = []
    for node in report.nodes:
        cards = [
            card
            for card in node.cards
            if filters.model in ("", card.model)
            and filters.namespace in ("", *(each.namespace for each in card.pods))
        ]
        is_shown = cards or not (filters.model or filters.namespace)
        if is_shown and filters.node.strip().lower() in node.name:
            nodes.append(replace(node, cards=cards))
    waiting = [each for each in report.waiting if filters.namespace in ("", each.namespace)]
    shown = [card for node in nodes for card in node.cards]
    last_page = max(0, len(nodes) - 1) // NODES_ON_A_PAGE
    page = min(max(0, filters.page), last_page)
    return _State(
        _Totals(
            nodes=len(nodes),
            cards=len(shown),
            idle_cards=sum(card.idle for card in shown),
            sick_cards=sum(
                bool(card.fault or node.closed) for node in nodes for card in node.cards
            ),
            memory_mib=sum(card.memory_mib - card.reserved_mib for card in shown),
            granted_mib=sum(card.granted_mib for card in shown),
            largest_free_mib=max((card.free_mib for card in shown), default=0),
            waiting=len(waiting),
        ),
        nodes[page * NODES_ON_A_PAGE :][:NODES_ON_A_PAGE],
        [replace(each, reason=brief(each.reason)) for each in waiting[:_WAITING_SHOWN]],
        page,
        last_page + 1,
        sorted({card.model for card in every_card}),
        sorted(
            {each.namespace for card in every_card for each in card.pods}
            | {each.namespace for each in report.waiting}
        ),
        problem,
    )
