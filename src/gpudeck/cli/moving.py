"""Which pods of a snapshot may move, and a plan of moves for them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from gpudeck.cli.planning import Planner
from gpudeck.cli.snapshot import Snapshot
from gpudeck.dialects.options import is_movable
from gpudeck.kube.objects import Pod
from gpudeck.kube.selectors import unchecked
from gpudeck.model.errors import InputError
from gpudeck.model.grants import GRANT_ANNOTATION
from gpudeck.placement.moves import Gain, Mover, Traveller
from gpudeck.scheduler.reading import applicant_of, may_be_ours

Goal = Literal["waiting", "cards"]

# A Job counts an eviction as a failure, and a DaemonSet's pod can go nowhere else.
_RECREATING = ("ReplicaSet", "StatefulSet", "ReplicationController")
_WAITERS_TRIED = 50


@dataclass(frozen=True)
class Stage:
    gain: Gain
    waiter: Pod | None
    """The pod that then fits. None if a whole card is freed."""


class Rearranger:
    """It writes its plans to the snapshot's ledger."""

    def __init__(self, snapshot: Snapshot, *, namespace: str | None = None) -> None:
        self._snapshot = snapshot
        self._planner = Planner(snapshot)
        self._movable = {
            pod.metadata.uid: pod
            for pod in snapshot.pods
            if namespace in (None, pod.metadata.namespace) and self._may_move(pod)
        }
        self._mover = Mover(snapshot.view.engine, self._movable.keys(), self._traveller)

    def stages(self, goal: Goal | None, *, most_moves: int) -> list[Stage]:
        """With no goal, waiting pods come first, and cards only if none can be helped."""
        stages = [] if goal == "cards" else list(self.for_waiters(self._waiters(), most_moves))
        if stages or goal == "waiting":
            return stages
        return [Stage(gain, None) for gain in self._mover.free_cards(most_moves=most_moves)]

    def for_waiters(self, waiters: Sequence[Pod], most_moves: int) -> Iterator[Stage]:
        for pod in waiters:
            applicant = applicant_of(pod, self._snapshot.settings)
            # One that fits as things stand waits for something that no move would mend.
            if self._snapshot.view.engine.place(
                applicant, self._planner.roomy_nodes(pod, applicant)
            ):
                continue
            waiter = Traveller(applicant, self._planner.eligible_nodes(pod))
            if gain := self._mover.make_room(pod.metadata.uid, waiter, most_moves=most_moves):
                most_moves -= len(gain.moves)
                yield Stage(gain, pod)

    def _waiters(self) -> list[Pod]:
        waiters = [
            pod
            for pod in self._snapshot.view.pods.unbound.values()
            if not (pod.spec.scheduling_gates or pod.is_leaving) and self._asks_well(pod)
        ]
        waiters.sort(key=lambda pod: (-pod.spec.priority, pod.metadata.creation_timestamp or ""))
        return waiters[:_WAITERS_TRIED]

    def _asks_well(self, pod: Pod) -> bool:
        try:
            return bool(applicant_of(pod, self._snapshot.settings).request.asks)
        except InputError:
            return False

    def _may_move(self, pod: Pod) -> bool:
        budgets = self._snapshot.view.budgets
        try:
            return (
                GRANT_ANNOTATION in pod.metadata.annotations
                and pod.controller is not None
                and pod.controller.kind in _RECREATING
                and pod.is_ready
                and not pod.is_leaving
                and may_be_ours(pod, self._snapshot.settings)
                and budgets.allowed.get(budgets.covering(pod.metadata), 1) > 0
                and is_movable(pod.metadata.annotations)
            )
        except InputError:
            return False

    def _traveller(self, uid: str) -> Traveller | None:
        pod, settings, view = self._movable[uid], self._snapshot.settings, self._snapshot.view
        if self._snapshot.why_unknown(pod) or not self._asks_well(pod):
            return None
        nodes = self._planner.eligible_nodes(_unbound(pod))
        # Only its own node is known to suit it in the ways that are not checked here.
        if unchecked(pod.spec):
            nodes = nodes & view.ledger.table.mask_of([pod.spec.node_name])
        return Traveller(applicant_of(pod, settings), nodes)


def _unbound(pod: Pod) -> Pod:
    return Pod(pod.metadata, replace(pod.spec, node_name=""))
