"""What a waiting pod is told about new nodes. A notice is a condition on the pod."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from gpudeck.kube.objects import Condition, Pod
from gpudeck.model.wording import listed

CONDITION = "gpudeck.io/NodeRequested"


class NoticeReason(StrEnum):
    REQUESTED = "NodeRequested"
    WITHDRAWN = "NodeRequestWithdrawn"
    NO_SHAPE_FITS = "NoShapeFits"
    OVER_LIMIT = "OverLimit"
    NO_NODE_AVAILABLE = "NoNodeAvailable"
    NODE_DID_NOT_HELP = "NodeDidNotHelp"


class Notice(NamedTuple):
    reason: NoticeReason
    message: str
    """A message holds no figure that often changes, because each new message costs a write."""

    def condition(self, timestamp: str) -> dict[str, str]:
        return {
            "type": CONDITION,
            "status": str(self.reason == NoticeReason.REQUESTED),
            "reason": self.reason,
            "message": self.message,
            "lastTransitionTime": timestamp,
        }


def requested(shapes: Sequence[str], *, is_gang: bool) -> Notice:
    what = "its gang's nodes" if is_gang else "a node"
    message = f"gpudeck has asked the autoscaler for {what}, of the shape {listed(shapes)}"
    return Notice(NoticeReason.REQUESTED, message)


def not_asked(reason: NoticeReason, why: str) -> Notice:
    return Notice(reason, f"gpudeck asks for no node for the pod, since {why}")


WITHDRAWN = Notice(NoticeReason.WITHDRAWN, "gpudeck no longer asks for a node for the pod")
OVER_LIMIT = not_asked(NoticeReason.OVER_LIMIT, "it would pass its team's limit or its quota")
NODE_DID_NOT_HELP = Notice(
    NoticeReason.NODE_DID_NOT_HELP,
    "gpudeck asks for no more nodes for the pod's workload, since kube-scheduler keeps the pod off "
    "the one that came; fix that, and create the pod again",
)


def notice_on(pod: Pod) -> Condition | None:
    matching = (condition for condition in pod.status.conditions if condition.type == CONDITION)
    return next(matching, None)


def has_notice(pod: Pod, reason: NoticeReason) -> bool:
    return (condition := notice_on(pod)) is not None and condition.reason == reason
