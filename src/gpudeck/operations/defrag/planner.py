"""Decides which pods of a snapshot may move, and plans their moves."""

from collections.abc import Hashable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cache
from typing import Literal

from gpudeck.cluster.convert import may_be_ours, needs_of
from gpudeck.decisions.placing import best_placement
from gpudeck.fairshare.accounts import capped
from gpudeck.kube.objects import Pod
from gpudeck.kube.selectors import node_rules, unchecked
from gpudeck.model.errors import InputError
from gpudeck.model.wording import counted, listed
from gpudeck.operations.defrag.destinations import Suitability
from gpudeck.operations.defrag.removable import removable_nodes
from gpudeck.placement.allocations import Key
from gpudeck.placement.effort import Effort
from gpudeck.placement.engine import Placement
from gpudeck.placement.moves import Gain, MovablePod, Move, Mover
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.table import Bools
from gpudeck.placement.transaction import Transaction
from gpudeck.snapshots.snapshot import Snapshot

Goal = Literal["waiting", "cards", "nodes"]


@dataclass(frozen=True)
class Stage:
    gain: Gain
    waiter: Pod | None
    """The waiting pod that fits after the moves, or None if they free a whole card or node."""
    empties_node: bool = False


class DefragPlanner:
    """A planner makes one plan, and leaves the snapshot's ledger as it was."""

    def __init__(
        self,
        snapshot: Snapshot,
        *,
        namespace: str | None = None,
        staying: Set[Key] = frozenset(),
        most_nodes: int | None = None,
    ) -> None:
        self.notes: list[str] = []
        """What the plan leaves out, and why."""
        self._snapshot = snapshot
        state = snapshot.state
        self._suitability = Suitability(snapshot)
        pdbs = state.disruption_budgets
        pinned = state.pods.pinned | staying
        self.movable = {
            uid
            for uid, pod in state.pods.occupants.items()
            if uid not in pinned
            and namespace in (None, pod.metadata.namespace)
            and pdbs.allowed.get(pdbs.covering(pod.metadata), 1) > 0
        }
        self._plan = Transaction(state.ledger)
        self._mover = Mover(
            state.ledger, self._plan, self.movable, cache(self._movable_pod), most_nodes
        )

    def stages(self, goal: Goal | None, *, most_moves: int) -> list[Stage]:
        """With no goal, it helps waiting pods, and frees cards only if no pod can be helped."""
        if goal == "nodes":
            nodes = removable_nodes(self._snapshot)
            with self._plan:
                gains = self._mover.empty_nodes(nodes, most_moves=most_moves)
                stages = [Stage(gain, None, empties_node=True) for gain in gains]
            if self._mover.effort.is_spent:
                self.notes.append("The search reached its limit before it had tried every node.")
            return stages
        stages = [] if goal == "cards" else self.stages_for(self._waiters(), most_moves=most_moves)
        if stages or goal == "waiting":
            return stages
        with self._plan:
            return [Stage(gain, None) for gain in self._mover.free_cards(most_moves=most_moves)]

    def stages_for(self, waiters: Sequence[Pod], *, most_moves: int) -> list[Stage]:
        with self._plan:
            return list(self._for_waiters(waiters, most_moves))

    def _for_waiters(self, waiters: Sequence[Pod], most_moves: int) -> Iterator[Stage]:
        passed_over = set[Hashable]()
        for number, pod in enumerate(waiters):
            if not most_moves or self._mover.effort.is_spent:
                why = "The search reached its limit" if most_moves else "The moves are used up"
                left = counted(len(waiters) - number, "waiting pod")
                self.notes.append(f"{why}, with {left} not looked at.")
                return
            if (needs := self._needs(pod)) is None:
                continue
            if (signature := _signature(pod, needs)) in passed_over:
                continue
            gain = self._room_for(pod, needs, most_moves)
            # The plan does not track ports or spread, so only one replica is certain to fit.
            if gain is None or set(unchecked(pod.spec)) & {"host ports", "topology spread"}:
                passed_over.add(signature)
            if gain:
                most_moves -= len(gain.moves)
                self._suitability.neighbours.add(pod, gain.room.node)
                yield Stage(gain, pod)

    def objection(self, move: Move, replacement: Pod) -> str:
        """Returns why the move does not suit the replacement, or an empty string if it does."""
        old = moved_pod(self._snapshot, move)
        table = self._snapshot.state.ledger.table
        is_ours = may_be_ours(replacement, self._snapshot.settings)
        if not is_ours or self._needs(replacement) != self._needs(old):
            return "its replacement would ask for something else"
        nodes = self._suitability.destinations(replacement, move.source.node)
        if not nodes.any():
            return f"its replacement could not go back to {move.source.node}"
        if not (nodes & table.mask_of([move.target.node])).any():
            return f"its replacement could not run on {move.target.node}"
        return ""

    def _room_for(self, pod: Pod, needs: PodNeeds, most_moves: int) -> Gain | None:
        suitability = self._suitability
        nodes = suitability.nodes_for(pod)
        waiter = self._on(nodes, pod, needs)
        # A pod that already fits is waiting for something that no move would change.
        if self._mover.fits(waiter):
            return None
        others = unchecked(pod.spec)
        if others and not suitability.waits_only_for_cards(pod, needs, nodes):
            self.notes.append(
                f"No room is made for {pod.full_name}: its {listed(others)} may keep it out too."
            )
            return None
        return self._mover.make_room(waiter, most_moves=most_moves)

    def _waiters(self) -> list[Pod]:
        """Returns the lone pods in the queue's order. Room for one member starts no gang."""
        return [entry.first.pod for entry in self._snapshot.forecast.entries if not entry.gang]

    def _needs(self, pod: Pod) -> PodNeeds | None:
        try:
            needs = needs_of(pod, self._snapshot.settings)
        except InputError:
            return None
        return needs if needs.request.asks else None

    def _movable_pod(self, uid: str) -> MovablePod | None:
        pod = self._snapshot.pod(uid)
        if not pod or self._snapshot.why_unknown(pod) or (needs := self._needs(pod)) is None:
            return None
        # A pod that wants an idle card could not go back after a failed move, if other pods have
        # joined its card.
        if any(ask.wants_idle for ask in needs.request.asks):
            return None
        return self._on(self._suitability.destinations(pod, pod.spec.node_name), pod, needs)

    def _on(self, nodes: Bools, pod: Pod, needs: PodNeeds) -> MovablePod:
        state = self._snapshot.state

        def within_caps() -> PodNeeds:
            """A pod that moves first gives up its room, which then counts against no cap."""
            with Transaction(state.ledger) as transaction:
                transaction.release(pod.metadata.uid)
                return capped(state, needs)

        def place(among: Bools, effort: Effort) -> Placement | None:
            return best_placement(state, within_caps(), pod.spec.tolerations, among, effort)

        return MovablePod(within_caps(), nodes, place)


def moved_pod(snapshot: Snapshot, move: Move) -> Pod:
    pod = snapshot.pod(move.uid)
    assert pod is not None, "only a pod that has been read is moved"
    return pod


def _signature(pod: Pod, needs: PodNeeds) -> Hashable:
    return needs, node_rules(pod.spec), *unchecked(pod.spec)
