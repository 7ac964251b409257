"""PodDisruptionBudgets."""

from collections import defaultdict
from collections.abc import Iterator, Set

from msgspec import field

from gpudeck.kube.objects import LabelSelector, Metadata, Object, Slim
from gpudeck.kube.selectors import selects

# The API server refuses to evict a pod that has two budgets.
SEVERAL = "several budgets"


class _Spec(Slim):
    selector: LabelSelector | None = None


class _Status(Slim):
    observed_generation: int = 0
    disruptions_allowed: int = 0


class DisruptionBudget(Object):
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)

    @property
    def allowed(self) -> int:
        """How many more pods it lets go."""
        is_current = self.status.observed_generation >= self.metadata.generation
        return self.status.disruptions_allowed if is_current else 0


class DisruptionBudgets:
    """An observer of them all."""

    def __init__(self) -> None:
        self.allowed: dict[str, int] = {SEVERAL: 0}
        """By full name, how many more pods each lets go."""
        self.generation = 0
        """Goes up whenever a budget allows more than it did."""
        self.assigned: dict[str, str] = {}
        """By UID, the answer of `covering` for pods whose labels are not at hand."""
        self._by_namespace: defaultdict[str, dict[str, DisruptionBudget]] = defaultdict(dict)

    def __iter__(self) -> Iterator[DisruptionBudget]:
        return (each for budgets in self._by_namespace.values() for each in budgets.values())

    def covering(self, pod: Metadata) -> str:
        """A key of `allowed`, or nothing."""
        if pod.uid in self.assigned:
            return self.assigned[pod.uid]
        if not (budgets := self._by_namespace.get(pod.namespace)):
            return ""
        keys = [key for key, each in budgets.items() if selects(each.spec.selector, pod.labels)]
        return SEVERAL if len(keys) > 1 else "".join(keys)

    def put(self, item: DisruptionBudget) -> None:
        self.generation += item.allowed > self.allowed.get(item.full_name, 0)
        self._by_namespace[item.metadata.namespace][item.full_name] = item
        self.allowed[item.full_name] = item.allowed

    def delete(self, item: DisruptionBudget) -> None:
        self._by_namespace[item.metadata.namespace].pop(item.full_name, None)
        self.allowed.pop(item.full_name, None)
        self.generation += 1

    def keep_only(self, uids: Set[str], *, version: int) -> None:
        for budgets in self._by_namespace.values():
            for gone in [each for each in budgets.values() if each.metadata.uid not in uids]:
                self.delete(gone)
