"""Sharing time with placement, which keeps its event loop busy for as long as a decision takes."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

T = TypeVar("T")

_SLICE_SECONDS = 0.005


class Loop:
    """An event loop, as another thread's coroutines can use it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))


@asynccontextmanager
async def loop_in_thread(name: str) -> AsyncIterator[Loop]:
    import uvloop

    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name=name, daemon=True)
    thread.start()
    try:
        yield Loop(loop)
    finally:
        loop.call_soon_threadsafe(loop.stop)
        await asyncio.to_thread(thread.join)
        loop.close()


class Pacer:
    """Keeps a long background job to half of its event loop's time."""

    def __init__(self) -> None:
        self._since_s = time.monotonic()

    async def pause_if_due(self) -> None:
        if (worked_s := time.monotonic() - self._since_s) > _SLICE_SECONDS:
            await asyncio.sleep(min(worked_s, 1.0))
            self._since_s = time.monotonic()
