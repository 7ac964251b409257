"""Timeouts for a machine that may lack pytest-timeout, and whose card is paid for by the minute."""

import os
import signal
import subprocess
import threading
import time
from concurrent import futures
from contextlib import contextmanager
from functools import cache, partial

import pytest

TIER_SECONDS = float(os.environ.get("GPUDECK_GPU_TEST_SECONDS", 420))
_TEST_SECONDS = 100
_COMMAND_SECONDS = 90
_NVML_SECONDS = 30
# A test may clean up for this long even when the tier has no time left.
_GRACE_SECONDS = 5


def run(command, environment=None):
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=_COMMAND_SECONDS
    )


@cache
def _started_at():
    return time.monotonic()


def seconds_left():
    """The tier's time starts at the first call, since `make test` runs other tests before."""
    return TIER_SECONDS + _started_at() - time.monotonic()


@contextmanager
def alarm():
    """Fails the test that is running when its own time is up, or the tier's time is."""
    seconds = max(_GRACE_SECONDS, min(_TEST_SECONDS, seconds_left()))

    def fail(_signal, _frame):
        pytest.fail(f"the test timed out after {seconds:.0f} s")

    earlier_handler = signal.signal(signal.SIGALRM, fail)
    # The alarm repeats, since a `finally` block may wait for a process that cannot be killed.
    earlier_timer = signal.setitimer(signal.ITIMER_REAL, seconds, _GRACE_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *earlier_timer)
        signal.signal(signal.SIGALRM, earlier_handler)


class SourceOnThreads:
    """Makes each call to a card source on a thread, since no signal interrupts a call to NVML."""

    def __init__(self, source):
        self._source = source
        self._latest_call = None

    def __getattr__(self, name):
        return partial(self._call, getattr(self._source, name))

    def _call(self, method, *arguments):
        if self._latest_call and not self._latest_call.done():
            pytest.fail("NVML still hangs in an earlier call")
        call = futures.Future()
        self._latest_call = call

        def work():
            try:
                call.set_result(method(*arguments))
            except Exception as error:
                call.set_exception(error)

        # A daemon, unlike a pool's thread, does not keep pytest from exiting.
        threading.Thread(target=work, daemon=True).start()
        if not futures.wait([call], _NVML_SECONDS).done:
            pytest.fail(f"NVML timed out in {method.__name__} after {_NVML_SECONDS} s")
        return call.result()
