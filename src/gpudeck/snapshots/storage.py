"""The objects that say which nodes a pod's volumes allow."""

from dataclasses import dataclass, field

from gpudeck.cluster.volumes import Volumes
from gpudeck.kube.isolation import put_or_outline
from gpudeck.kube.volumes import CsiNode, PersistentVolume, PersistentVolumeClaim


@dataclass
class Storage:
    claims: list[PersistentVolumeClaim] = field(default_factory=list)
    volumes: list[PersistentVolume] = field(default_factory=list)
    csi_nodes: list[CsiNode] = field(default_factory=list)
    is_complete: bool = False
    """Whether these are all of the cluster's objects, so that a missing claim does not exist."""

    def put_into(self, volumes: Volumes) -> None:
        for claim in self.claims:
            put_or_outline(volumes.claims.put, claim)
        for volume in self.volumes:
            put_or_outline(volumes.volumes.put, volume)
        for node in self.csi_nodes:
            put_or_outline(volumes.csi_nodes.put, node)
        volumes.is_listed |= self.is_complete
