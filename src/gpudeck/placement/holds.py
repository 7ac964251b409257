"""Room kept for a pod from the choice of its cards until the API server shows it bound.

Until its Binding is sent, a hold can expire. From then on the Binding may land at any moment, so
the hold ends only on proof: a definite refusal, or the pod seen bound or gone. If the Binding got
no answer, so does the pod seen unbound at a version that its precondition no longer matches.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass

from gpudeck.placement.allocations import Allocation
from gpudeck.placement.ledger import Ledger

HOLD_SECONDS = 10.0


@dataclass(slots=True)
class _Hold:
    expires_s: float
    sent_version: int | None = None
    is_unanswered: bool = False


class Holds:
    """Every change to a pod's allocation goes through here, so that none is counted twice."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._holds: dict[str, _Hold] = {}

    def __len__(self) -> int:
        return len(self._holds)

    def __iter__(self) -> Iterator[str]:
        return iter(self._holds)

    def __contains__(self, uid: str) -> bool:
        return uid in self._holds

    def is_settling(self, uid: str) -> bool:
        """Whether the pod is bound, or may yet be by a Binding that was sent."""
        if hold := self._holds.get(uid):
            return hold.sent_version is not None
        return uid in self._ledger.allocations

    def hold(self, uid: str, allocation: Allocation, *, now_s: float) -> None:
        if self.is_settling(uid):
            raise RuntimeError(f"pod {uid} has an allocation that may not be replaced")
        self._holds[uid] = _Hold(now_s + HOLD_SECONDS)
        self._ledger.put(uid, allocation)

    def withdraw(self, uid: str) -> None:
        """Gives up a hold whose Binding has not been sent."""
        if uid in self._holds and not self.is_settling(uid):
            self._end(uid)

    def expire(self, *, now_s: float) -> None:
        for uid in [uid for uid, hold in self._holds.items() if hold.expires_s <= now_s]:
            self.withdraw(uid)

    def sending(self, uid: str, *, version: int) -> None:
        self._holds[uid].sent_version = version

    def unanswered(self, uid: str, *, version: int) -> None:
        if (hold := self._holds.get(uid)) and hold.sent_version == version:
            hold.is_unanswered = True

    def refused(self, uid: str, *, version: int) -> None:
        """The Binding sent at `version` will never land. A later one is not affected."""
        if (hold := self._holds.get(uid)) and hold.sent_version == version:
            self._end(uid)

    def saw_bound(self, uid: str, allocation: Allocation) -> None:
        self._holds.pop(uid, None)
        self._ledger.put(uid, allocation)

    def saw_unbound(self, uid: str, *, version: int) -> None:
        """A sender that still awaits its answer keeps the room, since it may send again."""
        hold = self._holds.get(uid)
        if hold and hold.is_unanswered and version > (hold.sent_version or 0):
            self._end(uid)

    def saw_gone(self, uid: str) -> None:
        self._end(uid)

    def saw_only(self, uids: Container[str], *, version: int) -> None:
        """A complete list at `version` had just these pods."""
        for uid in [
            key for key in self._ledger.allocations if isinstance(key, str) and key not in uids
        ]:
            hold = self._holds.get(uid)
            # A held pod may simply be younger than the list.
            if hold is None or (hold.sent_version is not None and hold.sent_version <= version):
                self._end(uid)

    def _end(self, uid: str) -> None:
        self._holds.pop(uid, None)
        self._ledger.release(uid)
