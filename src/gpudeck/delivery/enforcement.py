"""Which containers are held to their shares, and the variables that ask the driver for that."""

from collections.abc import Mapping, Sequence

from gpudeck.model.cards import Card
from gpudeck.model.grants import Share
from gpudeck.model.requests import Ask

# NVIDIA's toolkit fails a container that has either of these, even empty, if the driver has no
# limits.
DRIVER_RESERVE = "NVIDIA_GPU_MEMORY_REQUEST"
DRIVER_LIMIT = "NVIDIA_GPU_MEMORY_LIMIT"
DRIVER_VARIABLES = (DRIVER_RESERVE, DRIVER_LIMIT)


def needs_limit(ask: Ask) -> bool:
    return not ask.whole and ask.memory_percent < 100 and ask.slices != "only"


def driver_variables(shares: Sequence[Share], cards: Mapping[str, Card]) -> dict[str, str]:
    """One limit serves all of a container's cards, and the driver refuses one above a card's size.

    The reserve is 0, since it would outlive its container.
    """
    largest_share_mib = max(share.memory_mib for share in shares)
    smallest_card_mib = min(cards[share.uuid].usable_mib for share in shares)
    return {DRIVER_RESERVE: "0", DRIVER_LIMIT: str(min(largest_share_mib, smallest_card_mib))}
