"""Lengths of time, as people write them for Prometheus: 90s, 4h, 1h30m, 30d."""

import re

from gpudeck.model.errors import InputError, quoted

_UNIT_SECONDS = {"w": 7 * 24 * 3600, "d": 24 * 3600, "h": 3600, "m": 60, "s": 1}
_TERM = "([0-9]{1,6})([wdhms])"


def to_seconds(text: str) -> int:
    if not re.fullmatch(f"(?:{_TERM}){{1,5}}", text.strip()):
        raise InputError(f"{quoted(text)} is no length of time; write one such as 90m, 4h or 30d")
    return sum(int(count) * _UNIT_SECONDS[unit] for count, unit in re.findall(_TERM, text))


def format_seconds(seconds: int) -> str:
    """In its two largest units, rounded down: `4h12m`."""
    terms: list[str] = []
    for unit in "dhms":
        count, seconds = divmod(seconds, _UNIT_SECONDS[unit])
        if count or terms:
            terms.append(f"{count}{unit}" if count else "")
    return "".join(terms[:2]) or "0s"
