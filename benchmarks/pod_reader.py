"""A stand-in for kube-scheduler's pod informer, which lists and watches through gpudeck's proxy."""

import asyncio
import ssl
from collections import defaultdict
from pathlib import Path

import aiohttp
import msgspec

from gpudeck.kube.objects import Pod
from gpudeck.kube.paths import PODS
from gpudeck.kube.watching import Page, WatchEvent, lines_of


class PodReader:
    def __init__(self, session: aiohttp.ClientSession, port: int, keys: Path) -> None:
        self._session = session
        self._url = f"https://127.0.0.1:{port}{PODS}"
        self._tls = ssl.create_default_context(cafile=keys / "ca.crt")
        self._tls.load_cert_chain(keys / "tls.crt", keys / "tls.key")
        self._version = ""
        self._nominations = defaultdict[str, asyncio.Future[str]](asyncio.Future)
        """Each pod's nominated node, by the pod's UID."""

    async def until_listening(self) -> None:
        while True:
            try:
                async with self._session.get(self._url.replace(PODS, "/version"), ssl=self._tls):
                    return
            except aiohttp.ClientConnectorError:
                await asyncio.sleep(0.02)

    async def list_pods(self) -> tuple[int, int]:
        """Counts the pods and their bytes. No pod is decoded, so that the proxy sets the pace."""
        pods = size_bytes = 0
        query = {"limit": "500"}
        while True:
            async with self._session.get(self._url, params=query, ssl=self._tls) as answer:
                answer.raise_for_status()
                body = await answer.read()
            page = msgspec.json.decode(body, type=Page[msgspec.Raw])
            pods += len(page.items)
            size_bytes += len(body)
            self._version = page.metadata.resource_version
            if not page.metadata.next_page:
                return pods, size_bytes
            query["continue"] = page.metadata.next_page

    async def watch(self) -> None:
        """Resumes each watch that ends, and fails if the proxy asks for a new list."""
        while True:
            query = {"watch": "true", "resourceVersion": self._version}
            async with self._session.get(self._url, params=query, ssl=self._tls) as answer:
                answer.raise_for_status()
                async for lines in lines_of(answer):
                    for line in lines:
                        self._read(msgspec.json.decode(line, type=WatchEvent))

    async def nominated_node(self, uid: str) -> str:
        async with asyncio.timeout(60):
            return await self._nominations[uid]

    def _read(self, event: WatchEvent) -> None:
        pod = msgspec.json.decode(event.object, type=Pod)
        self._version = pod.metadata.resource_version
        node = pod.status.nominated_node_name
        if node and not (nomination := self._nominations[pod.metadata.uid]).done():
            nomination.set_result(node)
