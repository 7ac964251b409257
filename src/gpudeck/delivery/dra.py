"""`delivery: dra`. A claim makes the kubelet ask the agent for each container's CDI devices.

The claim chooses nothing: its device exists nowhere, and the grant still names the cards. The
variables come from the pod's annotations, as under `env`.
"""

import hashlib
from collections.abc import Mapping

from gpudeck.delivery.variables import MISSED_WEBHOOK
from gpudeck.kube.objects import Pod
from gpudeck.model.cards import Inventory
from gpudeck.model.quantities import Quantity
from gpudeck.model.requests import Request
from gpudeck.model.settings import Settings

DRIVER = "gpudeck.io"
DEVICE_CLASS = "grant.gpudeck.io"
TEMPLATE = "gpudeck-grant"
REQUEST = "cards"
_PREFIX = "gpudeck-"
_MAX_NAME_CHARACTERS = 63


def claim_of(container: str) -> str:
    if len(name := _PREFIX + container) <= _MAX_NAME_CHARACTERS:
        return name
    return _PREFIX + hashlib.sha256(container.encode()).hexdigest()[:32]


def claims_in(pod: Pod) -> dict[str, str]:
    """Returns, by container, the name of the claim that brings the container's cards."""
    grant_claims = {
        claim.name
        for claim in pod.spec.resource_claims
        if claim.resource_claim_template_name == TEMPLATE
    }
    return {
        container.name: use.name
        for container in (pod.containers if grant_claims else ())
        for use in container.resources.claims
        if use.name in grant_claims
    }


def pod_problem(pod: Pod, request: Request, settings: Settings) -> str:
    wanted = {ask.container: claim_of(ask.container) for ask in request.asks}
    uses = [use for container in pod.containers for use in container.resources.claims]
    is_unshared = sum(use.name in wanted.values() for use in uses) == len(wanted)
    return "" if claims_in(pod) == wanted and is_unshared else MISSED_WEBHOOK


def node_problem(
    allocatable: Mapping[str, Quantity], inventory: Inventory, settings: Settings
) -> str:
    if inventory.prepares_claims:
        return ""
    return "gpudeck's DRA plugin is not registered with the node's kubelet"
