"""The input and the output of a check."""

from dataclasses import dataclass

import msgspec

from gpudeck.cluster.state import ClusterState
from gpudeck.kube.client import Client
from gpudeck.kube.objects import Node
from gpudeck.kube.selectors import has_labels
from gpudeck.model.settings import Settings
from gpudeck.snapshots.snapshot import Snapshot


@dataclass(frozen=True)
class Context:
    client: Client
    snapshot: Snapshot
    own_namespace: str
    """The namespace in which gpudeck is installed."""
    namespace: str
    """The namespace in which trial pods are created."""
    may_run_pods: bool = False

    @property
    def settings(self) -> Settings:
        return self.snapshot.settings

    @property
    def state(self) -> ClusterState:
        return self.snapshot.state

    @property
    def selected_nodes(self) -> list[Node]:
        selector = self.settings.node_selector
        return [node for node in self.snapshot.nodes if has_labels(node.metadata.labels, selector)]

    @property
    def gpu_nodes(self) -> list[Node]:
        hosts = self.state.ledger.hosts
        return [node for node in self.selected_nodes if hosts[node.metadata.name].cards]

    def see(self, command: str) -> str:
        """Returns advice to run a kubectl command in gpudeck's namespace."""
        return f"see `kubectl -n {self.own_namespace} {command}`"


class Finding(msgspec.Struct, frozen=True):
    problem: str
    fix: str = msgspec.field(name="mend")
    subject: str = ""
    """The node, pod or namespace that has the problem."""
    is_warning: bool = msgspec.field(name="warning", default=False)
    """A warning may be no fault of the installation, so it does not fail the check."""


class NotChecked(Exception):
    """The message says why the check could not run, and what the check needs."""
