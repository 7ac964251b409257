"""Preemption and reclaim for a gang. Nobody is evicted until there is room for all of it."""

from collections.abc import Callable

from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.gang_plans import GangRequest
from gpudeck.decisions.preemption.rules import Attempt
from gpudeck.decisions.preemption.search import Room, preemptions
from gpudeck.model.wording import listed
from gpudeck.placement.reservations import PreemptorReservation
from gpudeck.scheduler import metrics
from gpudeck.scheduler.actions.evict import PreemptionPlan, displace, gone_by_s
from gpudeck.serving.loops import Pacer


class GangPreemption:
    """Room that is reserved for a gang's members while the victims leave it."""

    def __init__(
        self,
        state: ClusterState,
        request: GangRequest,
        attempt: Attempt,
        room: Room,
        requeue: Callable[[str], None],
    ) -> None:
        self._state = state
        pods = [each.pod for each in request.members if each.uid in room.placements]
        victims = [state.pods.occupants[key] for key in room.victims if key in state.pods.occupants]
        displace(state, room.victims, requeue)
        self._reservations = [
            PreemptorReservation(
                allocation=room.placements[pod.metadata.uid].allocation,
                pod=pod.metadata.uid,
                expires_s=gone_by_s(state, victims),
                awaited=room.awaited if pod is pods[0] else (),
                is_requeued=True,
                priority=min(each.spec.priority for each in pods),
                is_reclaim=attempt.is_reclaim,
                is_for_gang=True,
            )
            for pod in pods
        ]
        for each in self._reservations:
            state.reservations.add(each)
        team = state.teams.of(pods[0].metadata.namespace) if attempt.is_reclaim else None
        where = listed(sorted({each.node for each in room.placements.values()}))
        self.plan = PreemptionPlan(
            pods[0], where, victims, attempt.breaks_budgets, team.name if team else ""
        )
        metrics.PREEMPTIONS.inc()

    @property
    def is_under_way(self) -> bool:
        """Not once the victims have gone, or any part of the room is lost."""
        reservations = self._state.reservations
        is_whole = all(map(reservations.stands, self._reservations))
        return is_whole and reservations.awaits_anyone(self._reservations[0])

    def end(self) -> None:
        for each in self._reservations:
            self._state.reservations.drop(each)


async def find_preemption(
    state: ClusterState, request: GangRequest, requeue: Callable[[str], None]
) -> GangPreemption | None:
    pacer = Pacer()
    for search in preemptions(state, request):
        for _ in search.survey():
            await pacer.pause_if_due()
        if any(each.uid not in state.pods.unbound for each in request.members):
            return None
        if room := search.find():
            return GangPreemption(state, request, search.attempt, room, requeue)
    return None
