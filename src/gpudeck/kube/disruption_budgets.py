"""PodDisruptionBudgets (PDBs), and the evictions that they allow."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import field

from gpudeck.kube.objects import LabelSelector, Metadata, Object, Slim
from gpudeck.kube.selectors import selects
from gpudeck.kube.store import Store

# The API server refuses to evict a pod that two PDBs select.
SEVERAL = "several budgets"


class _Spec(Slim):
    selector: LabelSelector | None = None


class _Status(Slim):
    observed_generation: int = 0
    disruptions_allowed: int = 0
    expected_pods: int = 0
    desired_healthy: int = 0


class DisruptionBudget(Object):
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)

    @property
    def allowed(self) -> int:
        """How many more evictions the PDB allows. A PDB whose status is out of date allows none."""
        is_current = self.status.observed_generation >= self.metadata.generation
        return self.status.disruptions_allowed if is_current else 0


class DisruptionBudgets(Store[DisruptionBudget, DisruptionBudget]):
    def __init__(self) -> None:
        super().__init__(lambda pdb: pdb, "full_name", self._index)
        self.allowed: dict[str, int] = {SEVERAL: 0}
        """How many more evictions each PDB allows, by its full name."""
        self.generation = 0
        """This rises whenever a PDB is deleted, or allows more evictions than before."""
        self.assigned: dict[str, str] = {}
        """The answers of `covering` for pods whose labels are not at hand, by UID."""
        self._by_namespace: defaultdict[str, dict[str, DisruptionBudget]] = defaultdict(dict)

    def __iter__(self) -> Iterator[DisruptionBudget]:
        return iter(self.items.values())

    def covering(self, pod: Metadata) -> str:
        """Returns the pod's key in `allowed`, or an empty string if no PDB selects the pod."""
        if pod.uid in self.assigned:
            return self.assigned[pod.uid]
        if not (pdbs := self._by_namespace.get(pod.namespace)):
            return ""
        keys = [key for key, pdb in pdbs.items() if selects(pdb.spec.selector, pod.labels)]
        return SEVERAL if len(keys) > 1 else "".join(keys)

    def _index(self, name: str, old: DisruptionBudget | None, new: DisruptionBudget | None) -> None:
        if new:
            self.generation += new.allowed > self.allowed.get(name, 0)
            self._by_namespace[new.metadata.namespace][name] = new
            self.allowed[name] = new.allowed
        elif old:
            del self._by_namespace[old.metadata.namespace][name], self.allowed[name]
            self.generation += 1
