"""Asks the scheduler to keep room, through the nodes' annotations."""

import asyncio
import time
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from gpudeck.kube.client import Client
from gpudeck.kube.paths import NODES
from gpudeck.model.expectations import EXPECTED_ANNOTATION, Expectation, Expectations
from gpudeck.model.grants import Charge
from gpudeck.model.workloads import WorkloadId
from gpudeck.placement.ledger import Ledger

# So that a command which is killed keeps nothing for long. It allows for clocks that differ.
_LASTS = timedelta(minutes=3)
_RENEW_SECONDS = 30.0
# Time for the scheduler's watch to show the annotation before the replacement is created.
_NOTICE_SECONDS = 1.0


class Room(NamedTuple):
    node: str
    charges: tuple[Charge, ...]
    pod: str = ""
    workload: WorkloadId | None = None
    """`pod` and `workload` mean what they do in an `Expectation`."""


class Reserver:
    def __init__(self, client: Client, ledger: Ledger) -> None:
        self._client = client
        self._ledger = ledger
        self._rooms: tuple[Room, ...] = ()
        self._annotated: set[str] = set()
        self._written_s = 0.0

    async def keep_only(self, *rooms: Room) -> None:
        """One node's rooms change in one step, so that nobody can slip in between."""
        self._rooms, nodes = rooms, {each.node for each in rooms}
        for node in self._annotated - nodes:
            await self._write(node)
            self._annotated.remove(node)
        self._annotated |= nodes
        await self._write_all(nodes)
        await asyncio.sleep(_NOTICE_SECONDS if rooms else 0)

    async def renew_if_due(self) -> None:
        if time.monotonic() - self._written_s > _RENEW_SECONDS:
            await self._write_all(self._annotated)

    async def _write_all(self, nodes: Iterable[str]) -> None:
        self._written_s = time.monotonic()
        for node in nodes:
            await self._write(node)

    async def _write(self, node: str) -> None:
        indexes = {card.uuid: card.index for card in self._ledger.hosts[node].cards}
        until = datetime.now(UTC) + _LASTS
        expected = tuple(
            Expectation(
                pod,
                tuple(each.as_share(indexes) for each in charges),
                until,
                workload.encode() if workload else "",
            )
            for name, charges, pod, workload in self._rooms
            if name == node
        )
        written = Expectations(1, expected).encode() if expected else None
        patch = {"metadata": {"annotations": {EXPECTED_ANNOTATION: written}}}
        await self._client.patch(f"{NODES}/{node}", patch)
