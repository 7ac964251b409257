"""Keeps one placeholder for each node that the waiting pods need."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Set

from gpudeck.autoscaling.placeholders import TENANT_LABEL, Placeholder, Pool
from gpudeck.autoscaling.review import Review
from gpudeck.autoscaling.shape_status import CONFIG_MAP, ShapeReport, ShapeStatus
from gpudeck.cluster.node_filters import KubeFilters
from gpudeck.cluster.state import ClusterState
from gpudeck.kube.client import Client
from gpudeck.kube.errors import ApiError, KubeError
from gpudeck.kube.isolation import isolated
from gpudeck.kube.leases import Term
from gpudeck.kube.objects import ConfigMap
from gpudeck.kube.paths import CONFIG_MAPS, path_to
from gpudeck.placement.reservations import GatheredReservation, NewNodeReservation
from gpudeck.scheduler.actions.touch import patch_pod
from gpudeck.scheduler.controllers.node_notices import NoticeWriter
from gpudeck.scheduler.controllers.placeholder_pods import PlaceholderPods
from gpudeck.serving.loops import Pacer

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 1.0
# With no pod waiting. It finds what a write that got no answer may have left.
_IDLE_PERIOD_SECONDS = 30.0
# Of a long pass, so that many waiting pods do not take the scheduler's time.
_REST_FACTOR = 5


class AutoscalingController:
    def __init__(
        self,
        state: ClusterState,
        client: Client,
        term: Term,
        barred_nodes: Callable[[str], frozenset[str]],
        *,
        namespace: str,
        image: str,
    ) -> None:
        self.shapes: list[ShapeReport] = []
        """For the metrics. Another thread reads this."""
        self._state = state
        self._client = client
        self._term = term
        self._barred_nodes = barred_nodes
        self._shapes = state.settings.shapes
        self._filters = KubeFilters(state)
        self._placeholders = PlaceholderPods(client, self._shapes, namespace, image)
        self._notices = NoticeWriter(state, client)
        self._status_path = path_to(CONFIG_MAPS, namespace, CONFIG_MAP)
        self._wanted_before = Counter[Pool]()
        self._unlabellable: set[str] = set()
        """The nodes where the API server refused the tenant's label."""
        self._review_s = 0.0
        # A new leader does this before it serves, or other pods would take a gang's first nodes.
        if self._shapes and state.pods.unbound:
            with isolated("reserving the new nodes"):
                review = self._review([], {})
                list(review.run())
                self._reserve(review)

    async def run(self) -> None:
        clock, looks_again_s = self._state.clock, -math.inf
        while self._shapes:
            now_s = clock.monotonic_s()
            if self._state.pods.unbound or self._wanted_before or now_s >= looks_again_s:
                with isolated("asking for nodes"):
                    try:
                        await self._step()
                        looks_again_s = now_s + _IDLE_PERIOD_SECONDS
                    except KubeError as error:
                        log.warning("cannot ask for nodes: %s", error)
                        looks_again_s = now_s
            await asyncio.sleep(max(_PERIOD_SECONDS, min(10.0, _REST_FACTOR * self._review_s)))

    async def _step(self) -> None:
        clock, stored = self._state.clock, await self._client.get(self._status_path, ConfigMap)
        review = self._review(await self._placeholders.read(), stored.data)
        began_s, pacer = clock.monotonic_s(), Pacer()
        for _ in review.run():
            await pacer.pause_if_due()
        self._review_s = clock.monotonic_s() - began_s
        if not self._term.holds():
            return
        await self._store(review, stored.data)
        if review.has_paused:
            return
        self._reserve(review)
        # A tenant's label pushes the placeholder off its node, so the surplus has to go first.
        wanted = self._wanted(review)
        kept = await self._withdraw(review, wanted)
        await self._label_tenants(review, {pool.shape for pool in wanted})
        # A pod that is about to be placed can seem for a moment to need a node.
        missing, self._wanted_before = (wanted & self._wanted_before) - kept, wanted
        refusal = await self._placeholders.create(missing, owner=stored.metadata)
        self.shapes = review.reports(kept if refusal else kept + missing)
        is_asked = {pool.shape for pool in kept + missing} == {pool.shape for pool in wanted}
        await self._notices.write(review, is_asked=is_asked, refusal=refusal)

    def _review(self, standing: list[Placeholder], stored: Mapping[str, str]) -> Review:
        statuses = {each.name: ShapeStatus.of(each, stored) for each in self._shapes}
        return Review(self._state, self._filters, self._barred_nodes, standing, statuses)

    async def _store(self, review: Review, stored: Mapping[str, str]) -> None:
        changed = {
            each.name: review.statuses[each.name].encode()
            for each in self._shapes
            if review.statuses[each.name] != ShapeStatus.of(each, stored)
        }
        if changed:
            await self._client.patch(self._status_path, {"data": changed})

    def _reserve(self, review: Review) -> None:
        state, reservations = self._state, self._state.reservations
        for each in reservations.of_kind(NewNodeReservation):
            if review.plan.kept.get(each.pod) != each.allocation:
                reservations.drop(each)
        for uid, room in review.plan.kept.items():
            # The review paused, and the pod may have been placed or given room meanwhile.
            is_waiting = uid in state.pods.unbound and uid not in state.holds
            if is_waiting and isinstance(reservations.find(uid), GatheredReservation | None):
                # A gang's own controller sees when its room is ready.
                is_member = state.gangs.holds_back(state.pods.unbound[uid])
                reservations.add(
                    NewNodeReservation(
                        allocation=room, pod=uid, expires_s=math.inf, is_requeued=is_member
                    )
                )
        state.changed.emit()

    def _wanted(self, review: Review) -> Counter[Pool]:
        wanted = Counter({pool: each.placeholders for pool, each in review.demands.items()})
        for pool in (pool for pool, each in review.demands.items() if each.new and not pool.zone):
            unlabelled = (node.metadata.name for node, _ in review.nodes[pool.shape].unlabelled)
            wanted[pool] += len(self._unlabellable.intersection(unlabelled))
        return +wanted

    async def _withdraw(self, review: Review, wanted: Counter[Pool]) -> Counter[Pool]:
        """Returns how many are left. The oldest have been answered, and the newest are surplus."""
        kept = Counter[Pool]()
        for pool, standing in review.standing.items():
            staying = standing[review.answered(pool) :][: wanted[pool]]
            await self._placeholders.delete({*standing}.difference(staying))
            kept[pool] = len(staying)
        return +kept

    async def _label_tenants(self, review: Review, shapes: Set[str]) -> None:
        """One pod on each node is enough to show that it is taken."""
        for node, pod in (each for shape in shapes for each in review.nodes[shape].unlabelled):
            try:
                if pod:
                    await patch_pod(self._client, pod, {"labels": {TENANT_LABEL: "true"}}, {})
            except ApiError as error:
                if not error.forbids_object:
                    raise
                log.warning("cannot label a pod on %s: %s", node.metadata.name, error)
                self._unlabellable.add(node.metadata.name)
