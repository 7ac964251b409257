"""Works out card-hours from the scheduler's counters, as `gpudeck usage -o json` prints them.

PromQL's `increase` extrapolates at both ends of a series. It also drops the first sample, in which
a new leader makes up for lost time. So each run of each replica is read by itself: the run adds its
last value in the period, minus its value at the start of the period.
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
# No query covers more than a day, so that none is too slow or too large for the server.
_DAY_MS = 24 * 3600 * 1000
_LOOKBACK_MS = 3600 * 1000
# A replica is first scraped at most this long after it starts.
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
    """A run is one process of one replica. Its counters only rise."""

    started_ms: int
    first_sample_ms: int
    last_sample_ms: int

    def baseline_ms(self, since_ms: int) -> int | None:
        """Returns when to read the run's starting value, or None if it began in the period."""
        return None if self.started_ms >= since_ms else max(since_ms, self.first_sample_ms)


async def usage_report(
    prometheus: Prometheus, since: datetime, until: datetime, by: Sequence[Key]
) -> UsageReport:
    since_ms, until_ms = (round(time.timestamp() * 1000) for time in (since, until))
    days = {since_ms - _LOOKBACK_MS, *range(since_ms, until_ms, _DAY_MS), until_ms}
    if not (runs := await _runs(prometheus, sorted(days))):
        raise Error(f"{prometheus.name} has no samples from gpudeck's scheduler in that period")
    every_run = [run for of_target in runs.values() for run in of_target]
    marks = days | {run.baseline_ms(since_ms) or since_ms for run in every_run}
    marks |= {run.last_sample_ms for of_target in runs.values() for run in of_target[:-1]}
    seconds: defaultdict[tuple[str, ...], list[float]] = defaultdict(lambda: [0.0, 0.0])
    for position, counter in enumerate(_COUNTERS):
        increases = await _increases(prometheus, counter, runs, sorted(marks), since_ms)
        for labels, increase in increases:
            # Without honor_labels, Prometheus renames a label that clashes with one of the
            # target's.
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
    begins_ms = min(run.baseline_ms(since_ms) or run.started_ms for run in every_run)
    begins = datetime.fromtimestamp(begins_ms / 1000, UTC)
    notes = [f"Prometheus has nothing from before {begins:%Y-%m-%d %H:%M} UTC."]
    return UsageReport(since, until, rows, notes if begins_ms > since_ms + _LATE_MS else [])


async def _runs(prometheus: Prometheus, marks_ms: Sequence[int]) -> dict[_Target, list[_Run]]:
    """Returns the runs of each target, oldest first."""
    runs: defaultdict[_Target, dict[float, _Run]] = defaultdict(dict)
    for start_ms, end_ms in pairwise(marks_ms):
        for series in await prometheus.query(f"{_START_TIME}[{end_ms - start_ms}ms]", at_ms=end_ms):
            by_start = runs[_target_of(series.metric)]
            for time_s, started_s in series.values:
                time_ms = round(time_s * 1000)
                run = by_start.setdefault(
                    started_s, _Run(round(started_s * 1000), time_ms, time_ms)
                )
                run.last_sample_ms = max(run.last_sample_ms, time_ms)
    return {
        target: sorted(by_start.values(), key=lambda run: run.first_sample_ms)
        for target, by_start in runs.items()
    }


async def _increases(
    prometheus: Prometheus,
    counter: str,
    runs: Mapping[_Target, Sequence[_Run]],
    marks_ms: Sequence[int],
    since_ms: int,
) -> list[tuple[dict[str, str], float]]:
    """Returns the increase of each series in each run. No replica restarts between two marks."""
    first = dict[tuple[_Labels, int], float]()
    last = dict[tuple[_Labels, int], float]()
    for start_ms, end_ms in pairwise(marks_ms):
        # Prometheus 2 includes a sample at the range's very start, which belongs to the run before.
        expression = f"last_over_time({counter}[{max(1, end_ms - start_ms - 1)}ms])"
        for series in await prometheus.query(expression, at_ms=end_ms):
            of_target = runs.get(_target_of(series.metric), ())
            if begun := [run for run in of_target if run.first_sample_ms <= end_ms]:
                key = tuple(sorted(series.metric.items())), begun[-1].started_ms
                last[key] = series.value[1]
                if end_ms <= (begun[-1].baseline_ms(since_ms) or since_ms):
                    first[key] = last[key]
    return [(dict(key[0]), max(0.0, value - first.get(key, 0))) for key, value in last.items()]


def _target_of(labels: Mapping[str, str]) -> _Target:
    return tuple(labels.get(name, "") for name in ("job", "instance", "pod", "cluster"))
