"""MIG slices: the profiles that cards are cut into, and how much of its card each one is."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpudeck.model.errors import InputError, quoted, suggestion

# NVML names a slice by its card's name, this, and its profile.
NAME_INFIX = " MIG "
# A profile such as 1c.3g.40gb is one of several that share the same memory.
_OWN_MEMORY = re.compile(r"([1-7])g\.[0-9]+gb(?:[-+].*)?")


class Cut(NamedTuple):
    """How much of a card is handed out as one."""

    profile: str = ""
    """Empty for a card that is not cut."""
    eighths: int = 8
    """Of the card's memory."""

    @property
    def compute_percent(self) -> int:
        """A profile starts with its sevenths of the compute. An A30 has more than this says."""
        named = _OWN_MEMORY.fullmatch(self.profile)
        return 100 * int(named[1]) // 7 if named and self.eighths < 8 else 100


UNCUT = Cut()


class _Placement(NamedTuple):
    """In eighths of the card's memory."""

    starts: Sequence[int]
    size: int


_SEVEN_WAY = (
    _Placement(range(7), 1),
    _Placement((0, 2, 4, 6), 2),
    _Placement((0, 2, 4), 2),
    _Placement((0, 4), 4),
    _Placement((0,), 4),
    _Placement((0,), 8),
)
_FOUR_WAY = (_Placement((0, 2, 4, 6), 2), _Placement((0, 4), 4), _Placement((0,), 8))
# By the GiB that the card is sold with.
_PLACEMENTS = {
    gib: dict(zip(names.split(), _FOUR_WAY if gib == 24 else _SEVEN_WAY, strict=True))
    for gib, names in {
        24: "1g.6gb 2g.12gb 4g.24gb",
        40: "1g.5gb 1g.10gb 2g.10gb 3g.20gb 4g.20gb 7g.40gb",
        80: "1g.10gb 1g.20gb 2g.20gb 3g.40gb 4g.40gb 7g.80gb",
        94: "1g.12gb 1g.24gb 2g.24gb 3g.47gb 4g.47gb 7g.94gb",
        96: "1g.12gb 1g.24gb 2g.24gb 3g.48gb 4g.48gb 7g.96gb",
        141: "1g.18gb 1g.35gb 2g.35gb 3g.71gb 4g.71gb 7g.141gb",
        180: "1g.23gb 1g.45gb 2g.45gb 3g.90gb 4g.90gb 7g.180gb",
    }.items()
}
PROFILES = tuple(dict.fromkeys(name for by_profile in _PLACEMENTS.values() for name in by_profile))


def has_own_memory(profile: str) -> bool:
    return _OWN_MEMORY.fullmatch(profile) is not None


def simulated_sizes_mib(profiles: Sequence[str], card_mib: int) -> list[int]:
    """Raises InputError for slices that a real card of this size could not be cut into."""
    gib = min(_PLACEMENTS, key=lambda size_gib: abs(size_gib * 1024 - card_mib))
    if abs(gib * 1024 - card_mib) > 2048:
        sizes = ", ".join(map(str, _PLACEMENTS))
        raise InputError(f"no card of {card_mib} MiB has MIG; those that do have {sizes} GiB")
    known = _PLACEMENTS[gib]
    for profile in profiles:
        if profile not in known:
            nearest = suggestion(profile, list(known))
            raise InputError(f"a card of {gib} GiB has no profile {quoted(profile)}; {nearest}")
    placements = [known[profile] for profile in profiles]
    if not _fit_together(placements, taken=frozenset()):
        raise InputError("these slices do not fit on one card together")
    # MIG keeps some of the memory: an eighth of an A100's 81,920 MiB has 9,856.
    return [card_mib * placement.size * 9856 // 81920 for placement in placements]


def _fit_together(placements: Sequence[_Placement], *, taken: frozenset[int]) -> bool:
    if not placements:
        return True
    starts, size = placements[0]
    return any(
        taken.isdisjoint(eighths) and _fit_together(placements[1:], taken=taken.union(eighths))
        for eighths in (range(start, start + size) for start in starts)
    )
