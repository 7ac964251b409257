"""What a new pod could get. Every total that a command or a metric shows comes from here."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence

import msgspec
import numpy as np
from msgspec import field

from gpudeck.cluster.state import ClusterState
from gpudeck.dialects import native
from gpudeck.fairshare.accounts import capped
from gpudeck.kube.quotas import Quota
from gpudeck.model import quantities
from gpudeck.model.requests import Ask, Request
from gpudeck.placement.allocations import Key
from gpudeck.placement.needs import PodNeeds

_MEMORY_QUOTA = f"requests.{native.MEMORY}"


class Capacity(msgspec.Struct, rename="camel", kw_only=True):
    """Of the cards of one model, or of all."""

    model: str | None
    nodes: int
    cards: int
    """A card that is cut counts as its MIG slices."""
    unavailable_cards: int
    """Those that take no new pods, or whose node takes none."""
    free_whole_cards: int
    free_slices: int
    memory_mib: int = field(name="memoryMiB")
    granted_mib: int = field(name="grantedMiB")
    excess_mib: int = field(name="excessMiB")
    """What pods use beyond their grants. It is not free."""
    offered_mib: int = field(name="offeredMiB")
    """This and what follows leave out the unavailable cards."""
    kept_mib: int = field(name="keptMiB")
    """What would be free, if it were not held or gathered for a pod."""
    free_mib: int = field(name="freeMiB")
    largest_free_share_mib: int = field(name="largestFreeShareMiB")


class FreeRoom:
    """Its arrays are indexed like the ledger's table. It holds until the ledger changes."""

    def __init__(self, state: ClusterState) -> None:
        self._state, ledger = state, state.ledger
        self._table = table = ledger.table
        self.available = table.in_service & ~table.mask_of(state.nodes.outages)
        self.free_mib = table.free_mib * self.available
        self.idle = table.idle & self.available
        reserved = (key for key in ledger.allocations if not isinstance(key, str))
        self.kept_keys: set[Key] = {*reserved, *state.holds}
        free_unless_kept_mib = table.free_mib.copy()
        self._granted_mib = table.offered_mib - table.free_mib
        self._excess_mib = np.zeros_like(table.free_mib)
        nodes = {ledger.allocations[key].node for key in self.kept_keys} & ledger.hosts.keys()
        for node in nodes | {host.name for host in ledger.hosts.values() if host.excesses}:
            uses = zip(
                ledger.hosts[node].cards, ledger.uses(node, without=self.kept_keys), strict=True
            )
            for position, (card, use) in enumerate(uses):
                cell = position, table.columns[node]
                free_unless_kept_mib[cell] = use.free_mib(card)
                ungranted_mib = use._replace(excess_mib=0).free_mib(card)
                self._granted_mib[cell] = card.offered_mib - ungranted_mib
                self._excess_mib[cell] = use.excess_mib
        self.kept_mib = free_unless_kept_mib * self.available - self.free_mib

    def why_closed(self, node: str) -> str | None:
        closed = self._state.ledger.closed.get(node)
        return closed.message if closed else self._state.nodes.outages.get(node)

    def by_model(self, nodes: Iterable[str] | None = None) -> list[Capacity]:
        found = (self.total(nodes, model) for model in sorted(self._table.models))
        return [each for each in found if each.cards]

    def total(self, nodes: Iterable[str] | None = None, model: str | None = None) -> Capacity:
        table, chosen = self._table, self._table.present
        if nodes is not None:
            chosen &= table.mask_of(nodes)
        if model is not None:
            chosen &= table.model_id == table.models.number(model)
        return Capacity(
            model=model,
            nodes=int(chosen.any(axis=0).sum()),
            cards=int(chosen.sum()),
            unavailable_cards=int((chosen & ~self.available).sum()),
            free_whole_cards=int(self.idle[chosen & ~table.is_slice].sum()),
            free_slices=int(self.idle[chosen & table.is_slice].sum()),
            memory_mib=int(table.usable_mib[chosen].sum()),
            granted_mib=int(self._granted_mib[chosen].sum()),
            excess_mib=int(self._excess_mib[chosen].sum()),
            offered_mib=int(table.offered_mib[chosen & self.available].sum()),
            kept_mib=int(self.kept_mib[chosen].sum()),
            free_mib=int(self.free_mib[chosen].sum()),
            largest_free_share_mib=int(self.free_mib[chosen].max(initial=0)),
        )

    def largest_share_for(
        self, namespace: str, quotas: Sequence[Quota], nodes: Iterable[str]
    ) -> int:
        """In MiB, within its team's limits and its quota of gpudeck's own memory resource."""
        table = self._table
        among = table.mask_of(nodes) & self.available.any(axis=0) & (table.free_pods > 0)

        def is_too_large(memory_mib: int) -> bool:
            request = Request((Ask("main", memory_mib=memory_mib),), (frozenset({"main"}),))
            needs = capped(self._state, PodNeeds(request, namespace=namespace))
            return self._state.engine.place(needs, among) is None

        left_mib = (
            (quantities.parse(hard) - quantities.parse(each.status.used.get(_MEMORY_QUOTA, 0)))
            // quantities.MIB
            for each in quotas
            if each.metadata.namespace == namespace and not each.is_scoped
            if (hard := each.spec.hard.get(_MEMORY_QUOTA)) is not None
        )
        most_mib = min([int(np.max(self.free_mib * among, initial=0)), *left_mib])
        return bisect_left(range(1, most_mib + 1), True, key=is_too_large)
