"""Room held for a share that grows, from before its write is sent until that has a known result.

The write is conditional on the pod's version. So once the pod is seen at a later one, either that
has the new size, or the write can no longer land.
"""

from collections.abc import Iterator

from gpudeck.placement.allocations import Allocation, Key, Reserved
from gpudeck.placement.ledger import Ledger


class Growths:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._versions: dict[Key, int] = {}

    def __contains__(self, uid: Key) -> bool:
        return uid in self._versions

    def __len__(self) -> int:
        return len(self._versions)

    def keys(self) -> Iterator[Reserved]:
        """In the ledger."""
        return map(_key, self._versions)

    def hold(self, uid: str, more: Allocation, *, version: int) -> None:
        self._versions[uid] = version
        self._ledger.put(_key(uid), more)

    def saw(self, uid: str, *, version: int) -> None:
        """The pod's own allocation has to be in the ledger by now."""
        if version > self._versions.get(uid, version):
            self.end(uid)

    def refused(self, uid: str, *, version: int) -> None:
        if self._versions.get(uid) == version:
            self.end(uid)

    def end(self, uid: Key) -> None:
        if self._versions.pop(uid, None) is not None:
            self._ledger.release(_key(uid))


def _key(uid: Key) -> Reserved:
    return Reserved(f"growth/{uid}")
