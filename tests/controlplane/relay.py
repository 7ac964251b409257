"""A relay between gpudeck and the real API server, through which tests inject faults."""

import asyncio
import json
from contextlib import contextmanager, suppress

import aiohttp
from aiohttp import web

from gpudeck.snapshots.digest import KEY_HEADER


class Relay:
    def __init__(self, upstream):
        self._upstream = upstream
        self._watches = set()
        self._watches_may_pass = asyncio.Event()
        self._watches_may_pass.set()
        self.reset()

    def reset(self):
        self.requests = []
        self.watch_delay_s = 0
        self.watches_are_down = False
        self.watches_are_expired = False
        # async (request, forward) -> response, for whatever is not a watch.
        self.intercept = None

    async def start(self):
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=None)
        )
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def stop(self):
        self.cut_watches()
        await self._runner.cleanup()
        await self._session.close()

    def cut_watches(self):
        for watch in self._watches:
            watch.cancel()

    @contextmanager
    def watches_held(self):
        """gpudeck hears of no change until the block ends, however slow the machine is."""
        self._watches_may_pass.clear()
        try:
            yield
        finally:
            self._watches_may_pass.set()

    def writes_to_pods(self):
        return [path for method, path, _ in self.requests if method != "GET" and "/pods/" in path]

    async def _handle(self, request):
        body, query = await request.read(), dict(request.query)
        self.requests.append((request.method, request.path, query))

        async def forward():
            async with self._send(request, query, body) as answer:
                return web.Response(status=answer.status, body=await answer.read())

        try:
            if query.get("watch"):
                return await self._watch(request, query)
            return await (self.intercept(request, forward) if self.intercept else forward())
        except aiohttp.ClientError:
            return web.Response(status=502)

    def _send(self, request, query, body=None):
        names = ("Authorization", "Content-Type", KEY_HEADER)
        headers = {name: request.headers[name] for name in names if name in request.headers}
        url, tls = self._upstream.server + request.path, self._upstream.tls
        return self._session.request(
            request.method, url, params=query, data=body, headers=headers, ssl=tls
        )

    async def _watch(self, request, query):
        if self.watches_are_down:
            return web.Response(status=503)
        if self.watches_are_expired:
            status = {"code": 410, "message": "too old resource version"}
            return web.Response(text=json.dumps({"type": "ERROR", "object": status}) + "\n")
        loop, chunks = asyncio.get_running_loop(), asyncio.Queue()

        async def receive(answer):
            with suppress(aiohttp.ClientError):
                async for chunk in answer.content.iter_any():
                    chunks.put_nowait((loop.time() + self.watch_delay_s, chunk))
            chunks.put_nowait((0, b""))

        self._watches.add(asyncio.current_task())
        async with self._send(request, query) as answer:
            response = web.StreamResponse(status=answer.status)
            receiving = asyncio.create_task(receive(answer))
            try:
                with suppress(ConnectionError):
                    await response.prepare(request)
                    while (item := await chunks.get())[1]:
                        await asyncio.sleep(item[0] - loop.time())
                        await self._watches_may_pass.wait()
                        await response.write(item[1])
            finally:
                receiving.cancel()
                self._watches.discard(asyncio.current_task())
        return response
