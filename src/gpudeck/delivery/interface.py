"""What differs between deliveries. Each delivery is a module that is listed in `_DELIVERIES`."""

from collections.abc import Mapping
from typing import Protocol

from gpudeck.delivery import device_plugin, dra, env
from gpudeck.delivery.variables import (
    MISSED_WEBHOOK,
    check_room_for_grant,
    expects_driver_limit,
    is_wired,
)
from gpudeck.kube.objects import Pod
from gpudeck.model.cards import Inventory
from gpudeck.model.errors import InputError
from gpudeck.model.quantities import Quantity
from gpudeck.model.requests import Request
from gpudeck.model.settings import Settings


class Delivery(Protocol):
    HAS_KUBELET_PLUGIN: bool
    """Whether the agent serves the kubelet, which then takes part in starting each container."""
    LISTS_RESOURCES: bool
    """Whether nodes list GPU resources, which the kubelet then checks pods against."""
    USES_NVIDIAS_RUNTIME: bool
    """Whether GPU pods need NVIDIA's runtime, and so are given `runtimeClassName`."""
    ADDED_RESOURCES: Mapping[str, str]
    """What the webhook adds to each GPU container's resource limits."""
    TOLERATED_TAINTS: tuple[str, ...]
    """The keys of the tolerations that the webhook adds to each GPU pod."""

    def claim_of(self, container: str) -> str:
        """Returns the name of the claim that the webhook adds for a GPU container, if any."""

    def variables_in_pod(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Returns the variables that the webhook writes into a container's spec."""

    def pod_problem(self, pod: Pod, request: Request, settings: Settings) -> str:
        """Returns why a grant could not reach the pod's containers, or an empty string."""

    def node_problem(
        self, allocatable: Mapping[str, Quantity], inventory: Inventory, settings: Settings
    ) -> str:
        """Returns why a GPU pod would fail on the node, or an empty string."""


_DELIVERIES: dict[str, Delivery] = {"env": env, "device-plugin": device_plugin, "dra": dra}


def delivery_of(settings: Settings) -> Delivery:
    return _DELIVERIES[settings.delivery]


def check_deliverable(pod: Pod, request: Request, settings: Settings) -> None:
    if settings.webhook and not is_wired(request, pod.containers):
        raise InputError(MISSED_WEBHOOK)
    check_room_for_grant(pod.metadata.annotations, request)
    has_driver_limit = settings.has_driver_limit(pod.metadata.namespace)
    if not has_driver_limit and expects_driver_limit(pod.containers):
        raise InputError("the pod was prepared for driverLimit, which is off; create it again")
    if problem := delivery_of(settings).pod_problem(pod, request, settings):
        raise InputError(problem)
