"""Pods and quotas."""

from collections import defaultdict
from collections.abc import AsyncIterator

from gpudeck.cluster.convert import charges_of, may_be_ours, needs_of
from gpudeck.dialects import hami, native
from gpudeck.dialects.parse import resources_at_the_node, why_left_alone
from gpudeck.dialects.rivals import gpu_resources
from gpudeck.kube.objects import Pod, Quota
from gpudeck.kube.paths import QUOTAS
from gpudeck.kube.watching import list_all
from gpudeck.model.errors import InputError
from gpudeck.model.settings import Settings
from gpudeck.operations.doctor.findings import Context, Finding
from gpudeck.operations.doctor.nodes import with_cards


async def grants(context: Context) -> AsyncIterator[Finding]:
    settings = context.now.settings
    nodes = {node.metadata.name for node in with_cards(context)}
    for pod in context.now.pods:
        name = pod.full_name
        if pod.spec.node_name in nodes and (problem := context.now.why_unknown(pod)):
            yield Finding(
                f"its card is not known ({problem}), so its memory is kept free on every card",
                "delete the pod, so that it is created again with a grant",
                name,
            )
        elif context.now.is_corrected(pod) and not charges_of(pod, settings).problem:
            yield Finding(
                "the kubelet gave it other cards than its annotations say, and is believed",
                "delete the pod before handing its node back, since the old system would not",
                name,
            )
        elif context.now.is_stranded(pod):
            yield Finding(
                f"it asks only for {hami.CARDS}, which gpudeck leaves to other plugins, and "
                "nothing places it",
                "set takeNvidiaGpu=true, and create the pod again",
                name,
                # An autoscaler may be about to add a node for it.
                is_warning=True,
            )
        elif not pod.spec.node_name and _missed_the_webhook(pod, settings):
            yield Finding(
                "it did not pass through the webhook, so it will never get a grant",
                "create it again, in a namespace that gpudeck takes",
                name,
            )


def _missed_the_webhook(pod: Pod, settings: Settings) -> bool:
    if may_be_ours(pod, settings) or why_left_alone(
        pod.metadata.annotations, pod.containers, settings
    ):
        return False
    try:
        asks = needs_of(pod, settings).request.asks
    except InputError:
        return True
    # Outside the selector, another system's words are that system's business.
    return any(ask.dialect == native.NAME or not settings.namespace_selector for ask in asks)


async def quotas(context: Context) -> AsyncIterator[Finding]:
    """A quota counts each resource name by itself, so any name that it omits is a way around it."""
    covered: defaultdict[str, set[str]] = defaultdict(set)
    for quota in await list_all(context.client, QUOTAS, Quota):
        covered[quota.metadata.namespace].update(quota.spec.hard)
    accepted = [
        name for name in resources_at_the_node(context.now.settings) if name != native.COMPUTE
    ]
    for namespace, keys in sorted(covered.items()):
        limits_gpus = any(
            key.removeprefix("requests.").removeprefix("limits.")
            in gpu_resources(context.now.settings)
            for key in keys
        )
        if limits_gpus and (
            missing := [f"requests.{name}" for name in accepted if f"requests.{name}" not in keys]
        ):
            yield Finding(
                "a quota limits some GPU resource names, and pods can use the others freely",
                f"add these to it, as 0 if they are not to be used: {', '.join(missing)}",
                namespace,
            )
