"""What HAMi and Volcano's vgpu have in common: a number of cards, and amounts for each of them."""

import re
from collections.abc import Mapping, Sequence

from gpudeck.dialects.vocabulary import Amount, Outcome, card_count, memory_units, whole_number
from gpudeck.model.errors import InputError, quoted
from gpudeck.model.grants import Charge, Grant, Share
from gpudeck.model.quantities import Quantity
from gpudeck.model.requests import MAX_CARDS_ASKED, Ask

MEMORY_LIMIT = "CUDA_DEVICE_MEMORY_LIMIT_"
COMPUTE_LIMIT = "CUDA_DEVICE_SM_LIMIT"

# A card in MIG mode has the slice after its UUID, in brackets.
_RECORDED_CARD = re.compile(r"([^,\[]+)(?:\[[^,]*)?,[^,]*,([0-9]{1,9}),([0-9]{1,3})")


def amounts(
    limits: Mapping[str, Quantity],
    names: tuple[str, str, str, str],
    *,
    unit_mib: int,
    percent_wins: bool,
) -> list[Amount]:
    """`names` are the resources for cards, memory, a percentage of memory, and cores."""
    cards_name, memory_name, percent_name, cores_name = names
    units = memory_units(limits, memory_name, unit_mib=unit_mib)
    percent = whole_number(limits, percent_name, most=100, unit="percent")
    cores = whole_number(limits, cores_name, most=100, unit="percent")
    count = card_count(limits, cards_name)
    if not (units or percent or cores) or (cards_name in limits and not count):
        return count
    cards = count[0].value if count else 1
    if units and not (percent and percent_wins):
        size = Amount(memory_name, "memory_mib", units * unit_mib, cards=cards)
    elif percent or cores < 100:
        size = Amount(percent_name, "memory_percent", percent or 100, cards=cards)
    else:
        return [Amount(cards_name, "cards", cards)]
    return [size, Amount(cores_name, "compute_percent", cores, cards=cards)] if cores else [size]


def variable_names(ask: Ask) -> tuple[str, ...]:
    return (COMPUTE_LIMIT, *(f"{MEMORY_LIMIT}{position}" for position in range(ask.cards)))


def variables(ask: Ask, outcome: Outcome) -> Sequence[object]:
    shares = outcome.grant.containers[ask.container]
    return (
        100 if ask.whole else ask.compute_percent,
        *(f"{share.memory_mib}m" for share in shares),
    )


def refuse_other_modes(annotations: Mapping[str, str], key: str) -> None:
    if (mode := annotations.get(key, "hami-core")) != "hami-core":
        raise InputError(
            f"{key}: gpudeck has no mode {quoted(mode)}; drop the annotation for a plain share"
        )


def parse_segments(segments: Sequence[str], *, unit_mib: int) -> list[tuple[Share, ...]] | None:
    """Each segment is one container's `uuid,NVIDIA,memory,cores:` entries. None if damaged."""
    parsed = []
    for segment in segments:
        shares = []
        for entry in filter(None, segment.split(":")):
            if not (card := _RECORDED_CARD.fullmatch(entry)):
                return None
            cores = min(100, int(card[3]))
            shares.append(Share(card[1], 0, int(card[2]) * unit_mib, cores, whole=cores == 100))
        parsed.append(tuple(shares))
    return parsed if 0 < sum(map(len, parsed)) <= MAX_CARDS_ASKED else None


def all_at_once(segments: Sequence[tuple[Share, ...]]) -> tuple[Charge, ...]:
    shares = {str(position): held for position, held in enumerate(segments)}
    return Grant.of(shares).charges((frozenset(shares),))
