"""The leader's ledger without the names of pods, namespaces or teams, for anybody to read.

A command runs the placement engine over it, so it needs no right to list the cluster, and no
question costs the leader a search. A namespace, a team or a disruption budget appears under an
alias made from its UID. Only a user who may read the object can tell which alias is its own.
"""

import hashlib
from typing import Annotated

import msgspec

from gpudeck.cluster.team_objects import TeamSpec
from gpudeck.fairshare.reports import TeamReport
from gpudeck.kube.objects import NodeSpec
from gpudeck.model.cards import Card
from gpudeck.model.kept_room import KeptRoom
from gpudeck.model.probes import Proof
from gpudeck.model.teams import Held
from gpudeck.model.usage import Excess, Usage

ROUTE = "/digest"
# No Kubernetes name starts so.
_ALIAS_PREFIX = "?"


def alias_of(uid: str) -> str:
    return _ALIAS_PREFIX + hashlib.sha256(uid.encode()).hexdigest()[:16]


def is_alias(name: str) -> bool:
    return name.startswith(_ALIAS_PREFIX)


class BoundPod(msgspec.Struct, array_like=True, gc=False):
    """An array in JSON, since there may be 100,000. New fields go last."""

    uid: str
    namespace: int
    """A position in `Digest.namespaces`."""
    workload: int
    """The same for the replicas of one workload, and 0 for a pod of none."""
    charges: list[tuple[int | None, tuple[int, int, bool]]]
    """The card's position on its node, or None for any, and the rest of a `Charge`."""
    cpu_milli: int
    memory_mib: int
    priority: int
    is_granted: bool
    is_occupant: bool
    is_pinned: bool
    disruption_budget: int
    """A position in `Digest.disruption_budgets`."""
    deletion_timestamp: str | None


class DigestNode(msgspec.Struct, rename="camel", gc=False):
    name: str
    labels: dict[str, str]
    spec: NodeSpec
    cards: tuple[Card, ...]
    cpu_milli: int
    memory_mib: int
    pod_slots: int
    closed: tuple[str, str] | None
    """A reason's code and message."""
    pods: list[BoundPod]
    excesses: tuple[Excess, ...] = ()
    proofs: tuple[Proof, ...] = ()


class DigestTeam(msgspec.Struct):
    alias: str
    spec: TeamSpec
    """It names its namespaces by their aliases, and selects none."""


class Digest(msgspec.Struct, rename="camel"):
    nodes: list[DigestNode]
    namespaces: list[str]
    teams: list[DigestTeam]
    disruption_budgets: list[tuple[str, int]]
    """Each one's alias, and how many more pods it lets go. The first stands for none."""
    kept: list[KeptRoom]
    offered: list[str]
    """The resources of other systems that any node has room for."""
    holdings: dict[str, dict[str, Held]]
    """By namespace and model."""
    with_affinity: list[str]
    """The namespaces with a pod that has to be near others, or away from them."""
    repelling: list[str]
    """The namespaces with a pod whose anti-affinity reaches into others."""


class OwnPart(msgspec.Struct, rename="camel"):
    """What only the users of one namespace get. They ask for it by the namespace's UID."""

    team: TeamReport | None
    names: dict[str, str]
    """By alias: its team's."""
    usage: dict[str, Usage]
    """By node, for those that the namespace has pods on, without the other namespaces' pods."""


class Answer(msgspec.Struct):
    v: Annotated[int, msgspec.Meta(ge=1, le=1)]
    digest: Digest
    own: OwnPart
