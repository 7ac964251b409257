"""A Deployment's new pod that needs the room of an old one, which stays until the new is ready."""

from collections.abc import Iterable

from gpudeck.cluster.convert import workload_name
from gpudeck.kube.objects import Pod
from gpudeck.model.reasons import ReasonCode
from gpudeck.model.wording import listed
from gpudeck.operations.explain.diagnosis.findings import Finding
from gpudeck.operations.explain.diagnosis.waiter import Waiter
from gpudeck.placement.transaction import Transaction

_MOST_TRIED_SINGLY = 32


def stuck_rollout(waiter: Waiter) -> Finding | None:
    name, old = workload_name(waiter.pod) or "", _predecessors(waiter)
    if not (name.startswith("deployment/") and old and _fits_without(waiter, old)):
        return None
    leaving = [each for each in old if each.is_leaving]
    if leaving and _fits_without(waiter, leaving):
        return Finding(f"it needs the room of {_named(leaving)}, which is shutting down")
    staying = [each for each in old if not each.is_leaving]
    remedies = [f"Set the strategy of {name} to Recreate, which stops all of its old pods first"]
    # Its controller chooses which pod goes, so any one of them has to do.
    if len(staying) <= _MOST_TRIED_SINGLY and all(
        _fits_without(waiter, [each, *leaving]) for each in staying
    ):
        remedies.insert(0, f"Raise maxUnavailable of {name}, so that one more old pod stops first")
    cause = (
        f"the rollout of {name} is stuck: this new pod needs the room of {_named(staying)}, and "
        "old pods stay until a new one is ready"
    )
    return Finding(cause, [ReasonCode.ROLLOUT_IS_STUCK], remedies)


def _predecessors(waiter: Waiter) -> list[Pod]:
    """Its workload's bound pods of earlier revisions."""
    pod, siblings = waiter.pod, waiter.state.ledger.allocations_of(waiter.needs.workload)
    return [
        each
        for each in filter(None, map(waiter.now.pod, siblings))
        if each.controller != pod.controller
        and (each.metadata.creation_timestamp or "") <= (pod.metadata.creation_timestamp or "")
    ]


def _fits_without(waiter: Waiter, pods: Iterable[Pod]) -> bool:
    with Transaction(waiter.state.ledger) as transaction:
        for each in pods:
            transaction.release(each.metadata.uid)
        return waiter.place() is not None


def _named(pods: list[Pod]) -> str:
    return listed([each.metadata.name for each in pods], most=2)
