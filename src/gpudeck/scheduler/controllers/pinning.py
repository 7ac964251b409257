"""Keeps an autoscaler from evicting GPU pods, where the device plugin has nodes list totals.

By those totals a pod seems to fit another node, though no single card there has room for it.
"""

from gpudeck.cluster.state import ClusterState
from gpudeck.delivery.interface import delivery_of
from gpudeck.dialects.options import PINNED_LABEL, STAYS_PUT, stays_put
from gpudeck.kube.client import Client
from gpudeck.kube.objects import Pod
from gpudeck.scheduler.actions.touch import patch_pod
from gpudeck.serving.loops import logging_failures, repeat

_PERIOD_SECONDS = 5.0


async def run_pinning(state: ClusterState, client: Client) -> None:
    async def pin_all() -> None:
        occupants = state.pods.occupants.values()
        for pod in [pod for pod in occupants if PINNED_LABEL not in pod.metadata.labels]:
            with logging_failures(f"keeping the autoscaler from evicting {pod.full_name}"):
                await _pin(client, pod)

    if state.settings.shapes and delivery_of(state.settings).lists_resources:
        await repeat("pinning pods", pin_all, _PERIOD_SECONDS)


async def _pin(client: Client, occupant: Pod) -> None:
    pod = await client.find(occupant.path, Pod)
    if pod and PINNED_LABEL not in pod.metadata.labels:
        by = "owner" if stays_put(pod.metadata.annotations) else "gpudeck"
        await patch_pod(client, pod, {"labels": {PINNED_LABEL: by}, "annotations": STAYS_PUT}, {})
