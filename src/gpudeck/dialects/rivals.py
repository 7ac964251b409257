"""Other systems that hand out the same cards."""

from collections.abc import Mapping

from gpudeck.dialects.reading import DIALECTS, accepted_dialects
from gpudeck.model import quantities
from gpudeck.model.quantities import Quantity
from gpudeck.model.settings import Settings

# MIG resources are not among them: gpudeck leaves a card in MIG mode alone.
FOREIGN_RESOURCES = ("nvidia.com/gpu", "nvidia.com/gpu.shared", "volcano.sh/vgpu-number")
GPU_RESOURCES = (
    *(name for each in DIALECTS.values() for name in each.RESOURCES),
    *FOREIGN_RESOURCES,
)

# GPU Feature Discovery, Node Feature Discovery, GKE and ACK put one of these on a node with cards.
GPU_NODE_LABELS = (
    "nvidia.com/gpu.present",
    "feature.node.kubernetes.io/pci-10de.present",
    "cloud.google.com/gke-accelerator",
    "aliyun.accelerator/nvidia_name",
)


def rival_resources(allocatable: Mapping[str, Quantity]) -> list[str]:
    """gpudeck lists no capacity, so whatever a node offers is another plugin's."""
    return [
        name
        for name in GPU_RESOURCES
        if name in allocatable and quantities.parse(allocatable[name]) > 0
    ]


def stale_resources(allocatable: Mapping[str, Quantity], settings: Settings) -> list[str]:
    """A kubelet ignores a resource that its node lacks, but fails the pod if the node lists 0."""
    accepted = (name for dialect in accepted_dialects(settings) for name in dialect.RESOURCES)
    return [
        name
        for name in accepted
        if name in allocatable and quantities.parse(allocatable[name]) == 0
    ]
