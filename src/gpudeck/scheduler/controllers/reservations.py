"""Adds the reservations that defrag asks for, expires old ones, and requeues their pods."""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from gpudeck.cluster.convert import workload_of
from gpudeck.cluster.state import ClusterState
from gpudeck.kube.isolation import isolated
from gpudeck.model.workloads import WorkloadId
from gpudeck.placement.allocations import Allocation
from gpudeck.placement.reservations import DefragReservation

_PERIOD_SECONDS = 0.1


async def run_reservations(state: ClusterState, requeue: Callable[[str], None]) -> None:
    while True:
        await asyncio.sleep(_PERIOD_SECONDS)
        with isolated("reconciling the reservations"):
            for uid in reconcile_reservations(state):
                requeue(uid)


def reconcile_reservations(state: ClusterState) -> list[str]:
    """Returns the pods to requeue, since their room is ready or is no longer kept."""
    _follow_expectations(state)
    due = []
    for each in list(state.reservations.by_key.values()):
        if each.expires_s <= state.clock.monotonic_s():
            state.reservations.drop(each)
            due.append(each)
        elif not each.is_requeued and state.reservations.is_ready(each):
            each.is_requeued = True
            due.append(each)
    unbound, workloads = state.pods.unbound, {each.workload for each in due} - {None}
    replacements = (
        uid for uid in (unbound if workloads else ()) if workload_of(unbound[uid]) in workloads
    )
    return [*(each.pod for each in due if each.pod in unbound), *replacements]


def _follow_expectations(state: ClusterState) -> None:
    now, now_s = state.clock.now(), state.clock.monotonic_s()
    asked = {
        (each.pod, WorkloadId.decode(each.workload), node, each.charges): (
            now_s + (each.until - now).total_seconds()
        )
        for node, expected in state.nodes.expected.items()
        for each in expected
        if each.until > now and (each.workload or not each.pod or each.pod in state.pods.unbound)
    }
    for known in state.reservations.by_key.values():
        if isinstance(known, DefragReservation):
            known.expires_s = asked.pop(
                (known.pod, known.workload, known.allocation.node, known.allocation.charges), 0
            )
    for (pod, workload, node, charges), expires_s in asked.items():
        allocation = _charged_to(state, pod, workload, Allocation(node, charges, pod_slots=0))
        awaited = [pod] if workload else []
        state.reservations.add(
            DefragReservation(
                allocation=allocation,
                pod=pod,
                expires_s=expires_s,
                awaited=awaited,
                workload=workload,
            )
        )


def _charged_to(
    state: ClusterState, uid: str, workload: WorkloadId | None, room: Allocation
) -> Allocation:
    """To the pod's team and quotas, so that no other pod takes its place within their limits."""
    if old := state.ledger.allocations.get(uid):
        return replace(room, namespace=old.namespace, quota_use=old.quota_use)
    waiter = state.pods.unbound.get(uid)
    named = waiter.metadata if waiter else workload
    return replace(room, namespace=named.namespace if named else "")
