"""Room that is held for a write in flight: a pod's Binding, or the growth of a running share.

Until its write is sent, a hold can expire. From then on the write may land at any moment, so the
hold ends only on proof: a definite refusal, or the pod seen bound or gone. Every write has the
pod's version as a precondition, so a later version proves that an unanswered write cannot land.
"""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass

from gpudeck.placement.allocations import Allocation, Key, Reserved
from gpudeck.placement.ledger import Ledger


@dataclass(slots=True)
class _Hold:
    expires_s: float
    sent_version: int | None = None
    is_unanswered: bool = False
    """True once the sender has stopped waiting for an answer, and so will not send again."""


def growth_of(uid: Key) -> Reserved:
    """Returns the key of the hold for what a running pod is about to gain."""
    return Reserved(f"growth/{uid}")


class Holds:
    """Every change to a pod's allocation goes through here, so that no pod is counted twice."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._holds: dict[Key, _Hold] = {}

    def __len__(self) -> int:
        return len(self._holds)

    def __iter__(self) -> Iterator[Key]:
        return iter(self._holds)

    def __contains__(self, key: Key) -> bool:
        return key in self._holds

    def is_settling(self, key: Key) -> bool:
        """Whether the pod is bound, or may yet be bound by a Binding that was sent."""
        if hold := self._holds.get(key):
            return hold.sent_version is not None
        return key in self._ledger.allocations

    def hold(self, uid: str, allocation: Allocation, *, expires_s: float) -> None:
        if self.is_settling(uid):
            raise RuntimeError(f"pod {uid} has an allocation that may not be replaced")
        self._holds[uid] = _Hold(expires_s)
        self._ledger.put(uid, allocation)

    def hold_growth(self, uid: str, more: Allocation, *, version: int) -> None:
        """A growth is sent at once and only once, so any later version of the pod settles it."""
        self._holds[growth_of(uid)] = _Hold(math.inf, version, is_unanswered=True)
        self._ledger.put(growth_of(uid), more)

    def withdraw(self, key: Key) -> None:
        """Gives up a hold whose write has not been sent."""
        if key in self._holds and not self.is_settling(key):
            self._end(key)

    def expire(self, *, now_s: float) -> None:
        for key in [key for key, hold in self._holds.items() if hold.expires_s <= now_s]:
            self.withdraw(key)

    def sending(self, uid: str, *, version: int) -> None:
        self._holds[uid].sent_version = version

    def unanswered(self, uid: str, *, version: int) -> None:
        if (hold := self._holds.get(uid)) and hold.sent_version == version:
            hold.is_unanswered = True

    def refused(self, key: Key, *, version: int) -> None:
        """The write that was sent at `version` will never land. A later write is not affected."""
        if (hold := self._holds.get(key)) and hold.sent_version == version:
            self._end(key)

    def saw_bound(self, uid: str, allocation: Allocation, *, version: int) -> None:
        self._holds.pop(uid, None)
        self._ledger.put(uid, allocation)
        if self._holds:
            self.saw_version(growth_of(uid), version=version)

    def saw_version(self, key: Key, *, version: int) -> None:
        hold = self._holds.get(key)
        if hold and hold.is_unanswered and version > (hold.sent_version or 0):
            self._end(key)

    def saw_gone(self, uid: Key) -> None:
        self._end(uid)
        self._end(growth_of(uid))

    def saw_only(self, uids: Container[str], *, version: int) -> None:
        """A complete list at `version` had only these pods."""
        pods = (key for key in self._ledger.allocations if isinstance(key, str))
        for uid in [uid for uid in pods if uid not in uids]:
            hold = self._holds.get(uid)
            # A held pod may simply be younger than the list.
            if hold is None or (hold.sent_version is not None and hold.sent_version <= version):
                self.saw_gone(uid)

    def _end(self, key: Key) -> None:
        self._holds.pop(key, None)
        self._ledger.release(key)
