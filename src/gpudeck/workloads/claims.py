"""Translates the claims of the pods that `plan` is given, as the webhook would."""

from collections import defaultdict
from collections.abc import Iterable

from gpudeck.admission.claims.requests import note_shares
from gpudeck.admission.claims.translation import ClaimObjects, translate_claims
from gpudeck.kube import claims
from gpudeck.kube.apply import Json
from gpudeck.kube.claims import Claim, ClaimObject, ClaimTemplate, DeviceClass
from gpudeck.kube.objects import Pod
from gpudeck.kube.paths import DRA_GROUP
from gpudeck.model.errors import InputError
from gpudeck.snapshots.snapshot import Snapshot
from gpudeck.workloads.kinds import converted

# v1beta2 has the same fields as v1.
_VERSIONS = (claims.API_VERSION, f"{DRA_GROUP}/v1beta2")


class PlannedClaims:
    def __init__(self, start: Snapshot) -> None:
        self._settings = start.settings
        self._classes: dict[str, DeviceClass] = {}
        self._by_namespace = defaultdict[str, ClaimObjects](
            lambda: ClaimObjects(classes=self._classes)
        )
        self._put(start.claim_objects)

    def add(self, written: Json, namespace: str) -> None:
        """Adds an object from a manifest, which replaces the cluster's object of the same name."""
        if written.get("apiVersion") not in _VERSIONS:
            raise InputError(f"plan reads a {written['kind']} of {claims.API_VERSION}")
        if written["kind"] == "ResourceClaimTemplate":
            converted(written, ClaimTemplate)
            written = note_shares(written, self._settings, is_new=True).edited
        item = converted(written, claims.KINDS[written["kind"]])
        item.metadata.namespace = item.metadata.namespace or namespace
        self._put([item])

    def translated(self, template: Json, namespace: str) -> Json:
        """Returns a pod or a pod template with its claims turned into gpudeck's resources."""
        if not converted(template, Pod).spec.resource_claims:
            return template
        return translate_claims(template, self._by_namespace[namespace], self._settings).edited

    def _put(self, items: Iterable[ClaimObject]) -> None:
        for item in items:
            name = item.metadata.name
            objects = self._by_namespace[item.metadata.namespace]
            match item:
                case ClaimTemplate():
                    objects.templates[name] = item
                case Claim():
                    objects.claims[name] = item
                case DeviceClass():
                    self._classes[name] = item
