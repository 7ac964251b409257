"""What stands in a pod's way on the nodes that come closest to taking it."""

from collections import Counter

from gpudeck.kube.selectors import is_selected
from gpudeck.model.quantities import format_mib
from gpudeck.model.reasons import Reason
from gpudeck.model.wording import counted
from gpudeck.operations.explain.diagnosis.waiter import Waiter
from gpudeck.placement.reasons import Refusal, closest, summary
from gpudeck.placement.table import Bools


def closest_obstacle(waiter: Waiter) -> tuple[str, Counter[Reason]]:
    """In words, and the reasons of those nodes."""
    state, table, spec = waiter.state, waiter.state.ledger.table, waiter.pod.spec
    if (nodes := waiter.suited & waiter.feasible).any():
        reasons = _card_reasons(waiter, nodes)
        return _caps(waiter, reasons) or _shortage(waiter) or summary(reasons), reasons
    # A node that the pod's own selector rules out is further than any that it selects.
    selected = table.mask_of(each.metadata.name for each in state.nodes if is_selected(spec, each))
    has_cards, is_closed = table.has_cards, table.mask_of(state.ledger.closed)
    if not (selected & (has_cards | is_closed)).any():
        selected = waiter.in_domain
    if (nodes := waiter.suited & selected & waiter.in_domain).any():
        return _barred(waiter, nodes)
    # A closed node that lists no cards may have some that would suit.
    reasons = closest(_card_reasons(waiter, selected & ~(is_closed & has_cards)))
    reasons = reasons or _card_reasons(waiter, selected)
    return summary(reasons), reasons


def _card_reasons(waiter: Waiter, nodes: Bools) -> Counter[Reason]:
    ledger = waiter.state.ledger
    return Refusal(ledger, waiter.needs, list(filter(None, ledger.table.names_of(nodes)))).counts


def _barred(waiter: Waiter, nodes: Bools) -> tuple[str, Counter[Reason]]:
    table = waiter.state.ledger.table
    with_room = nodes & table.mask_of(waiter.barred_nodes_with_room())
    why_not = waiter.filters.why_not(waiter.pod, waiter.needs)
    reasons = Counter(
        map(why_not.__getitem__, table.names_of(with_room if with_room.any() else nodes))
    )
    how = "have room for it" if with_room.any() else "would suit it"
    if len(reasons) > 1:
        return f"the nodes whose cards {how} keep it out: {summary(reasons)}", reasons
    ((reason, count),) = reasons.items()
    subject = "that node" if count == 1 else "each"
    obstacle = reason.message.removeprefix("node ")
    return f"the cards of {counted(count, 'node')} {how}, but {subject} {obstacle}", reasons


def _caps(waiter: Waiter, reasons: Counter[Reason]) -> str:
    codes = {each.reason.code for each in waiter.needs.caps}
    capping = Counter({each: nodes for each, nodes in reasons.items() if each.code in codes})
    if not capping:
        return ""
    return "; on other nodes, ".join(map(summary, filter(None, (capping, reasons - capping))))


def _shortage(waiter: Waiter) -> str:
    """With today's figures, which kube-scheduler's message may not have."""
    table, part = waiter.state.ledger.table, waiter.part
    if part.needs_slice or not (waiter.large_cards.sum(axis=0) >= part.cards).any():
        return ""
    free_mib = table.free_mib * waiter.open_cards
    free, gap_mib = format_mib(int(free_mib.sum())), int(free_mib.max())
    idle = (table.idle & waiter.large_cards).sum(axis=0)
    if not gap_mib:
        return "every card that it could use is full"
    if part.whole and not idle.any():
        return f"{free} are free, but no card is wholly free"
    if part.whole and idle.max() < part.cards:
        return f"it needs {part.cards} whole cards, and no node has more than {idle.max()} free"
    if part.memory_mib > gap_mib == free_mib.sum():
        return f"it needs {format_mib(part.memory_mib)}, and only {free} are free"
    if part.memory_mib > gap_mib:
        return (
            f"{free} are free, but the largest gap on one card is {format_mib(gap_mib)}, "
            f"and it needs {format_mib(part.memory_mib)}"
        )
    return ""
