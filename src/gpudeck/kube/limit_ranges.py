"""LimitRanges, which bound the resources of each container and of each pod in a namespace."""

from msgspec import field

from gpudeck.kube.objects import Object, Quantity, Slim


class Limit(Slim):
    type: str = ""
    min: dict[str, Quantity] = field(default_factory=dict)
    max: dict[str, Quantity] = field(default_factory=dict)


class _Spec(Slim):
    limits: tuple[Limit, ...] | None = None


class LimitRange(Object):
    spec: _Spec = field(default_factory=_Spec)
