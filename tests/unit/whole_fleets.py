"""Random small clusters whose pods have volumes, ports, other resources, affinity and spread."""

import random

import jsonpatch
import msgspec

from gpudeck.admission.mutation import prepare_pod
from gpudeck.kube.objects import Condition, Metadata, Object, Owner
from gpudeck.model.clusters import parse_cluster
from gpudeck.model.settings import Settings
from gpudeck.operations.plan.planner import Planner
from gpudeck.snapshots.described import of_cluster_file
from tests.builders import cards, node, pod, slim, within
from tests.kube_model import filters
from tests.kube_model import objects as modelled
from tests.unit.fleets import OTHERS, OWN
from tests.whole_pods import (
    HOSTNAME,
    REQUIRED,
    ZONE,
    asking,
    attach_limit,
    beside,
    bound_claim,
    kept_apart,
    mounting,
    spread_over,
)

NIC = "rdma/hca"


class WholeFleet:
    """Every name and label of another namespace has the word "secret" in it."""

    def __init__(self, seed, *, crosses_namespaces=False):
        self._chance = chance = random.Random(seed)
        self._crosses_namespaces = crosses_namespaces
        self.nodes = [
            node(
                f"node-{number}",
                cards(count=chance.choice((1, 2))),
                cpu=8,
                labels={ZONE: "ab"[number % 2]},
                resources={NIC: chance.choice("12")},
            )
            for number in range(chance.randint(3, 5))
        ]
        self.storage = [attach_limit(entry["name"], chance.choice((1, 9))) for entry in self.nodes]
        self.manifests = {}
        """Each pod as it was admitted, by its UID."""
        self.pods = []
        holders = [
            self._pod(chance.choice((OWN, OWN, *OTHERS)), number, f"{chance.randint(2, 7)}Gi")
            for number in range(chance.randint(6, 12))
        ]
        waiter = self._pod(OWN, "waiter", chance.choice(("4Gi", "12Gi", 1, 1)))
        planner = Planner(self.snapshot())
        for holder in holders:
            if (planned := planner.place(holder)).node:
                holder.spec.node_name = planned.node
                holder.status.conditions = (Condition("Ready", "True"),)
                holder.metadata.annotations["gpudeck.io/grant"] = planned.grant.encode()
                self.pods.append(holder)
        self.waiter = waiter

    def snapshot(self, *more_pods):
        snapshot = of_cluster_file(parse_cluster({"nodes": self.nodes, "objects": self.storage}))
        snapshot.pods = [*self.pods, *more_pods]
        snapshot.namespaces = [Object(Metadata(name, uid=f"uid-{name}")) for name in (OWN, *OTHERS)]
        return snapshot

    def attempt(self, uid, nodes_by_uid):
        """What the model of kube-scheduler makes of a pod, with the other pods on these nodes."""
        cluster = filters.Cluster(*self.storage)
        nodes = (modelled.Node(msgspec.to_builtins(listed)) for listed in self.snapshot().nodes)
        cluster.nodes = {listed.name: listed for listed in nodes}
        placed = [
            modelled.Pod(self.manifests[other]).on(name)
            for other, name in nodes_by_uid.items()
            if other != uid
        ]
        return cluster.attempt(modelled.Pod(self.manifests[uid]), placed)

    def _pod(self, namespace, suffix, limits):
        chance = self._chance
        name = f"{namespace}-{suffix}"
        app, other_app = (f"{namespace}-{letter}" for letter in chance.sample("xy", 2))
        key = chance.choice((HOSTNAME, HOSTNAME, ZONE))
        rules = [{}, kept_apart(app, key), spread_over(app, key), beside(other_app, key)]
        if self._crosses_namespaces:
            selector = {"matchExpressions": [{"key": "app", "operator": "NotIn", "values": [app]}]}
            term = {"labelSelector": selector, "topologyKey": HOSTNAME}
            term |= chance.choice([{"namespaceSelector": {}}, {"namespaces": [OWN, *OTHERS]}])
            kind = chance.choice(("podAffinity", "podAntiAffinity"))
            rules.append({"affinity": {kind: {REQUIRED: [term]}}})
        spec = {"labels": {"app": app}} | chance.choice(rules)
        if chance.random() < 0.4:
            reach = chance.choice([{}, {"zone": "a"}, {"zone": "b"}, {"node": "node-0"}])
            mode = chance.choice(("ReadWriteOnce", "ReadWriteOncePod"))
            self.storage += bound_claim(name, namespace=namespace, mode=mode, **reach)
            spec |= mounting(name)
        main = asking(
            limits,
            cpu=chance.choice((1, 1, 4)),
            host_port=chance.choice((None, None, None, 80)),
            **chance.choice([{}, {}, {NIC: 1}]),
        )
        written = within(namespace, pod(name, main, options={"policy": "spread"}, **spec))
        written = jsonpatch.apply_patch(written, prepare_pod(written, Settings()).patch)
        made = slim(written)
        made.metadata.uid = f"uid-{len(self.manifests)}"
        made.metadata.owner_references = (Owner("ReplicaSet", name, True, name),)
        self.manifests[made.metadata.uid] = written
        return made
