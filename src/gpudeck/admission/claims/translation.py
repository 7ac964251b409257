"""Translates a pod's claims for the classes in `deviceClasses` into gpudeck's own resources."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpudeck.admission.changes import Changes, Json, containers_in, replace_resources
from gpudeck.admission.claims.grants import remove_claims
from gpudeck.admission.claims.requests import CardRequest, read_template
from gpudeck.admission.decoding import checked_pod
from gpudeck.admission.ownership import disown_changed_fields
from gpudeck.delivery import dra
from gpudeck.dialects import native
from gpudeck.dialects.options import SPLIT
from gpudeck.dialects.rivals import names_any_card
from gpudeck.kube.claims import Claim, ClaimTemplate, DeviceClass
from gpudeck.kube.client import Client
from gpudeck.kube.objects import Container, Pod, PodClaim
from gpudeck.kube.paths import CLAIM_TEMPLATES, CLAIMS, DEVICE_CLASSES, path_to
from gpudeck.model.errors import InputError, quoted
from gpudeck.model.selections import CLAIMED_ANNOTATION, MOST_TESTS, Claimed
from gpudeck.model.settings import Settings

# Each claim costs a call to the API server, while the API server waits for the webhook's answer.
_MOST_CLAIMS = 64


@dataclass
class ClaimObjects:
    """The objects that a pod's claims refer to, by name."""

    templates: dict[str, ClaimTemplate] = field(default_factory=dict)
    claims: dict[str, Claim] = field(default_factory=dict)
    classes: dict[str, DeviceClass] = field(default_factory=dict)


async def fetch_objects(client: Client, pod: Pod, settings: Settings) -> ClaimObjects:
    objects = ClaimObjects()
    namespace = pod.metadata.namespace
    entries = pod.spec.resource_claims
    if len(entries) > _MOST_CLAIMS:
        raise InputError(f"the pod has {len(entries):,} claims, and gpudeck reads {_MOST_CLAIMS}")
    for name in {entry.resource_claim_template_name for entry in entries} - {""}:
        if template := await client.find(path_to(CLAIM_TEMPLATES, namespace, name), ClaimTemplate):
            objects.templates[name] = template
    for name in {entry.resource_claim_name for entry in entries} - {""}:
        if claim := await client.find(path_to(CLAIMS, namespace, name), Claim):
            objects.claims[name] = claim
    classes = {name for template in objects.templates.values() for name in template.devices.classes}
    for name in classes.intersection(settings.device_classes):
        if device_class := await client.find(path_to(DEVICE_CLASSES, name=name), DeviceClass):
            objects.classes[name] = device_class
    return objects


def translate_claims(written: Json, objects: ClaimObjects, settings: Settings) -> Changes:
    """Raises InputError for a claim that gpudeck cannot honour. Other drivers' claims stay."""
    pod = checked_pod(written)
    changes = Changes(written)
    claims = {
        entry.name: requests
        for entry in pod.spec.resource_claims
        if entry.resource_claim_template_name != dra.TEMPLATE
        and (requests := _requests_of(entry, objects, settings))
    }
    if not claims:
        return changes
    asked = _by_container(pod, claims)
    for container, edited in zip(pod.containers, containers_in(changes.spec), strict=True):
        if requests_of_container := asked.get(container.name):
            added = _native_resources(container, requests_of_container, pod, settings)
            replace_resources(edited, dropped=(), added=added)
    selections = {request.selection for requests in asked.values() for request in requests}
    if len(selections) > 1:
        raise InputError(
            "its claims select different cards, and gpudeck has one choice of cards for a whole "
            "pod; give them the same selectors"
        )
    selection = selections.pop()
    if max(map(len, (selection.models, *selection.models))) > MOST_TESTS:
        raise InputError(f"its claims compare the model more than {MOST_TESTS} times")
    remove_claims(changes.spec, claims)
    changes.annotate(CLAIMED_ANNOTATION, Claimed(1, tuple(claims), selection).encode())
    disown_changed_fields(changes)
    return changes


def _requests_of(
    entry: PodClaim, objects: ClaimObjects, settings: Settings
) -> dict[str, CardRequest]:
    name = entry.resource_claim_template_name or entry.resource_claim_name
    kind = "ResourceClaim" if entry.resource_claim_name else "ResourceClaimTemplate"
    source = (objects.claims if entry.resource_claim_name else objects.templates).get(name)
    try:
        if source is None:
            # Once admitted, the pod could never be translated. The pod's controller will try again.
            raise InputError(
                "it does not exist, so gpudeck cannot tell if it is for cards; create it first"
            )
        if isinstance(source, ClaimTemplate):
            return read_template(source, objects.classes, settings)
        if not source.devices.classes.isdisjoint(settings.device_classes):
            raise InputError(
                "other pods could name it too; use a template, for a share of each pod's own"
            )
    except InputError as error:
        raise InputError(f"the {kind} {quoted(name)}: {error}") from None
    return {}


def _by_container(
    pod: Pod, claims: Mapping[str, Mapping[str, CardRequest]]
) -> dict[str, list[CardRequest]]:
    asked = defaultdict(list)
    # Every request of every claim has to be used by exactly one container.
    user_counts = {(claim, request): 0 for claim in claims for request in claims[claim]}
    for container in pod.containers:
        uses = {
            (use.name, request): None
            for use in container.resources.claims
            if use.name in claims
            for request in ([use.request] if use.request else claims[use.name])
        }
        for claim, request in uses:
            if request not in claims[claim]:
                raise InputError(
                    f"container {container.name}: its claim has no request {quoted(request)}"
                )
            asked[container.name].append(claims[claim][request])
            user_counts[claim, request] += 1
    for (claim, _), user_count in user_counts.items():
        if user_count == 0:
            raise InputError(
                f"no container names the claim {claim}; add it to one's resources.claims"
            )
        if user_count > 1:
            raise InputError(
                f"several containers name the claim {claim}; give each a share of its own, and the "
                'pod gpudeck.io/same-card: "true"'
            )
    return asked


def _native_resources(
    container: Container, requests: list[CardRequest], pod: Pod, settings: Settings
) -> Json:
    share_mib = max(request.memory_mib for request in requests)
    for is_wrong, problem in (
        (names_any_card([container], settings), "it has both a claim and a GPU resource; keep one"),
        (share_mib and len(requests) > 1, "it has a share beside another request; keep one"),
        (share_mib and SPLIT in pod.metadata.annotations, f"{SPLIT} cannot divide a claim's share"),
    ):
        if is_wrong:
            raise InputError(f"container {container.name}: {problem}")
    if share_mib:
        return {native.MEMORY: f"{share_mib}Mi"}
    return {native.GPU: str(sum(request.cards for request in requests))}
