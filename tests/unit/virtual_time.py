"""An event loop whose time jumps to the next timer, so that a test of minutes takes none."""

import asyncio
import functools
import math
import selectors
from datetime import UTC, datetime, timedelta
from unittest import mock

from gpudeck.clock import Clock


class _Jumping(selectors.DefaultSelector):
    now_s = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for ever"
        self.now_s += timeout
        return super().select(0)


def _new_loop():
    loop = asyncio.SelectorEventLoop(selector := _Jumping())
    loop.time = lambda: selector.now_s
    return loop


class FakeClock(Clock):
    def monotonic_s(self):
        return asyncio.get_running_loop().time()

    def now(self):
        return datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=self.monotonic_s())


def in_virtual_time(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        # A `Pacer` rests for as long as it has really worked, which a busy machine would stretch.
        with (
            mock.patch("gpudeck.serving.loops._SLICE_SECONDS", math.inf),
            asyncio.Runner(loop_factory=_new_loop) as runner,
        ):
            runner.run(test(*args, **kwargs))

    return run
