"""What a search for victims costs the leader, for bare pods and for whole pods.

Every card and every CPU of the cluster is taken by pods of low priority. Everything runs in this
process, with no API server, and the times are CPU time.

    python -m benchmarks.making_room
    python -m benchmarks.making_room --nodes 1000
"""

import argparse
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import msgspec

from gpudeck.admission.mutation import prepare_pod
from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.cycle import Cycle
from gpudeck.decisions.making_room import Evict
from gpudeck.kube.objects import Condition, Pod
from gpudeck.model.clusters import parse_cluster
from gpudeck.model.grants import GRANT_ANNOTATION, Grant, Share
from gpudeck.model.settings import Settings
from gpudeck.snapshots.described import of_cluster_file

_ZONE = "topology.kubernetes.io/zone"
_CARD_MIB = 81920
_GANG_SIZE = 128
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_SELECTOR = {"labelSelector": {"matchLabels": {"app": "urgent"}}}
_APART = {_REQUIRED: [_SELECTOR | {"topologyKey": "kubernetes.io/hostname"}]}
_SPREAD = _SELECTOR | {"topologyKey": _ZONE, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
_RULES: dict[str, dict[str, Any]] = {
    "no rules": {},
    "anti-affinity": {"affinity": {"podAntiAffinity": _APART}},
    "topology spread": {"topologySpreadConstraints": [_SPREAD]},
}


def pod(name: str, cpu: int, spec: dict[str, Any], annotations: dict[str, str]) -> Pod:
    resources = {"limits": {"gpudeck.io/gpu": 1, "cpu": cpu, "rdma/hca": 1}}
    labels = {"app": name.partition("-")[0]}
    written = {
        "metadata": {"name": name, "namespace": "ml", "labels": labels, "annotations": annotations},
        "spec": {"containers": [{"name": "main", "image": "app", "resources": resources}], **spec},
    }
    admitted = msgspec.convert(prepare_pod(written, Settings()).edited, Pod)
    admitted.metadata.uid = name
    admitted.metadata.creation_timestamp = "2999-01-01T00:00:00Z"
    return admitted


def full_cluster(nodes: int) -> ClusterState:
    cards = [{"model": "H100", "memory": f"{_CARD_MIB}Mi", "count": 8}]
    machine = {"count": nodes // 4, "cpu": 64, "cards": cards, "resources": {"rdma/hca": 8}}
    described = [machine | {"name": zone, "labels": {_ZONE: zone}} for zone in "abcd"]
    state = of_cluster_file(parse_cluster({"nodes": described})).state
    template = pod("low", 8, {}, {})
    for host in state.ledger.hosts.values():
        for card in host.cards:
            grant = Grant.of({"main": (Share(card.uuid, card.index, _CARD_MIB, whole=True),)})
            metadata = msgspec.structs.replace(
                template.metadata, uid=card.uuid, annotations={GRANT_ANNOTATION: grant.encode()}
            )
            state.pods.put(
                Pod(metadata, msgspec.structs.replace(template.spec, node_name=host.name))
            )
    return state


def pauses_ms(steps: Iterator[None]) -> list[float]:
    """Returns how long the leader ran between each pause and the next."""
    times_s = [time.process_time(), *(time.process_time() for _ in steps), time.process_time()]
    return [1000 * (end_s - start_s) for start_s, end_s in pairwise(times_s)]


def measure(state: ClusterState, cycle: Cycle, rules: str, members: int) -> str:
    gang = {"gpudeck.io/gang": "urgent", "gpudeck.io/gang-size": str(members)}
    spec = {"priority": 10, **_RULES[rules]}
    # Each preemptor needs the CPU of two victims.
    pods = [pod(f"urgent-{n}", 16, spec, gang if members > 1 else {}) for n in range(members)]
    refusal = "0/1 nodes are available: 1 Insufficient cpu."
    for waiting in pods:
        waiting.status.conditions = (Condition("PodScheduled", "False", refusal, "Unschedulable"),)
        state.pods.put(waiting)
    stretches_ms = pauses_ms(cycle.run())
    victims = sum(len(action.victims) for action in cycle.actions if isinstance(action, Evict))
    cycle.actions.clear()
    for waiting in pods:
        state.pods.delete(waiting)
    total_ms = sum(stretches_ms)
    return f"| {members} | {rules} | {victims} | {total_ms:,.0f} | {max(stretches_ms):,.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nodes", type=int, default=5000)
    state = full_cluster(parser.parse_args().nodes)
    cycle = Cycle(state)
    cycle.resume()
    state.ledger.table.gaps_mib()
    print("| Members | Rules | Victims | Search, ms | Longest without a pause, ms |")
    for members in (1, _GANG_SIZE):
        for rules in _RULES:
            print(measure(state, cycle, rules, members))


if __name__ == "__main__":
    main()
