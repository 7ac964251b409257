"""The container runtime: whether GPU pods can reach cards, and whether other pods can too."""

import asyncio
from collections.abc import AsyncIterator
from itertools import islice
from typing import Any

from gpudeck.cli.checkup.control import restricted_pod
from gpudeck.cli.checkup.nodes import with_cards
from gpudeck.cli.checkup.patient import Finding, NotChecked, Patient
from gpudeck.dialects.runtime import VISIBLE_DEVICES
from gpudeck.kube.client import decode
from gpudeck.kube.objects import Object, Pod

_NODES_PROBED = 5
_PROBE_SECONDS = 120
_EXPOSED = "a pod that asks for no GPU can see every card, since NVIDIA's runtime is the default"
_HIDE = "set hideCards=true, or make runc the default and set runtimeClassName"


async def runtime_class(patient: Patient) -> AsyncIterator[Finding]:
    name = patient.now.settings.runtime_class_name
    if name and not await patient.client.find(
        f"/apis/node.k8s.io/v1/runtimeclasses/{name}", Object
    ):
        yield Finding(
            f"there is no RuntimeClass {name}, so GPU pods cannot be created",
            "create it with the handler of NVIDIA's runtime, or correct runtimeClassName",
        )


async def hidden_cards(patient: Patient) -> AsyncIterator[Finding]:
    settings = patient.now.settings
    if settings.hide_cards:
        return
    if settings.device_list_strategy != "envvar":
        raise NotChecked("this strategy relies on the runtime ignoring NVIDIA_VISIBLE_DEVICES")
    nodes = [node.metadata.name for node in islice(with_cards(patient), _NODES_PROBED)]
    if not settings.runtime_class_name:
        # The agents got at their cards with no runtime class, and so can any pod.
        if nodes:
            yield Finding(_EXPOSED, _HIDE)
        return
    if not patient.may_run_pods:
        raise NotChecked(
            "only a pod can tell whether NVIDIA's runtime is also the default; add --probe"
        )
    agent = await patient.client.get(
        f"/apis/apps/v1/namespaces/{patient.home}/daemonsets/gpudeck-agent", dict
    )
    like = agent["spec"]["template"]["spec"]
    exposed = await asyncio.gather(*(_sees_cards(patient, node, like) for node in nodes))
    for node, is_exposed in zip(nodes, exposed, strict=True):
        if is_exposed:
            yield Finding(_EXPOSED, _HIDE, node)


async def _sees_cards(patient: Patient, node: str, like: dict[str, Any]) -> bool:
    """Runs what a CUDA image amounts to: a pod with no request that asks for every card."""
    container = {
        "image": like["containers"][0]["image"],
        "imagePullPolicy": "IfNotPresent",
        "args": ["agent", "--list-cards"],
        "env": [{"name": VISIBLE_DEVICES, "value": "all"}],
    }
    probe = restricted_pod(
        "gpudeck-probe",
        container,
        nodeName=node,
        restartPolicy="Never",
        automountServiceAccountToken=False,
        tolerations=[{"operator": "Exists"}],
        imagePullSecrets=like.get("imagePullSecrets", []),
    )
    pod = decode(await patient.client.create(f"/api/v1/namespaces/{patient.home}/pods", probe), Pod)
    try:
        for _ in range(_PROBE_SECONDS):
            await asyncio.sleep(1)
            if (pod := await patient.client.get(pod.path, Pod)).is_finished and pod.container_ids:
                return pod.status.phase == "Succeeded"
        raise NotChecked(f"the probe on {node} did not run within {_PROBE_SECONDS} s")
    finally:
        await patient.client.call("DELETE", pod.path)
