"""What the filters read of a pod and of a node."""

import copy

from tests.kube_model.resources import allocatable_of, is_sidecar, requests_of
from tests.kube_model.selectors import REQUIRED, selects_node, tolerates

ANY_ADDRESS = "0.0.0.0"


class Node:
    def __init__(self, manifest):
        spec = manifest.get("spec", {})
        self.name = manifest["metadata"]["name"]
        self.labels = manifest["metadata"].get("labels", {})
        self.is_cordoned = spec.get("unschedulable", False)
        self.taints = [
            taint for taint in spec.get("taints", []) if taint["effect"] != "PreferNoSchedule"
        ]
        self.allocatable = allocatable_of(manifest)


class Pod:
    def __init__(self, manifest):
        metadata = manifest["metadata"]
        spec = manifest["spec"]
        affinity = spec.get("affinity") or {}
        self.name = metadata["name"]
        self.namespace = metadata.get("namespace", "default")
        self.labels = metadata.get("labels", {})
        self.node = spec.get("nodeName")
        self.is_leaving = bool(metadata.get("deletionTimestamp"))
        self.requests = requests_of(manifest)
        self.tolerations = spec.get("tolerations", [])
        self.node_selector = spec.get("nodeSelector", {})
        self.node_affinity = affinity.get("nodeAffinity", {}).get(REQUIRED)
        self.affinity = affinity.get("podAffinity", {}).get(REQUIRED, [])
        self.anti_affinity = affinity.get("podAntiAffinity", {}).get(REQUIRED, [])
        self.spread = [
            constraint
            for constraint in spec.get("topologySpreadConstraints", [])
            if constraint["whenUnsatisfiable"] == "DoNotSchedule"
        ]
        volumes = spec.get("volumes", [])
        self.named_claims = [
            volume["persistentVolumeClaim"]["claimName"]
            for volume in volumes
            if "persistentVolumeClaim" in volume
        ]
        self.ephemeral_claims = [
            f"{self.name}-{volume['name']}" for volume in volumes if "ephemeral" in volume
        ]
        self.claims = self.named_claims + self.ephemeral_claims
        self.ports = _host_ports(spec, spec["containers"])
        self.sidecar_ports = _host_ports(spec, filter(is_sidecar, spec.get("initContainers", [])))

    def on(self, node):
        placed = copy.copy(self)
        placed.node = node
        return placed

    def selects(self, node):
        has_labels = self.node_selector.items() <= node.labels.items()
        return has_labels and selects_node(self.node_affinity, node.labels, node.name)

    def untolerated_taints(self, node):
        return [taint for taint in node.taints if not tolerates(self.tolerations, taint)]


def _host_ports(spec, containers):
    """Returns (protocol, port, address). On the host's network, every port is a host port."""
    return [
        (port.get("protocol", "TCP"), number, port.get("hostIP") or ANY_ADDRESS)
        for container in containers
        for port in container.get("ports", [])
        if (number := port.get("containerPort" if spec.get("hostNetwork") else "hostPort"))
    ]
