"""The annotations that say how a simulated pod behaves. They mean nothing on a real cluster."""

from collections.abc import Mapping
from dataclasses import dataclass

from gpudeck.dialects import native
from gpudeck.model import durations
from gpudeck.model.errors import InputError, quoted, suggestion
from gpudeck.model.fields import at

PREFIX = "sandbox.gpudeck.io/"
USES, BUSY, RUNS_FOR, STOPS_AFTER = _KEYS = tuple(
    PREFIX + name for name in ("uses", "busy", "runs-for", "stops-after")
)


@dataclass(frozen=True)
class Behaviour:
    uses_mib: int = 0
    """On each of the pod's cards, whatever its share."""
    busy_percent: int = 0
    runs_for_s: int | None = None
    """None for a pod that runs until it is deleted."""
    stops_after_s: int = 0


def read_behaviour(annotations: Mapping[str, str]) -> Behaviour:
    """Raises InputError, which names the annotation."""
    for key in annotations:
        if key.startswith(PREFIX) and key not in _KEYS:
            raise InputError(
                f"{quoted(key)} means nothing to the sandbox; {suggestion(key, _KEYS)}"
            )
    uses = annotations.get(USES, "0").strip()
    uses_mib = 0 if uses == "0" else native.memory_mib(uses, USES)
    with at(BUSY):
        busy_percent = _percent(annotations.get(BUSY, "0"))
    with at(RUNS_FOR):
        runs_for_s = (
            durations.to_seconds(annotations[RUNS_FOR]) if RUNS_FOR in annotations else None
        )
    with at(STOPS_AFTER):
        stops_after_s = durations.to_seconds(annotations.get(STOPS_AFTER, "0s"))
    return Behaviour(uses_mib, busy_percent, runs_for_s, stops_after_s)


def _percent(text: str) -> int:
    digits = text.strip().removesuffix("%")
    if not (digits.isdecimal() and len(digits) <= 3 and int(digits) <= 100):
        raise InputError(f'{quoted(text)} is no percentage; write one such as "40"')
    return int(digits)
