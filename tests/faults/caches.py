"""Compares what a kube-scheduler has been shown with what the API server holds.

On SIGUSR2, kube-scheduler writes its cache and its queue to its log. The cache lags, so the
comparison first creates a bound pod as a *marker*. A watch keeps its order, and so a cache that
has the marker has to have every pod that was bound earlier. Nothing here imports gpudeck.
"""

import asyncio
import json
import os
import re
import signal
import time
import uuid
from typing import NamedTuple

from tests.waiting import PATIENCE_SECONDS, eventually

QUEUE = "the queue"
_MARKERS = "/api/v1/namespaces/default/pods"
_PAUSE_SECONDS = 0.3
# klog writes a value of several lines between "<" and " >", and indents each line with a tab.
_DUMP = re.compile(
    r'"Dump of cached NodeInfo" nodes=(?:""|<\n(?P<nodes>(?:\t.*\n)*) >)\n(?s:.*?)'
    r'"Dump of scheduling queue" .*pods=(?:""|<\n(?P<queue>(?:\t.*\n)*) >)\n'
)
_POD = re.compile(r"name: (\S+), namespace: \S+, uid: (\S+),")


class Place(NamedTuple):
    name: str
    uid: str
    where: str
    """A node's name, or QUEUE for a pod that has no node."""


def read_dump(log):
    """Returns the places of the pods in the log's first whole dump, or None if it has none."""
    if not (dump := _DUMP.search(log)):
        return None
    places = {Place(*pod, QUEUE) for pod in _POD.findall(dump["queue"] or "")}
    for section in (dump["nodes"] or "").split("\tNode name: ")[1:]:
        node = section.partition("\n")[0]
        scheduled = section.partition("\tNominated Pods")[0]
        places |= {Place(*pod, node) for pod in _POD.findall(scheduled)}
    return places


class Comparison:
    def __init__(self, client, kube_scheduler, is_leading, *, surplus_lasts_s=PATIENCE_SECONDS):
        """`is_leading` is an async function that answers for the kube-scheduler's replica."""
        self.compared = 0
        """The number of bound pods that the cache had to have."""
        self._client = client
        self._process = kube_scheduler
        self._is_leading = is_leading
        self._surplus_lasts_s = surplus_lasts_s

    async def differences(self, *, marker_node):
        """Returns a line for each difference that lag cannot explain."""
        bound = {place for place in await self._list() if place.where != QUEUE}
        name = f"marker-{uuid.uuid4().hex[:8]}"
        spec = {"nodeName": marker_node, "containers": [{"name": "main", "image": "none"}]}
        await self._client.create(_MARKERS, {"metadata": {"name": name}, "spec": spec})
        lines = await self._missing(bound, marker=name)
        await self._client.call("DELETE", f"{_MARKERS}/{name}", {"gracePeriodSeconds": 0})
        lines += await self._surplus()
        return [f"{self._process.name} {line}" for line in lines]

    async def _missing(self, bound, *, marker):
        deadline_s = time.monotonic() + PATIENCE_SECONDS
        while marker not in {place.name for place in await self._dump()}:
            if time.monotonic() > deadline_s:
                return ["has stopped following the pods"]
            await asyncio.sleep(_PAUSE_SECONDS)
        # The pods of a new list enter the cache one by one, and the marker need not be the last.
        await asyncio.sleep(_PAUSE_SECONDS)
        dumped = await self._dump()
        stayed = bound & await self._list()
        self.compared = len(stayed)
        return [f"lacks {place.name} on {place.where}" for place in sorted(stayed - dumped)]

    async def _surplus(self):
        """A pod is in the cache before its Binding, so a surplus counts only if it lasts."""
        deadline_s = time.monotonic() + self._surplus_lasts_s
        lasting = await self._unexplained()
        while lasting and time.monotonic() < deadline_s:
            await asyncio.sleep(_PAUSE_SECONDS)
            lasting &= await self._unexplained()
        return [f"keeps {place.name} in {place.where}" for place in sorted(lasting)]

    async def _unexplained(self):
        dumped = await self._dump()
        listed = await self._list()
        if not await self._is_leading():
            listed = {place for place in listed if place.where != QUEUE}
        return dumped - listed

    async def _list(self):
        query = {"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}
        listed = json.loads(await self._client.call("GET", "/api/v1/pods", query=query))
        return {
            Place(metadata["name"], metadata["uid"], pod["spec"].get("nodeName", QUEUE))
            for pod in listed["items"]
            for metadata in [pod["metadata"]]
        }

    async def _dump(self):
        written, signalled_s = "", 0

        async def look():
            nonlocal written, signalled_s
            written += log.read()
            if (places := read_dump(written)) is not None:
                return [places]
            # A kube-scheduler that is still starting ignores the signal.
            if time.monotonic() > signalled_s + 2:
                os.kill(self._process.pid, signal.SIGUSR2)
                signalled_s = time.monotonic()
            return None

        with self._process.log.open(errors="replace") as log:
            log.seek(0, os.SEEK_END)
            (places,) = await eventually(look, f"a dump by {self._process.name}")
        return places
