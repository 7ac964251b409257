"""Random small clusters that are nearly full, each with a pod or a gang that may have to wait."""

import copy
import random

import jsonpatch
import msgspec

from gpudeck.admission.mutation import prepare_pod
from gpudeck.cluster.team_objects import TeamObject
from gpudeck.kube.objects import Condition, Metadata, Object, Owner
from gpudeck.model.clusters import parse_cluster
from gpudeck.model.settings import Settings
from gpudeck.operations.plan.planner import Planner
from gpudeck.operations.plan.report import plan_manifests
from gpudeck.snapshots.described import of_cluster_file
from gpudeck.snapshots.snapshot import Snapshot
from gpudeck.workloads.documents import Document
from tests.builders import (
    COMPUTE,
    MEMORY,
    PERCENT,
    allowing,
    cards,
    container,
    gang,
    node,
    pod,
    slim,
    team,
    within,
)

OWN = "ours"
OTHERS = ("secret-a", "secret-b")
_CARDS = [
    cards(count=2),
    cards("24Gi", 2, "A10", reserved="512Mi"),
    cards("40Gi", 1, "A100"),
    cards(),
]
_TAINTS = [
    {"key": "pool", "value": "x"},
    {"key": "special", "effect": "NoExecute"},
    {"key": "node.kubernetes.io/unschedulable"},
    {"key": "node.kubernetes.io/not-ready"},
]
_HOLDERS = ["2Gi", "3Gi", "5Gi", "5Gi", "8Gi", "11Gi", 1, {MEMORY: "1Gi", COMPUTE: 60}]
_WAITERS = [
    *([f"{gib}Gi"] for gib in (6, 10, 14, 20, 30, 50)),
    *([count] for count in (1, 1, 2, 3)),
    [{PERCENT: 70}],
    [{MEMORY: "2Gi", COMPUTE: 70}],
    *([{"nvidia.com/gpu": 1, "nvidia.com/gpumem": mib}] for mib in (18000, 27001, 42000)),
    [{"aliyun.com/gpu-mem": 12}],
    [{"aliyun.com/gpu-mem": 4096}],
    [container("a", "12Gi"), container("b", "4Gi")],
]
_OPTIONS = [
    *[{}] * 4,
    {"models": "T4"},
    {"not-models": "T4"},
    {"models": "A10", "cards": "1"},
    {"not-cards": "0"},
    {"card-policy": "mutex"},
]
_BUDGETS = [
    [allowing(1)],
    [allowing(9)],
    [allowing(9)],
    [allowing(1, 2)],
    [allowing("20Gi")],
    [allowing(2, models=["T4"])],
    [allowing(0.5, models=["T4"]), allowing("8Gi")],
]


class Fleet:
    def __init__(self, seed):
        chance = random.Random(seed)
        self.nodes = [
            self._node(chance, f"node-{number}") for number in range(chance.randint(1, 4))
        ]
        self.teams, self.bound = [], []
        planner = Planner(of_cluster_file(parse_cluster({"nodes": self.nodes})))
        for number in range(chance.randint(2, 12)):
            namespace = chance.choice((OWN, *OTHERS))
            holder = pod(f"{namespace}-pod-{number}", chance.choice(_HOLDERS))
            self._bind(planner, within(namespace, holder), chance)
        for node_ in self.nodes:
            node_["taints"] = [each for each in _TAINTS if chance.random() < 0.12]
        if chance.random() < 0.45:
            namespaces = [OWN, OTHERS[0]]
            self.teams.append(team("our-team", *chance.choice(_BUDGETS), namespaces=namespaces))
            self.teams.append(team("secret-team", allowing(0, 9), namespaces=[OTHERS[1]]))
        self.waiting = self._waiters(chance)

    def copy(self):
        return copy.deepcopy(self)

    def snapshot(self, *, with_waiters=True):
        nodes = of_cluster_file(parse_cluster({"nodes": self.nodes})).nodes
        waiting = [self._stored(each, "waiter") for each in self.waiting] if with_waiters else []
        teams = [msgspec.convert(each, TeamObject) for each in self.teams]
        for number, each in enumerate(teams):
            each.metadata.uid = f"team-{number}"
        namespaces = [Object(Metadata(name, uid=f"uid-{name}")) for name in (OWN, *OTHERS)]
        start = of_cluster_file(parse_cluster({"nodes": self.nodes}))
        return Snapshot(start.settings, nodes, [*self.bound, *waiting], None, (), teams, namespaces)

    def placed(self):
        """How many of the pods that wait the scheduler's rules place, from their manifests."""
        documents = [Document(each, "") for each in self.waiting]
        plan = plan_manifests(self.snapshot(with_waiters=False), documents, OWN, more=False)
        return sum(bool(each.node) for each in plan.pods)

    def _node(self, chance, name):
        kinds = chance.sample(_CARDS, chance.randint(1, 2))
        labels = {"zone": chance.choice("ab")}
        return node(name, *kinds, cpu=chance.choice((4, 16)), memory="32Gi", labels=labels)

    def _bind(self, planner, manifest, chance):
        manifest["spec"]["containers"][0]["resources"]["requests"] = {"cpu": "500m"}
        # Spread, so that there are gaps for moves to close.
        spread = copy.deepcopy(manifest)
        spread["metadata"]["annotations"]["gpudeck.io/policy"] = chance.choice(("pack", "spread"))
        if (planned := planner.place(slim(spread))).node:
            made = self._stored(manifest, f"set-{len(self.bound)}")
            made.spec.node_name, made.status.conditions = (
                planned.node,
                (Condition("Ready", "True"),),
            )
            made.metadata.annotations["gpudeck.io/grant"] = planned.grant.encode()
            self.bound.append(made)

    def _stored(self, manifest, owner):
        made = slim(jsonpatch.apply_patch(manifest, prepare_pod(manifest, Settings()).patch))
        made.metadata.uid = f"uid-{random.Random(made.full_name).getrandbits(64)}"
        made.metadata.owner_references = (Owner("ReplicaSet", owner, True, owner),)
        return made

    def _waiters(self, chance):
        shape, options = copy.deepcopy(chance.choice(_WAITERS)), dict(chance.choice(_OPTIONS))
        options = {} if "cards" in options and shape[0] in (2, 3) else options
        spec = {"nodeSelector": {"zone": "a"}} if chance.random() < 0.2 else {}
        if chance.random() < 0.15:
            topology = {"gang-topology": "zone"} if chance.random() < 0.5 else {}
            members = gang("job", chance.randint(2, 5), "13Gi", options=topology)
            return [within(OWN, each) for each in members]
        waiter = pod("waiter", *shape, options=options, **spec)
        requests = {
            "cpu": chance.choice(("1", "1", "6")),
            "memory": chance.choice(("1Gi",) * 5 + ("40Gi",)),
        }
        waiter["spec"]["containers"][0]["resources"]["requests"] = requests
        return [within(OWN, waiter)]
