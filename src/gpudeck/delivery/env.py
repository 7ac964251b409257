"""`delivery: env`. The kubelet fills each variable from the pod's annotations, with no plugin."""

from collections.abc import Mapping

from gpudeck.kube.objects import Pod
from gpudeck.model.cards import Inventory
from gpudeck.model.quantities import Quantity
from gpudeck.model.requests import Request
from gpudeck.model.settings import Settings

HAS_KUBELET_PLUGIN = False
LISTS_RESOURCES = False
USES_NVIDIAS_RUNTIME = True
ADDED_RESOURCES: Mapping[str, str] = {}
TOLERATED_TAINTS: tuple[str, ...] = ()


def claim_of(container: str) -> str:
    return ""


def variables_in_pod(names: tuple[str, ...]) -> tuple[str, ...]:
    return names


def pod_problem(pod: Pod, request: Request, settings: Settings) -> str:
    return ""


def node_problem(
    allocatable: Mapping[str, Quantity], inventory: Inventory, settings: Settings
) -> str:
    # A pod is given the driver's variables before it has a node, and they would fail it here.
    if settings.uses_driver_limits and not inventory.driver_limits:
        return "driverLimit is set, but the node lacks R615 or cgroup v2"
    return ""
