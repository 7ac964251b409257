"""Works out what a new pod could get. Every total in a command or a metric comes from here."""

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
    """The totals for the cards of one model, or for all cards."""

    model: str | None
    nodes: int
    cards: int
    """A card that is cut into MIG slices counts once for each slice."""
    unavailable_cards: int
    """How many cards take no new pods, or are on a node that takes none."""
    free_whole_cards: int
    free_slices: int
    memory_mib: int = field(name="memoryMiB")
    granted_mib: int = field(name="grantedMiB")
    excess_mib: int = field(name="excessMiB")
    """How much pods use beyond their grants. This memory is not free."""
    offered_mib: int = field(name="offeredMiB")
    """This field and the following ones leave out the unavailable cards."""
    kept_mib: int = field(name="keptMiB")
    """How much more would be free if no room were held or gathered for a pod."""
    free_mib: int = field(name="freeMiB")
    largest_free_share_mib: int = field(name="largestFreeShareMiB")


class FreeRoom:
    """The arrays are indexed like the ledger's table, and are valid until the ledger changes."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        ledger = state.ledger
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
            uses = ledger.uses(node, without=self.kept_keys)
            for position, card in enumerate(ledger.hosts[node].cards):
                use = uses[position]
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
        totals = (self.total(nodes, model) for model in sorted(self._table.models))
        return [total for total in totals if total.cards]

    def total(self, nodes: Iterable[str] | None = None, model: str | None = None) -> Capacity:
        table = self._table
        chosen = self._table.present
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
        """Returns the MiB that fit within the team's limit and any quota on gpudeck.io/memory."""
        table = self._table
        among = table.mask_of(nodes) & self.available.any(axis=0) & (table.free_pods > 0)

        def is_too_large(memory_mib: int) -> bool:
            request = Request((Ask("main", memory_mib=memory_mib),), (frozenset({"main"}),))
            needs = capped(self._state, PodNeeds(request, namespace=namespace))
            return self._state.engine.place(needs, among) is None

        left_mib = (
            (quantities.parse(hard) - quantities.parse(quota.status.used.get(_MEMORY_QUOTA, 0)))
            // quantities.MIB
            for quota in quotas
            if quota.metadata.namespace == namespace and not quota.is_scoped
            if (hard := quota.spec.hard.get(_MEMORY_QUOTA)) is not None
        )
        most_mib = min([int(np.max(self.free_mib * among, initial=0)), *left_mib])
        return bisect_left(range(1, most_mib + 1), True, key=is_too_large)
