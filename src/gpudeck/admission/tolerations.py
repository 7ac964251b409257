"""The tolerations that GPU pods are given.

Kubernetes adds one for a GPU pool's taint only to pods that ask for the resource of that name.
"""

from msgspec.structs import replace

from gpudeck.delivery.interface import delivery_of
from gpudeck.dialects.parse import read_request, why_left_alone
from gpudeck.kube.objects import Pod, PodSpec, Taint, Toleration
from gpudeck.kube.selectors import tolerates
from gpudeck.model.settings import Settings


def missing_keys(spec: PodSpec, settings: Settings) -> list[str]:
    """The taints that the pod does not tolerate yet, whatever their values."""
    broad = [each for each in spec.tolerations if each.operator == "Exists"]
    keys = delivery_of(settings).TOLERATED_TAINTS
    return [
        key
        for key in dict.fromkeys([*keys, *settings.tolerated_taints])
        if not tolerates(broad, Taint(key, "NoSchedule"))
    ]


def with_tolerations(pod: Pod, settings: Settings) -> Pod:
    """A pod from a manifest, with those that the webhook would add."""
    annotations, keys = pod.metadata.annotations, missing_keys(pod.spec, settings)
    if (
        not (settings.webhook and keys)
        or why_left_alone(annotations, pod.containers, settings)
        or not read_request(annotations, pod.containers, settings).asks
    ):
        return pod
    added = tuple(Toleration(key, "Exists") for key in keys)
    return replace(pod, spec=replace(pod.spec, tolerations=pod.spec.tolerations + added))
