"""The waiting pods that kube-scheduler should try, although gpudeck has found no room for them.

Such an attempt examines every node. So the pods take turns, and the most useful attempt is first.
"""

import heapq
from enum import IntEnum, auto
from itertools import count

from gpudeck.kube.objects import Pod


class Need(IntEnum):
    """Why a pod needs an attempt. A lower value is more urgent."""

    FIRST_REASON = auto()
    """The pod has no condition yet that says why it waits."""
    SECOND_OPINION = auto()
    """kube-scheduler may find room, or victims, by what gpudeck cannot see."""
    FRESH_REASON = auto()


class Retries:
    def __init__(self) -> None:
        self._needs: dict[str, Need] = {}
        self._heap: list[tuple[Need, int, int, int, str]] = []
        self._numbers = count()

    def __len__(self) -> int:
        return len(self._needs)

    def add(self, pod: Pod, need: Need, *, twins_ahead: int = 0) -> None:
        """A pod goes before all pods with more `twins_ahead`, so no sweep keeps it waiting."""
        uid = pod.metadata.uid
        if uid not in self._needs or need < self._needs[uid]:
            self._needs[uid] = need
            turn = need, -pod.spec.priority, twins_ahead, next(self._numbers), uid
            heapq.heappush(self._heap, turn)

    def discard(self, uid: str) -> None:
        self._needs.pop(uid, None)

    def first(self) -> tuple[str, Need] | None:
        while self._heap:
            need, *_, uid = self._heap[0]
            if self._needs.get(uid) == need:
                return uid, need
            heapq.heappop(self._heap)
        return None
