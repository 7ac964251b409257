"""What a run comes to, as the paper measures it."""

from collections.abc import Sequence

import msgspec
import numpy as np

from gpudeck.replay.arrivals import LIFETIMES, Arrival
from gpudeck.replay.running import Run


class Refused(msgspec.Struct, rename="camel"):
    gpu: float
    multi_gpu: float
    cpu_only: float


class Score(msgspec.Struct, rename="camel"):
    """Percentages are of the cluster's GPU capacity."""

    allocated_percent: float
    """At the end. With departures, the mean over the last lifetime."""
    allocated_percent_at_100: float | None
    refused: Refused
    """Until 100% has arrived. With departures, during the last lifetime. In order, all of them."""
    curve: list[tuple[int, float]]
    """Allocated against arrived."""


def score(arrivals: Sequence[Arrival], run: Run, capacity_milli: int, protocol: str) -> Score:
    arrived = np.cumsum([each.pod.gpu_milli for each in arrivals]) * 100 / capacity_milli
    allocated = np.array(run.allocated_milli) * 100 / capacity_milli
    marks, steps = np.unique(arrived.round().astype(int), return_inverse=True)
    curve = dict(
        zip(
            marks.tolist(),
            (np.bincount(steps, allocated) / np.bincount(steps)).tolist(),
            strict=True,
        )
    )
    counted, final = np.ones(len(arrivals), np.bool_), float(allocated[-1])
    if protocol == "departures":
        counted = np.arange(len(arrivals)) >= len(arrivals) * (LIFETIMES - 1) // LIFETIMES
        final = float(allocated[counted].mean())
    elif protocol == "paper":
        counted, final = arrived <= 100, curve[int(marks[-1])]
    cards = np.array([each.pod.cards for each in arrivals])[counted & (np.array(run.nodes) == "")]
    refused = Refused(int((cards > 0).sum()), int((cards > 1).sum()), int((cards == 0).sum()))
    return Score(final, curve.get(100), refused, list(curve.items()))


def mean_of(scores: Sequence[Score]) -> Score:
    def mean(values: Sequence[float]) -> float:
        return round(sum(values) / len(values), 2)

    curves = [dict(each.curve) for each in scores]
    marks = sorted(set.intersection(*map(set, curves)))
    curve = {mark: mean([each[mark] for each in curves]) for mark in marks}
    refused = Refused(
        *map(mean, zip(*(msgspec.structs.astuple(each.refused) for each in scores), strict=True))
    )
    return Score(
        mean([each.allocated_percent for each in scores]),
        curve.get(100),
        refused,
        list(curve.items()),
    )
