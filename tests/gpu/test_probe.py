"""The probe by which a node proves the limiter, on a real card."""

import sys

from tests.gpu.timeouts import run

PROBE = [sys.executable, "-m", "gpudeck.limiter.probe", "limiter"]
SHARE_MIB = 2048
GRANT = {"GPUDECK_MEMORY_MIB": str(SHARE_MIB)}


def test_the_probe_passes_under_the_limiter(rig):
    ran = run(PROBE, rig.share(SHARE_MIB) | GRANT)
    assert ran.returncode == 0, ran.stdout + ran.stderr


def test_the_probe_fails_without_the_limiter(rig):
    ran = run(PROBE, rig.environment | GRANT)
    assert ran.returncode == 1, ran.stdout + ran.stderr
    # A probe that could not even start would have the same status.
    assert "instead of the share of 2,048 MiB" in ran.stderr
