"""Room set aside for one pod while others are still leaving it.

A reservation lies in the ledger on top of their allocations, so nobody else fits there. It is never
bound: its own pod is placed afresh, with the reservation lifted.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from gpudeck.model.workloads import WorkloadId
from gpudeck.placement.allocations import Allocation, Key, Reserved
from gpudeck.placement.ledger import Ledger
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.transaction import Transaction


@dataclass(kw_only=True)
class Reservation:
    allocation: Allocation
    pod: str
    """A UID."""
    expires_s: float
    awaited: Sequence[Key] = ()
    """Pods that are to go first, though their cards may not be in the way."""
    workload: WorkloadId | None = None
    """If set, the room is for the pod of that workload which replaces `pod`."""
    is_requeued: bool = False

    @property
    def key(self) -> Reserved:
        return Reserved(self.workload or self.pod)


@dataclass(kw_only=True)
class PreemptorReservation(Reservation):
    priority: int
    """A preemptor of the same team and a higher priority may take the room."""
    is_reclaim: bool = False
    is_for_gang: bool = False


class GangReservation(Reservation):
    """It lasts from the moment that all of a gang fits until its member's Binding is sent."""


@dataclass(kw_only=True)
class GatheredReservation(Reservation):
    """For a pod that has waited long. Nobody is evicted for it, and no team is charged for it."""

    needs: PodNeeds
    priority: int
    is_borrowed: bool = True
    """Whether it is outside any guarantee, so that a team within its own may take the room."""


class NewNodeReservation(Reservation):
    """On a node that the autoscaler has added for the pod. No team is charged for it."""


class DefragReservation(Reservation):
    """It lasts for as long as a node's annotation asks for it."""


R = TypeVar("R", bound=Reservation)


class Reservations:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._by_key: dict[Key, Reservation] = {}

    @property
    def by_key(self) -> Mapping[Key, Reservation]:
        return self._by_key

    @property
    def of_preemptors(self) -> list[PreemptorReservation]:
        return self.of_kind(PreemptorReservation)

    @property
    def gathered(self) -> list[GatheredReservation]:
        return self.of_kind(GatheredReservation)

    def of_kind(self, kind: type[R]) -> list[R]:
        return [each for each in [*self._by_key.values()] if isinstance(each, kind)]

    def find(self, uid: str, workload: WorkloadId | None = None) -> Reservation | None:
        found = self._by_key.get(Reserved(uid))
        return found or (self._by_key.get(Reserved(workload)) if workload else None)

    def add(self, reservation: Reservation) -> None:
        self._by_key[reservation.key] = reservation
        self._ledger.put(reservation.key, reservation.allocation)

    def drop(self, reservation: Reservation | None) -> None:
        if reservation and self.stands(reservation):
            del self._by_key[reservation.key]
            self._ledger.release(reservation.key)

    def stands(self, reservation: Reservation) -> bool:
        """Whether it has been neither dropped nor replaced."""
        return self._by_key.get(reservation.key) is reservation

    def is_ready(self, reservation: Reservation) -> bool:
        """Whether the pods in its way have gone."""
        return not self.awaits_anyone(reservation) and self._ledger.is_sound(reservation.allocation)

    def awaits_anyone(self, reservation: Reservation) -> bool:
        return any(key in self._ledger.allocations for key in reservation.awaited)

    @contextmanager
    def lifted(self, uid: str, workload: WorkloadId | None) -> Iterator[Reservation | None]:
        """Takes the pod's reservation, if it has one, out of the ledger for a while."""
        with Transaction(self._ledger) as transaction:
            if reservation := self.find(uid, workload):
                transaction.release(reservation.key)
            yield reservation
