"""Finds other software in the cluster that conflicts with gpudeck on its nodes."""

from collections.abc import AsyncIterator

from msgspec import field

from gpudeck.cluster.foreign_claims import SLICES_QUERY
from gpudeck.dialects import hami
from gpudeck.kube.claims import ResourceSlice
from gpudeck.kube.discovery import preferred_collection
from gpudeck.kube.objects import Object, Slim
from gpudeck.kube.paths import CONFIG_MAPS, DRA_GROUP, NVIDIA_CLUSTER_POLICIES, path_to
from gpudeck.kube.watching import list_all
from gpudeck.model import quantities
from gpudeck.operations.doctor.findings import Context, Finding
from gpudeck.snapshots.listing import if_allowed

_AUTOSCALER_STATUS = path_to(CONFIG_MAPS, "kube-system", "cluster-autoscaler-status")
# Each cloud provider of Cluster Autoscaler knows a GPU node by one of these.
_AUTOSCALER_LABELS = (
    "k8s.amazonaws.com/accelerator",
    "cloud.google.com/gke-accelerator",
    "kubernetes.azure.com/accelerator",
    "aliyun.accelerator/nvidia_name",
    "cluster-api/accelerator",
)
_GKE_DRA_LABEL = "cloud.google.com/gke-gpu-dra-driver"


class _Cdi(Slim):
    nri_plugin_enabled: bool = False


class _PolicySpec(Slim):
    cdi: _Cdi = field(default_factory=_Cdi)


class _ClusterPolicy(Object):
    spec: _PolicySpec = field(default_factory=_PolicySpec)


async def nri_mode(context: Context) -> AsyncIterator[Finding]:
    if not await context.client.find(NVIDIA_CLUSTER_POLICIES, Slim):
        return
    for policy in await list_all(context.client, NVIDIA_CLUSTER_POLICIES, _ClusterPolicy):
        if policy.spec.cdi.nri_plugin_enabled:
            yield Finding(
                "the GPU Operator is in NRI mode, which removes the runtime that gives gpudeck's "
                "pods their cards",
                "set cdi.nriPluginEnabled=false in the Operator's values",
                policy.metadata.name,
            )


async def dra_driver(context: Context) -> AsyncIterator[Finding]:
    if not (path := await preferred_collection(context.client, DRA_GROUP, "resourceslices")):
        return
    slices = await list_all(context.client, path, ResourceSlice, SLICES_QUERY)
    theirs = {published.spec.node_name for published in slices}
    for node in context.gpu_nodes:
        if node.metadata.name in theirs:
            yield Finding(
                "NVIDIA's DRA driver hands out the same cards. gpudeck counts its claims, but it "
                "knows nothing of gpudeck's pods",
                "stop its GPU plugin there, or leave the node to it with gpudeck's nodeSelector",
                node.metadata.name,
            )


async def has_cluster_autoscaler(context: Context) -> bool:
    return await if_allowed(context.client.find(_AUTOSCALER_STATUS, Object)) is not None


async def autoscaler(context: Context) -> AsyncIterator[Finding]:
    is_running = await has_cluster_autoscaler(context)
    for node in context.gpu_nodes:
        labels = node.metadata.labels
        label = next((known for known in _AUTOSCALER_LABELS if known in labels), None)
        lists_gpus = quantities.parse(node.status.allocatable.get(hami.CARDS, 0)) > 0
        if label and not lists_gpus and labels.get(_GKE_DRA_LABEL) != "true":
            yield Finding(
                f"Cluster Autoscaler {'counts' if is_running else 'would count'} the node as "
                f"unready, since it has the label {label} and lists no {hami.CARDS}; it then adds "
                "no more to the node's group, and halts when more than 3 nodes, and 45% of all, "
                "are unready",
                "drop that label from the node group; or else raise the autoscaler's "
                "--ok-total-unready-count by the most GPU nodes that there may be, and set its "
                "--max-node-startup-time to 1m",
                node.metadata.name,
                is_warning=not is_running,
            )
