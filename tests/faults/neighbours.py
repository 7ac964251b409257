"""Judges each Binding by the rules that depend on the node's other pods.

kube-scheduler can apply those rules only if gpudeck's proxy has shown it every bound pod. The
checker imports nothing of gpudeck, and sees only the API server's history of the pods.
"""

import copy
from collections import defaultdict

from tests.kube_model.objects import Pod

_HOSTNAME = "kubernetes.io/hostname"
RULES = ("host ports", "attach limits", "anti-affinity", "others' anti-affinity")


class NeighbourChecker:
    def __init__(self, model, violations):
        self.contenders = {rule: set() for rule in RULES}
        """By rule, the UIDs of the waiting pods that only that rule has kept off some node."""
        self._violations = violations
        self._model = copy.deepcopy(model)
        self._bound = defaultdict(dict)
        """By node and then by UID, the pods that have not ended."""

    def see(self, change, manifest):
        metadata = manifest["metadata"]
        uid, node = metadata["uid"], manifest["spec"].get("nodeName")
        phase = manifest.get("status", {}).get("phase")
        if change == "DELETED" or phase in ("Succeeded", "Failed"):
            self._bound[node].pop(uid, None)
        elif node and uid not in self._bound[node]:
            pod = Pod(manifest)
            for rule in self._broken_rules(pod, node):
                if rule in RULES:
                    names = sorted(other.name for other in self._bound[node].values())
                    self._violations.append(
                        f"{pod.name} at version {metadata['resourceVersion']}: "
                        f"its Binding to {node} beside {names} breaks the rule of {rule}"
                    )
            self._bound[node][uid] = pod
        elif change == "ADDED":
            self._count_contention(uid, Pod(manifest))

    def _broken_rules(self, pod, node):
        if node not in self._model.nodes:
            # The autoscaler has added the node, which has no CSINode and so no attach limit.
            metadata = {"name": node, "labels": {_HOSTNAME: node}}
            self._model.put({"kind": "Node", "metadata": metadata, "status": {"allocatable": {}}})
        attempt = self._model.attempt(pod, self._bound[node].values())
        return [rule for rule, _ in attempt.refusals(node)]

    def _count_contention(self, uid, pod):
        for node in self._model.nodes.values():
            broken = self._broken_rules(pod, node.name) if pod.selects(node) else []
            if len(broken) == 1 and broken[0] in RULES:
                self.contenders[broken[0]].add(uid)
