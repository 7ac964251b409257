"""Finds node shapes that do not work, and an autoscaler that has been given no shapes."""

from collections.abc import AsyncIterator, Iterator
from datetime import UTC, datetime

from gpudeck.autoscaling.shape_status import CONFIG_MAP, Cause, ShapeStatus
from gpudeck.kube.objects import ConfigMap
from gpudeck.kube.paths import CONFIG_MAPS, path_to
from gpudeck.kube.selectors import is_outage
from gpudeck.model.shapes import NodeShape
from gpudeck.model.wording import listed
from gpudeck.operations.doctor.findings import Context, Finding
from gpudeck.operations.doctor.neighbours import has_cluster_autoscaler

_KARPENTER_LABEL = "karpenter.sh/nodepool"


async def node_shapes(context: Context) -> AsyncIterator[Finding]:
    settings = context.settings
    if not settings.shapes:
        has_label = (_KARPENTER_LABEL in node.metadata.labels for node in context.gpu_nodes)
        if any(has_label) or await has_cluster_autoscaler(context):
            yield Finding(
                "the cluster has an autoscaler, which adds no node for gpudeck's pods",
                "describe its GPU node groups in nodeShapes",
                is_warning=True,
            )
        return
    path = path_to(CONFIG_MAPS, context.own_namespace, CONFIG_MAP)
    stored = (await context.client.get(path, ConfigMap)).data
    for shape in settings.shapes:
        for finding in _findings(context, shape, ShapeStatus.of(shape, stored)):
            yield finding


def _findings(context: Context, shape: NodeShape, status: ShapeStatus) -> Iterator[Finding]:
    if status.measured and (shortfall := status.measured.shortfall(shape)):
        yield Finding(
            f"the shape overstates its nodes, which have {shortfall}",
            "correct the shape, or its labels if they select more than one type of machine",
            shape.name,
        )
    for zone, pause in status.pauses(datetime.now(UTC)).items():
        patch = f'{{"data":{{"{shape.name}":null}}}}'
        reset = f"`kubectl -n {context.own_namespace} patch configmap {CONFIG_MAP} -p '{patch}'`"
        if pause.cause == Cause.NO_NODE_CAME:
            advice = f"for the autoscaler's reason, {context.see('get events')}"
        else:
            advice = "see that the agent, the driver and any device plugin start on such a node"
        yield Finding(
            f"in {zone}, the shape {pause}" if zone else f"the shape {pause}",
            f"{advice}; then have it asked for again with {reset}",
            shape.name,
            # A cloud runs out of machines now and then.
            is_warning=pause.cause == Cause.NO_NODE_CAME,
        )
    stated = {taint.key for taint in shape.machine.taints}
    for node in (node for node in context.gpu_nodes if shape.has(node.metadata.labels)):
        hard = (taint for taint in node.spec.taints if taint.effect != "PreferNoSchedule")
        if others := sorted({taint.key for taint in hard if not is_outage(taint)} - stated):
            yield Finding(
                f"the shape lacks the taint {listed(others)}, which {node.metadata.name} has",
                "if its node group has that taint, add it to the shape, or no placeholder fits",
                shape.name,
                is_warning=True,
            )
            return
