"""Removing a pod, and never a later one of the same name."""

from gpudeck.kube.client import Client
from gpudeck.kube.jobs import DISRUPTION_TARGET
from gpudeck.kube.objects import Pod, timestamp


async def evict(client: Client, pod: Pod, *, dry_run: bool = False) -> None:
    """The API server allows it only within the pod's disruption budget."""
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.metadata.name},
        "deleteOptions": _options(pod, dry_run),
    }
    await client.create(f"{pod.path}/eviction", eviction)


async def preempt(client: Client, pod: Pod, why: str, *, dry_run: bool = False) -> None:
    """As kube-scheduler does, whatever the budget. A Job's failure policy reads the condition."""
    if not dry_run:
        condition = {
            "type": DISRUPTION_TARGET,
            "status": "True",
            "reason": "PreemptionByScheduler",
            "message": why,
            "lastTransitionTime": timestamp(),
        }
        patch = {"metadata": {"uid": pod.metadata.uid}, "status": {"conditions": [condition]}}
        await client.patch(f"{pod.path}/status", patch, strategy="strategic-merge")
    await client.call("DELETE", pod.path, _options(pod, dry_run))


def _options(pod: Pod, dry_run: bool) -> dict[str, object]:
    return {"preconditions": {"uid": pod.metadata.uid}, "dryRun": ["All"] if dry_run else []}
