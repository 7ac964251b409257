"""Which agents are alive. A node whose agent is silent may have cards that nobody is checking."""

from collections.abc import Callable, Set
from contextlib import suppress
from dataclasses import dataclass

from gpudeck.clock import Clock
from gpudeck.kube.leases import Lease
from gpudeck.model.cards import HEARTBEAT_LABEL
from gpudeck.model.errors import UnreadableRecord
from gpudeck.model.usage import OVER_SHARE_ANNOTATION, USAGE_ANNOTATION, Excess, Usage, has_excesses

QUERY = {"labelSelector": HEARTBEAT_LABEL}
# A heartbeat that is listed, and not seen to arrive, is dated by another machine's clock.
_CLOCK_SKEW_SECONDS = 30.0


@dataclass(frozen=True, slots=True)
class _Beat:
    uid: str
    version: str
    lapses_s: float
    over_share: str
    usage: str


class Heartbeats:
    """An observer of the agents' Leases.

    `on_change` is called with a node whose agent stops or starts, or reports other excesses.
    """

    def __init__(self, clock: Clock, on_change: Callable[[str], None]) -> None:
        self._clock = clock
        self._on_change = on_change
        self.excesses: dict[str, tuple[Excess, ...]] = {}
        """By node, for the nodes whose live agent reports any."""
        self._beats: dict[str, _Beat] = {}
        self._alive: set[str] = set()

    def is_alive(self, node: str) -> bool:
        return node in self._alive

    def over_share(self) -> list[tuple[str, list[str]]]:
        """By node, the UIDs of the pods that a live agent finds over their shares."""
        beats = ((node, self._beats[node]) for node in self._alive)
        return [(node, beat.over_share.split(",")) for node, beat in beats if beat.over_share]

    def usage(self, node: str) -> Usage | None:
        """None unless its agent is alive, and has reported it."""
        if self.is_alive(node) and (written := self._beats[node].usage):
            with suppress(UnreadableRecord):
                return Usage.decode(written)
        return None

    def put(self, item: Lease) -> None:
        node, version = item.spec.holder_identity, item.metadata.resource_version
        known, now_s = self._beats.get(node), self._clock.monotonic_s()
        if known and known.version == version:
            return
        age_s = 0.0 if known else max(0.0, item.age_s(self._clock.now()) - _CLOCK_SKEW_SECONDS)
        self._beats[node] = _Beat(
            item.metadata.uid,
            version,
            now_s + item.spec.lease_duration_seconds - age_s,
            item.metadata.annotations.get(OVER_SHARE_ANNOTATION, ""),
            item.metadata.annotations.get(USAGE_ANNOTATION, ""),
        )
        self._mark(node, alive=self._beats[node].lapses_s > now_s)

    def delete(self, item: Lease) -> None:
        self._forget(item.spec.holder_identity)

    def keep_only(self, uids: Set[str], *, version: int) -> None:
        for node in [node for node, beat in self._beats.items() if beat.uid not in uids]:
            self._forget(node)

    def expire(self, *, now_s: float) -> None:
        for node in [node for node in self._alive if self._beats[node].lapses_s <= now_s]:
            self._mark(node, alive=False)

    def _forget(self, node: str) -> None:
        self._beats.pop(node, None)
        self._mark(node, alive=False)

    def _mark(self, node: str, *, alive: bool) -> None:
        before = node in self._alive, self.excesses.pop(node, ())
        (self._alive.add if alive else self._alive.discard)(node)
        if alive and has_excesses(self._beats[node].usage) and (usage := self.usage(node)):
            self.excesses[node] = usage.excesses
        if before != (alive, self.excesses.get(node, ())):
            self._on_change(node)
