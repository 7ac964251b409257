"""A RuntimeClass, cut down to what the API server adds to the pods that name the class."""

from msgspec import field

from gpudeck.kube.objects import Object, Quantity, Slim, Toleration


class Overhead(Slim):
    pod_fixed: dict[str, Quantity] = field(default_factory=dict)


class Scheduling(Slim):
    node_selector: dict[str, str] = field(default_factory=dict)
    tolerations: tuple[Toleration, ...] = ()


class RuntimeClass(Object):
    overhead: Overhead = field(default_factory=Overhead)
    scheduling: Scheduling = field(default_factory=Scheduling)
