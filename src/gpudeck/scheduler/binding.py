"""The one write that gives a pod its node and its cards."""

import asyncio
import time

from gpudeck.cluster.state import ClusterState
from gpudeck.delivery.variables import binding_annotations, needs_bare_uuids
from gpudeck.dialects.vocabulary import Outcome
from gpudeck.kube.client import Client
from gpudeck.kube.errors import ApiError, KubeError
from gpudeck.kube.leases import Term
from gpudeck.kube.objects import Pod
from gpudeck.model.requests import Request
from gpudeck.placement.engine import Placement
from gpudeck.scheduler.touch import touch_with_retries

_TIMEOUT_SECONDS = 10.0


class NotLeader(KubeError):
    pass


class Binder:
    def __init__(self, state: ClusterState, client: Client, term: Term) -> None:
        self._state = state
        self._client = client
        self._term = term
        self._unconfirmed: asyncio.Queue[Pod] = asyncio.Queue()

    async def bind(self, pod: Pod, request: Request, placement: Placement) -> None:
        """`placement` is held, and `pod` is the newest version known."""
        holds, uid, version = self._state.holds, pod.metadata.uid, pod.metadata.version
        # The fence. The version was read before this check, so a successor's touch comes after it.
        if not self._term.holds():
            raise NotLeader("this gpudeck no longer leads")
        body = self._binding(pod, request, placement)
        holds.sending(uid, version=version)
        try:
            await self._client.create(f"{pod.path}/binding", body, timeout_s=_TIMEOUT_SECONDS)
        except BaseException as error:
            if isinstance(error, ApiError) and error.is_refusal:
                holds.refused(uid, version=version)
                self._state.on_change()
            else:
                self._unconfirmed.put_nowait(pod)
            raise

    async def resolve_unconfirmed(self) -> None:
        """A Binding that got no clear answer may still land, until its pod has a newer version."""
        async with asyncio.TaskGroup() as settling:
            while True:
                settling.create_task(self._settle(await self._unconfirmed.get()))

    async def _settle(self, pod: Pod) -> None:
        now = await touch_with_retries(self._client, pod)
        if now is None or now.is_finished or not now.spec.node_name:
            self._state.holds.refused(pod.metadata.uid, version=pod.metadata.version)
            self._state.on_change()

    def _binding(self, pod: Pod, request: Request, placement: Placement) -> dict[str, object]:
        host, settings = self._state.ledger.hosts[placement.node], self._state.settings
        outcome = Outcome(
            request,
            placement.grant,
            {card.uuid: card for card in host.cards},
            settings,
            time.time_ns(),
            driver_limit=host.has_driver_limits
            and settings.has_driver_limit(pod.metadata.namespace),
            cdi=host.uses_cdi and not needs_bare_uuids(pod.containers),
        )
        return {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {
                "name": pod.metadata.name,
                "uid": pod.metadata.uid,
                "resourceVersion": str(pod.metadata.version),
                "annotations": binding_annotations(outcome),
            },
            "target": {"kind": "Node", "name": placement.node},
        }
