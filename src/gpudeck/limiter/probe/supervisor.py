"""`gpudeck-probe TIER`, which runs the trials in a child so that it outlives a crash or a hang.

Status 0 means that the limit is proven. With status 1, the whole output is one sentence that says
why not. That sentence becomes the pod's termination message.
"""

import argparse
import os
import signal
import subprocess
import sys
from contextlib import suppress

from gpudeck.limiter.probe.progress import LAST_STEP, comes_true, last_report

_SHARE_VARIABLE = "GPUDECK_MEMORY_MIB"
_TIMEOUT_SECONDS = 60.0


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="gpudeck-probe",
        description=f"Proves that this container is held to its share, ${_SHARE_VARIABLE}.",
    )
    parser.add_argument("tier", choices=("limiter", "driver"), help="what should set the limit")
    parser.add_argument("--timeout-seconds", type=float, default=_TIMEOUT_SECONDS)
    arguments = parser.parse_args()
    share_mib = os.environ.get(_SHARE_VARIABLE, "")
    if not share_mib.isdecimal():
        sys.exit(f"while reading the share, {_SHARE_VARIABLE} held no number")
    if failure := _run_trials(arguments.tier, share_mib, arguments.timeout_seconds):
        sys.exit(failure)
    print(f"the {arguments.tier} holds this container to {share_mib} MiB")


def _run_trials(tier: str, share_mib: str, timeout_seconds: float) -> str | None:
    """Returns the sentence that says why the trials failed, or None if they passed."""
    # A container's first process ignores each signal for which it has no handler.
    stops: list[int] = []
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, lambda number, _: stops.append(number))
    reading, writing = os.pipe()
    trials = subprocess.Popen(
        [sys.executable, "-m", "gpudeck.limiter.probe.trials", tier, share_mib, str(writing)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=[writing],
        start_new_session=True,
        # The pod has nowhere to keep compiled kernels.
        env=os.environ | {"CUDA_CACHE_DISABLE": "1"},
    )
    comes_true(lambda: stops or trials.poll() is not None, timeout_seconds)
    status = trials.poll()
    # Nothing waits for the killed processes, since a process inside the driver may never end.
    with suppress(ProcessLookupError):
        os.killpg(trials.pid, signal.SIGKILL)
    step, problem = last_report(_written_to(reading))
    if status == 0 and step == LAST_STEP:
        return None
    if stops:
        problem = "the probe was told to stop"
    return f"while {step}, {problem or _describe_end(status, timeout_seconds)}"


def _written_to(pipe: int) -> str:
    os.set_blocking(pipe, False)
    try:
        return os.read(pipe, 1 << 16).decode(errors="replace")
    except BlockingIOError:
        return ""


def _describe_end(status: int | None, timeout_seconds: float) -> str:
    if status is None:
        return f"the process hung, and was killed after {timeout_seconds:g} s"
    if status < 0:
        return f"the process crashed with signal {-status} ({signal.strsignal(-status)})"
    return f"the process ended early with status {status}"
