"""Reads why kube-scheduler has not placed a pod.

kube-scheduler records its reasons only as English, in the message of the condition `PodScheduled`.
This module is the only one that interprets that message.
"""

import re
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from gpudeck.kube.objects import Pod

_HOST_RESOURCES = {"cpu", "memory", "pods"}
# The reasons of kube-scheduler's own filters begin with these words, and no reason of gpudeck does.
_OWN_REASONS = ("node(s) ", "Insufficient ", "Too many ", "cannot allocate", "node has pod using")


class FitError(NamedTuple):
    """What the last attempt to schedule a pod has shown."""

    summary: str = ""
    """The message, without what kube-scheduler adds to every one about claims and preemption."""
    nodes_by_reason: Mapping[str, int] = {}
    """The most common reason is first."""
    is_unschedulable: bool = False
    """False if the pod is untried or gated, or if the attempt ended in an error."""
    is_turned_away: bool = False
    """True if no node passed kube-scheduler's own filters, so that gpudeck was never asked."""
    fails_before_nodes: bool = False
    """True if no node could help the pod, as when its PersistentVolumeClaim is missing."""
    lacks_host_room: bool = False
    """True if some node has too little CPU or memory, or too few pod slots."""
    other_resources_lacking: frozenset[str] = frozenset()
    """The resources that some node is short of, and that gpudeck's ledger does not count."""


def fit_error_of(pod: Pod) -> FitError:
    for condition in pod.status.conditions:
        if (condition.type, condition.status) == ("PodScheduled", "False"):
            return read_fit_error(condition.message, condition.reason)
    return FitError()


@lru_cache(maxsize=256)
def read_fit_error(message: str, reason: str = "Unschedulable") -> FitError:
    summary = re.sub(r"\. (no new claims to deallocate, )?preemption: .*", "", message)
    summary = summary.removesuffix(".")
    if reason != "Unschedulable":
        return FitError(summary)
    # The usual form is "0/3 nodes are available: 2 one reason, 1 another".
    refusal = re.match(r"0/\d+ nodes are available: (\d+ .*)?", summary)
    items = re.split(r", (?=\d+ )", refusal[1]) if refusal and refusal[1] else []
    counts = Counter({item.partition(" ")[2]: int(item.partition(" ")[0]) for item in items})
    lacking = {text.split()[-1] for text in counts if text.startswith(("Insuff", "Too many "))}
    return FitError(
        summary,
        dict(counts.most_common()),
        is_unschedulable=True,
        is_turned_away=all(text.startswith(_OWN_REASONS) for text in counts),
        fails_before_nodes=bool(refusal) and not counts,
        lacks_host_room=bool(lacking & _HOST_RESOURCES),
        other_resources_lacking=frozenset(lacking - _HOST_RESOURCES),
    )
