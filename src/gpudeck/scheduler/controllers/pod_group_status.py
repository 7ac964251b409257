"""Sets the phase of Volcano's PodGroups, where Volcano's scheduler is gone.

Volcano's controller creates a job's pods only once the phase is past Pending.
"""

import asyncio
import logging

from gpudeck.cluster.state import ClusterState
from gpudeck.kube.client import Client
from gpudeck.kube.errors import KubeError
from gpudeck.kube.isolation import isolated
from gpudeck.kube.paths import VOLCANO_POD_GROUPS, path_to
from gpudeck.kube.pod_groups import PodGroup
from gpudeck.model.gangs import GangName

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 0.5


async def run_pod_group_status(state: ClusterState, client: Client) -> None:
    while "volcano" in state.settings.take_pod_groups:
        for name, group in list(state.gangs.pod_groups["volcano"].by_name.items()):
            with isolated(f"writing the status of the PodGroup {name}"):
                if (phase := _phase(state, name, group)) != group.status.phase:
                    await _write(client, group, phase)
        await asyncio.sleep(_PERIOD_SECONDS)


def _phase(state: ClusterState, name: GangName, group: PodGroup) -> str:
    """Every group is let in, since a gang that waits holds nothing."""
    if (phase := group.status.phase) not in ("", "Pending", "Inqueue"):
        return phase
    gang = state.gangs.by_name.get(name)
    is_running = gang and gang.bound and not state.gangs.progress(gang).missing.members
    return "Running" if is_running else "Inqueue"


async def _write(client: Client, group: PodGroup, phase: str) -> None:
    own = group.metadata
    # This CRD has no status subresource.
    patch = {"metadata": {"resourceVersion": own.resource_version}, "status": {"phase": phase}}
    try:
        await client.patch(path_to(VOLCANO_POD_GROUPS, own.namespace, own.name), patch)
    except KubeError as error:
        log.warning("cannot write the status of the PodGroup %s: %s", group.full_name, error)
