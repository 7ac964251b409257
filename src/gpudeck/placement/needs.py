"""A pod, as placement sees it."""

from dataclasses import dataclass

from gpudeck.model.grants import Charge
from gpudeck.model.requests import Request
from gpudeck.placement.allocations import Allocation


@dataclass(frozen=True, slots=True)
class PodNeeds:
    request: Request
    cpu_milli: int = 0
    memory_mib: int = 0
    namespace: str = ""
    workload: str = ""
    """The same for all replicas of one workload."""

    def on(self, node: str, charges: tuple[Charge, ...] = ()) -> Allocation:
        return Allocation(
            node, charges, self.cpu_milli, self.memory_mib, self.namespace, self.workload
        )
