"""Why a pod fits none of some nodes.

No reason holds a figure that changes as pods come and go. kube-scheduler writes a changed reason
to the pod, takes that write for a change, and tries the pod again, without end.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from gpudeck.model.quantities import format_mib
from gpudeck.model.requests import Request
from gpudeck.placement.fit import Part, allowed_cards, fit_part, parts_of
from gpudeck.placement.ledger import Ledger
from gpudeck.placement.table import Bools, Table

NO_CARDS = "node has no cards that gpudeck knows of"
_MODELS_NAMED = 12
_REASONS_NAMED = 8
_SIZES_EXAMINED = 8


def refusals(ledger: Ledger, request: Request, nodes: Collection[str]) -> dict[str, str]:
    """The first thing in the way on each of `nodes`, none of which the request fits."""
    table = ledger.table
    obstacles = list(_obstacles(table, request))
    # The last is for a node that the table does not know, whose column is -1.
    texts = np.array([*(text for _, text in obstacles), NO_CARDS], object)
    first = np.array([where for where, _ in obstacles]).argmax(axis=0)
    by_column = np.append(texts[np.where(table.present.any(axis=0), first, -1)], NO_CARDS)
    for node, why in ledger.closed.items():
        by_column[table.columns[node]] = why
    return dict(zip(nodes, by_column[table.columns_of(nodes)].tolist(), strict=True))


def summary(reasons: Mapping[str, str]) -> str:
    return tallied(Counter(reasons.values()))


def tallied(nodes_by_reason: Counter[str]) -> str:
    """The reasons of many nodes in one line, the most common first."""
    counts = nodes_by_reason.most_common(_REASONS_NAMED)
    if len(counts) <= 1:
        return counts[0][0] if counts else "the cluster has no nodes"
    return "; ".join(
        f"{text} ({count} {'node' if count == 1 else 'nodes'})" for text, count in counts
    )


def _obstacles(table: Table, request: Request) -> Iterator[tuple[Bools, str]]:
    """Masks over the nodes, from the most lasting cause to the most passing."""
    everywhere = np.ones(len(table.names), np.bool_)
    allowed = allowed_cards(table, request.choice)
    if not allowed.any():
        yield everywhere, _nothing_allowed(table, request)
    yield allowed.sum(axis=0) == 0, "no card is of a model or number that the pod allows"
    # Each size takes several passes over the cluster, and a large one is the likely obstacle.
    by_size = {(part.cards, *part.size): part for part in parts_of(request)}
    largest = sorted(by_size, key=lambda key: key[1:], reverse=True)[:_SIZES_EXAMINED]
    parts = [part for key, part in by_size.items() if key in largest]
    large = [allowed & (part.wanted_mib(table.usable_mib) <= table.total_mib) for part in parts]
    for part, cards in zip(parts, large, strict=True):
        if allowed.any() and not cards.any():
            yield everywhere, _too_large(table, request, part, allowed)
        yield cards.sum(axis=0) == 0, f"no card is large enough for {_size(part)}"
        yield (
            cards.sum(axis=0) < part.cards,
            f"node has fewer than {part.cards} cards that suit the pod",
        )
    for part, cards in zip(parts, large, strict=True):
        working = cards & table.in_service
        yield working.sum(axis=0) < part.cards, "cards that would suit the pod are out of service"
        yield from _crowding(table, part, working)
    yield everywhere, "the pod's containers each fit, but not all together"


def _crowding(table: Table, part: Part, cards: Bools) -> Iterator[tuple[Bools, str]]:
    def short(enough: Bools) -> Bools:
        lacking: Bools = (cards & enough).sum(axis=0) < part.cards
        return lacking

    fit = fit_part(table, part, cards)
    too_few = "no card" if part.cards == 1 else f"fewer than {part.cards} cards"
    if part.whole:
        unheld = table.free_mib == table.offered_mib
        yield short(unheld), f"{too_few} {'is' if part.cards == 1 else 'are'} wholly free"
        yield short(fit.fits), "processes outside gpudeck are using the cards that no pod holds"
        return
    have = "has" if part.cards == 1 else "have"
    wanted_mib = part.wanted_mib(table.usable_mib)
    yield (
        short(wanted_mib <= table.nominal_mib),
        f"processes outside gpudeck hold too much for {_size(part)} to fit",
    )
    yield short(fit.fits | (wanted_mib <= table.free_mib)), f"{too_few} {have} {_size(part)} free"
    yield (
        short(fit.fits),
        f"{too_few} with {_size(part)} free {have} {part.compute_percent}% compute free",
    )


def _size(part: Part) -> str:
    if any(ask.memory_percent for ask in part.asks):
        alone = len(part.asks) == 1
        return f"{part.asks[0].memory_percent}% of its memory" if alone else "the pod's shares"
    return format_mib(part.memory_mib)


def _nothing_allowed(table: Table, request: Request) -> str:
    models = sorted(table.models[each] for each in np.unique(table.model_id[table.present]))
    if any(map(request.choice.allows_model, models)):
        return "no card has an index or UUID that the pod allows"
    named = ", ".join(models[:_MODELS_NAMED]) + (" and more" if len(models) > _MODELS_NAMED else "")
    return f"no card is of a model that the pod allows (the cluster has {named})"


def _too_large(table: Table, request: Request, part: Part, allowed: Bools) -> str:
    largest_mib = int(table.total_mib[allowed].max())
    which = "the largest" if (allowed == table.present).all() else "the largest allowed"
    text = (
        f"no single card is large enough for {_size(part)}: {which} has {format_mib(largest_mib)}"
    )
    hint = request.unit_hint
    return f"{text} ({hint.advice})" if hint and hint.smaller_mib <= largest_mib else text
