"""Events about cards that leave service or return to it, and about pods over their shares."""

from gpudeck.agent.tenants import Allowance, Tenants
from gpudeck.kube.client import Client
from gpudeck.kube.events import record_event
from gpudeck.kube.objects import Metadata
from gpudeck.model.cards import Inventory
from gpudeck.model.quantities import format_mib

_PODS_NAMED = 10


async def announce(
    client: Client, node: Metadata, before: Inventory, after: Inventory, tenants: Tenants
) -> None:
    faults = {card.uuid: card.fault for card in before.everything}
    for card in after.allocatable:
        if card.fault == faults.get(card.uuid, ""):
            continue
        name = f"Card {card.index} ({card.uuid}) of {node.name}"
        if not card.fault:
            await record_event(client, "Node", node, "CardInService", f"{name} is back in service.")
            continue
        pods = [tenant.pod.metadata for tenant in tenants.on(card.uuid)]
        named = ", ".join(f"{pod.namespace}/{pod.name}" for pod in pods[:_PODS_NAMED]) or "none"
        more = f" and {len(pods) - _PODS_NAMED} more" if len(pods) > _PODS_NAMED else ""
        message = f"{name} takes no new pods: {card.fault}."
        await record_event(
            client,
            "Node",
            node,
            "CardOutOfService",
            f"{message} Its pods: {named}{more}.",
            warning=True,
        )
        for pod in pods:
            await record_event(client, "Pod", pod, "CardOutOfService", message, warning=True)


async def announce_excess(client: Client, allowance: Allowance, used_mib: int) -> None:
    who = f"Container {allowance.container}" if allowance.container else "The pod"
    message = (
        f"{who} uses {format_mib(used_mib)} of a card on which its share is "
        f"{format_mib(allowance.share_mib)}. The excess is offered to no other pod."
    )
    await record_event(client, "Pod", allowance.pod.metadata, "OverShare", message, warning=True)
