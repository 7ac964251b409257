"""Holds gpudeck's node filters, and the tests' model of them, against kube-scheduler's verdicts."""

from collections import Counter

import msgspec

from gpudeck.clock import Clock
from gpudeck.cluster.convert import needs_of
from gpudeck.cluster.state import ClusterState
from gpudeck.kube.objects import Node, Object, Pod
from gpudeck.kube.volumes import CsiNode, PersistentVolume, PersistentVolumeClaim
from gpudeck.model.settings import Settings
from tests.comparison import coverage
from tests.comparison.samples import draw_sample, is_finished, node_names


class Comparison:
    def __init__(self):
        self.mismatches = []
        self.pods = 0
        self.unknown = 0
        """The pods that have a rule which gpudeck says that it cannot judge."""
        self.pairs = 0
        self.decisive = Counter()
        """For each rule, the pairs of a pod and a node that only this rule refuses."""

    async def run(self, scheduler, seed):
        sample = draw_sample(seed, scheduler.release)
        self.add(seed, *await scheduler.judge(sample), scheduler.release)

    def add(self, seed, stored, verdicts, release):
        """`stored` is the sample as the API server has it."""
        state = state_of(stored, release)
        attempts = coverage.attempts(stored, release)
        self.decisive += coverage.decisive_rules(stored, release)
        for manifest in stored.probes:
            pod = msgspec.convert(manifest, Pod)
            name = pod.metadata.name
            real = verdicts[name]
            is_unknown = bool(state.node_filters.unknown_rules(pod))
            feasible = state.node_filters.feasible(pod, needs_of(pod, state.settings))
            for judge, nodes, may_pass_more in (
                ("gpudeck", set(feasible.names), is_unknown),
                ("the model", attempts[name].feasible(), attempts[name].has_unbound_claims),
            ):
                if not (real.nodes <= nodes if may_pass_more else real.nodes == nodes):
                    self.mismatches.append(
                        f"seed {seed}, {name}: {judge} passes {sorted(nodes)}, and kube-scheduler "
                        f"{sorted(real.nodes)} ({real.message})"
                    )
            self.pods += 1
            self.unknown += is_unknown
            self.pairs += len(node_names(stored))


def state_of(sample, release):
    """Returns the state that the leader's watches would build."""
    state = ClusterState(Settings(), Clock(), release=release)
    put_into(state, [*sample.surroundings, *sample.bound])
    return state


def put_into(state, manifests):
    observers = {
        "Namespace": (Object, state.teams.namespaces),
        "Node": (Node, state.nodes),
        "CSINode": (CsiNode, state.volumes.csi_nodes),
        "PersistentVolume": (PersistentVolume, state.volumes.volumes),
        "PersistentVolumeClaim": (PersistentVolumeClaim, state.volumes.claims),
        "Pod": (Pod, state.pods),
    }
    for manifest in manifests:
        kind, observer = observers[manifest["kind"]]
        if not is_finished(manifest):
            observer.put(msgspec.convert(manifest, kind))
    state.volumes.is_listed = True
