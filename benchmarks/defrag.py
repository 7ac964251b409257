"""How long defrag takes to plan, where every card is partly used and pods wait for whole ones.

python -m benchmarks.defrag
"""

import argparse
import random
import time

from gpudeck.kube.objects import Condition, Owner, Pod
from gpudeck.model.clusters import parse_cluster
from gpudeck.model.grants import GRANT_ANNOTATION, Grant, Share
from gpudeck.operations.defrag.planner import DefragPlanner
from gpudeck.snapshots.described import of_cluster_file
from gpudeck.snapshots.snapshot import Snapshot
from tests.builders import cards, node, pod, slim


def replica(name: str, size: int | str) -> Pod:
    made: Pod = slim(pod(name, size, schedulerName="gpudeck"))
    made.metadata.uid, made.metadata.namespace = name, "default"
    made.metadata.owner_references = (Owner("ReplicaSet", name, controller=True),)
    made.status.conditions = (Condition("Ready", "True"),)
    return made


def fragmented(nodes: int, waiters: int) -> Snapshot:
    chance = random.Random(0)
    cluster = parse_cluster({"nodes": [node("gpu", cards(count=8), count=nodes)]})
    now = of_cluster_file(cluster)
    for described in cluster.nodes:
        for card in described.cards * 2:
            gib = chance.randint(1, 6)
            now.pods.append(bound := replica(f"pod-{len(now.pods)}", f"{gib}Gi"))
            grant = Grant.of({"main": (Share(card.uuid, card.index, gib << 10),)})
            bound.spec.node_name = described.name
            bound.metadata.annotations[GRANT_ANNOTATION] = grant.encode()
    now.pods += (replica(f"waiter-{number}", 1) for number in range(waiters))
    return now


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--nodes", type=int, default=100)
    parser.add_argument("--waiters", type=int, default=200)
    flags = parser.parse_args()
    for most_moves in (20, 50, 200):
        now, started_s = fragmented(flags.nodes, flags.waiters), time.perf_counter()
        stages = DefragPlanner(now).stages("waiting", most_moves=most_moves)
        took_s = time.perf_counter() - started_s
        print(f"At most {most_moves} moves: {len(stages)} more pods fit, planned in {took_s:.1f} s")


if __name__ == "__main__":
    main()
