"""Finds the pods and gangs that wait for room, and has room gathered for the most deserving."""

import asyncio
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import partial

from gpudeck.cluster.convert import checked_needs
from gpudeck.cluster.domains import domain_of
from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.gang_plans import GangRequest, WaitingMember
from gpudeck.decisions.gathering import Gatherer, Waiter
from gpudeck.fairshare.borrowers import short_of_host_room
from gpudeck.kube.client import Client
from gpudeck.kube.events import record_event
from gpudeck.kube.isolation import isolated
from gpudeck.kube.objects import Pod
from gpudeck.model.errors import InputError
from gpudeck.model.gangs import GangName, Quorum
from gpudeck.model.wording import listed
from gpudeck.placement.reservations import GatheredReservation
from gpudeck.scheduler import metrics
from gpudeck.serving.loops import Pacer

_PERIOD_SECONDS = 1.0
# Of a long pass, so that many waiting pods do not take the scheduler's time.
_REST_FACTOR = 10


class GatheringController:
    def __init__(
        self,
        state: ClusterState,
        client: Client,
        unplaced_gangs: Callable[[], Iterator[tuple[GangName, GangRequest]]],
    ) -> None:
        self._state = state
        self._client = client
        self._unplaced_gangs = unplaced_gangs
        self._gatherer = Gatherer(state, state.settings.reserve_after_seconds)

    async def run(self) -> None:
        clock = self._state.clock
        while self._state.settings.reserve_after_seconds:
            began_s = clock.monotonic_s()
            with isolated("gathering room"):
                await self._step()
            rest_s = min(30.0, _REST_FACTOR * (clock.monotonic_s() - began_s))
            await asyncio.sleep(max(_PERIOD_SECONDS, rest_s))

    async def _step(self) -> None:
        state, gatherer, pacer = self._state, self._gatherer, Pacer()
        before, given_up, waiters = gatherer.current, gatherer.given_up, dict[Hashable, Waiter]()
        for owner, waiter in self._waiters():
            waiters[owner] = waiter
            await pacer.pause_if_due()
        for _ in gatherer.step(waiters, state.clock.now().timestamp()):
            await pacer.pause_if_due()
        metrics.GATHERINGS_GIVEN_UP.inc(gatherer.given_up - given_up)
        if (current := gatherer.current) is before:
            return
        state.changed.emit()
        if current and (pod := state.pods.unbound.get(current.reservations[0].pod)):
            nodes = listed(sorted({each.allocation.node for each in current.reservations}))
            message = f"It has waited long, so no new pod gets the room that it needs on {nodes}."
            await record_event(self._client, "Pod", pod.metadata, "GatheringRoom", message)

    def _waiters(self) -> Iterator[tuple[Hashable, Waiter]]:
        state = self._state
        for name, request in list(self._unplaced_gangs()):
            pods = [each.pod for each in request.members]
            priority, since_s = min(each.spec.priority for each in pods), min(map(_since_s, pods))
            yield name, Waiter(priority, since_s, partial(_itself, request))
        for uid, pod in list(state.pods.unbound.items()):
            is_refused = pod.why_unscheduled and not (pod.spec.scheduling_gates or pod.is_leaving)
            room = state.reservations.find(uid)
            has_room = room and not isinstance(room, GatheredReservation)
            if is_refused and not has_room and not state.gangs.holds_back(pod):
                yield uid, Waiter(pod.spec.priority, _since_s(pod), partial(self._request, pod))

    def _request(self, pod: Pod) -> GangRequest | None:
        state = self._state
        with suppress(InputError):
            if (needs := checked_needs(pod, state.settings)).request.asks:
                nodes = state.contenders.nodes_of(pod.metadata.uid)
                nodes |= short_of_host_room(state, pod, needs)
                if (domain := domain_of(state, pod)) is not None:
                    nodes &= domain
                return GangRequest([WaitingMember(pod, needs, nodes)], Quorum(1))
        return None


def _itself(request: GangRequest) -> GangRequest:
    return request


def _since_s(pod: Pod) -> float:
    return pod.metadata.created.timestamp()
