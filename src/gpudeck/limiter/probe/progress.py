"""How the trials tell the supervisor which step they are at, and what went wrong."""

import os
import time
from collections.abc import Callable

FIRST_STEP = "starting the trials"
LAST_STEP = "exiting"
_POLL_SECONDS = 0.02


class Failure(Exception):
    """The message completes a sentence that begins with the step."""


class Progress:
    """Writes one line for each step, before the step runs, since a crash would leave no chance."""

    def __init__(self, pipe: int) -> None:
        self._pipe = pipe
        self._step = FIRST_STEP

    def begin(self, step: str) -> None:
        self._step = step
        os.write(self._pipe, f"{step}\t\n".encode())

    def fail(self, problem: str) -> None:
        os.write(self._pipe, f"{self._step}\t{' '.join(problem.split())}\n".encode())


def last_report(written: str) -> tuple[str, str]:
    """Returns the last step that began, and its problem, which is empty if none was reported."""
    lines = written.splitlines()
    step, _, problem = (lines[-1] if lines else FIRST_STEP).partition("\t")
    return step, problem


def comes_true(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
