"""Observes the claims, volumes and CSINodes, and says what a pod's volumes ask of a node."""

import copy
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from gpudeck.kube.objects import Pod
from gpudeck.kube.store import Store
from gpudeck.kube.volumes import (
    BOUND_ANNOTATION,
    CsiNode,
    PersistentVolume,
    PersistentVolumeClaim,
)
from gpudeck.model.footprints import Footprint, Selector, matches

# Each label by which a volume can name its zone or region, with the label that has replaced it.
ZONE_LABELS = {
    "topology.kubernetes.io/zone": "topology.kubernetes.io/zone",
    "topology.kubernetes.io/region": "topology.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone": "topology.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region": "topology.kubernetes.io/region",
}


class Reach(NamedTuple):
    """The nodes from which a volume can be mounted."""

    node_affinity: tuple[Selector, ...] | None = None
    """A node has to match one of these selectors. None lets every node through."""
    zones: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """The volume's zone and region labels, each with its values."""

    def includes(self, labels: Mapping[str, str]) -> bool:
        is_selected = self.node_affinity is None or any(
            matches(selector, labels) for selector in self.node_affinity
        )
        # kube-scheduler takes a node with no zone label to be in a cluster of one zone.
        is_in_zone = ZONE_LABELS.keys().isdisjoint(labels) or all(
            labels.get(key, labels.get(ZONE_LABELS[key])) in values for key, values in self.zones
        )
        return is_selected and is_in_zone


class Disk(NamedTuple):
    """A CSI volume, which counts against its driver's attach limit on a node."""

    driver: str
    handle: str


class Mounts(NamedTuple):
    """What all of a pod's volumes ask of its node."""

    reaches: frozenset[Reach] = frozenset()
    disks: frozenset[Disk] = frozenset()
    exclusive_claims: frozenset[str] = frozenset()
    """The claims with the access mode ReadWriteOncePod."""
    problem: str = ""
    """Why no node can take the pod."""
    is_unknown: bool = False
    """Whether some volume has rules beyond these, as a claim that is not bound yet has."""


class KnownClaim(NamedTuple):
    volume: str
    """This is empty until the claim is bound."""
    is_exclusive: bool
    problem: str


class KnownVolume(NamedTuple):
    reach: Reach
    disk: Disk | None
    is_unknown: bool


_NO_MOUNTS = Mounts()


class Volumes:
    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
        self.claims = Store(_read_claim, "full_name", self._changed)
        self.volumes = Store(_read_volume, "metadata.name", self._changed)
        self.csi_nodes = Store(_read_attach_limits, "metadata.name", self._limits_changed)
        self.is_listed = False
        """Whether the observers have every object. Otherwise, a missing object proves nothing."""
        self.limits_version = 0
        """This goes up whenever an attach limit changes."""
        self.imagined_limits: dict[str, Mapping[str, int]] = {}
        """The attach limits of the nodes that a plan has added, by node and by driver."""
        self._on_change = on_change

    def claim(self, namespace: str, name: str) -> KnownClaim | None:
        return self.claims.items.get(f"{namespace}/{name}")

    def scratch_copy(self) -> "Volumes":
        """The copy shares the observers, and has imagined nodes of its own."""
        twin = copy.copy(self)
        twin.imagined_limits = self.imagined_limits.copy()
        return twin

    def mounts_of(self, pod: Pod) -> Mounts:
        if not pod.spec.volumes:
            return _NO_MOUNTS
        reaches = set()
        disks = set[Disk]()
        exclusive_claims = set()
        problem = ""
        is_unknown = any(source.is_in_tree_disk for source in pod.spec.volumes)
        for source in pod.spec.volumes:
            if not (name := source.claim_of(pod)):
                continue
            claim = self.claim(pod.metadata.namespace, name)
            # A controller creates the claim of an ephemeral volume a moment after the pod.
            if claim is None and self.is_listed and not source.ephemeral:
                problem = f"the pod's PersistentVolumeClaim {name} does not exist"
            elif claim and claim.problem:
                problem = f"the pod's PersistentVolumeClaim {name} {claim.problem}"
            # kube-scheduler reads neither the access modes nor the zone of an ephemeral volume.
            if claim and claim.is_exclusive and not source.ephemeral:
                exclusive_claims.add(name)
            volume = self.volumes.items.get(claim.volume) if claim else None
            is_unknown |= volume is None or volume.is_unknown
            if volume:
                reaches.add(volume.reach._replace(zones=()) if source.ephemeral else volume.reach)
                disks.update(filter(None, [volume.disk]))
        return Mounts(
            frozenset(reaches - {Reach()}),
            frozenset(disks),
            frozenset(exclusive_claims),
            problem,
            is_unknown or bool(disks and not self.is_listed),
        )

    def disks_of(self, footprints: Iterable[Footprint]) -> set[Disk]:
        claims = (self.claim(pod.namespace, name) for pod in footprints for name in pod.claims)
        volumes = filter(None, (self.volumes.items.get(claim.volume) for claim in claims if claim))
        return {volume.disk for volume in volumes if volume.disk}

    def attach_limit(self, node: str, driver: str) -> int | None:
        return (self.csi_nodes.items.get(node) or self.imagined_limits.get(node, {})).get(driver)

    def _changed(self, key: str, old: object, new: object) -> None:
        if old != new:
            self._on_change()

    def _limits_changed(self, node: str, old: object, new: object) -> None:
        self.limits_version += old != new
        self._changed(node, old, new)


def _read_claim(claim: PersistentVolumeClaim) -> KnownClaim:
    problem = ""
    if claim.status.phase == "Lost":
        problem = "has lost its volume"
    elif claim.metadata.deletion_timestamp:
        problem = "is being deleted"
    is_bound = BOUND_ANNOTATION in claim.metadata.annotations
    is_exclusive = "ReadWriteOncePod" in claim.spec.access_modes
    return KnownClaim(sys.intern(claim.spec.volume_name) if is_bound else "", is_exclusive, problem)


def _read_volume(volume: PersistentVolume) -> KnownVolume:
    spec = volume.spec
    labels = volume.metadata.labels
    node_affinity = None
    if required := spec.node_affinity and spec.node_affinity.required:
        # kube-scheduler matches a volume against a node's labels alone, and skips `matchFields`.
        node_affinity = tuple(
            term.match_expressions
            for term in required.node_selector_terms
            if term.match_expressions or term.match_fields
        )
    # A regional disk joins the names of its zones with two underscores.
    zones = [(key, tuple(labels[key].split("__"))) for key in ZONE_LABELS if key in labels]
    return KnownVolume(
        _shared(Reach(node_affinity, tuple(zone for zone in zones if all(zone[1])))),
        Disk(sys.intern(spec.csi.driver), spec.csi.volume_handle) if spec.csi else None,
        is_unknown=spec.is_in_tree_disk or bool(volume.metadata.read_error),
    )


def _read_attach_limits(node: CsiNode) -> dict[str, int] | None:
    limits = {
        sys.intern(driver.name): driver.allocatable.count
        for driver in node.spec.drivers or ()
        if driver.allocatable and driver.allocatable.count is not None
    }
    return limits or None


@lru_cache(maxsize=1024)
def _shared(reach: Reach) -> Reach:
    """The cache lets the volumes of one zone share one object, which saves memory."""
    return reach
