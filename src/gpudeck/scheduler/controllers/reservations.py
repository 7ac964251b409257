"""Keeps the reservations true: those that defrag asks for, their expiry, and waking their pods."""

import asyncio
import time
from dataclasses import replace
from datetime import UTC, datetime

from gpudeck.cluster.convert import workload_of
from gpudeck.cluster.state import ClusterState
from gpudeck.kube.isolation import isolated
from gpudeck.placement.ledger import Allocation
from gpudeck.placement.policies import PodNeeds
from gpudeck.placement.reservations import Reservation

_PERIOD_SECONDS = 0.1


def steered(needs: PodNeeds, kept: Reservation) -> PodNeeds:
    """The same pod, willing to take only the cards that are kept for it."""
    uuids = frozenset(str(charge.card).lower() for charge in kept.allocation.charges)
    choice = replace(needs.request.choice, cards=uuids)
    return replace(needs, request=replace(needs.request, choice=choice))


def is_awaiting_predecessor(state: ClusterState, kept: Reservation) -> bool:
    """That pod's CPU or ports may be all that keeps its replacement off the planned node."""
    return bool(kept.workload) and state.reservations.awaits_anyone(kept)


async def tend_reservations(state: ClusterState) -> None:
    while True:
        await asyncio.sleep(_PERIOD_SECONDS)
        with isolated("tending the reservations"):
            tend_once(state)


def tend_once(state: ClusterState) -> None:
    _follow_expectations(state)
    for key, kept in list(state.reservations.by_key.items()):
        if kept.expires_s <= time.monotonic():
            state.reservations.drop(key)
            _requeue_owner(state, kept)
        elif not kept.is_requeued and state.reservations.is_ready(key):
            kept.is_requeued = True
            _requeue_owner(state, kept)


def _follow_expectations(state: ClusterState) -> None:
    reservations, now, now_s = state.reservations, datetime.now(UTC), time.monotonic()
    asked = {
        (each.pod, each.workload, Allocation(node, each.charges, is_pod=False)): (
            now_s + (each.until - now).total_seconds()
        )
        for node, expected in state.nodes.expected.items()
        for each in expected
        if each.until > now and (each.workload or not each.pod or each.pod in state.pods.unbound)
    }
    for kept in reservations.by_key.values():
        if kept.priority is None:
            kept.expires_s = asked.pop((kept.pod, kept.workload, kept.allocation), 0)
    for (pod, workload, allocation), expires_s in asked.items():
        reservations.keep(
            Reservation(allocation, pod, expires_s, [pod] if workload else [], workload)
        )


def _requeue_owner(state: ClusterState, kept: Reservation) -> None:
    for uid, pod in state.pods.unbound.items():
        if uid == kept.pod or (kept.workload and workload_of(pod) == kept.workload):
            state.wake(uid)
