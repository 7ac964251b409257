"""Why a pod fits none of some nodes.

No reason holds a figure that changes as pods come and go. kube-scheduler writes a changed reason
to the pod, takes that write for a change, and tries the pod again, without end.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np

from gpudeck.model.quantities import format_mib
from gpudeck.model.reasons import Reason, ReasonCode
from gpudeck.model.requests import Request
from gpudeck.model.wording import counted
from gpudeck.placement.fit import Part, allowed_cards, fit_part, parts_of
from gpudeck.placement.ledger import Ledger
from gpudeck.placement.table import Bools, Table

NO_CARDS = Reason(ReasonCode.NO_CARDS, "node has no cards that gpudeck knows of")
_MODELS_NAMED = 12
_REASONS_NAMED = 8
_SIZES_EXAMINED = 8


class Refusal:
    """The first obstacle on each of some nodes, none of which the request fits."""

    def __init__(self, ledger: Ledger, request: Request, nodes: Collection[str]) -> None:
        table = ledger.table
        obstacles = list(_obstacles(table, request))
        reasons = [NO_CARDS, *(Reason(code, message) for _, code, message in obstacles)]
        first = 1 + np.array([where for where, _, _ in obstacles]).argmax(axis=0)
        # The last is for a node that the table does not know, whose column is -1.
        by_column = np.append(first * table.present.any(axis=0), 0)
        for node, reason in ledger.closed.items():
            by_column[table.columns[node]] = len(reasons)
            reasons.append(reason)
        self._nodes = nodes
        self._reasons = reasons
        self._numbers = by_column[table.columns_of(nodes)]

    @cached_property
    def messages(self) -> dict[str, str]:
        """By node."""
        messages = np.array([each.message for each in self._reasons], object)
        return dict(zip(self._nodes, messages[self._numbers].tolist(), strict=True))

    @cached_property
    def counts(self) -> Counter[Reason]:
        """How many nodes have each reason."""
        counts, by_number = Counter[Reason](), np.bincount(self._numbers)
        for number in np.flatnonzero(by_number).tolist():
            counts[self._reasons[number]] += int(by_number[number])
        return counts


def codes_of(counts: Counter[Reason]) -> list[ReasonCode]:
    """The most common first."""
    return list(dict.fromkeys(reason.code for reason, _ in counts.most_common()))


def summary(counts: Counter[Reason]) -> str:
    return in_one_line(Counter({reason.message: nodes for reason, nodes in counts.items()}))


def in_one_line(nodes_by_message: Counter[str]) -> str:
    """The most common first."""
    counts = nodes_by_message.most_common(_REASONS_NAMED)
    if len(counts) <= 1:
        return counts[0][0] if counts else "the cluster has no nodes"
    return "; ".join(f"{message} ({counted(nodes, 'node')})" for message, nodes in counts)


def _obstacles(table: Table, request: Request) -> Iterator[tuple[Bools, ReasonCode, str]]:
    """Masks over the nodes, from the most lasting cause to the most temporary."""
    everywhere = np.ones(len(table.names), np.bool_)
    allowed, code = allowed_cards(table, request.choice), ReasonCode.NO_ALLOWED_CARD
    if not allowed.any():
        yield everywhere, code, _nothing_allowed(table, request)
    yield allowed.sum(axis=0) == 0, code, "no card is of a model or number that the pod allows"

    # Each size takes several passes over the cluster, and a large one is the likely obstacle.
    by_size = {(part.cards, *part.size): part for part in parts_of(request)}
    largest = sorted(by_size, key=lambda key: key[1:], reverse=True)[:_SIZES_EXAMINED]
    parts = [part for key, part in by_size.items() if key in largest]
    large = [allowed & (part.wanted_mib(table.usable_mib) <= table.total_mib) for part in parts]
    for part, cards in zip(parts, large, strict=True):
        code = ReasonCode.CARDS_TOO_SMALL
        if allowed.any() and not cards.any():
            yield everywhere, code, _too_large(table, request, part, allowed)
        yield cards.sum(axis=0) == 0, code, f"no card is large enough for {_size(part)}"
        message = f"node has fewer than {part.cards} cards that suit the pod"
        yield cards.sum(axis=0) < part.cards, ReasonCode.TOO_FEW_CARDS, message

    for part, cards in zip(parts, large, strict=True):
        working = cards & table.in_service
        for enough, code, message in _conditions(table, part, working):
            yield (working & enough).sum(axis=0) < part.cards, code, message
    message = "the pod's containers each fit, but not all together"
    yield everywhere, ReasonCode.CONTAINERS_DO_NOT_FIT_TOGETHER, message


def _conditions(table: Table, part: Part, cards: Bools) -> Iterator[tuple[Bools, ReasonCode, str]]:
    """The cards that meet each condition, and the reason of a node that has too few of them."""
    yield cards, ReasonCode.CARDS_OUT_OF_SERVICE, "cards that would suit the pod are out of service"
    fits, size = fit_part(table, part, cards).fits, _size(part)
    too_few = "no card" if part.cards == 1 else f"fewer than {part.cards} cards"
    are, have = ("is", "has") if part.cards == 1 else ("are", "have")
    if part.whole or part.wants_idle:
        unheld = table.free_mib == table.offered_mib
        yield unheld, ReasonCode.NO_IDLE_CARD, f"{too_few} {are} wholly free"
        message = "processes outside gpudeck are using the cards that no pod holds"
        yield fits, ReasonCode.FOREIGN_PROCESSES, message
        return
    wanted_mib = part.wanted_mib(table.usable_mib)
    message = f"processes outside gpudeck hold too much for {size} to fit"
    yield wanted_mib <= table.nominal_mib, ReasonCode.FOREIGN_PROCESSES, message
    message = f"{too_few} {have} {size} free"
    yield fits | (wanted_mib <= table.free_mib), ReasonCode.INSUFFICIENT_MEMORY, message
    message = f"{too_few} with {size} free {have} {part.compute_percent}% compute free"
    yield fits, ReasonCode.INSUFFICIENT_COMPUTE, message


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
