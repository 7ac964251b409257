"""Counts card-seconds, granted and used.

A leader counts up to its Lease's last renewal, and the next goes on from there. So the time with
no leader is counted, and no time is counted twice.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping

from gpudeck.cluster.state import ClusterState
from gpudeck.kube.isolation import isolated
from gpudeck.kube.leases import Term
from gpudeck.model.teams import CARD
from gpudeck.scheduler import metrics
from gpudeck.serving.loops import Pacer

_PERIOD_SECONDS = 1.0
# Reading every node's usage takes a while, so a large cluster's is read less often.
_SECONDS_PER_NODE = 0.005
# A reading says little about a longer time than this.
_READING_LASTS_SECONDS = 60.0

Rates = Mapping[tuple[str, str], float]
"""Cards, by namespace and model."""


class Billing:
    def __init__(self, state: ClusterState, term: Term) -> None:
        self._state = state
        self._term = term
        self._used: Rates = {}

    async def run(self) -> None:
        await self._read_usage()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._count())
            while True:
                await asyncio.sleep(
                    _PERIOD_SECONDS + _SECONDS_PER_NODE * len(self._state.ledger.hosts)
                )
                await self._read_usage()

    async def _count(self) -> None:
        counted_until, pacer = self._term.previous_renewal or self._term.renewal(), Pacer()
        while True:
            renewal = self._term.renewal()
            if (seconds := (renewal - counted_until).total_seconds()) > 0:
                counted_until = renewal
                for (namespace, model), cards in _granted(self._state).items():
                    await pacer.pause_if_due()
                    team = self._state.teams.of(namespace)
                    labels = namespace, team.name if team else "", model or "unknown"
                    used = self._used.get((namespace, model), 0) * min(
                        seconds, _READING_LASTS_SECONDS
                    )
                    metrics.GRANTED_CARD_SECONDS.labels(*labels).inc(cards * seconds)
                    metrics.USED_CARD_SECONDS.labels(*labels).inc(used)
            await asyncio.sleep(_PERIOD_SECONDS)

    async def _read_usage(self) -> None:
        used, pacer = dict[tuple[str, str], float](), Pacer()
        for node in list(self._state.ledger.hosts):
            await pacer.pause_if_due()
            with isolated(f"reading the usage of {node}"):
                for key, cards in _used_on(self._state, node):
                    used[key] = used.get(key, 0) + cards
        self._used = used


def _granted(state: ClusterState) -> Rates:
    """By bound pods only, where a team's use also has holds and reservations."""
    ledger = state.ledger
    nanocards = Counter(
        {
            (namespace, model): held.nanocards
            for namespace, by_model in ledger.holdings.by_namespace.items()
            for model, held in by_model.items()
        }
    )
    for key in state.promised_keys():
        for model, held in ledger.held(key, allocation := ledger.allocations[key]):
            nanocards[allocation.namespace, model] -= held.nanocards
    return {key: each / CARD for key, each in nanocards.items() if each > 0}


def _used_on(state: ClusterState, node: str) -> Iterator[tuple[tuple[str, str], float]]:
    """A container uses the larger of its parts of a card's memory and of its time."""
    usage, host = state.heartbeats.usage(node), state.ledger.hosts.get(node)
    if usage is None or host is None:
        return
    cards, allocations = {card.uuid: card for card in host.cards}, state.ledger.allocations_on(node)
    for each in usage.containers:
        if (card := cards.get(each.uuid)) and (allocation := allocations.get(each.pod)):
            of_memory = (each.used_mib or 0) / max(1, card.usable_mib)
            part = max(of_memory, (each.utilisation_percent or 0) / 100)
            yield (allocation.namespace, card.model), min(1.0, part) * card.cut.eighths / 8
