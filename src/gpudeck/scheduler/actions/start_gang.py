"""One attempt to start a gang whose room is reserved.

kube-scheduler brings the members one at a time. Each one's bind call is kept open until all have
come, since kube-scheduler has by then checked their ports, affinity and volumes together.
"""

import asyncio
import math
import secrets
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from gpudeck.cluster.domains import domains
from gpudeck.cluster.gangs import Gang
from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.gang_plans import GangRequest
from gpudeck.decisions.gang_requests import is_turned_away
from gpudeck.decisions.placing import Candidates, best_placement
from gpudeck.dialects.gangs import ATTEMPT_ANNOTATION, BOUND_ANNOTATION
from gpudeck.fairshare.accounts import capped
from gpudeck.kube.client import Client
from gpudeck.kube.errors import ApiError, KubeError
from gpudeck.kube.objects import Pod
from gpudeck.model.errors import InputError
from gpudeck.placement.engine import Placement
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.reservations import GangReservation
from gpudeck.scheduler.actions.bind import Binder, has_gang_room
from gpudeck.scheduler.actions.touch import AT_ONCE, touch

# A member that kube-scheduler turns away may only need the others to be there first.
_TOUCH_AGAIN_SECONDS = 1.0
_STALLED_SECONDS = 5.0


class NotStarted(InputError):
    def __init__(self, why: str) -> None:
        super().__init__(f"its gang did not start: {why}")


@dataclass
class _Member:
    pod: Pod
    needs: PodNeeds
    placement: Placement
    has_passed: bool = False
    is_in_bind: bool = False
    is_bound: bool = False


def reserve(state: ClusterState, uid: str, placement: Placement) -> None:
    state.reservations.add(
        GangReservation(
            allocation=placement.allocation, pod=uid, expires_s=math.inf, is_requeued=True
        )
    )


class GangStart:
    def __init__(
        self,
        state: ClusterState,
        client: Client,
        binder: Binder,
        request: GangRequest,
        placements: Mapping[str, Placement],
        attempt: str = "",
    ) -> None:
        """`attempt` is that of a half bound gang, which this one completes."""
        self.failure: NotStarted | None = None
        self.has_sent = False
        self._state = state
        self._client = client
        self._binder = binder
        self._topology = request.topology
        self.attempt = attempt or secrets.token_hex(6)
        self._members = {
            each.uid: _Member(each.pod, each.needs, placements[each.uid])
            for each in request.members
            if each.uid in placements
        }
        self._advanced = asyncio.Event()
        self._advanced_s = state.clock.monotonic_s()
        self._ended = asyncio.Event()
        for uid, placement in placements.items():
            reserve(state, uid, placement)

    def __contains__(self, uid: str) -> bool:
        return uid in self._members

    @property
    def first(self) -> Pod:
        return next(iter(self._members.values())).pod

    def node_for(self, uid: str, candidates: Candidates) -> str | None:
        """For filter. None if it is too late, or if the member can go nowhere."""
        member = self._members[uid]
        member.is_in_bind = False
        if self.has_sent:
            return None
        if self.failure is None and not self._offers(candidates, member.placement.node):
            self._move(member, candidates)
        if self.failure:
            return None
        member.has_passed, self._advanced_s = True, self._state.clock.monotonic_s()
        return member.placement.node

    async def bind(self, uid: str, node: str) -> None:
        member = self._members[uid]
        if not member.has_passed or node != member.placement.node:
            raise NotStarted("this call is of an earlier attempt")
        member.is_in_bind = True
        self._advanced.set()
        await self._ended.wait()
        if not member.is_bound:
            raise self.failure or NotStarted("this gpudeck no longer leads")

    def review(self, gang: Gang) -> None:
        """Deleting a pod leaves its bind call open, so only the watch tells of that."""
        for uid, member in self._members.items() if not self.has_sent else ():
            if uid not in gang.waiting:
                self.abandon(f"{_name(member)} has left it")

    def abandon(self, why: str) -> None:
        """Once the Bindings are being sent, it is too late for that."""
        self.failure = self.failure or NotStarted(why)
        self._advanced.set()

    async def run(self) -> bool:
        """Whether all were bound. The room of those that were not is still reserved."""
        try:
            await self._for_each(self._members.values(), self._mark)
            await self._assemble()
            await self._for_each(self._members.values(), self._rehearse)
            self._check_room()
            if self.failure is None:
                self.has_sent = True
                await self._for_each(self._members.values(), self._send, stops=False)
        finally:
            self._ended.set()
        return all(each.is_bound for each in self._members.values())

    async def _assemble(self) -> None:
        state, timeout_s = self._state, self._state.settings.gang_timeout_seconds
        deadline_s = (touched_s := state.clock.monotonic_s()) + timeout_s
        while self.failure is None:
            self._advanced.clear()
            if not (late := [each for each in self._members.values() if not each.is_in_bind]):
                return
            now_s = state.clock.monotonic_s()
            refused = [
                each
                for each in late
                if not each.has_passed and is_turned_away(state.pods.newest(each.pod))
            ]
            if now_s > deadline_s:
                self.abandon(f"{_name(late[0])} was not ready to be bound in {timeout_s} s")
            elif (
                refused and now_s - max(self._advanced_s, deadline_s - timeout_s) > _STALLED_SECONDS
            ):
                self.abandon(f"kube-scheduler finds no node for {_name(refused[0])}")
            elif refused and now_s - touched_s >= _TOUCH_AGAIN_SECONDS:
                await self._for_each(refused, self._mark)
                touched_s = state.clock.monotonic_s()
            with suppress(TimeoutError):
                async with asyncio.timeout(_TOUCH_AGAIN_SECONDS / 2):
                    await self._advanced.wait()

    def _check_room(self) -> None:
        """The default scheduler knows nothing of reservations, and a card may have failed."""
        for uid, member in self._members.items():
            room = member.placement.allocation
            if not has_gang_room(self._state, uid):
                return self.abandon(f"{_name(member)} has lost its room on {room.node}")
            asked = room.cpu_milli, room.memory_mib, room.pod_slots
            if any(
                own and left < 0 for own, left in zip(asked, self._left(room.node), strict=True)
            ):
                return self.abandon(f"other pods took the CPU or memory of {room.node}")
        return None

    def _left(self, node: str) -> tuple[int, ...]:
        ledger, gathered = self._state.ledger, self._state.reservations.gathered
        return ledger.room(node, without={each.key for each in gathered})

    async def _mark(self, member: _Member) -> None:
        """It also has kube-scheduler try the member again."""
        now = await touch(self._client, member.pod, {ATTEMPT_ANNOTATION: self.attempt})
        if now is None or now.metadata.annotations.get(ATTEMPT_ANNOTATION) != self.attempt:
            raise InputError("it is gone, or its annotations are full")
        member.pod = now

    async def _rehearse(self, member: _Member) -> None:
        marks = {BOUND_ANNOTATION: self.attempt}
        await self._binder.rehearse(member.pod, member.needs, member.placement, marks)

    async def _send(self, member: _Member) -> None:
        try:
            await self._send_once(member)
        except ApiError as error:
            if not error.is_conflict:
                raise
            # Something changed the pod just now, which is no reason to leave the gang half bound.
            member.pod = await self._binder.fetch(member.pod.path, member.pod.metadata.uid)
            await self._send_once(member)

    async def _send_once(self, member: _Member) -> None:
        marks, uid = {BOUND_ANNOTATION: self.attempt}, member.pod.metadata.uid
        try:
            await self._binder.bind_reserved(member.pod, member.needs, member.placement, marks)
        except (InputError, KubeError):
            # Beside the hold of a Binding that got no answer, since that may end at any moment.
            if uid in self._state.pods.unbound:
                reserve(self._state, uid, member.placement)
            raise
        member.is_bound = True

    async def _for_each(
        self,
        members: Iterable[_Member],
        step: Callable[[_Member], Awaitable[None]],
        *,
        stops: bool = True,
    ) -> None:
        remaining = iter(members)

        async def work() -> None:
            for member in remaining:
                if stops and self.failure:
                    return
                try:
                    await step(member)
                except (InputError, KubeError) as error:
                    self.abandon(f"{_name(member)}: {error}")

        async with asyncio.TaskGroup() as workers:
            for _ in range(AT_ONCE):
                workers.create_task(work())

    def _move(self, member: _Member, candidates: Candidates) -> None:
        """kube-scheduler checks more than the plan did, so it may refuse the planned node."""
        state, uid, planned = self._state, member.pod.metadata.uid, member.placement.node
        domain = frozenset().union(*domains(state, self._topology, [planned]))
        with state.reservations.lifted(uid, None):
            table, needs = state.ledger.table, capped(state, member.needs)
            nodes = candidates.mask(table) & table.mask_of(domain) & table.with_room_for(needs)
            placement = best_placement(state, needs, member.pod.spec.tolerations, nodes)
        if placement is None:
            return self.abandon(f"kube-scheduler refuses {planned} for {_name(member)}")
        member.placement = placement
        return reserve(state, uid, placement)

    @staticmethod
    def _offers(candidates: Candidates, node: str) -> bool:
        return candidates.surely_has(node) or node in candidates.names


def _name(member: _Member) -> str:
    return member.pod.metadata.name
