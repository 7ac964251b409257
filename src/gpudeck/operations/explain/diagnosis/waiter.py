"""A waiting pod that is placed by itself, and the cards that concern it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gpudeck.cluster.convert import quota_use_of
from gpudeck.decisions.placing import best_placement
from gpudeck.fairshare.accounts import capped
from gpudeck.kube.objects import Pod
from gpudeck.model.requests import Request
from gpudeck.placement.engine import Placement
from gpudeck.placement.fit import allowed_cards, large_enough, parts_of
from gpudeck.placement.needs import PodNeeds
from gpudeck.snapshots.snapshot import Snapshot

_CARDS_SHOWN = 5


class Waiter:
    def __init__(self, now: Snapshot, pod: Pod, needs: PodNeeds) -> None:
        self.now, self.state, self.pod = now, now.state, pod
        self.needs = capped(now.state, needs)
        self.filters = now.state.node_filters
        table = now.state.ledger.table
        domain = now.state.domain_of(pod)
        self.in_domain = table.mask_of(table.columns if domain is None else domain)
        self.feasible = self.filters.feasible(pod, needs).nodes & self.in_domain
        """The nodes that suit it in all but their cards."""
        self.part = max(parts_of(needs.request), key=lambda each: (each.whole, each.memory_mib))
        """The one that is hardest to place."""
        allowed = self.part.among(table, allowed_cards(table, needs.request.choice))
        wanted_mib = self.part.wanted_mib(table.usable_mib)
        self.suited = large_enough(table, self.part, allowed).sum(axis=0) >= self.part.cards
        """The nodes whose cards are of the right models, sizes and number, whoever holds them."""
        self.open_cards = allowed & table.in_service & self.feasible
        self.large_cards = self.open_cards & (wanted_mib <= table.nominal_mib)

    def place(self, request: Request | None = None) -> Placement | None:
        """Where it would go now, or would if it asked for this instead."""
        request = request or self.needs.request
        use = quota_use_of(self.pod, request, self.state.settings)
        needs = capped(self.state, replace(self.needs, request=request, quota_use=use))
        nodes = self.filters.feasible(self.pod, needs).nodes & self.in_domain
        return best_placement(self.state, needs, self.pod.spec.tolerations, nodes)

    def barred_nodes_with_room(self) -> list[str]:
        """Those whose cards would take it now, and that keep it out for another reason."""
        return sorted(self.state.engine.fitting_nodes(self.needs, self.in_domain & ~self.feasible))

    def nearest(self) -> Iterator[tuple[str, str]]:
        ledger, table = self.state.ledger, self.state.ledger.table
        positions, columns = np.nonzero(self.large_cards)
        short_mib = (table.offered_mib * self.part.whole - table.free_mib)[positions, columns]
        for each in np.lexsort((positions, table.name_ranks[columns], short_mib))[:_CARDS_SHOWN]:
            host = ledger.hosts[table.names[columns[each]]]
            yield host.name, host.cards[positions[each]].uuid
