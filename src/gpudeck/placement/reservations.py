"""Room kept for one pod while others are still leaving it.

A reservation lies in the ledger on top of their claims, so nobody else fits there. It is never
bound: its own pod is placed afresh, with the reservation lifted.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from gpudeck.placement.ledger import Allocation, Ledger


@dataclass
class Reservation:
    allocation: Allocation
    pod: str
    expires_s: float
    awaited: Sequence[str] = ()
    """Pods that are to go first, though their cards may not be in the way."""
    workload: str = ""
    """If set, the room is for the pod of that workload which replaces `pod`."""
    priority: int | None = None
    """A preemptor's, which a higher one may displace."""
    is_requeued: bool = False


class Reservations:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._kept: dict[str, Reservation] = {}
        self._keys_by_owner: dict[str, str] = {}

    @property
    def by_key(self) -> Mapping[str, Reservation]:
        """A key is that of its claim in the ledger."""
        return self._kept

    def key_for(self, uid: str, workload: str = "") -> str | None:
        return self._keys_by_owner.get(uid) or (
            self._keys_by_owner.get(workload) if workload else None
        )

    def keep(self, reservation: Reservation) -> None:
        owner = reservation.workload or reservation.pod
        key = self._keys_by_owner[owner] = f"reserved/{owner}"
        self._kept[key] = reservation
        self._ledger.put(key, reservation.allocation)

    def drop(self, key: str | None) -> None:
        if key and (reservation := self._kept.pop(key, None)):
            del self._keys_by_owner[reservation.workload or reservation.pod]
            self._ledger.release(key)

    def is_ready(self, key: str) -> bool:
        """Whether those in its way have gone."""
        kept = self._kept[key]
        return not self.awaits_anyone(kept) and self._ledger.is_sound(kept.allocation)

    def awaits_anyone(self, reservation: Reservation) -> bool:
        return any(uid in self._ledger.allocations for uid in reservation.awaited)

    @contextmanager
    def lifted(self, uid: str, workload: str) -> Iterator[Reservation | None]:
        if (key := self.key_for(uid, workload)) is None:
            yield None
            return
        self._ledger.release(key)
        try:
            yield self._kept[key]
        finally:
            self._ledger.put(key, self._kept[key].allocation)
