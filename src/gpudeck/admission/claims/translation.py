"""Claims as a dialect: a pod's claims of gpudeck's classes become gpudeck's own resources."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpudeck.admission.changes import Changes, Json
from gpudeck.admission.claims.grants import replace_claims
from gpudeck.admission.claims.requests import CardRequest, read_template
from gpudeck.admission.ownership import disown_changed_fields
from gpudeck.admission.shape import checked_pod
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

# Each is a call to the API server, which waits for the webhook's answer.
_MOST_CLAIMS = 64


@dataclass
class ClaimObjects:
    """By name. The first two are of the pod's namespace."""

    templates: dict[str, ClaimTemplate] = field(default_factory=dict)
    claims: dict[str, Claim] = field(default_factory=dict)
    classes: dict[str, DeviceClass] = field(default_factory=dict)


async def fetch_objects(client: Client, pod: Pod, settings: Settings) -> ClaimObjects:
    found, namespace, entries = ClaimObjects(), pod.metadata.namespace, pod.spec.resource_claims
    if len(entries) > _MOST_CLAIMS:
        raise InputError(f"the pod has {len(entries):,} claims, and gpudeck reads {_MOST_CLAIMS}")
    for name in {each.resource_claim_template_name for each in entries} - {""}:
        if template := await client.find(path_to(CLAIM_TEMPLATES, namespace, name), ClaimTemplate):
            found.templates[name] = template
    for name in {each.resource_claim_name for each in entries} - {""}:
        if claim := await client.find(path_to(CLAIMS, namespace, name), Claim):
            found.claims[name] = claim
    named = {name for each in found.templates.values() for name in each.devices.classes}
    for name in named.intersection(settings.device_classes):
        if device_class := await client.find(path_to(DEVICE_CLASSES, name=name), DeviceClass):
            found.classes[name] = device_class
    return found


def translate_claims(written: Json, objects: ClaimObjects, settings: Settings) -> Changes:
    """Raises InputError for a claim that it cannot honour. Other drivers' claims stay."""
    pod, changes = checked_pod(written), Changes()
    claims = {
        each.name: requests
        for each in pod.spec.resource_claims
        if each.resource_claim_template_name != dra.TEMPLATE
        and (requests := _requests_of(each, objects, settings))
    }
    if not claims:
        return changes
    asked = _by_container(pod, claims)
    limits = {
        each.name: _limits(each, asked[each.name], pod, settings)
        for each in pod.containers
        if each.name in asked
    }
    selection, *others = {each.selection for requests in asked.values() for each in requests}
    if others:
        raise InputError(
            "its claims select different cards, and gpudeck has one choice of cards for a whole "
            "pod; give them the same selectors"
        )
    if max(map(len, (selection.models, *selection.models))) > MOST_TESTS:
        raise InputError(f"its claims compare the model more than {MOST_TESTS} times")
    replace_claims(written, claims, {}, changes)
    _add_limits(written, limits, changes)
    changes.annotate(written, CLAIMED_ANNOTATION, Claimed(1, tuple(claims), selection).encode())
    disown_changed_fields(written, changes)
    return changes


def _add_limits(written: Json, limits: Mapping[str, Json], changes: Changes) -> None:
    """`limits` are by container."""
    for group in ("initContainers", "containers"):
        for position, container in enumerate(written["spec"].get(group, [])):
            resources, path = container.get("resources", {}), f"/spec/{group}/{position}/resources"
            for side in ("limits", "requests") if container["name"] in limits else ():
                changes.set(f"{path}/{side}", resources.get(side, {}) | limits[container["name"]])


def _requests_of(
    entry: PodClaim, objects: ClaimObjects, settings: Settings
) -> dict[str, CardRequest]:
    name = entry.resource_claim_template_name or entry.resource_claim_name
    kind = "ResourceClaim" if entry.resource_claim_name else "ResourceClaimTemplate"
    found = (objects.claims if entry.resource_claim_name else objects.templates).get(name)
    try:
        if found is None:
            # Let in now, the pod could never become gpudeck's. Its controller tries again.
            raise InputError(
                "it does not exist, so gpudeck cannot tell if it is for cards; create it first"
            )
        if isinstance(found, ClaimTemplate):
            return read_template(found, objects.classes, settings)
        if not found.devices.classes.isdisjoint(settings.device_classes):
            raise InputError(
                "other pods could name it too; use a template, for a share of each pod's own"
            )
    except InputError as error:
        raise InputError(f"the {kind} {quoted(name)}: {error}") from None
    return {}


def _by_container(
    pod: Pod, claims: Mapping[str, Mapping[str, CardRequest]]
) -> dict[str, list[CardRequest]]:
    asked, users = defaultdict(list), Counter[tuple[str, str]]()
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
            users[claim, request] += 1
    for claim, request in ((name, each) for name, requests in claims.items() for each in requests):
        if not users[claim, request]:
            raise InputError(
                f"no container names the claim {claim}; add it to one's resources.claims"
            )
        if users[claim, request] > 1:
            raise InputError(
                f"several containers name the claim {claim}; give each a share of its own, and the "
                'pod gpudeck.io/same-card: "true"'
            )
    return asked


def _limits(
    container: Container, requests: list[CardRequest], pod: Pod, settings: Settings
) -> Json:
    share_mib = max(each.memory_mib for each in requests)
    for is_wrong, what in (
        (names_any_card([container], settings), "it has both a claim and a GPU resource; keep one"),
        (share_mib and len(requests) > 1, "it has a share beside another request; keep one"),
        (share_mib and SPLIT in pod.metadata.annotations, f"{SPLIT} cannot divide a claim's share"),
    ):
        if is_wrong:
            raise InputError(f"container {container.name}: {what}")
    if share_mib:
        return {native.MEMORY: f"{share_mib}Mi"}
    return {native.GPU: str(sum(each.cards for each in requests))}
