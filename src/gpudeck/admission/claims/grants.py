"""The claims that bring a grant to the kubelet under `delivery: dra`."""

from collections.abc import Collection, Mapping

from gpudeck.admission.changes import Changes, Json
from gpudeck.delivery.dra import TEMPLATE


def set_grant_claims(
    written: Json, wanted: Mapping[str, str], changes: Changes, *, dropped: Collection[str] = ()
) -> None:
    """Leaves the pod with just these, by container. `dropped` are other claims that have to go.

    Any that it came with were copied, and might let a container name another's cards.
    """
    present = written.get("spec", {}).get("resourceClaims", [])
    copied = (each["name"] for each in present if each.get("resourceClaimTemplateName") == TEMPLATE)
    if gone := {*copied, *wanted.values(), *dropped}:
        replace_claims(written, gone, wanted, changes)


def replace_claims(
    written: Json, gone: Collection[str], wanted: Mapping[str, str], changes: Changes
) -> None:
    """Takes claims out of the pod and its containers, and adds the grant claims that are wanted."""
    spec = written.get("spec", {})
    present = spec.get("resourceClaims", [])
    entries = [each for each in present if each["name"] not in gone]
    entries += [{"name": name, "resourceClaimTemplateName": TEMPLATE} for name in wanted.values()]
    if entries != present:
        changes.set("/spec/resourceClaims", entries)
    for group in ("initContainers", "containers"):
        for position, container in enumerate(spec.get(group, [])):
            present = container.get("resources", {}).get("claims", [])
            uses = [each for each in present if each["name"] not in gone]
            if own := wanted.get(container["name"]):
                uses.append({"name": own})
            if uses != present:
                changes.set(f"/spec/{group}/{position}/resources/claims", uses)
