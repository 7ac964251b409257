"""The identity that all replicas of one workload share."""

from typing import Self

import msgspec


class WorkloadId(msgspec.Struct, frozen=True, gc=False, cache_hash=True):
    """Identifies a workload by the controller of its pods.

    The pods of a Deployment have the kind ReplicaSet and the name of the Deployment. They are one
    workload across all of its ReplicaSets, so that a rollout stays spread.
    """

    namespace: str
    kind: str
    name: str

    @classmethod
    def decode(cls, text: str) -> Self | None:
        """Reads the form that an `Expectation` stores. Empty text stands for no workload."""
        namespace, _, rest = text.partition("/")
        kind, _, name = rest.partition("/")
        return cls(namespace, kind, name) if text else None

    def encode(self) -> str:
        return f"{self.namespace}/{self.kind}/{self.name}"
