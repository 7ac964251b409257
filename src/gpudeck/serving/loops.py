"""Running a process's event loops: until a signal, in other threads, and without hogging them."""

import asyncio
import signal
import threading
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from gpudeck.kube.errors import KubeError
from gpudeck.model.errors import Error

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
    """Keeps a long background job to a part of its event loop's time, by default half."""

    def __init__(self, *, rest_factor: float = 1.0) -> None:
        self._rest_factor = rest_factor
        self._since_s = time.perf_counter()

    async def pause_if_due(self) -> None:
        if (worked_s := time.perf_counter() - self._since_s) > _SLICE_SECONDS:
            await asyncio.sleep(min(self._rest_factor * worked_s, 1.0))
            self._since_s = time.perf_counter()


def run_until_signalled(work: Coroutine[Any, Any, None]) -> bool:
    """SIGTERM, SIGINT and SIGHUP cancel it once, so that its cleanup runs. True if one came."""

    async def supervise() -> bool:
        task = asyncio.create_task(work)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(
                number, lambda: task.cancelling() or task.cancel()
            )
        with suppress(asyncio.CancelledError):
            await task
        return task.cancelled()

    import uvloop

    try:
        return uvloop.run(supervise())
    except* (Error, KubeError) as group:
        # Task groups wrap it, and it is to be shown as one line.
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from None
