"""A grant, in the form that the kubelet passes to the runtime. Pure."""

from typing import Any

from gpudeck.agent.kubelet.checkpoint import Checkpoint
from gpudeck.agent.kubelet.identity import STAMP_ANNOTATION, AllocationRefused, stamp
from gpudeck.agent.kubelet.messages import wire
from gpudeck.delivery.variables import CARD_UUIDS, FIXED_VARIABLES, delivered_variables
from gpudeck.dialects.runtime import MARKERS, NO_DEVICES, VISIBLE_DEVICES, marker_path, unqualified
from gpudeck.kube.objects import Pod
from gpudeck.model.settings import Settings

_CDI_KIND = "nvidia.com/gpu"


def answer_for(pod: Pod, container: str, checkpoint: Checkpoint, settings: Settings) -> Any:
    uid = pod.metadata.uid
    answer = wire.Answer(
        annotations=[wire.Entry(key=STAMP_ANNOTATION, value=stamp(uid, container))]
    )
    variables = delivered_variables(pod.metadata.annotations, container)
    if VISIBLE_DEVICES not in variables:
        if any(
            (each.pod_uid, each.container) == (uid, container) and VISIBLE_DEVICES in each.variables
            for each in checkpoint.records
        ):
            return answer  # An older plugin gave it its cards, under another resource.
        raise AllocationRefused(
            f"container {container} of {pod.metadata.name} has no grant: gpudeck did not place it"
        )
    names = variables[VISIBLE_DEVICES].split(",")
    uuids = [unqualified(name) for name in names]
    # A Binding by the first release wrote no such value.
    variables[CARD_UUIDS] = ",".join(uuids)
    if settings.device_list_strategy == "volume-mounts":
        variables[VISIBLE_DEVICES] = MARKERS
        for name in names:
            answer.mounts.add(
                container_path=marker_path(name), host_path="/dev/null", read_only=True
            )
    elif settings.device_list_strategy == "cdi-cri":
        variables[VISIBLE_DEVICES] = NO_DEVICES
        for uuid in uuids:
            answer.cdi_devices.add(name=f"{_CDI_KIND}={uuid}")
    for key, value in (variables | FIXED_VARIABLES).items():
        answer.envs.add(key=key, value=value)
    return answer
