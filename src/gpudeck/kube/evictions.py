"""Evicting a pod, which the API server allows only within its disruption budget."""

from gpudeck.kube.client import Client
from gpudeck.kube.objects import Pod


async def evict(client: Client, pod: Pod, *, dry_run: bool = False) -> None:
    """Never a later pod of the same name."""
    options = {"preconditions": {"uid": pod.metadata.uid}, "dryRun": ["All"] if dry_run else []}
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.metadata.name},
        "deleteOptions": options,
    }
    await client.create(f"{pod.path}/eviction", eviction)
