"""`delivery: env`. The kubelet fills each variable from the pod's annotations, with no plugin."""

from collections.abc import Mapping

from gpudeck.model.cards import Inventory
from gpudeck.model.quantities import Quantity
from gpudeck.model.settings import Settings


def node_problem(
    allocatable: Mapping[str, Quantity], inventory: Inventory, settings: Settings
) -> str:
    # A pod is given the driver's variables before it has a node, and they would fail it here.
    if settings.uses_driver_limits and not inventory.driver_limits:
        return "driverLimit is set, but the node lacks R615 or cgroup v2"
    return ""
