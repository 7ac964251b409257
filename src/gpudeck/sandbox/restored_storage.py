"""Completes the storage objects of a cluster file, so that an API server accepts them."""

from collections.abc import Iterator, Sequence

from gpudeck.kube.apply import Json

_SIZE = {"storage": "1Gi"}


def storage_manifests(objects: Sequence[Json]) -> Iterator[Json]:
    """Yields the CSINodes, and each bound claim after its volume. A sandbox provisions nothing."""
    volumes = {}
    for written in objects:
        if written["kind"] == "PersistentVolume":
            volumes[written["metadata"]["name"]] = written
        elif written["kind"] == "CSINode":
            node = {"nodeID": written["metadata"]["name"]}
            drivers = [node | driver for driver in written.get("spec", {}).get("drivers") or ()]
            yield _completed(written, {"drivers": drivers})
    for claim in (written for written in objects if written["kind"] == "PersistentVolumeClaim"):
        name = claim.get("spec", {}).get("volumeName")
        if (volume := volumes.get(name)) is None:
            continue
        modes = {"accessModes": claim["spec"].get("accessModes") or ["ReadWriteOnce"]}
        spec = volume.get("spec", {})
        kept = {key: spec[key] for key in ("csi", "nodeAffinity") if key in spec}
        source = {} if "csi" in kept else {"hostPath": {"path": "/simulated"}}
        yield _completed(volume, {"capacity": _SIZE, **modes, **kept, **source})
        completed = _completed(
            claim, {"volumeName": name, "resources": {"requests": _SIZE}} | modes
        )
        completed["metadata"]["namespace"] = claim["metadata"].get("namespace") or "default"
        yield completed


def _completed(written: Json, spec: Json) -> Json:
    own = written["metadata"]
    metadata = {"name": own["name"], "labels": own.get("labels", {})}
    return {
        "apiVersion": written["apiVersion"],
        "kind": written["kind"],
        "metadata": metadata,
        "spec": spec,
    }
