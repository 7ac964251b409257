"""The pods on this node that hold cards."""

from collections.abc import Set
from dataclasses import dataclass

from gpudeck.dialects.holdings import read_holding
from gpudeck.kube.objects import Pod
from gpudeck.model.grants import Charge
from gpudeck.model.settings import Settings


@dataclass(frozen=True)
class Tenant:
    pod: Pod
    charge: Charge

    def owns(self, cgroup: str) -> bool:
        """A cgroup's path has the container's ID or the pod's UID, which systemd respells."""
        uid = self.pod.metadata.uid
        return any(mark in cgroup for mark in (uid, uid.replace("-", "_"), *self.pod.container_ids))


class Tenants:
    """An observer of the node's pods."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._by_uid: dict[str, list[Tenant]] = {}

    def on(self, uuid: str, index: int) -> list[Tenant]:
        everyone = (tenant for tenants in self._by_uid.values() for tenant in tenants)
        return [tenant for tenant in everyone if tenant.charge.card in (uuid, index, None)]

    @property
    def held_uuids(self) -> set[str]:
        cards = (tenant.charge.card for tenants in self._by_uid.values() for tenant in tenants)
        return {card for card in cards if isinstance(card, str)}

    def put(self, item: Pod) -> None:
        holding = read_holding(item.metadata.annotations, item.containers, self._settings)
        self._by_uid[item.metadata.uid] = [Tenant(item, charge) for charge in holding.charges]

    def delete(self, item: Pod) -> None:
        self._by_uid.pop(item.metadata.uid, None)

    def keep_only(self, uids: Set[str], *, version: int) -> None:
        self._by_uid = {uid: tenants for uid, tenants in self._by_uid.items() if uid in uids}
