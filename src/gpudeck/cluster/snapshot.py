"""A cluster at one moment, live or from a file, with the ledger that the scheduler would have."""

import asyncio
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from http import HTTPStatus
from typing import TypeVar

from gpudeck.clock import Clock
from gpudeck.cluster.convert import charges_of, needs_of
from gpudeck.cluster.gangs import POD_GROUP_PATHS, readable_membership
from gpudeck.cluster.installation import LEASE_NAME, Installed, find_installation
from gpudeck.cluster.state import ClusterState
from gpudeck.cluster.team_objects import TeamObject
from gpudeck.dialects import hami
from gpudeck.dialects.parse import asks_only_for_nvidia_gpu
from gpudeck.kube.client import Client
from gpudeck.kube.disruption_budgets import DisruptionBudget
from gpudeck.kube.errors import ApiError
from gpudeck.kube.isolation import put_or_outline
from gpudeck.kube.leases import Lease
from gpudeck.kube.objects import (
    UNFINISHED,
    Metadata,
    Node,
    NodeSpec,
    NodeStatus,
    Object,
    Pod,
    Taint,
    succeeded_under,
)
from gpudeck.kube.paths import (
    DISRUPTION_BUDGETS,
    LEASES,
    NAMESPACES,
    NODES,
    PODS,
    QUOTAS,
    TEAMS,
    path_to,
)
from gpudeck.kube.pod_groups import PodGroup
from gpudeck.kube.quotas import Quota
from gpudeck.kube.watching import list_all
from gpudeck.model.cards import INVENTORY_ANNOTATION, Inventory, node_labels
from gpudeck.model.clusters import Cluster
from gpudeck.model.errors import InputError, UnreadableRecord
from gpudeck.model.gangs import PodGroupSystem
from gpudeck.model.gathered import GATHERED_ANNOTATION, Gathered, GatheredRoom
from gpudeck.model.settings import Settings
from gpudeck.model.usage import Usage
from gpudeck.placement.transaction import Transaction

T = TypeVar("T")
Named = TypeVar("Named", Node, Pod)


@dataclass
class Snapshot:
    settings: Settings
    nodes: list[Node]
    """By name."""
    pods: list[Pod]
    """Those that have not finished, by namespace and name."""
    heartbeats: list[Lease] | None = None
    """None if they cannot be read. Every agent is then taken to be alive."""
    disruption_budgets: Sequence[DisruptionBudget] = ()
    teams: Sequence[TeamObject] | None = ()
    """None if they, or the namespaces that they select, cannot be read."""
    namespaces: Sequence[Object] = ()
    quotas: Sequence[Quota] = ()
    pod_groups: Mapping[PodGroupSystem, Sequence[PodGroup]] = field(default_factory=dict)
    """Of the systems whose CRD is installed."""
    succeeded: Sequence[Pod] = ()
    gathered: Gathered | None = None

    @cached_property
    def state(self) -> ClusterState:
        state = ClusterState(self.settings, Clock(), checks_heartbeats=self.heartbeats is not None)
        for lease in self.heartbeats or ():
            put_or_outline(state.heartbeats.put, lease)
        self.nodes[:] = [put_or_outline(state.nodes.put, node) for node in self.nodes]
        self.pods[:] = [put_or_outline(state.pods.put, pod) for pod in self.pods]
        for budget in self.disruption_budgets:
            put_or_outline(state.disruption_budgets.put, budget)
        for namespace in self.namespaces:
            state.teams.namespaces.put(namespace)
        for team in self.teams or ():
            put_or_outline(state.teams.put, team)
        for quota in self.quotas:
            put_or_outline(state.quotas.put, quota)
        for system, groups in state.gangs.pod_groups.items():
            groups.is_installed = system in self.pod_groups
            for group in self.pod_groups.get(system, ()):
                groups.put(group)
        for pod in self.succeeded:
            state.gangs.succeeded.put(pod)
        state.learner.end_of_list()
        return state

    @cached_property
    def gathered_rooms(self) -> list[GatheredRoom]:
        """The leader's record may be a few seconds old, so only those whose pods still wait."""
        rooms = self.gathered.rooms if self.gathered else ()
        return [each for each in rooms if each.pod in self.state.pods.unbound]

    def keep_gathered_room(self, transaction: Transaction) -> None:
        for room in self.gathered_rooms:
            with suppress(InputError):
                needs = needs_of(self.state.pods.unbound[room.pod], self.settings)
                kept = needs.on(room.node, tuple(share.charge for share in room.shares))
                transaction.add(replace(kept, namespace="", quota_use=None))

    @cached_property
    def usage(self) -> dict[str, Usage]:
        """By node, for those whose agent is alive and has reported it."""
        nodes = (lease.spec.holder_identity for lease in self.heartbeats or ())
        return {node: usage for node in nodes if (usage := self.state.heartbeats.usage(node))}

    def is_stranded(self, pod: Pod) -> bool:
        """Whether it waits for nvidia.com/gpu, with no node or no scheduler to give it that."""
        if pod.spec.node_name or pod.spec.scheduling_gates or self.settings.take_nvidia_gpu:
            return False
        is_unserved = hami.CARDS not in self.state.nodes.offered
        is_untried = not pod.why_unscheduled and pod.spec.scheduler_name not in (
            "",
            "default-scheduler",
        )
        return (is_unserved or is_untried) and asks_only_for_nvidia_gpu(
            pod.containers, self.settings
        )

    def is_corrected(self, pod: Pod) -> bool:
        """Whether its kubelet's record stands in place of its annotations."""
        host = self.state.ledger.hosts.get(pod.spec.node_name)
        return host is not None and pod.metadata.uid in host.corrections

    def why_unknown(self, pod: Pod) -> str:
        """Empty unless the pod is bound, and nothing tells which cards it has."""
        if self.is_corrected(pod):
            return ""
        held = charges_of(pod, self.settings)
        host = self.state.ledger.hosts.get(pod.spec.node_name)
        indexes = {card.index for card in host.cards} if host else set()
        for charge in held.charges if indexes else ():
            if isinstance(charge.card, int) and charge.card not in indexes:
                return f"its annotations name card {charge.card}, which its node does not have"
        return held.problem


async def of_live_cluster(client: Client, *, with_budgets: bool = False) -> Snapshot:
    installed = await find_installation(client)
    nodes, pods = await asyncio.gather(
        list_all(client, NODES, Node), list_all(client, PODS, Pod, UNFINISHED)
    )
    return Snapshot(
        installed.settings if installed else Settings(),
        by_name(nodes),
        by_name(pods),
        await if_allowed(list_all(client, *installed.heartbeats)) if installed else None,
        await if_allowed(list_all(client, DISRUPTION_BUDGETS, DisruptionBudget)) or ()
        if with_budgets
        else (),
        *await _teams_and_namespaces(client),
        await if_allowed(list_all(client, QUOTAS, Quota)) or (),
        await _pod_groups(client),
        await _succeeded(client, installed, pods),
        await _gathered(client, installed),
    )


async def _pod_groups(client: Client) -> dict[PodGroupSystem, list[PodGroup]]:
    by_system = {}
    for system, path in POD_GROUP_PATHS.items():
        try:
            by_system[system] = await list_all(client, path, PodGroup)
        except ApiError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
                raise
    return by_system


async def _succeeded(client: Client, installed: Installed | None, pods: list[Pod]) -> list[Pod]:
    """They matter only to gangs, and listing them has the API server read every pod again."""
    if not (installed and any(map(readable_membership, pods))):
        return []
    return await list_all(client, PODS, Pod, succeeded_under(installed.settings.scheduler_name))


async def _gathered(client: Client, installed: Installed | None) -> Gathered | None:
    if not installed:
        return None
    lease = await if_allowed(client.find(path_to(LEASES, installed.namespace, LEASE_NAME), Lease))
    try:
        return Gathered.decode(lease.metadata.annotations[GATHERED_ANNOTATION]) if lease else None
    except (KeyError, UnreadableRecord):
        return None


async def _teams_and_namespaces(client: Client) -> tuple[list[TeamObject] | None, list[Object]]:
    try:
        teams = await if_allowed(list_all(client, TEAMS, TeamObject))
    except ApiError as error:
        if not error.is_not_found:
            raise
        teams = []
    namespaces = await if_allowed(list_all(client, NAMESPACES, Object))
    if namespaces is None and any(each.spec.namespace_selector for each in teams or ()):
        return None, []
    return teams, namespaces or []


def by_name(objects: Iterable[Named]) -> list[Named]:
    return sorted(objects, key=lambda each: (each.metadata.namespace, each.metadata.name))


async def if_allowed(reading: Awaitable[T]) -> T | None:
    try:
        return await reading
    except ApiError as error:
        if error.status == HTTPStatus.FORBIDDEN:
            return None
        raise


def of_cluster_file(cluster: Cluster) -> Snapshot:
    nodes = [
        Node(
            Metadata(
                node.name,
                labels={**node.all_labels, **node_labels(node.cards)},
                annotations={INVENTORY_ANNOTATION: Inventory.of(node.cards).encode()},
            ),
            spec=NodeSpec(taints=tuple(Taint(**taint._asdict()) for taint in node.taints)),
            status=NodeStatus(
                allocatable={
                    "cpu": f"{node.cpu_milli}m",
                    "memory": f"{node.memory_mib}Mi",
                    "pods": node.pods,
                }
            ),
        )
        for node in sorted(cluster.nodes, key=lambda node: node.name)
    ]
    return Snapshot(cluster.settings, nodes, [])
