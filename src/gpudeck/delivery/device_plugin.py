"""`delivery: device-plugin`. The agent answers the kubelet from the pod's annotations."""

from collections.abc import Mapping

from gpudeck.delivery.devices import deliverable_resources
from gpudeck.delivery.variables import CARD_UUIDS, MISSED_WEBHOOK
from gpudeck.dialects import native
from gpudeck.dialects.rivals import is_offered
from gpudeck.dialects.runtime import VISIBLE_DEVICES
from gpudeck.kube.objects import Pod
from gpudeck.model import quantities
from gpudeck.model.cards import Inventory
from gpudeck.model.quantities import Quantity
from gpudeck.model.requests import Request
from gpudeck.model.settings import NODE_TAINT, Settings

HAS_KUBELET_PLUGIN = True
LISTS_RESOURCES = True
USES_NVIDIAS_RUNTIME = True
ADDED_RESOURCES: Mapping[str, str] = {native.SLOT: "1"}
TOLERATED_TAINTS: tuple[str, ...] = (NODE_TAINT,)


def claim_of(container: str) -> str:
    return ""


def variables_in_pod(names: tuple[str, ...]) -> tuple[str, ...]:
    """Pins the variables that name the cards, since a pod's variables outrank a plugin's."""
    return VISIBLE_DEVICES, CARD_UUIDS


def pod_problem(pod: Pod, request: Request, settings: Settings) -> str:
    names = deliverable_resources(settings)
    limits = {container.name: container.limits for container in pod.containers}
    for ask in request.asks:
        if not any(quantities.parse(limits[ask.container].get(name, 0)) for name in names):
            unserved = f"with no webhook, only {', '.join(names)} can be served"
            return MISSED_WEBHOOK if settings.webhook else unserved
    return ""


def node_problem(
    allocatable: Mapping[str, Quantity], inventory: Inventory, settings: Settings
) -> str:
    # The plugin is also unregistered for a moment after the kubelet restarts.
    if inventory.serves and all(is_offered(allocatable, name) for name in inventory.serves):
        return ""
    return "gpudeck's device plugin is not registered with the node's kubelet"
