"""The pods that wait for cards, to which a borrower may have to leave the room that it finds."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gpudeck.placement.needs import PodNeeds


class Shape(NamedTuple):
    """Waiting pods of one shape fit or do not fit alike, so each shape is tried once."""

    needs: PodNeeds
    nodes: frozenset[str]
    """Those that kube-scheduler offered, and those that have become eligible since."""


class Contenders:
    def __init__(self) -> None:
        self._shapes: dict[str, Shape] = {}
        self._counts: dict[Shape, int] = {}
        self._lapses_s: dict[str, float] = {}

    def put(self, uid: str, shape: Shape, *, lapses_s: float = math.inf) -> None:
        self.remove(uid)
        self._shapes[uid] = shape
        self._counts[shape] = self._counts.get(shape, 0) + 1
        if lapses_s < math.inf:
            self._lapses_s[uid] = lapses_s

    def remove(self, uid: str) -> None:
        self._lapses_s.pop(uid, None)
        if shape := self._shapes.pop(uid, None):
            self._counts[shape] -= 1
            if not self._counts[shape]:
                del self._counts[shape]

    def nodes_of(self, uid: str) -> frozenset[str]:
        return self._shapes[uid].nodes if uid in self._shapes else frozenset()

    def expire(self, *, now_s: float) -> None:
        for uid in [uid for uid, lapses_s in self._lapses_s.items() if lapses_s <= now_s]:
            self.remove(uid)

    def __iter__(self) -> Iterator[tuple[Shape, int]]:
        """Each shape, with its number of pods."""
        return iter(self._counts.items())
