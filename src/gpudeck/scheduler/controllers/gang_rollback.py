"""Removes the bound members of a gang that could not be completed, so that it holds nothing."""

from gpudeck.cluster.gangs import Gang
from gpudeck.cluster.state import ClusterState
from gpudeck.kube.client import Client
from gpudeck.kube.errors import ApiError
from gpudeck.kube.events import record_event
from gpudeck.kube.evictions import preempt
from gpudeck.kube.leases import Term
from gpudeck.scheduler import metrics
from gpudeck.scheduler.actions.touch import touch


async def roll_back(state: ClusterState, client: Client, term: Term, gang: Gang) -> bool:
    """False if the gang turns out to be further than the watch shows."""
    attempt = state.gangs.progress(gang).half_bound
    waiting = [
        state.pods.unbound[uid] for uid, each in gang.waiting.items() if each.attempt == attempt
    ]
    for pod in waiting:
        # The touch voids a Binding that is still in flight, and tells of one that has landed.
        if (now := await touch(client, pod)) is None or now.spec.node_name:
            return False
    bound = (uid for uid, each in gang.bound.items() if each.attempt == attempt)
    members = [state.pods.occupants[uid] for uid in bound if attempt]
    message = (
        f"Its gang {gang.name} was still only partly bound after "
        f"{state.settings.gang_timeout_seconds} s, so its bound members are removed."
    )
    for pod in members:
        if not term.holds():
            return False
        try:
            # A disruption budget protects work, and a part of a gang does none.
            await preempt(client, pod, "the rest of its gang could not be bound")
        except ApiError as error:
            if not (error.is_not_found or error.is_uid_mismatch):
                raise
        metrics.EVICTIONS.labels("half-bound").inc()
    for pod in members:
        await record_event(client, "Pod", pod.metadata, "GangRolledBack", message, warning=True)
    return True
