"""A bound on the work for one pod. Packing is NP-hard, and a slow filter stalls every other pod.

Work is counted, not timed, so that a command and the scheduler come to the same answer.
"""

from dataclasses import dataclass

# A unit is about one card weighed for one container, which takes some 5 microseconds.
UNITS_PER_POD = 10_000
UNITS_PER_PREEMPTION = 60_000


class EffortSpent(Exception):
    pass


@dataclass
class Effort:
    limit: int = UNITS_PER_POD
    used: int = 0

    @property
    def is_spent(self) -> bool:
        return self.used >= self.limit

    def spend(self, units: int) -> None:
        """Pays for work that cannot be done in part. Raises `EffortSpent` if too little is left."""
        if units and self.used + units > self.limit:
            raise EffortSpent
        self.used += units
