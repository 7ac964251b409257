"""Keeps a node's inventory equal to its cards, and its heartbeat going for as long as it is."""

import asyncio
import logging
import time
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass

from gpudeck.agent.announcing import announce
from gpudeck.agent.foreign import foreign_mib
from gpudeck.agent.health import Health
from gpudeck.agent.source import CardSource, Reading
from gpudeck.agent.surveying import Surveyor
from gpudeck.agent.tenants import Tenants
from gpudeck.kube.client import Client
from gpudeck.kube.errors import KubeError
from gpudeck.kube.leases import leases_path, micro_time
from gpudeck.kube.objects import NODES, PODS, UNFINISHED, Metadata, Object, Pod
from gpudeck.kube.watching import Watch
from gpudeck.model.cards import HEARTBEAT_LABEL, INVENTORY_ANNOTATION, Inventory, heartbeat_name
from gpudeck.model.errors import UnreadableRecord
from gpudeck.model.settings import Settings

log = logging.getLogger(__name__)

_CHECKS_UNTIL_SILENT = 6


@dataclass(frozen=True, kw_only=True)
class Duty:
    node: str
    namespace: str
    settings: Settings
    period_s: float = 10.0
    fallback_memory_mib: int = 0

    @property
    def silence_s(self) -> int:
        """How long without a heartbeat before the node takes no new pods."""
        return max(2, round(_CHECKS_UNTIL_SILENT * self.period_s))


class Publisher:
    def __init__(self, client: Client, source: CardSource, duty: Duty) -> None:
        self.published = asyncio.Event()
        self.tenants = Tenants(duty.settings)
        self._client = client
        self._source = source
        self._duty = duty
        self._surveyor = Surveyor(source, timeout_s=max(1.0, duty.period_s))
        self._health: Health | None = None
        self._node = _OwnNode()
        self._checked_s = time.monotonic()

    @property
    def is_alive(self) -> bool:
        """An API server that is down is no reason to restart the agent, so only the loop counts."""
        return (
            self._health is None or time.monotonic() - self._checked_s < 10 * self._duty.silence_s
        )

    async def run(self) -> None:
        name = self._duty.node
        on_node = {"fieldSelector": f"spec.nodeName={name},{UNFINISHED['fieldSelector']}"}
        watches = (
            Watch(
                self._client, NODES, Object, self._node, {"fieldSelector": f"metadata.name={name}"}
            ),
            Watch(self._client, PODS, Pod, self.tenants, on_node),
        )
        async with asyncio.TaskGroup() as tasks:
            for watch in watches:
                tasks.create_task(watch.run())
            for watch in watches:
                await watch.synced.wait()
            while True:
                try:
                    await self._check()
                except KubeError as error:
                    log.warning("cannot publish: %s", error)
                self._checked_s = time.monotonic()
                await asyncio.sleep(self._duty.period_s if self.published.is_set() else 0.5)

    async def _check(self) -> None:
        node = self._node.metadata
        if node is None:
            raise KubeError(f"there is no node {self._duty.node}")
        before = Inventory.of(())
        with suppress(UnreadableRecord):
            before = Inventory.decode(node.annotations.get(INVENTORY_ANNOTATION, ""))
        self._health = self._health or Health(
            before, fallback_memory_mib=self._duty.fallback_memory_mib
        )
        survey = await self._surveyor.survey()
        foreign = {reading.uuid: self._foreign_mib(reading) for reading in survey.readings}
        inventory = self._health.check(survey, foreign, self.tenants.held_uuids)
        if node.annotations.get(INVENTORY_ANNOTATION) != inventory.encode():
            # Through the status, so that the agent needs no right to change a node's spec.
            patch = {"metadata": {"annotations": {INVENTORY_ANNOTATION: inventory.encode()}}}
            await self._client.patch(f"{NODES}/{node.name}/status", patch)
            await announce(self._client, node, before, inventory, self.tenants)
        if inventory.cards:
            await self._beat(node)
        self.published.set()

    def _foreign_mib(self, reading: Reading) -> int:
        tenants = self.tenants.on(reading.uuid, reading.index)

        def is_counted(pid: int) -> bool:
            cgroup = self._source.cgroup_of(pid)
            return any(tenant.owns(cgroup) for tenant in tenants)

        granted_mib = sum(
            reading.used_mib if each.charge.whole else each.charge.memory_mib for each in tenants
        )
        return foreign_mib(reading, is_counted, granted_mib)

    async def _beat(self, node: Metadata) -> None:
        """A Lease, since a write to the Node would make kube-scheduler retry every waiting pod."""
        name = heartbeat_name(node.name)
        owner = {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid}
        lease = {
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": name, "labels": {HEARTBEAT_LABEL: ""}, "ownerReferences": [owner]},
            "spec": {
                "holderIdentity": node.name,
                "leaseDurationSeconds": self._duty.silence_s,
                "renewTime": micro_time(),
            },
        }
        await self._client.apply(f"{leases_path(self._duty.namespace)}/{name}", lease)


class _OwnNode:
    def __init__(self) -> None:
        self.metadata: Metadata | None = None

    def put(self, item: Object) -> None:
        self.metadata = item.metadata

    def delete(self, item: Object) -> None:
        self.metadata = None

    def keep_only(self, uids: Set[str], *, version: int) -> None:
        if not uids:
            self.metadata = None
