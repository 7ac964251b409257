"""What a check is given, and what it gives back."""

from dataclasses import dataclass

import msgspec

from gpudeck.kube.client import Client
from gpudeck.snapshots.snapshot import Snapshot


@dataclass(frozen=True)
class Context:
    client: Client
    now: Snapshot
    own_namespace: str
    """Where gpudeck is installed."""
    namespace: str
    """Where trial pods are submitted."""
    may_run_pods: bool = False

    def see(self, command: str) -> str:
        """Advice to look at gpudeck's own objects."""
        return f"see `kubectl -n {self.own_namespace} {command}`"


class Finding(msgspec.Struct, frozen=True):
    problem: str
    fix: str = msgspec.field(name="mend")
    subject: str = ""
    """The node, pod or namespace that has the problem."""
    is_warning: bool = msgspec.field(name="warning", default=False)
    """It may be no fault of the installation, so it does not fail the check."""


class NotChecked(Exception):
    """The message says why, and what it would take."""
