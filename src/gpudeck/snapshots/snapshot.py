"""A cluster at one moment, with the ledger that the scheduler would have."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

from gpudeck.clock import Clock
from gpudeck.cluster.convert import charges_of
from gpudeck.cluster.state import ClusterState
from gpudeck.cluster.team_objects import TeamObject
from gpudeck.dialects import hami
from gpudeck.dialects.parse import asks_only_for_nvidia_gpu
from gpudeck.fairshare.reports import TeamReport, team_reports
from gpudeck.kube.claims import Claim, ClaimObject, ResourceSlice
from gpudeck.kube.disruption_budgets import DisruptionBudget
from gpudeck.kube.isolation import put_or_outline
from gpudeck.kube.leases import Lease
from gpudeck.kube.objects import Node, Object, Pod
from gpudeck.kube.pod_groups import PodGroup
from gpudeck.kube.quotas import Quota
from gpudeck.model.gangs import PodGroupSystem
from gpudeck.model.kept_room import KeptRoom, Purpose
from gpudeck.model.settings import Settings
from gpudeck.model.usage import Usage
from gpudeck.placement.allocations import Allocation, Key
from gpudeck.placement.transaction import Transaction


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
    kept: Sequence[KeptRoom] = ()
    """As the leader last told it, which may be a few seconds ago."""
    claim_objects: Sequence[ClaimObject] = ()
    """Only where the settings have device classes."""
    nvidia_slices: Sequence[ResourceSlice] = ()
    allocated_claims: Sequence[Claim] = ()
    only_namespace: str | None = None
    """Set if the user may read no other."""
    has_digest: ClassVar[bool] = False
    """If so, the ledger may count pods that are not in `pods`."""

    @cached_property
    def state(self) -> ClusterState:
        state = self._with_nodes()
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

    def _with_nodes(self) -> ClusterState:
        state = ClusterState(self.settings, Clock(), checks_heartbeats=self.heartbeats is not None)
        for lease in self.heartbeats or ():
            put_or_outline(state.heartbeats.put, lease)
        for published in self.nvidia_slices:
            state.foreign_claims.slices.put(published)
        for claim in self.allocated_claims:
            state.foreign_claims.claims.put(claim)
        self.nodes[:] = [put_or_outline(state.nodes.put, node) for node in self.nodes]
        return state

    def pod(self, uid: Key) -> Pod | None:
        """None if it is gone, or the user may not read it."""
        return self._by_uid.get(uid)

    def more_neighbours_of(self, pod: Pod) -> Sequence[Pod]:
        """The pods of its namespace that `pods` lacks, if affinity could tie any of them to it."""
        return ()

    @cached_property
    def _by_uid(self) -> dict[Key, Pod]:
        return {pod.metadata.uid: pod for pod in self.pods}

    def team_reports(self) -> list[TeamReport]:
        """Of the teams that the user may know of."""
        return list(team_reports(self.state))

    def usage_on(self, node: str) -> Usage | None:
        """None unless its agent is alive, and has reported it."""
        return self.state.heartbeats.usage(node)

    @cached_property
    def kept_rooms(self) -> list[KeptRoom]:
        now = self.state.clock.now()
        return [
            *(each for each in self.kept if each.pod in self.state.pods.unbound),
            *(
                KeptRoom(each.pod, node, each.shares, purpose=Purpose.DEFRAG)
                for node, expected in self.state.nodes.expected.items()
                for each in expected
                if each.until > now
            ),
        ]

    @contextmanager
    def keeping_room(self, *, but_for: Collection[str] = ()) -> Iterator[Transaction]:
        """Has the kept room in the ledger for a while. `but_for` are UIDs."""
        with Transaction(self.state.ledger) as transaction:
            for room in (each for each in self.kept_rooms if each.pod not in but_for):
                charges = tuple(share.charge for share in room.shares)
                on_host, slots = (room.cpu_milli, room.memory_mib), room.purpose != Purpose.DEFRAG
                transaction.add(Allocation(room.node, charges, *on_host, pod_slots=int(slots)))
            yield transaction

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
