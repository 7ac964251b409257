"""What a node's containers really use, and what holds each to its share.

It is stored on the agent's heartbeat Lease. An unknown reading is None, never 0.
"""

from typing import Literal, Self

import msgspec
from msgspec import field

from gpudeck.model import records
from gpudeck.model.quantities import format_mib

USAGE_ANNOTATION = "gpudeck.io/usage"
# The UIDs of the pods that have stayed over their shares, so that the scheduler need not decode it.
OVER_SHARE_ANNOTATION = "gpudeck.io/over-share"

Protection = Literal["none", "watchdog", "limiter", "driver", "whole"]
"""From the weakest to the strongest. A pod that has its card to itself needs no limit."""

_LARGE_CONTEXT_MIB = 640


class CardUsage(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel", kw_only=True):
    uuid: str
    used_mib: records.Mebibytes | None = field(name="usedMiB", default=None)
    utilisation_percent: int | None = None


class ContainerUsage(CardUsage, frozen=True, kw_only=True):
    pod: str
    """Its UID."""
    container: str
    """Empty for a pod that another system placed, which is taken as a whole."""
    share_mib: records.Mebibytes = field(name="shareMiB")
    protection: Protection
    caveat: str = ""
    """Why the protection is weaker than was asked for."""
    is_over: bool = field(name="over", default=False)
    shrunk: str = ""
    """The ID of a shrink whose new size it has kept within."""


class Usage(msgspec.Struct, frozen=True, omit_defaults=True):
    v: int
    cards: tuple[CardUsage, ...] = ()
    containers: tuple[ContainerUsage, ...] = ()
    caveat: str = ""
    idle_seconds: dict[str, int] = field(name="idleSeconds", default_factory=dict)
    """By UID, how long each pod has been seen to compute nothing. The others are left out."""

    @classmethod
    def decode(cls, text: str) -> Self:
        return records.decode(text, cls, name="usage", version=1)

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


def why_too_small(share_mib: int) -> str:
    """Empty if a CUDA context fits in the share on any card."""
    if share_mib >= _LARGE_CONTEXT_MIB:
        return ""
    return (
        f"{format_mib(share_mib)} may be too small for CUDA to start: each process's context alone "
        "takes 100 to 600 MiB, depending on the card"
    )
