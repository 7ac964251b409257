"""Keeps a node's inventory annotation equal to its cards."""

import asyncio
import logging

from gpudeck.agent.source import CardSource, SourceError
from gpudeck.kube.client import Client
from gpudeck.kube.errors import KubeError
from gpudeck.kube.objects import NODES, Object
from gpudeck.model.cards import INVENTORY_ANNOTATION, Card, Inventory

log = logging.getLogger(__name__)


class Publisher:
    def __init__(self, client: Client, node: str, source: CardSource, *, period_s: float) -> None:
        self.published = asyncio.Event()
        self._client = client
        self._path = f"{NODES}/{node}"
        self._source = source
        self._period_s = period_s

    async def run(self) -> None:
        while True:
            try:
                await self._publish(await asyncio.to_thread(self._inventory))
            except (KubeError, SourceError) as error:
                log.warning("%s", error)
            await asyncio.sleep(self._period_s)

    def _inventory(self) -> Inventory:
        readings = [self._source.read(index) for index in range(self._source.count())]
        readings.sort(key=lambda reading: reading.pci_address)
        return Inventory.of(
            tuple(
                Card(each.uuid, each.index, each.model, each.memory_mib, each.reserved_mib)
                for each in readings
            )
        )

    async def _publish(self, inventory: Inventory) -> None:
        node = await self._client.get(self._path, Object, query={"resourceVersion": "0"})
        if node.metadata.annotations.get(INVENTORY_ANNOTATION) != inventory.encode():
            # Through the status, so that the agent needs no right to change a node's spec.
            patch = {"metadata": {"annotations": {INVENTORY_ANNOTATION: inventory.encode()}}}
            await self._client.patch(f"{self._path}/status", patch)
        self.published.set()
