"""The time. It is passed to whatever needs it, so that tests can supply their own."""

import time
from datetime import UTC, datetime

# Unlike CLOCK_MONOTONIC it counts while the machine is suspended, which a lease depends on.
_STEADY = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


class Clock:
    def monotonic_s(self) -> float:
        return time.clock_gettime(_STEADY)

    def now(self) -> datetime:
        return datetime.now(UTC)
