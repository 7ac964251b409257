"""What the leader has asked of the autoscaler for a pod, by the pod's own condition."""

from collections.abc import Iterator
from datetime import datetime

import msgspec

from gpudeck.autoscaling.notices import NoticeReason, notice_on
from gpudeck.kube.objects import Pod


class NodeRequest(msgspec.Struct, rename="camel"):
    reason: str
    """This is NodeRequested, or else the reason why no node is requested."""
    message: str
    since: str | None


def node_request(pod: Pod) -> NodeRequest | None:
    notice = notice_on(pod)
    if notice is None or notice.reason == NoticeReason.WITHDRAWN:
        return None
    return NodeRequest(notice.reason, notice.message, notice.last_transition_time)


def node_remedies(pod: Pod) -> Iterator[str]:
    if (request := node_request(pod)) is None:
        return
    if request.reason == NoticeReason.REQUESTED:
        asked = request.since and f", at {datetime.fromisoformat(request.since):%H:%M:%S} UTC"
        yield f"Wait: {request.message}{asked or ''}"
    elif request.reason != NoticeReason.OVER_LIMIT:
        yield f"Do not count on the autoscaler: {request.message}"
