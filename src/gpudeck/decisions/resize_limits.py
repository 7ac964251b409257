"""Holds a resize to the namespace's LimitRanges, which Kubernetes checks only on a pod's spec."""

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

from gpudeck.dialects import gpushare, native, volcano
from gpudeck.kube.limit_ranges import Limit, LimitRange
from gpudeck.kube.objects import Pod
from gpudeck.model import quantities
from gpudeck.model.cards import Card
from gpudeck.model.errors import InputError
from gpudeck.model.grants import Grant, Share
from gpudeck.model.lifetimes import peak_of
from gpudeck.model.settings import Settings


def check_limit_ranges(
    limit_ranges: Sequence[LimitRange],
    pod: Pod,
    resized: Grant,
    container: str,
    cards: Sequence[Card],
    settings: Settings,
    *,
    grows: bool,
) -> None:
    """Raises InputError if a growth passes a maximum, or if a shrink passes a minimum.

    A pod may be older than a LimitRange, so a step towards the range is always allowed.
    """
    cards_by_uuid = {card.uuid: card for card in cards}
    for name, limit in _limits(limit_ranges):
        counted = [container] if limit.type == "Container" else [*resized.containers]
        for resource, written in (limit.max if grows else limit.min).items():
            if not (units := _units_per_mib(resource, cards_by_uuid, settings)):
                continue
            amounts = dict.fromkeys((other.name for other in pod.containers), 0)
            for holder in counted:
                amounts[holder] = sum(
                    math.ceil(_size_mib(share, grows=grows) * units.get(share.uuid, 0))
                    for share in resized.containers[holder]
                    if not share.whole
                )
            amount = peak_of(pod.containers, amounts)
            # A request in bytes is rounded up to MiB, so a bound in bytes is too.
            is_in_bytes = resource == native.MEMORY
            bound = quantities.to_mib(written) if is_in_bytes else quantities.parse(written)
            if amount > bound if grows else amount < bound:
                shown = quantities.format_mib(amount) if is_in_bytes else f"{amount:,}"
                raise InputError(
                    f"the LimitRange {name} allows a {limit.type.lower()} at "
                    f"{'most' if grows else 'least'} {written} of {resource}, and this one would "
                    f"have {shown}"
                )


def _limits(limit_ranges: Sequence[LimitRange]) -> Iterator[tuple[str, Limit]]:
    for limit_range in limit_ranges:
        for limit in limit_range.spec.limits or ():
            if limit.type in ("Container", "Pod"):
                yield limit_range.metadata.name, limit


def _size_mib(share: Share, *, grows: bool) -> int:
    """A shrink that is under way may finish or be called off, so the stricter size counts."""
    return share.shrinking.memory_mib if share.shrinking and not grows else share.memory_mib


def _units_per_mib(
    resource: str, cards: Mapping[str, Card], settings: Settings
) -> dict[str, Fraction]:
    """Says by UUID what a MiB of each card counts as. Other resources than memory give nothing.

    The per-card dialects are left out, because the webhook rewrites their resources as native
    totals before Kubernetes checks a LimitRange.
    """
    usual = settings.usual_name(resource)
    if usual == native.MEMORY_PERCENT:
        return {uuid: Fraction(100, max(1, card.usable_mib)) for uuid, card in cards.items()}
    for dialect in (native, gpushare, volcano):
        if usual == dialect.MEMORY:
            return dict.fromkeys(cards, Fraction(1, dialect.unit_mib(settings)))
    return {}
