"""Warns or evicts the pods that have computed nothing for longer than their team allows."""

import math
from collections.abc import Iterator

from gpudeck.cluster.state import ClusterState
from gpudeck.kube.client import Client
from gpudeck.kube.errors import KubeError
from gpudeck.kube.events import record_event
from gpudeck.kube.isolation import isolated
from gpudeck.kube.objects import Pod
from gpudeck.model.durations import format_seconds
from gpudeck.model.teams import IdleRule, Team
from gpudeck.scheduler.actions.evict import Evictor
from gpudeck.serving.loops import Pacer, repeat

_PERIOD_SECONDS = 2.0
_EVICTION_RETRY_SECONDS = 60.0


class IdleWatcher:
    def __init__(self, state: ClusterState, client: Client, evictor: Evictor) -> None:
        self._evictor = evictor
        self._state = state
        self._client = client
        self._handled: dict[tuple[str, IdleRule], float] = {}
        """When each pod that is still idle was last acted on, by UID and rule."""

    async def run(self) -> None:
        await repeat("looking for idle pods", self._look, _PERIOD_SECONDS)

    async def _look(self) -> float:
        state = self._state
        is_in_use = any(team.idle for team in state.teams.by_name.values())
        earlier = self._handled
        self._handled = {}
        pacer = Pacer()
        for node in list(state.ledger.hosts) if is_in_use else ():
            await pacer.pause_if_due()
            with isolated(f"looking for idle pods on {node}"):
                for pod, team, rule, idle_s in list(self._overdue(node)):
                    key = pod.metadata.uid, rule
                    self._handled[key] = await self._act(pod, team, rule, idle_s, earlier.get(key))
        return pacer.worked_s

    def _overdue(self, node: str) -> Iterator[tuple[Pod, Team, IdleRule, int]]:
        state = self._state
        usage = state.heartbeats.usage(node)
        for uid, idle_s in usage.idle_seconds.items() if usage else ():
            pod = state.pods.occupants.get(uid)
            # An agent is believed only about its own node's pods.
            if pod is None or pod.is_leaving or state.ledger.allocations[uid].node != node:
                continue
            team = state.teams.of(pod.metadata.namespace)
            if team and team.idle and idle_s >= team.idle.after_s:
                yield pod, team, team.idle, idle_s

    async def _act(
        self, pod: Pod, team: Team, rule: IdleRule, idle_s: int, last_s: float | None
    ) -> float:
        """Returns the time of the last action on the pod. A pod is warned once per idle spell."""
        now_s = self._state.clock.monotonic_s()
        pause_s = math.inf if rule.action == "warn" else _EVICTION_RETRY_SECONDS
        if last_s is not None and now_s - last_s < pause_s:
            return last_s
        reason = "Idle"
        message = (
            f"It has held GPU memory and computed nothing for {format_seconds(idle_s)}, and "
            f"team {team.name} allows {format_seconds(rule.after_s)}."
        )
        if rule.action == "evict":
            try:
                await self._evictor.remove(pod, "idle")
            except KubeError as error:
                if last_s is not None:
                    return now_s
                message += f" It could not be evicted: {error}"
            else:
                reason = "Evicted"
        await record_event(self._client, "Pod", pod.metadata, reason, message, warning=True)
        return now_s
