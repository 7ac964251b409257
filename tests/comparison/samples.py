"""Draws small clusters and probe pods, in which every rule of kube-scheduler has a say."""

import random
from typing import NamedTuple

from tests.kube_model.filters import Cluster
from tests.kube_model.objects import Pod
from tests.kube_model.resources import requests_of
from tests.whole_pods import DRIVER, HOSTNAME, PREFERRED, REQUIRED, ZONE, bound_claim, unbound_claim

PROBES_PER_SAMPLE = 200
CHOOSY_PER_SAMPLE = 50
NAMESPACES = [
    {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
    for name, labels in {"red": {"tier": "gold"}, "green": {"tier": "gold"}, "blue": {}}.items()
]
_NODES = 8
_BOUND_PODS = 22
_CLAIMS_PER_NAMESPACE = 5
_REGION = "topology.kubernetes.io/region"
_OLD_ZONE = "failure-domain.beta.kubernetes.io/zone"
_DRIVERS = [DRIVER, DRIVER, "files.example.com"]
_NODE_LABELS = {
    ZONE: ["z1", "z2", "z3"],
    _REGION: ["north", "north", "south"],
    "rack": ["r1", "r2", "r3", "r4", ""],
    "generation": ["3", "7", "11", "new"],
}
_POD_LABELS = {"app": ["web", "db", "train", "cache"], "revision": ["1", "2"], "role": ["a", ""]}
_ALLOCATABLE = {
    "cpu": ["8", "7910m", "15.5", "32"],
    "memory": ["16Gi", "16393292Ki", "20G", "33333333333"],
    "ephemeral-storage": ["100Gi", "47233297124", "1e11"],
    "hugepages-2Mi": ["0", "64Mi", "1Gi"],
    "rdma/hca": ["0", "1", "3", "1k"],
}
_REQUESTS = {
    "cpu": ["0", "100m", "0.25", "1", "1.5", "2001m", "100u"],
    "memory": ["0", "64Mi", "1Gi", "1.3Gi", "1500M", "129e6", "123456789", "1500m"],
    "ephemeral-storage": ["1Gi", "20G", "10000000001"],
    "hugepages-2Mi": ["2Mi", "32Mi"],
    "rdma/hca": ["0", "1", "2"],
}
# The API server wants a limit for these resources, which has to equal the request.
_NEVER_OVERCOMMITTED = ("hugepages-2Mi", "rdma/hca")


class Sample(NamedTuple):
    """Manifests. The status and the deletionTimestamp of a bound pod take a second write."""

    surroundings: list
    """The namespaces, nodes, CSINodes, volumes and claims."""
    bound: list
    probes: list


def draw_sample(seed, release=(1, 34)):
    sample = _Drawing(seed).sample()
    # An older API server would store the status of a resize, which none of its kubelets writes.
    for pod in sample.bound if release < (1, 33) else ():
        if not is_finished(pod):
            pod.pop("status", None)
    return sample


def draw_preferences(seed, release=(1, 34)):
    """Returns a cluster like that of `draw_sample`, whose probes have soft preferences."""
    chance = _Drawing(seed)
    surroundings, bound, _ = draw_sample(seed, release)
    for node in (made for made in surroundings if made["kind"] == "Node"):
        soft = (key for key in ("draining", "costly") if chance.odds(0.25))
        node["spec"]["taints"] += [{"key": key, "effect": "PreferNoSchedule"} for key in soft]
    chance.node_names = node_names(Sample(surroundings, bound, []))
    probes = [chance.choosy_probe(f"probe-{number}") for number in range(CHOOSY_PER_SAMPLE)]
    return Sample(surroundings, bound, probes)


def node_names(sample):
    return [made["metadata"]["name"] for made in sample.surroundings if made["kind"] == "Node"]


def is_finished(pod):
    return pod.get("status", {}).get("phase") == "Succeeded"


def _manifest(kind, name, *, version="v1", **metadata):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name, **metadata}}


class _Drawing(random.Random):
    def sample(self):
        self.node_names = [f"node-{number}" for number in range(_NODES)]
        surroundings = [
            *NAMESPACES,
            *map(self.node, self.node_names),
            *(self.csi_node(name) for name in self.node_names if self.odds(0.85)),
        ]
        for namespace in (manifest["metadata"]["name"] for manifest in NAMESPACES):
            surroundings.append(unbound_claim("unbound", namespace=namespace))
            for number in range(_CLAIMS_PER_NAMESPACE):
                surroundings += self.storage(namespace, f"claim-{number}")
        bound = [self.bound_pod(f"bound-{number}") for number in range(_BOUND_PODS)]
        self.nodes = Cluster(*surroundings).nodes
        self.placed = [Pod(pod) for pod in bound if not is_finished(pod)]
        probes = [self.probe(f"probe-{number}") for number in range(PROBES_PER_SAMPLE)]
        return Sample(surroundings, bound, probes)

    def odds(self, probability):
        return self.random() < probability

    def some(self, choices, probability):
        """Returns one value for some of the keys."""
        return {key: self.choice(choices[key]) for key in choices if self.odds(probability)}

    def several(self, draw):
        return [draw() for _ in range(self.choice([1, 1, 1, 2]))]

    # Nodes and storage

    def node(self, name):
        labels = {HOSTNAME: name} | self.some(_NODE_LABELS, 0.85)
        labels |= self.some({_OLD_ZONE: _NODE_LABELS[ZONE]}, 0.15)
        allocatable = self.some(_ALLOCATABLE, 0.8)
        allocatable |= {key: self.choice(_ALLOCATABLE[key]) for key in ("cpu", "memory")}
        allocatable["pods"] = self.choice(["3", "110", "110", "110", "110"])
        taints = [
            {"key": key, "value": self.choice(["", "yes"]), "effect": self.effect()}
            for key in ("dedicated", "spot")
            if self.odds(0.12)
        ]
        return _manifest("Node", name, labels=labels) | {
            "spec": {"taints": taints, "unschedulable": self.odds(0.05)},
            "status": {"allocatable": allocatable, "capacity": allocatable},
        }

    def effect(self):
        return self.choice(["NoSchedule", "NoSchedule", "NoExecute", "PreferNoSchedule"])

    def csi_node(self, name):
        drivers = [
            {"name": driver, "nodeID": name}
            | self.some({"allocatable": [{"count": count} for count in (0, 1, 1, 2, 3)]}, 0.8)
            for driver in sorted(set(_DRIVERS))
        ]
        manifest = _manifest("CSINode", name, version="storage.k8s.io/v1")
        return manifest | {"spec": {"drivers": drivers}}

    def storage(self, namespace, name):
        mode = self.choice(["ReadWriteOnce", "ReadWriteMany", "ReadWriteMany", "ReadWriteOncePod"])
        volume, claim = bound_claim(name, namespace=namespace, mode=mode)
        volume["spec"]["csi"]["driver"] = self.choice(_DRIVERS)
        if self.odds(0.15):
            # Two volumes can stand for one disk, which is then attached once.
            volume["spec"]["csi"]["volumeHandle"] = "shared"
        elif mode != "ReadWriteOncePod" and self.odds(0.15):
            del volume["spec"]["csi"]
            volume["spec"]["nfs"] = {"server": "nfs.example.com", "path": "/"}
        if self.odds(0.35):
            terms = self.several(lambda: {"matchExpressions": self.several(self.node_requirement)})
            volume["spec"]["nodeAffinity"] = {"required": {"nodeSelectorTerms": terms}}
        zones = [*_NODE_LABELS[ZONE], "z1__z2"]
        labels = {ZONE: zones, _OLD_ZONE: zones, _REGION: _NODE_LABELS[_REGION]}
        volume["metadata"]["labels"] = self.some(labels, 0.12)
        return [volume, claim]

    # Selectors

    def requirement(self, labels):
        key = self.choice(sorted(labels))
        operator = self.choice(["In", "In", "In", "NotIn", "NotIn", "Exists", "DoesNotExist"])
        if "Exist" in operator:
            return {"key": key, "operator": operator}
        values = sorted({*self.choices(labels[key], k=2)})
        return {"key": key, "operator": operator, "values": values}

    def node_requirement(self):
        if self.odds(0.2):
            return {"key": "generation", "operator": self.choice(["Gt", "Lt"]), "values": ["7"]}
        return self.requirement(_NODE_LABELS | {HOSTNAME: self.node_names})

    def node_term(self):
        if self.odds(0.8):
            return {"matchExpressions": self.several(self.node_requirement)}
        name = {"key": "metadata.name", "values": [self.choice(self.node_names)]}
        return self.some(
            {"matchFields": [[name | {"operator": op}] for op in ("In", "NotIn")]}, 0.8
        )

    def pod_selection(self, key_fields):
        """Returns the fields that an affinity term and a spread constraint have in common."""
        selection = {"topologyKey": self.choice([HOSTNAME, HOSTNAME, ZONE, ZONE, "rack"])}
        if self.odds(0.03):
            return selection
        selector = self.some({"matchLabels": [{"app": app} for app in _POD_LABELS["app"]]}, 0.7)
        if self.odds(0.2 if selector else 0.8):
            labels = {key: _POD_LABELS[key] for key in ("app", "role")}
            selector["matchExpressions"] = [self.requirement(labels)]
        if self.odds(0.3):
            selection[self.choice(key_fields)] = ["revision"]
        return selection | {"labelSelector": selector}

    def pod_term(self):
        scopes = {
            "namespaces": [["red"], ["green", "blue"]],
            "namespaceSelector": [
                {},
                {"matchLabels": {"tier": "gold"}},
                {"matchLabels": {"kubernetes.io/metadata.name": "blue"}},
                {"matchExpressions": [{"key": "tier", "operator": "DoesNotExist"}]},
            ],
        }
        return self.pod_selection(["matchLabelKeys", "mismatchLabelKeys"]) | self.some(scopes, 0.3)

    def spread(self):
        constraints = {}
        for constraint in self.several(lambda: self.pod_selection(["matchLabelKeys"])):
            policies = dict.fromkeys(
                ["nodeAffinityPolicy", "nodeTaintsPolicy"], ("Honor", "Ignore")
            )
            constraint |= {"maxSkew": self.choice([1, 1, 1, 2])} | self.some(policies, 0.6)
            if self.odds(0.1):
                constraint["whenUnsatisfiable"] = "ScheduleAnyway"
            else:
                constraint["whenUnsatisfiable"] = "DoNotSchedule"
                constraint |= self.some({"minDomains": [2, 3, 4, 9]}, 0.3)
            if self.odds(0.4):
                # A wide selector counts enough pods for the policies to matter.
                constraint["labelSelector"] = {
                    "matchExpressions": [{"key": "app", "operator": "Exists"}]
                }
            constraints[constraint["topologyKey"]] = constraint
        return list(constraints.values())

    def toleration(self):
        key = self.choice(["dedicated", "spot", "node.kubernetes.io/unschedulable", ""])
        toleration = {"key": key, "operator": "Exists"}
        if key and self.odds(0.5):
            toleration = {"key": key} | self.some({"value": ["yes"]}, 0.5)
        return toleration | self.some({"effect": [self.effect()]}, 0.4)

    # Pods

    def container(self, name, *, port_odds):
        requests = self.some({key: _REQUESTS[key] for key in ("cpu", "memory")}, 0.7)
        requests |= self.some(_REQUESTS, 0.1)
        if "hugepages-2Mi" in requests:
            requests.setdefault("memory", "64Mi")
        container = {"name": name, "image": "app", "resources": self.resources(requests)}
        if self.odds(port_odds):
            port = self.choice([80, 80, 80, 443])
            stated = {"containerPort": port} | self.some({"hostPort": [port]}, 0.85)
            stated |= self.some({"hostIP": ["0.0.0.0", *["192.0.2.1", "192.0.2.2"] * 2]}, 0.7)
            container["ports"] = [stated | self.some({"protocol": ["UDP", "TCP"]}, 0.4)]
        return container

    def resources(self, requests):
        """A request is sometimes stated only as a limit."""
        limited = [key for key in requests if key in _NEVER_OVERCOMMITTED or self.odds(0.15)]
        return {
            "limits": {key: requests[key] for key in limited},
            "requests": {key: requests[key] for key in requests if key not in limited},
        }

    def pod(self, name, *, port_odds, volume_odds, anti_affinity_odds):
        namespace = self.choice(["red", "red", "red", "green", "blue"])
        spec = {"containers": [self.container("main", port_odds=port_odds)], "affinity": {}}
        if self.odds(0.2):
            spec["containers"].append(self.container("second", port_odds=0))
        spec["initContainers"] = [
            self.container(f"init-{number}", port_odds=port_odds)
            | self.some({"restartPolicy": ["Always"]}, 0.5)
            for number in range(self.choice([0, 0, 0, 1, 2, 3]))
        ]
        spec |= self.some({"overhead": [{"cpu": "250m"}, {"cpu": "1", "memory": "120M"}]}, 0.15)
        spec |= self.some({"hostNetwork": [True]}, 0.1)
        if self.odds(volume_odds):
            claims = self.several(lambda: f"claim-{self.randrange(_CLAIMS_PER_NAMESPACE)}")
            spec["volumes"] = [
                {"name": f"data-{number}", "persistentVolumeClaim": {"claimName": claim}}
                for number, claim in enumerate(claims)
            ]
        if self.odds(anti_affinity_odds):
            spec["affinity"]["podAntiAffinity"] = {REQUIRED: self.several(self.pod_term)}
        labels = self.some(_POD_LABELS, 0.85)
        return _manifest("Pod", name, namespace=namespace, labels=labels) | {"spec": spec}

    def add_pod_level_resources(self, pod):
        """The API server wants at least what the containers ask for, and no more than a limit."""
        key = self.choice(["cpu", "memory"])
        more = self.choice([1, 1500, 4000]) * (1 if key == "cpu" else 10**6)
        amount = requests_of(pod).get(key, 0) + more
        requests = {key: _quantity(key, amount)}
        # The API server would add up fractions of a millicore, and then refuse its own total.
        if str(pod).count("100u") > 1:
            requests.setdefault("cpu", _quantity("cpu", requests_of(pod).get("cpu", 0)))
        pod["spec"]["resources"] = {"requests": requests}

    def bound_pod(self, name):
        pod = self.pod(name, port_odds=0.25, volume_odds=0.4, anti_affinity_odds=0.1)
        pod["spec"]["nodeName"] = self.choice(self.node_names)
        if self.odds(0.1):
            self.add_pod_level_resources(pod)
        elif self.odds(0.3):
            pod["status"] = self.resize_in_flight(pod)
        elif self.odds(0.05):
            pod["status"] = {"phase": "Succeeded"}
        if self.odds(0.15) and not is_finished(pod):
            pod["metadata"]["deletionTimestamp"] = "2999-01-01T00:00:00Z"
        return pod

    def resize_in_flight(self, pod):
        def statuses(containers):
            return [
                {"name": container["name"], "image": "app", "imageID": "", "ready": False}
                | {"restartCount": 0, "resources": {"requests": self.some(amounts, 0.9)}}
                | self.some({"allocatedResources": [self.some(amounts, 0.9)]}, 0.7)
                for container in containers
            ]

        amounts = {"cpu": ["50m", "50m", "3"], "memory": ["32Mi", "32Mi", "5G"]}
        reason = self.choice(["Deferred", "Infeasible"])
        pending = {"type": "PodResizePending", "status": "True", "reason": reason}
        return {
            "containerStatuses": statuses(pod["spec"]["containers"]),
            "initContainerStatuses": statuses(pod["spec"]["initContainers"]),
            "conditions": [pending] * self.odds(0.6),
        }

    def probe(self, name):
        pod = self.pod(name, port_odds=0.2, volume_odds=0.3, anti_affinity_odds=0.2)
        spec = pod["spec"]
        spec["nodeSelector"] = self.some(_NODE_LABELS, 0.03)
        spec["tolerations"] = self.several(self.toleration) * self.odds(0.5)
        if self.odds(0.2):
            terms = {"nodeSelectorTerms": self.several(self.node_term)}
            spec["affinity"]["nodeAffinity"] = {REQUIRED: terms}
        if self.odds(0.2):
            spec["affinity"]["podAffinity"] = {REQUIRED: self.several(self.pod_term)}
        if self.odds(0.3):
            spec["topologySpreadConstraints"] = self.spread()
        if self.odds(0.04):
            claim = {"claimName": self.choice(["unbound", "unbound", "missing"])}
            spec.setdefault("volumes", []).append({"name": "odd", "persistentVolumeClaim": claim})
        if self.odds(0.3):
            self.fill_a_node(pod)
        elif self.odds(0.1):
            self.add_pod_level_resources(pod)
        return pod

    def choosy_probe(self, name):
        """The pod asks for nothing, so that most nodes are scored."""
        spec = {"containers": [{"name": "main", "image": "app"}], "affinity": {}}
        spec["nodeSelector"] = self.some(_NODE_LABELS, 0.04)
        spec["tolerations"] = self.several(self.toleration) * self.odds(0.5)
        spec["tolerations"] += [{"key": "costly", "operator": "Exists"}] * self.odds(0.4)
        for kind, field, term in (
            ("nodeAffinity", "preference", self.node_term),
            ("podAffinity", "podAffinityTerm", self.clear_pod_term),
            ("podAntiAffinity", "podAffinityTerm", self.clear_pod_term),
        ):
            if count := self.choice([0, 0, 1, 2, 3]):
                terms = [{"weight": self.randint(1, 100), field: term()} for _ in range(count)]
                spec["affinity"][kind] = {PREFERRED: terms}
        spec["topologySpreadConstraints"] = self.spread() * self.odds(0.6)
        for constraint in spec["topologySpreadConstraints"]:
            constraint.pop("minDomains", None)
            constraint["whenUnsatisfiable"] = "ScheduleAnyway"
        namespace = self.choice(["red", "red", "red", "green", "blue"])
        labels = self.some(_POD_LABELS, 0.85)
        return _manifest("Pod", name, namespace=namespace, labels=labels) | {"spec": spec}

    def clear_pod_term(self):
        """Releases disagree on a selector that a namespace with no labels would meet."""
        term = self.pod_term()
        is_clear = "matchExpressions" not in term.get("namespaceSelector", {})
        return term if is_clear else self.clear_pod_term()

    def fill_a_node(self, pod):
        """Adds a container, so that the pod asks for all that a node has free, or one unit more."""
        node = self.nodes[self.choice(self.node_names)]
        key = self.choice(["cpu", "cpu", "memory", "memory", *_ALLOCATABLE])
        taken = sum(other.requests.get(key, 0) for other in self.placed if other.node == node.name)
        unit = 2 << 20 if key == "hugepages-2Mi" else 1
        missing = node.allocatable.get(key, 0) - taken - requests_of(pod).get(key, 0)
        if (amount := missing + self.choice([0, unit])) > 0:
            resources = self.resources({"cpu": "0", key: _quantity(key, amount)})
            pod["spec"]["containers"].append(
                {"name": "fill", "image": "app", "resources": resources}
            )


def _quantity(key, amount):
    return f"{amount}m" if key == "cpu" else str(amount)
