"""Tells each waiting pod what has been asked of the autoscaler for it, or why nothing has."""

import logging

from gpudeck.autoscaling import notices
from gpudeck.autoscaling.notices import Notice, NoticeReason, has_notice, not_asked, notice_on
from gpudeck.autoscaling.review import Review
from gpudeck.cluster.state import ClusterState
from gpudeck.kube.client import Client
from gpudeck.kube.errors import ApiError
from gpudeck.kube.events import record_event
from gpudeck.kube.objects import Pod, timestamp
from gpudeck.scheduler.actions.touch import patch_pod

log = logging.getLogger(__name__)

_WRITES_PER_STEP = 64


class NoticeWriter:
    def __init__(self, state: ClusterState, client: Client) -> None:
        self._state = state
        self._client = client
        self._served_since_s: dict[str, float] = {}
        self._unwritable: set[str] = set()

    async def write(self, review: Review, *, is_asked: bool, refusal: str) -> None:
        """`is_asked` says whether the placeholders exist, and `refusal` says why they cannot."""
        unbound = self._state.pods.unbound
        now_s = self._state.clock.monotonic_s()
        self._served_since_s = {
            uid: self._served_since_s.get(uid, now_s) for uid in review.plan.served
        }
        self._unwritable &= unbound.keys()
        due = []
        for uid, pod in unbound.items():
            notice = self._notice_for(pod, review, now_s)
            if notice and notice.reason == NoticeReason.REQUESTED and (refusal or not is_asked):
                why = f"the API server refuses its placeholder: {refusal}"
                notice = not_asked(NoticeReason.NO_NODE_AVAILABLE, why) if refusal else None
            shown = condition.message if (condition := notice_on(pod)) else None
            if notice and notice.message != shown and uid not in self._unwritable:
                due.append((pod, notice))
        for pod, notice in due[:_WRITES_PER_STEP]:
            await self._write(pod, notice)

    def _notice_for(self, pod: Pod, review: Review, now_s: float) -> Notice | None:
        uid = pod.metadata.uid
        was_asked_for = has_notice(pod, NoticeReason.REQUESTED)
        waited_s = now_s - self._served_since_s.get(uid, now_s)
        # Otherwise the pod's node would be removed for being empty, and then be bought again.
        if was_asked_for and waited_s > self._state.settings.node_timeout_seconds:
            return notices.NODE_DID_NOT_HELP
        return review.plan.notices.get(uid, notices.WITHDRAWN if was_asked_for else None)

    async def _write(self, pod: Pod, notice: Notice) -> None:
        # A pod that has changed may have been bound, or may already have this notice.
        unchanged: dict[str, object] = {"resourceVersion": pod.metadata.resource_version}
        conditions: dict[str, object] = {"conditions": [notice.condition(timestamp())]}
        try:
            is_there = await patch_pod(self._client, pod, unchanged, conditions)
        except ApiError as error:
            if error.forbids_object:
                log.warning("cannot set a condition on %s: %s", pod.path, error)
                self._unwritable.add(pod.metadata.uid)
            elif not error.is_conflict:
                raise
            return
        if is_there:
            is_fine = notice.reason in (NoticeReason.REQUESTED, NoticeReason.WITHDRAWN)
            await record_event(self._client, "Pod", pod.metadata, *notice, warning=not is_fine)
