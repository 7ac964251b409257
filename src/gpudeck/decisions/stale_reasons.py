"""The cycle's last step: has kube-scheduler try again the pods whose reason is no longer true."""

import math
from collections.abc import Hashable, Iterator, Set
from functools import cache, partial

from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.queue import Line, Queue
from gpudeck.fairshare.accounts import capped
from gpudeck.kube.isolation import isolated
from gpudeck.model.reasons import Reason
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.reasons import Refusal

# gpudeck may see a node change before kube-scheduler does, so kube-scheduler gets this long.
_NODE_CHANGE_SECONDS = 5.0


class StaleReasons:
    def __init__(self, state: ClusterState, queue: Queue) -> None:
        self._state = state
        self._queue = queue
        self._changes: Hashable = state.ledger.host_changes, state.limit_changes
        self._nodes_version = state.nodes.version
        self._changed_nodes: set[str] = set()
        self._retries_nodes_s = math.inf

    def step(self) -> Iterator[None]:
        state = self._state
        for entry in self._queue.gangs():
            for queued in entry.pods.values() if not entry.is_busy else ():
                if queued.reasons and queued.reasons != {entry.reason}:
                    queued.reasons = {entry.reason}
                    self._queue.release(queued.uid)
        changed_nodes = self._nodes_that_have_settled()
        changes = state.ledger.host_changes, state.limit_changes
        has_changed = changes != self._changes
        self._changes = changes
        for line in [*self._queue.lines.values()] if has_changed or changed_nodes else ():
            with isolated("finding a waiting pod's reason"):
                self._check(line, changed_nodes)
            yield

    def _nodes_that_have_settled(self) -> Set[str]:
        """Before 1.32, kube-scheduler ignores a node's change for pods that ask for cards."""
        state = self._state
        now_s = state.clock.monotonic_s()
        settled: set[str] = set()
        if now_s >= self._retries_nodes_s:
            settled = self._changed_nodes
            self._retries_nodes_s = math.inf
        if self._retries_nodes_s == math.inf:
            self._changed_nodes = set(state.nodes.changed_since(self._nodes_version))
            self._nodes_version = state.nodes.version
            if self._changed_nodes:
                self._retries_nodes_s = now_s + _NODE_CHANGE_SECONDS
        return settled

    def _check(self, line: Line, changed_nodes: Set[str]) -> None:
        state = self._state
        true_reasons = cache(partial(_reasons, state))

        @cache
        def may_be_unbarred(needs: PodNeeds, barred: frozenset[str]) -> bool:
            table = state.ledger.table
            gaps_mib = table.gaps_mib()[table.mask_of(changed_nodes & barred)]
            return bool((gaps_mib >= needs.least_gap_mib).any())

        for entry in line.entries:
            for queued in entry.pods.values() if not entry.has_firm_room(state) else ():
                if may_be_unbarred(queued.needs, queued.barred) or (
                    queued.reasons
                    and not entry.gang
                    and queued.reasons != true_reasons(queued.needs, queued.offered)
                ):
                    self._queue.release(queued.uid)


def _reasons(state: ClusterState, needs: PodNeeds, nodes: frozenset[str]) -> Set[Reason]:
    return Refusal(state.ledger, capped(state, needs), nodes).counts.keys()
