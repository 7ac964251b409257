"""Keeps an autoscaler from evicting GPU pods, where the device plugin has nodes list totals.

By those totals a pod seems to fit another node, though no single card there has room for it.
"""

import asyncio
import logging

from gpudeck.cluster.state import ClusterState
from gpudeck.delivery.interface import delivery_of
from gpudeck.dialects.options import PINNED_LABEL, STAYS_PUT, stays_put
from gpudeck.kube.client import Client
from gpudeck.kube.errors import KubeError
from gpudeck.kube.objects import Pod
from gpudeck.scheduler.actions.touch import patch_pod

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 5.0


async def run_pinning(state: ClusterState, client: Client) -> None:
    while state.settings.shapes and delivery_of(state.settings).LISTS_RESOURCES:
        occupants = state.pods.occupants.values()
        for pod in [each for each in occupants if PINNED_LABEL not in each.metadata.labels]:
            try:
                await _pin(client, pod)
            except KubeError as error:
                log.warning("cannot keep the autoscaler from evicting %s: %s", pod.path, error)
        await asyncio.sleep(_PERIOD_SECONDS)


async def _pin(client: Client, occupant: Pod) -> None:
    pod = await client.find(occupant.path, Pod)
    if pod and PINNED_LABEL not in pod.metadata.labels:
        by = "owner" if stays_put(pod.metadata.annotations) else "gpudeck"
        await patch_pod(client, pod, {"labels": {PINNED_LABEL: by}, "annotations": STAYS_PUT}, {})
