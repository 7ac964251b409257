"""The storage objects, cut down to what decides which nodes a pod may use."""

from msgspec import field

from gpudeck.kube.objects import InTreeDisks, NodeTerms, Object, Slim

BOUND_ANNOTATION = "pv.kubernetes.io/bind-completed"


class ClaimSpec(Slim):
    volume_name: str = ""
    access_modes: tuple[str, ...] = ()


class ClaimStatus(Slim):
    phase: str = ""


class PersistentVolumeClaim(Object):
    spec: ClaimSpec = field(default_factory=ClaimSpec)
    status: ClaimStatus = field(default_factory=ClaimStatus)


class CsiSource(Slim):
    driver: str = ""
    volume_handle: str = ""


class VolumeAffinity(Slim):
    required: NodeTerms | None = None


class ClaimRef(Slim):
    namespace: str = ""
    name: str = ""


class VolumeSpec(InTreeDisks):
    claim_ref: ClaimRef | None = None
    csi: CsiSource | None = None
    node_affinity: VolumeAffinity | None = None


class PersistentVolume(Object):
    spec: VolumeSpec = field(default_factory=VolumeSpec)


class AttachLimit(Slim):
    count: int | None = None


class NodeDriver(Slim):
    name: str = ""
    allocatable: AttachLimit | None = None


class CsiNodeSpec(Slim):
    drivers: tuple[NodeDriver, ...] | None = None


class CsiNode(Object):
    spec: CsiNodeSpec = field(default_factory=CsiNodeSpec)
