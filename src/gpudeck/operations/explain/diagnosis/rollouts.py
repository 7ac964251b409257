"""Detects a stuck rollout: a new pod needs the room of an old pod that is waiting for it."""

from collections.abc import Iterable

from gpudeck.cluster.convert import workload_name
from gpudeck.kube.objects import Pod
from gpudeck.model.reasons import ReasonCode
from gpudeck.model.wording import listed
from gpudeck.operations.explain.diagnosis.diagnosed_pod import DiagnosedPod
from gpudeck.operations.explain.diagnosis.findings import Finding
from gpudeck.placement.transaction import Transaction

_MOST_TRIED_SINGLY = 32


def stuck_rollout(waiting: DiagnosedPod) -> Finding | None:
    name = workload_name(waiting.pod) or ""
    old = _predecessors(waiting)
    if not (name.startswith("deployment/") and old and _fits_without(waiting, old)):
        return None
    leaving = [pod for pod in old if pod.is_leaving]
    if leaving and _fits_without(waiting, leaving):
        return Finding(f"it needs the room of {_named(leaving)}, which is shutting down")
    staying = [pod for pod in old if not pod.is_leaving]
    remedies = [f"Set the strategy of {name} to Recreate, which stops all of its old pods first"]
    # The Deployment's controller chooses which old pod goes, so every choice has to work.
    if len(staying) <= _MOST_TRIED_SINGLY and all(
        _fits_without(waiting, [pod, *leaving]) for pod in staying
    ):
        remedies.insert(0, f"Raise maxUnavailable of {name}, so that one more old pod stops first")
    cause = (
        f"the rollout of {name} is stuck: this new pod needs the room of {_named(staying)}, and "
        "old pods stay until a new one is ready"
    )
    return Finding(cause, [ReasonCode.ROLLOUT_IS_STUCK], remedies)


def _predecessors(waiting: DiagnosedPod) -> list[Pod]:
    """Returns the bound pods of the earlier revisions of the pod's workload."""
    pod = waiting.pod
    siblings = waiting.state.ledger.allocations_of(waiting.needs.workload)
    return [
        sibling
        for sibling in filter(None, map(waiting.snapshot.pod, siblings))
        if sibling.controller != pod.controller
        and (sibling.metadata.creation_timestamp or "") <= (pod.metadata.creation_timestamp or "")
    ]


def _fits_without(waiting: DiagnosedPod, pods: Iterable[Pod]) -> bool:
    with Transaction(waiting.state.ledger) as transaction:
        for pod in pods:
            transaction.release(pod.metadata.uid)
        return waiting.place() is not None


def _named(pods: list[Pod]) -> str:
    return listed([pod.metadata.name for pod in pods], most=2)
