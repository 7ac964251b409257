"""What a long queue costs the leader: its rebuilding, a cycle after a deletion, and a refusal.

The cluster is nearly full, and its gaps are too small or on nodes with no CPU to spare. Everything
runs in this process, with no API server, and the times are CPU time.

    python -m benchmarks.backlog
    python -m benchmarks.backlog --nodes 1000 --waiters 1000 --sizes 10 --teams 20
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from gpudeck.admission.mutation import prepare_pod
from gpudeck.cluster.convert import needs_of
from gpudeck.cluster.state import ClusterState
from gpudeck.cluster.team_objects import TeamObject
from gpudeck.decisions.cycle import Cycle
from gpudeck.kube.objects import Condition, Pod
from gpudeck.model.clusters import parse_cluster
from gpudeck.model.grants import Charge
from gpudeck.model.settings import Settings
from gpudeck.placement.allocations import Allocation
from gpudeck.snapshots.described import of_cluster_file

_CARD_MIB = 81920
_CYCLES_TO_SETTLE = 20


def crowded(nodes: int, teams: int) -> ClusterState:
    cards = [{"model": "H100", "memory": f"{_CARD_MIB}Mi", "count": 8}]
    cluster = {"nodes": [{"name": "gpu", "count": nodes, "cpu": 64, "cards": cards}]}
    state = of_cluster_file(parse_cluster(cluster)).state
    for number, host in enumerate(state.ledger.hosts.values()):
        # Every tenth node has large gaps, but no CPU for a pod to use them.
        taken_mib, cpu_milli = (_CARD_MIB - 512, 1000) if number % 10 else (1024, 8000)
        for card in host.cards:
            charges = (Charge(card.uuid, taken_mib),)
            state.ledger.put(card.uuid, Allocation(host.name, charges, cpu_milli))
    for number in range(teams):
        budget = {"guaranteed": {"cards": 1}, "limit": {"cards": 1000}}
        spec = {"namespaces": [f"team-{number}"], "budgets": [budget]}
        team = {"metadata": {"name": f"team-{number}"}, "spec": spec}
        state.teams.put(msgspec.convert(team, TeamObject))
    return state


def waiting_pod(number: int, sizes: int, teams: int) -> Pod:
    size = number % sizes
    limits = {"gpudeck.io/memory": f"{40_000 + size}Mi", "cpu": "1"}
    written: dict[str, Any] = {
        "metadata": {"name": f"waiter-{number}", "namespace": f"team-{size % max(1, teams)}"},
        "spec": {"containers": [{"name": "main", "image": "app", "resources": {"limits": limits}}]},
    }
    pod = msgspec.convert(prepare_pod(written, Settings()).edited, Pod)
    pod.metadata.uid = pod.metadata.name
    pod.metadata.creation_timestamp = "2999-01-01T00:00:00Z"
    refusal = "0/1 nodes are available: 1 no card has room."
    pod.status.conditions = (Condition("PodScheduled", "False", refusal, "Unschedulable"),)
    return pod


def timed_ms(work: Callable[[], object]) -> float:
    began_s = time.process_time()
    work()
    return 1000 * (time.process_time() - began_s)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag, default in (("nodes", 5000), ("waiters", 15_000), ("sizes", 1000), ("teams", 0)):
        parser.add_argument(f"--{flag}", type=int, default=default)
    options = parser.parse_args()
    state = crowded(options.nodes, options.teams)
    pods = [waiting_pod(number, options.sizes, options.teams) for number in range(options.waiters)]
    for pod in pods:
        state.pods.put(pod)
    cycle = Cycle(state)
    print(f"rebuilding the queue: {timed_ms(cycle.restore) + timed_ms(cycle.resume):,.0f} ms")
    list(cycle.run())
    after_deletion_ms = []
    for host in list(state.ledger.hosts.values())[1:10]:
        state.ledger.release(host.cards[0].uuid)
        after_deletion_ms.append(timed_ms(cycle.allocate))
    print(f"allocating after a deletion: {statistics.median(after_deletion_ms):.1f} ms")
    print(f"pods released by 9 deletions: {len(cycle.queue.released)}")
    # One cycle searches for at most a second, so the searches for all sizes may take several.
    searches_ms = sum(timed_ms(lambda: list(cycle.run())) for _ in range(_CYCLES_TO_SETTLE))
    print(f"looking for victims for every size: {searches_ms:,.0f} ms")
    print(f"a cycle with nothing to do: {timed_ms(lambda: list(cycle.run())):.1f} ms")
    refusals_ms = []
    for pod in pods[-200:]:
        needs = needs_of(pod, state.settings)
        candidates = state.node_filters.feasible(pod, needs)
        refusals_ms.append(timed_ms(partial(cycle.filter, pod, needs, candidates)))
    print(f"refusing a waiting pod again: {statistics.median(refusals_ms):.1f} ms")


if __name__ == "__main__":
    main()
