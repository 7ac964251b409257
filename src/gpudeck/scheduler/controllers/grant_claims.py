"""Under `delivery: dra`, allocates the claims of waiting pods, so that they reach the extender."""

import asyncio
import logging

from gpudeck.cluster.state import ClusterState
from gpudeck.delivery import dra
from gpudeck.kube.claims import API_VERSION, Claim
from gpudeck.kube.client import Client
from gpudeck.kube.errors import ApiError, KubeError
from gpudeck.kube.objects import Pod
from gpudeck.kube.paths import CLAIM_TEMPLATES, CLAIMS, path_to

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 0.05
_RETRY_SECONDS = 2.0
_AT_ONCE = 16
# With it, Kubernetes deallocates a claim that is deleted. kube-scheduler adds it only to its own.
_FINALIZER = "resource.kubernetes.io/delete-protection"
_REQUEST = {"name": dra.REQUEST, "exactly": {"deviceClassName": dra.DEVICE_CLASS}}
_TEMPLATE = {
    "apiVersion": API_VERSION,
    "kind": "ResourceClaimTemplate",
    "metadata": {"name": dra.TEMPLATE},
    "spec": {"spec": {"devices": {"requests": [_REQUEST]}}},
}


class ClaimAllocator:
    """It goes over all waiting pods each time, so a failure or a new leader strands none."""

    def __init__(self, state: ClusterState, client: Client) -> None:
        self._state = state
        self._client = client
        self._allocated: set[str] = set()
        self._tried: dict[str, tuple[str, float]] = {}
        """By UID: the pod's version at the last attempt, and when to try that version again."""
        self._changed = asyncio.Event()
        state.stopped_waiting.subscribe(self._forget)

    async def run(self) -> None:
        self._state.changed.subscribe(self._changed.set)
        while True:
            await self._changed.wait()
            self._changed.clear()
            now_s = self._state.clock.monotonic_s()
            due = [each for each in self._state.pods.unbound.values() if self._is_due(each, now_s)]
            for start in range(0, len(due), _AT_ONCE):
                await asyncio.gather(*map(self._serve, due[start : start + _AT_ONCE]))
            await asyncio.sleep(_PERIOD_SECONDS)

    def _is_due(self, pod: Pod, now_s: float) -> bool:
        own = pod.metadata
        if own.uid in self._allocated or not pod.spec.resource_claims:
            return False
        version, again_s = self._tried.get(own.uid, ("", 0.0))
        return version != own.resource_version or now_s >= again_s

    def _forget(self, uid: str) -> None:
        self._allocated.discard(uid)
        self._tried.pop(uid, None)

    async def _serve(self, pod: Pod) -> None:
        own, entries, is_done = pod.metadata, dra.claims_in(pod).values(), False
        made = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
        try:
            if all(map(made.get, entries)):
                is_done = all([await self._allocate(pod, made[each]) for each in entries])
            else:
                await self._ensure_template(own.namespace)
        except KubeError as error:
            log.warning("cannot allocate the claims of %s: %s", pod.path, error)
        if own.uid in self._state.pods.unbound:
            again_s = self._state.clock.monotonic_s() + _RETRY_SECONDS
            self._tried[own.uid] = own.resource_version, again_s
            self._allocated.update([own.uid] * is_done)

    async def _ensure_template(self, namespace: str) -> None:
        try:
            await self._client.create(path_to(CLAIM_TEMPLATES, namespace), _TEMPLATE)
        except ApiError as error:
            if not error.is_conflict:
                raise

    async def _allocate(self, pod: Pod, name: str) -> bool:
        path = path_to(CLAIMS, pod.metadata.namespace, name)
        if (claim := await self._client.find(path, Claim)) is None:
            return False
        # A tenant may have put a template of their own in the place of gpudeck's.
        if claim.status.allocation.devices.results or claim.devices.classes != {dra.DEVICE_CLASS}:
            return True
        same = {"uid": claim.metadata.uid}
        protected = {"metadata": same | {"finalizers": [_FINALIZER]}}
        await self._client.patch(path, protected, strategy="strategic-merge")
        # An allocation cannot be edited, so the chart's policy can hold the claim to this one pod.
        result = {"driver": dra.DRIVER, "pool": "grants", "device": pod.metadata.uid}
        allocation = {"devices": {"results": [{"request": dra.REQUEST, **result}]}}
        await self._client.patch(
            f"{path}/status", {"metadata": same, "status": {"allocation": allocation}}
        )
        return True
