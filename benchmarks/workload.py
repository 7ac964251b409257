"""A mix of pods for the speed benchmarks: shares of several sizes, and whole cards.

A *bare* pod has only its requests and a toleration. The other kinds come as workloads of 2 to 32
replicas, with a node selector and a bound claim: for one *shared* volume, or for a *zonal* disk of
the pod's own. A third of those pods prefer anti-affinity, and a third have ScheduleAnyway spread.
"""

import random
from collections.abc import Iterable, Iterator, Set
from itertools import count, islice
from typing import Any

from tests.whole_pods import HOSTNAME, attach_limit, bound_claim, mounting

KINDS = ("bare", "shared", "zonal")
POOL = {"pool": "gpu"}
ZONE, ZONES = "topology.kubernetes.io/zone", ("a", "b", "c")
TAINT = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
TOLERATIONS = [{"key": TAINT["key"], "operator": "Exists", "effect": "NoSchedule"}]
_REPLICAS = (2, 3, 4, 8, 16, 32)
_DISKS_PER_NODE = 25
_SHARED_CLAIM = "models"

# Limits, CPU in thousandths, and how common the shape is.
_SHAPES = [
    *(
        ({"gpudeck.io/memory": f"{gib}Gi"}, cpu, 3)
        for gib in (2, 4, 6, 10, 14, 24)
        for cpu in (500, 1000, 2000)
    ),
    ({"gpudeck.io/gpu": "1"}, 4000, 8),
    ({"gpudeck.io/gpu": "2"}, 8000, 1),
]


def pod(number: int, chance: random.Random, limits: dict[str, str] | None = None) -> dict[str, Any]:
    """`limits` takes the place of the shape's GPU resource."""
    own, cpu_milli, _ = chance.choices(_SHAPES, [weight for *_, weight in _SHAPES])[0]
    resources = {
        "limits": own if limits is None else limits,
        "requests": {"cpu": f"{cpu_milli}m", "memory": "4Gi"},
    }
    return {
        "metadata": {"name": f"pod-{number}", "namespace": "default"},
        "spec": {"containers": [{"name": "main", "image": "cuda-app", "resources": resources}]},
    }


def pods(kind: str, total: int, limits: dict[str, str] | None = None) -> list[dict[str, Any]]:
    """Returns the same pods at every call, so that two schedulers differ only in `limits`."""
    chance = random.Random(0)
    bare = (pod(number, chance, limits) for number in count())
    chosen = list(islice(bare if kind == "bare" else _replicas(kind, chance, limits), total))
    for manifest in chosen:
        manifest["spec"]["tolerations"] = TOLERATIONS
    return chosen


def _replicas(
    kind: str, chance: random.Random, limits: dict[str, str] | None
) -> Iterator[dict[str, Any]]:
    numbers = count()
    pods_by_preference = dict.fromkeys(("none", "anti-affinity", "spread"), 0)
    for app in map("app-{}".format, count()):
        preference = min(pods_by_preference, key=pods_by_preference.__getitem__)
        pods_by_preference[preference] += (replicas := chance.choice(_REPLICAS))
        spec = {"nodeSelector": POOL, **_preferring(preference, app, chance)}
        for number in islice(numbers, replicas):
            manifest = pod(number, random.Random(app), limits)
            manifest["metadata"]["labels"] = {"app": app}
            claim = _SHARED_CLAIM if kind == "shared" else _disk_claim(number)
            manifest["spec"] |= spec | mounting(claim)
            manifest["spec"]["containers"][0]["volumeMounts"] = [
                {"name": volume["name"], "mountPath": "/data"}
                for volume in manifest["spec"]["volumes"]
            ]
            yield manifest


def _preferring(preference: str, app: str, chance: random.Random) -> dict[str, Any]:
    own = {"labelSelector": {"matchLabels": {"app": app}}}
    if preference == "anti-affinity":
        term = {"weight": 100, "podAffinityTerm": own | {"topologyKey": HOSTNAME}}
        apart = {"preferredDuringSchedulingIgnoredDuringExecution": [term]}
        return {"affinity": {"podAntiAffinity": apart}}
    if preference == "spread":
        over = {"topologyKey": chance.choice((ZONE, HOSTNAME)), "maxSkew": 1}
        return {"topologySpreadConstraints": [own | over | {"whenUnsatisfiable": "ScheduleAnyway"}]}
    return {}


def storage(kinds: Set[str], total: int, nodes: Iterable[str]) -> Iterator[dict[str, Any]]:
    """Yields the volumes, the claims and the nodes' attach limits that those pods need."""
    if kinds - {"bare"}:
        yield from (attach_limit(node, _DISKS_PER_NODE) for node in nodes)
    if "shared" in kinds:
        yield from bound_claim(_SHARED_CLAIM, namespace="default", mode="ReadWriteMany")
    for number in range(total) if "zonal" in kinds else ():
        zone = ZONES[number % len(ZONES)]
        yield from bound_claim(_disk_claim(number), namespace="default", zone=zone)


def _disk_claim(number: int) -> str:
    return f"data-{number}"
