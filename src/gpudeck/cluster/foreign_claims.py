"""The cards that NVIDIA's own DRA driver has allocated. They count as held outside gpudeck."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Set
from contextlib import suppress
from dataclasses import replace
from typing import Generic, TypeVar

import msgspec

from gpudeck.kube.claims import AllocatedDevice, Claim, ResourceSlice
from gpudeck.kube.objects import Object
from gpudeck.model import quantities
from gpudeck.model.errors import InputError
from gpudeck.placement.ledger import Host

NVIDIA_DRIVER = "gpu.nvidia.com"
SLICES_QUERY = {"fieldSelector": f"spec.driver={NVIDIA_DRIVER}"}
_ALL_MIB = 1 << 40

T = TypeVar("T", bound=Object)
V = TypeVar("V")


class _ByPool(Generic[T, V]):
    """An observer that keeps, by pool and then by UID, what `read` finds in each object."""

    def __init__(self, read: Callable[[T], dict[str, V]], on_change: Callable[[str], None]) -> None:
        self.by_pool = defaultdict[str, dict[str, V]](dict)
        self._pools: dict[str, list[str]] = {}
        self._read = read
        self._on_change = on_change

    def put(self, item: T) -> None:
        self._set(item.metadata.uid, self._read(item))

    def delete(self, item: T) -> None:
        self._set(item.metadata.uid, {})

    def keep_only(self, uids: Set[str], *, version: int) -> None:
        for uid in self._pools.keys() - uids:
            self._set(uid, {})

    def _set(self, uid: str, found: dict[str, V]) -> None:
        before = self._pools.pop(uid, [])
        for pool in before:
            del self.by_pool[pool][uid]
            if not self.by_pool[pool]:
                del self.by_pool[pool]
        for pool, value in found.items():
            self.by_pool[pool][uid] = value
            self._pools.setdefault(uid, []).append(pool)
        for pool in {*before, *found}:
            self._on_change(pool)


class ForeignClaims:
    """NVIDIA's driver names each pool after its node. `on_change` is called with that name."""

    def __init__(self, on_change: Callable[[str], None]) -> None:
        self.claims = _ByPool(_allocated, on_change)
        self.slices = _ByPool(_uuids, on_change)

    def applied_to(self, host: Host) -> Host:
        if host.name not in self.claims.by_pool:
            return host
        taken_mib = Counter[str]()
        for uuid, mib in self._taken(host):
            taken_mib[uuid] += mib
        # The agent may see the same memory in use, so the two do not add up.
        cards = []
        for card in host.cards:
            mib = min(card.usable_mib, taken_mib[card.uuid] + taken_mib[card.parent])
            cards.append(msgspec.structs.replace(card, foreign_mib=max(card.foreign_mib, mib)))
        return replace(host, cards=tuple(cards))

    def _taken(self, host: Host) -> Iterator[tuple[str, int]]:
        published = self.slices.by_pool.get(host.name, {}).values()
        uuids = {device: uuid for each in published for device, uuid in each.items()}
        for devices in self.claims.by_pool[host.name].values():
            for each in devices:
                mib = _share_mib(each)
                # The kubelet removes the slices of a driver that has stopped, and its pods go on.
                cards = (
                    [uuids[each.device]] if uuids.get(each.device) else [c.uuid for c in host.cards]
                )
                yield from ((uuid, mib) for uuid in cards)


def _share_mib(device: AllocatedDevice) -> int:
    with suppress(KeyError, InputError):
        return max(1, quantities.to_mib(device.consumed_capacity["memory"]))
    return _ALL_MIB


def _allocated(claim: Claim) -> dict[str, list[AllocatedDevice]]:
    by_pool = defaultdict(list)
    for each in claim.status.allocation.devices.results:
        if each.driver == NVIDIA_DRIVER and not each.admin_access:
            by_pool[each.pool].append(each)
    return by_pool


def _uuids(published: ResourceSlice) -> dict[str, dict[str, str]]:
    """A MIG slice stands for its card."""
    uuids = {
        each.name: found.string
        for each in published.spec.devices
        if (found := each.attributes.get("parentUUID") or each.attributes.get("uuid"))
    }
    return {published.spec.pool.name: uuids}
