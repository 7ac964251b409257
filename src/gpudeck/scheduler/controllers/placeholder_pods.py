"""Reads, creates and deletes the placeholders."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import count

from gpudeck.autoscaling import placeholders
from gpudeck.autoscaling.placeholders import PLACEHOLDER_LABEL, Placeholder, Pool
from gpudeck.kube.client import Client
from gpudeck.kube.errors import ApiError, unless_gone, without_admission_prefix
from gpudeck.kube.objects import Metadata, Pod, timestamp
from gpudeck.kube.paths import PODS, path_to
from gpudeck.kube.watching import list_all
from gpudeck.model.shapes import NodeShape
from gpudeck.scheduler import metrics

log = logging.getLogger(__name__)


class PlaceholderPods:
    def __init__(
        self, client: Client, shapes: Sequence[NodeShape], namespace: str, image: str
    ) -> None:
        self._client = client
        self._shapes = {shape.name: shape for shape in shapes}
        self._path = path_to(PODS, namespace)
        self._image = image
        self._names: set[str] = set()
        self._may_stand: dict[str, str] | None = None
        """The shape of each placeholder that may exist, by name, or None before the first list."""

    def most_standing(self, shape: str) -> int | None:
        """Returns None if the placeholders have not been listed yet."""
        return None if self._may_stand is None else Counter(self._may_stand.values())[shape]

    async def read(self) -> list[Placeholder]:
        """The pods are listed, because a watch that lags behind a write would buy a node twice."""
        standing = []
        pods = await list_all(self._client, self._path, Pod, placeholders.QUERY)
        self._names = {pod.metadata.name for pod in pods}
        for pod in (pod for pod in pods if not pod.is_leaving):
            shape = self._shapes.get(pod.metadata.labels[PLACEHOLDER_LABEL])
            if placeholder := shape and placeholders.read_placeholder(pod, shape):
                standing.append(placeholder)
                if not pod.why_unscheduled:
                    await self._mark(placeholder.name)
            else:
                await unless_gone(self._client.call("DELETE", pod.path))
        self._may_stand = {placeholder.name: placeholder.pool.shape for placeholder in standing}
        return standing

    async def create(self, missing: Counter[Pool], *, owner: Metadata) -> str:
        """Returns the reason if the API server refuses a placeholder."""
        for pool in missing.elements():
            names = (placeholders.placeholder_name(pool.shape, number) for number in count())
            name = next(name for name in names if name not in self._names)
            shape = self._shapes[pool.shape]
            manifest = placeholders.manifest(name, shape, pool.zone, owner=owner, image=self._image)
            # A request that gets no answer may still have created the placeholder.
            self._may_stand = {**(self._may_stand or {}), name: pool.shape}
            try:
                await self._client.create(self._path, manifest)
            except ApiError as error:
                if not error.forbids_object:
                    raise
                log.warning("cannot create the placeholder %s: %s", name, error)
                return without_admission_prefix(str(error))
            self._names.add(name)
            log.info("asked for a node of the shape %s, with the placeholder %s", pool.shape, name)
            metrics.NODE_REQUESTS.labels(pool.shape).inc()
            await self._mark(name)
        return ""

    async def delete(self, surplus: Iterable[Placeholder]) -> None:
        for placeholder in surplus:
            await unless_gone(self._client.call("DELETE", f"{self._path}/{placeholder.name}"))
            if self._may_stand:
                self._may_stand.pop(placeholder.name, None)

    async def _mark(self, name: str) -> None:
        """An autoscaler looks only at pods that a scheduler has refused."""
        condition = {**placeholders.UNSCHEDULABLE, "lastTransitionTime": timestamp()}
        status = {"status": {"conditions": [condition]}}
        await unless_gone(self._client.patch(f"{self._path}/{name}/status", status))
