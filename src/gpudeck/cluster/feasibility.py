"""Places pods on a snapshot, standing in for kube-scheduler in all that is not about cards."""

from dataclasses import dataclass

import msgspec
import numpy as np

from gpudeck.cluster.convert import needs_of
from gpudeck.cluster.snapshot import Snapshot
from gpudeck.dialects.parse import why_left_alone
from gpudeck.kube.objects import Pod
from gpudeck.kube.selectors import obstacle
from gpudeck.model.grants import Grant
from gpudeck.placement import reasons
from gpudeck.placement.ledger import Allocation
from gpudeck.placement.policies import PodNeeds
from gpudeck.placement.table import Bools


@dataclass(frozen=True)
class Planned:
    namespace: str
    name: str
    node: str | None = None
    grant: Grant | None = None
    reason: str | None = None


class Planner:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._ledger = snapshot.state.ledger
        self._eligibility: dict[bytes, tuple[Bools, dict[str, str]]] = {}
        self._placed = 0

    def place(self, pod: Pod) -> Planned:
        """A pod that fits takes its room from those that follow."""
        names = pod.metadata.namespace, pod.metadata.name
        if reason := why_left_alone(
            pod.metadata.annotations, pod.containers, self._snapshot.settings
        ):
            return Planned(*names, reason=reason)
        needs = needs_of(pod, self._snapshot.settings)
        if needs.request.asks:
            self._snapshot.state.learner.see(pod)
            self._snapshot.state.learner.learn_now()
        roomy = self.roomy_nodes(pod, needs)
        if not needs.request.asks and roomy.any():
            return Planned(*names, self._take(self._emptiest(needs, roomy)))
        if needs.request.asks and (placement := self._snapshot.state.engine.place(needs, roomy)):
            return Planned(*names, self._take(placement.allocation), placement.grant)
        why = self.why_not(pod, needs)
        if roomy.any():
            names_of = self._ledger.table.names_of
            why |= reasons.refusals(self._ledger, needs.request, names_of(roomy))
        return Planned(*names, reason=reasons.summary(why))

    def count_more(self, pod: Pod, *, most: int) -> int:
        """How many more of it would fit. It takes no room."""
        needs, engine = needs_of(pod, self._snapshot.settings), self._snapshot.state.engine
        keys: list[str] = []
        while len(keys) < most and (placement := engine.place(needs, self.roomy_nodes(pod, needs))):
            keys.append(f"more-{len(keys)}")
            self._ledger.put(keys[-1], placement.allocation)
        for key in keys:
            self._ledger.release(key)
        return len(keys)

    def eligible_nodes(self, pod: Pod) -> Bools:
        """By name, labels, affinity and taints."""
        return self._eligibility_of(pod)[0]

    def roomy_nodes(self, pod: Pod, needs: PodNeeds) -> Bools:
        """Those that suit it in all but their cards."""
        is_short: Bools = np.any(list(self._shortages(needs).values()), axis=0)
        return self.eligible_nodes(pod) & ~is_short

    def why_not(self, pod: Pod, needs: PodNeeds) -> dict[str, str]:
        """For each of the other nodes."""
        eligible, obstacles = self._eligibility_of(pod)
        why = dict(obstacles)
        for text, short in reversed(self._shortages(needs).items()):
            why |= dict.fromkeys(self._ledger.table.names_of(eligible & short), text)
        return why

    def _eligibility_of(self, pod: Pod) -> tuple[Bools, dict[str, str]]:
        spec = pod.spec
        key = msgspec.json.encode(
            (spec.node_name, spec.node_selector, spec.affinity, spec.tolerations)
        )
        if key not in self._eligibility:
            found = {node.metadata.name: obstacle(spec, node) for node in self._snapshot.nodes}
            mask = self._ledger.table.mask_of(name for name, text in found.items() if not text)
            self._eligibility[key] = mask, {name: text for name, text in found.items() if text}
        return self._eligibility[key]

    def _shortages(self, needs: PodNeeds) -> dict[str, Bools]:
        table = self._ledger.table
        return {
            "node has too many pods": table.free_pods < 1,
            "node has too little CPU free": np.maximum(table.free_cpu_milli, 0) < needs.cpu_milli,
            "node has too little memory free": np.maximum(table.free_host_mib, 0)
            < needs.memory_mib,
        }

    def _emptiest(self, needs: PodNeeds, nodes: Bools) -> Allocation:
        """Roughly where the default scheduler would put a pod that wants no card."""
        table = self._ledger.table
        column = np.lexsort((table.name_ranks, -table.free_pods, -table.free_cpu_milli, ~nodes))[0]
        return Allocation(table.names[column], (), needs.cpu_milli, needs.memory_mib)

    def _take(self, allocation: Allocation) -> str:
        self._placed += 1
        self._ledger.put(f"planned-{self._placed}", allocation)
        return allocation.node
