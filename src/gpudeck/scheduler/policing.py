"""Under `lostCardPolicy: evict`, makes way for the replacements of pods whose card is gone."""

import asyncio
import logging

from gpudeck.kube.client import Client
from gpudeck.kube.errors import KubeError
from gpudeck.kube.events import record_event
from gpudeck.kube.objects import PODS, Pod
from gpudeck.kube.watching import list_all
from gpudeck.model.cards import VANISHED
from gpudeck.placement.ledger import Ledger

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 5.0


async def evict_from_lost_cards(ledger: Ledger, client: Client) -> None:
    while True:
        await asyncio.sleep(_PERIOD_SECONDS)
        for node, uids in _stranded(ledger).items():
            try:
                pods = await list_all(client, PODS, Pod, {"fieldSelector": f"spec.nodeName={node}"})
            except KubeError as error:
                log.warning("listing the pods of %s: %s", node, error)
                continue
            for pod in pods:
                # Nothing would recreate a bare pod, so its owner decides what becomes of it.
                if (
                    pod.metadata.uid in uids
                    and pod.controller
                    and not pod.metadata.deletion_timestamp
                ):
                    await _evict(client, pod)


def _stranded(ledger: Ledger) -> dict[str, set[str]]:
    stranded: dict[str, set[str]] = {}
    for host in ledger.hosts.values():
        if lost := {card.uuid for card in host.cards if card.fault == VANISHED}:
            for uid, claim in ledger.claims_on(host.name).items():
                if any(charge.card in lost for charge in claim.charges):
                    stranded.setdefault(host.name, set()).add(uid)
    return stranded


async def _evict(client: Client, pod: Pod) -> None:
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.metadata.name},
        "deleteOptions": {"preconditions": {"uid": pod.metadata.uid}},
    }
    try:
        await client.create(f"{pod.path}/eviction", eviction)
    except KubeError as error:
        log.warning("cannot evict %s: %s", pod.path, error)
    else:
        await record_event(
            client, "Pod", pod.metadata, "Evicted", "Its card has vanished.", warning=True
        )
