"""Runs a process's event loops: until a signal, in other threads, and without hogging them."""

import asyncio
import logging
import signal
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

from gpudeck.kube.errors import KubeError
from gpudeck.kube.isolation import isolated
from gpudeck.model.errors import Error

log = logging.getLogger(__name__)

T = TypeVar("T")

_SLICE_SECONDS = 0.005
# A step that has computed for long is followed by a pause of this multiple of that time.
_REST_FACTOR = 5
_LONGEST_REST_SECONDS = 30.0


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
        self.worked_s = 0.0
        """How long the job has run between its pauses."""
        self._rest_factor = rest_factor
        self._since_s = time.perf_counter()

    async def pause_if_due(self) -> None:
        if (worked_s := time.perf_counter() - self._since_s) > _SLICE_SECONDS:
            self.worked_s += worked_s
            await asyncio.sleep(min(self._rest_factor * worked_s, 1.0))
            self._since_s = time.perf_counter()


@contextmanager
def logging_failures(what: str) -> Iterator[None]:
    """Logs a failure instead of raising it. The API server's errors get no traceback."""
    with isolated(what):
        try:
            yield
        except KubeError as error:
            log.warning("%s failed: %s", what, error)


async def repeat(what: str, step: Callable[[], Awaitable[float | None]], period_s: float) -> None:
    """Runs a step for ever. A failure is logged, and the step is tried again after its period.

    A step that computes much returns how many seconds it computed for. The pause then grows, so
    that the step cannot hog the scheduler in a large cluster.
    """
    while True:
        busy_s = None
        with logging_failures(what):
            busy_s = await step()
        await asyncio.sleep(max(period_s, min(_LONGEST_REST_SECONDS, _REST_FACTOR * (busy_s or 0))))


def run_until_signalled(work: Coroutine[Any, Any, None]) -> bool:
    """A signal cancels the work once, so that its cleanup runs. Returns whether a signal came."""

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
        # Task groups wrap the error, which has to be shown as one line.
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from None
