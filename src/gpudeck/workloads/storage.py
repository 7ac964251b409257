"""Adds the claims and the volumes of manifests to the cluster's own."""

from gpudeck.cluster.volumes import Volumes
from gpudeck.kube.volumes import BOUND_ANNOTATION
from gpudeck.snapshots.storage import Storage


def apply_storage(written: Storage, volumes: Volumes) -> None:
    """A claim that the cluster has already stays as it is, because applying it changes no binding.

    A new claim is bound if it names its volume, or if a volume names the claim. Which volume any
    other claim gets is not known.
    """
    reserved_for = {
        f"{reference.namespace}/{reference.name}": volume.metadata.name
        for volume in written.volumes
        if (reference := volume.spec.claim_ref)
    }
    Storage([], written.volumes, written.csi_nodes).put_into(volumes)
    for claim in written.claims:
        if volumes.claim(claim.metadata.namespace, claim.metadata.name):
            continue
        claim.spec.volume_name = claim.spec.volume_name or reserved_for.get(claim.full_name, "")
        if claim.spec.volume_name:
            claim.metadata.annotations = {BOUND_ANNOTATION: "yes"}
        volumes.claims.put(claim)
