"""Sets the phase of Volcano's PodGroups, where Volcano's scheduler is gone.

Volcano's controller creates a job's pods only once the phase is past Pending.
"""

from gpudeck.cluster.state import ClusterState
from gpudeck.kube.client import Client
from gpudeck.kube.paths import VOLCANO_POD_GROUPS, path_to
from gpudeck.kube.pod_groups import PodGroup
from gpudeck.model.gangs import GangName
from gpudeck.serving.loops import logging_failures, repeat

_PERIOD_SECONDS = 0.5


async def run_pod_group_status(state: ClusterState, client: Client) -> None:
    async def write_all() -> None:
        for group in list(state.gangs.pod_groups["volcano"].items.values()):
            name = GangName(group.metadata.namespace, group.metadata.name, "volcano")
            with logging_failures(f"writing the status of the PodGroup {name}"):
                if (phase := _phase(state, name, group)) != group.status.phase:
                    metadata = {"resourceVersion": group.metadata.resource_version}
                    # This CRD has no status subresource.
                    path = path_to(VOLCANO_POD_GROUPS, name.namespace, name.name)
                    await client.patch(path, {"metadata": metadata, "status": {"phase": phase}})

    if "volcano" in state.settings.take_pod_groups:
        await repeat("writing the status of PodGroups", write_all, _PERIOD_SECONDS)


def _phase(state: ClusterState, name: GangName, group: PodGroup) -> str:
    """Every group is let in, since a gang that waits holds nothing."""
    if (phase := group.status.phase) not in ("", "Pending", "Inqueue"):
        return phase
    gang = state.gangs.by_name.get(name)
    is_running = gang and gang.bound and not state.gangs.progress(gang).missing.members
    return "Running" if is_running else "Inqueue"
