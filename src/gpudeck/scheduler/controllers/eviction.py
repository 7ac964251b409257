"""Evicts, where the settings say so, pods whose card is gone and pods that stay over their shares.

It is done here, so that no agent needs the right to evict.
"""

import asyncio
import logging
from collections.abc import Iterator, Set
from typing import NamedTuple

from gpudeck.cluster.state import ClusterState
from gpudeck.kube.client import Client
from gpudeck.kube.errors import KubeError
from gpudeck.kube.events import record_event
from gpudeck.kube.evictions import evict
from gpudeck.kube.isolation import isolated
from gpudeck.kube.objects import Pod
from gpudeck.kube.watching import pods_on
from gpudeck.model.faults import FaultCode
from gpudeck.placement.allocations import Key
from gpudeck.scheduler import metrics
from gpudeck.scheduler.controllers.protection import Protector

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 5.0


_MESSAGES = {
    "lost-card": "Its card has vanished.",
    "over-share": "It stayed over its share of GPU memory.",
}


class _Due(NamedTuple):
    node: str
    uids: Set[Key]
    cause: str


async def run_evictions(state: ClusterState, client: Client) -> None:
    protector = Protector(state, client)
    while True:
        await asyncio.sleep(_PERIOD_SECONDS)
        if state.settings.over_share_policy == "protect":
            await protector.protect()
        for due in [each for each in _due_evictions(state) if each.uids]:
            try:
                pods = await pods_on(client, due.node)
            except KubeError as error:
                log.warning("listing the pods of %s: %s", due.node, error)
                continue
            for pod in pods:
                # Nothing would recreate a bare pod, and with no card it harms nobody.
                is_spared = due.cause == "lost-card" and not pod.controller
                if pod.metadata.uid in due.uids and not (is_spared or pod.is_leaving):
                    with isolated(f"evicting {pod.full_name}"):
                        await _evict(client, pod, due.cause)


def _due_evictions(state: ClusterState) -> Iterator[_Due]:
    ledger, settings = state.ledger, state.settings
    for host in ledger.hosts.values() if settings.lost_card_policy == "evict" else ():
        if lost := {card.uuid for card in host.cards if card.fault_code == FaultCode.VANISHED}:
            uids = {
                uid
                for uid, allocation in ledger.allocations_on(host.name).items()
                if any(charge.card in lost for charge in allocation.charges)
            }
            yield _Due(host.name, uids, "lost-card")
    for node, over in (
        state.heartbeats.over_share() if settings.over_share_policy == "evict" else ()
    ):
        allocations = ledger.allocations_on(node)
        uids = {uid for uid in over if uid in allocations and allocations[uid].charges}
        yield _Due(node, uids, "over-share")


async def _evict(client: Client, pod: Pod, cause: str) -> None:
    try:
        await evict(client, pod)
    except KubeError as error:
        log.warning("cannot evict %s: %s", pod.path, error)
    else:
        metrics.EVICTIONS.labels(cause).inc()
        await record_event(client, "Pod", pod.metadata, "Evicted", _MESSAGES[cause], warning=True)
