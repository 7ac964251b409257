"""What a check is given, and what it gives back."""

from dataclasses import dataclass

from gpudeck.cli.snapshot import Snapshot
from gpudeck.kube.client import Client


@dataclass(frozen=True)
class Patient:
    client: Client
    now: Snapshot
    home: str
    """The namespace that gpudeck is installed in."""
    namespace: str
    """Where trial pods are submitted, as dry runs."""
    may_run_pods: bool = False


@dataclass(frozen=True)
class Finding:
    problem: str
    mend: str
    subject: str = ""
    """The node, pod or namespace that has the problem."""


class NotChecked(Exception):
    """The message says why, and what it would take."""
