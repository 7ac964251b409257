"""Counts resources as kube-scheduler does: CPU in millicores, and the others in whole units."""

import math
import re
from collections import Counter
from fractions import Fraction
from functools import cache

_SUFFIXES = {
    **{suffix: Fraction(1000) ** power for power, suffix in enumerate("num", -3)},
    **{suffix: 1000**power for power, suffix in enumerate(["", *"kMGTPE"])},
    **{f"{suffix}i": 1024**power for power, suffix in enumerate("KMGTPE", 1)},
}


@cache
def thousandths(quantity):
    """The API server rounds every stored quantity up to a thousandth."""
    number, suffix = re.fullmatch(r"([+\d.]+(?:[eE][-+]?\d+)?)(\D*)", str(quantity)).groups()
    return math.ceil(Fraction(number) * _SUFFIXES[suffix] * 1000)


def _read(quantities):
    return Counter({name: thousandths(quantity) for name, quantity in quantities.items()})


def _in_units(amounts):
    return {
        name: amount if name == "cpu" else -(-amount // 1000) for name, amount in amounts.items()
    }


def allocatable_of(node):
    return _in_units(_read(node.get("status", {}).get("allocatable", {})))


def is_sidecar(container):
    return container.get("restartPolicy") == "Always"


def requests_of(pod):
    """Returns what the pod takes of its node, with one of the node's pod slots."""
    spec = pod["spec"]
    lasting = Counter()
    peak = Counter()
    for container in spec.get("initContainers", []):
        if is_sidecar(container):
            lasting += _resized_requests(pod, container)
        else:
            peak |= lasting + _stated_requests(container)
    for container in spec["containers"]:
        lasting += _resized_requests(pod, container)
    peak |= lasting
    for name, amount in _read((spec.get("resources") or {}).get("requests", {})).items():
        peak[name] = amount
    return _in_units(peak + _read(spec.get("overhead", {}))) | {"pods": 1}


def _stated_requests(container):
    """The API server takes a limit for the request, where the container states none."""
    resources = container.get("resources", {})
    return _read(resources.get("limits", {}) | resources.get("requests", {}))


def _resized_requests(pod, container):
    """During a resize, a container takes the larger of what it has and what it asks for."""
    status = pod.get("status", {})
    statuses = [*status.get("containerStatuses", []), *status.get("initContainerStatuses", [])]
    own = next((found for found in statuses if found["name"] == container["name"]), {})
    if own.get("resources") is None:
        return _stated_requests(container)
    held = _read(own["resources"].get("requests", {})) | _read(own.get("allocatedResources", {}))
    is_infeasible = any(
        (condition["type"], condition.get("reason")) == ("PodResizePending", "Infeasible")
        for condition in status.get("conditions", [])
    )
    return held if is_infeasible else held | _stated_requests(container)
