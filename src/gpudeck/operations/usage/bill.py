"""Card-hours from the scheduler's counters, as `gpudeck usage -o json` prints them.

PromQL's `increase` guesses at both ends of a series, and drops its first sample, which holds the
time that a new leader makes up. So each run of each replica is read by itself: its last value in
the period, less its value at the start.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise
from typing import Literal

import msgspec

from gpudeck.model.errors import Error
from gpudeck.operations.usage.prometheus import Prometheus

Key = Literal["team", "namespace", "model"]
_COUNTERS = ("gpudeck_granted_card_seconds_total", "gpudeck_used_card_seconds_total")
_START_TIME = "gpudeck_start_time_seconds"
# No query covers more, so that none is too slow or too large for the server.
_DAY_MS = 24 * 3600 * 1000
_LOOKBACK_MS = 3600 * 1000
# A replica's first scrape comes this long after its start at most.
_LATE_MS = 5 * 60 * 1000

_Target = tuple[str, ...]
_Labels = tuple[tuple[str, str], ...]


class UsageRow(msgspec.Struct, rename="camel", omit_defaults=True, kw_only=True):
    team: str | None = None
    namespace: str | None = None
    model: str | None = None
    granted_card_hours: float
    used_card_hours: float


class UsageReport(msgspec.Struct):
    since: datetime
    until: datetime
    rows: list[UsageRow]
    notes: list[str]


@dataclass
class _Run:
    """One process of one replica, over which its counters only rise."""

    started_ms: int
    first_sample_ms: int
    last_sample_ms: int

    def baseline_ms(self, since_ms: int) -> int | None:
        """When to read what it had counted before the period. None if it began in the period."""
        return None if self.started_ms >= since_ms else max(since_ms, self.first_sample_ms)


async def usage_report(
    prometheus: Prometheus, since: datetime, until: datetime, by: Sequence[Key]
) -> UsageReport:
    since_ms, until_ms = (round(each.timestamp() * 1000) for each in (since, until))
    days = {since_ms - _LOOKBACK_MS, *range(since_ms, until_ms, _DAY_MS), until_ms}
    if not (runs := await _runs(prometheus, sorted(days))):
        raise Error(f"{prometheus.name} has no samples from gpudeck's scheduler in that period")
    every_run = [run for each in runs.values() for run in each]
    marks = days | {each.baseline_ms(since_ms) or since_ms for each in every_run}
    marks |= {run.last_sample_ms for each in runs.values() for run in each[:-1]}
    seconds: defaultdict[tuple[str, ...], list[float]] = defaultdict(lambda: [0.0, 0.0])
    for position, counter in enumerate(_COUNTERS):
        for labels, increase in await _increases(
            prometheus, counter, runs, sorted(marks), since_ms
        ):
            # Without honor_labels, Prometheus keeps `namespace` for the scheduler's own.
            group = tuple(labels.get(f"exported_{key}", labels.get(key, "")) for key in by)
            seconds[group][position] += increase
    rows = [
        UsageRow(
            **dict(zip(by, group, strict=True)),
            granted_card_hours=round(granted / 3600, 6),
            used_card_hours=round(used / 3600, 6),
        )
        for group, (granted, used) in sorted(seconds.items())
        if granted
    ]
    begins_ms = min(each.baseline_ms(since_ms) or each.started_ms for each in every_run)
    begins = datetime.fromtimestamp(begins_ms / 1000, UTC)
    notes = [f"Prometheus has nothing from before {begins:%Y-%m-%d %H:%M} UTC."]
    return UsageReport(since, until, rows, notes if begins_ms > since_ms + _LATE_MS else [])


async def _runs(prometheus: Prometheus, marks_ms: Sequence[int]) -> dict[_Target, list[_Run]]:
    """Each target's, in order."""
    runs: defaultdict[_Target, dict[float, _Run]] = defaultdict(dict)
    for start_ms, end_ms in pairwise(marks_ms):
        for series in await prometheus.query(f"{_START_TIME}[{end_ms - start_ms}ms]", at_ms=end_ms):
            own = runs[_target_of(series.metric)]
            for time_s, started_s in series.values:
                time_ms = round(time_s * 1000)
                run = own.setdefault(started_s, _Run(round(started_s * 1000), time_ms, time_ms))
                run.last_sample_ms = max(run.last_sample_ms, time_ms)
    return {
        target: sorted(own.values(), key=lambda each: each.first_sample_ms)
        for target, own in runs.items()
    }


async def _increases(
    prometheus: Prometheus,
    counter: str,
    runs: Mapping[_Target, Sequence[_Run]],
    marks_ms: Sequence[int],
    since_ms: int,
) -> list[tuple[dict[str, str], float]]:
    """Of each series in each run. No replica restarts between two marks."""
    first, last = dict[tuple[_Labels, int], float](), dict[tuple[_Labels, int], float]()
    for start_ms, end_ms in pairwise(marks_ms):
        # Prometheus 2 would include a sample at the very start, which is of the run before.
        expression = f"last_over_time({counter}[{max(1, end_ms - start_ms - 1)}ms])"
        for series in await prometheus.query(expression, at_ms=end_ms):
            begun = [
                each
                for each in runs.get(_target_of(series.metric), ())
                if each.first_sample_ms <= end_ms
            ]
            if begun:
                key = tuple(sorted(series.metric.items())), begun[-1].started_ms
                last[key] = series.value[1]
                if end_ms <= (begun[-1].baseline_ms(since_ms) or since_ms):
                    first[key] = last[key]
    return [(dict(key[0]), max(0.0, value - first.get(key, 0))) for key, value in last.items()]


def _target_of(labels: Mapping[str, str]) -> _Target:
    return tuple(labels.get(name, "") for name in ("job", "instance", "pod", "cluster"))
