"""Which containers of a pod run at the same time, by Kubernetes' own rules."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, Protocol

from gpudeck.model.quantities import Quantity

Role = Literal["init", "sidecar", "app"]
Stages = tuple[frozenset[str], ...]


class Container(Protocol):
    """As much of a pod's container as the core needs."""

    @property
    def name(self) -> str: ...
    @property
    def role(self) -> Role: ...
    @property
    def limits(self) -> Mapping[str, Quantity]: ...


def stages_of(containers: Sequence[Container]) -> Stages:
    """The sets of containers that are alive together. `containers` is in start order.

    An init container runs beside the sidecars started before it. The last stage is every sidecar
    and app container.
    """
    stages = []
    lasting: set[str] = set()
    for container in containers:
        if container.role == "init":
            stages.append(frozenset({*lasting, container.name}))
        else:
            lasting.add(container.name)
    return (*stages, frozenset(lasting))


def peak(amounts: Mapping[str, int], stages: Iterable[frozenset[str]]) -> int:
    """The most of something that a pod uses at once, given each container's amount."""
    return max(sum(amounts.get(name, 0) for name in stage) for stage in stages)
