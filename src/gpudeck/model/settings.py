"""The cluster-wide settings. The chart, the flags and the cluster file use the same names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self, get_type_hints

import msgspec

from gpudeck.model.errors import InputError, quoted, suggestion
from gpudeck.model.gangs import PodGroupSystem
from gpudeck.model.shapes import NodeShape, parse_shapes, without_unknown_keys
from gpudeck.model.taints import check_key

DialectName = Literal["native", "gpushare", "volcano", "hami", "vgpu", "mig"]
LevelPolicy = Literal["pack", "binpack", "spread"]
RenamableResource = Literal[
    "nvidia.com/gpu",
    "nvidia.com/gpumem",
    "nvidia.com/gpumem-percentage",
    "nvidia.com/gpucores",
    "nvidia.com/priority",
    "volcano.sh/vgpu-number",
    "volcano.sh/vgpu-memory",
    "volcano.sh/vgpu-memory-percentage",
    "volcano.sh/vgpu-cores",
]
_EXTENDED_RESOURCE = re.compile(
    r"(?!gpudeck\.io/|.*kubernetes\.io/)[a-z0-9]([-a-z0-9.]*[a-z0-9])?/[A-Za-z0-9]([-\w.]*[A-Za-z0-9])?",
    re.ASCII,
)

# While an older system runs beside gpudeck, this keeps its pods off the nodes that have moved.
NODE_TAINT = "gpudeck.io/node"


class Profiles(NamedTuple):
    """The names that gpudeck's kube-scheduler answers to, whichever settings are on."""

    every_node: str
    sampled: str
    cpu_pods: str


@dataclass(frozen=True, kw_only=True)
class Settings:
    dialects: tuple[DialectName, ...] = ("native", "gpushare", "volcano", "hami", "vgpu")
    """The vocabularies to accept. The native one is always accepted."""
    gpushare_unit: Literal["GiB", "MiB"] = "GiB"
    """The unit of gpushare's memory resource."""
    volcano_memory_factor: int = 1
    """MiB in one unit of Volcano's memory resources."""
    hami_memory_factor: int = 1
    """MiB in one unit of HAMi's memory resource."""
    resource_aliases: dict[str, RenamableResource] = field(default_factory=dict)
    """Your own names for HAMi's or vgpu's resources, each with the name that it stands for."""
    device_classes: tuple[str, ...] = ()
    """The DeviceClasses whose claims gpudeck reads as a dialect."""
    node_policy: LevelPolicy = "pack"
    """How a pod that names no policy gets its node."""
    card_policy: LevelPolicy = "pack"
    """How it gets its cards on that node."""
    take_nvidia_gpu: bool = False
    """Also place pods that ask only for NVIDIA's own resource, as whole cards."""
    take_volcano_gangs: bool = False
    """Also place GPU pods that name a Volcano PodGroup or queue."""
    take_pod_groups: tuple[PodGroupSystem, ...] = ()
    """The systems whose scheduler is gone. gpudeck places all pods of their PodGroups."""
    take_cpu_pods: bool = False
    """Also place pods that want no card, so that their CPU and memory strand fewer cards."""
    sample_nodes: bool = False
    """Have kube-scheduler examine only 100 nodes for most GPU pods, for speed at a large size."""
    gang_timeout_seconds: int = 60
    """How long a gang's members may take to reach their Bindings, or stay half bound."""
    reserve_after_seconds: int = 600
    """How long a pod or a gang may wait before room is gathered for it. 0 turns that off."""
    delivery: Literal["env", "device-plugin", "dra"] = "env"
    """How a grant reaches its container."""
    device_list_strategy: Literal["envvar", "volume-mounts", "cdi-cri"] = "envvar"
    """How the device plugin names cards to the runtime."""
    webhook: bool = True
    """Whether there is a webhook. Only the device plugin can do without."""
    gpushare_routes: bool = False
    """Serve gpushare's own routes, for the cluster's scheduler to call."""
    scheduler_name: str = "gpudeck"
    """The name of gpudeck's own kube-scheduler."""
    runtime_class_name: str = ""
    """The RuntimeClass to give GPU pods, where NVIDIA's runtime is not the default."""
    tolerated_taints: tuple[str, ...] = ()
    """The keys of taints that every GPU pod is to tolerate, such as a GPU pool's."""
    hide_cards: bool | Literal["auto"] = "auto"
    """Hide the cards from pods that ask for none. auto does so where they could see the cards."""
    lost_card_policy: Literal["report", "evict"] = "report"
    """What becomes of a controller's pod when its card has vanished."""
    preemption: bool = True
    """Evict pods of lower priority, and pods on borrowed room, to make room on a card."""
    teamless: Literal["protected", "borrow"] = "protected"
    """Whether a team may reclaim its guarantee from pods of no team."""
    disruption_budgets: Literal["strict", "best-effort"] = "strict"
    """Whether preemption may break a disruption budget, where nothing else makes room."""
    enforcement: Literal["auto", "watchdog", "limiter", "none"] = "auto"
    """What holds a container to its share. auto takes what has passed a probe on the node."""
    driver_limit: bool = False
    """Also have the driver hold it, which takes R615 and cgroup v2."""
    over_share_policy: Literal["protect", "report", "evict"] = "protect"
    """What becomes of a pod over its share. protect evicts it only if it harms a neighbour."""
    unenforced_namespaces: tuple[str, ...] = ()
    """Namespaces whose shares are only reserved."""
    node_selector: dict[str, str] = field(default_factory=dict)
    """Labels that a node needs for gpudeck to use its cards."""
    namespace_selector: dict[str, Any] = field(default_factory=dict)
    """A label selector for the namespaces whose pods gpudeck takes."""
    node_shapes: list[Any] = field(default_factory=list)
    """The nodes that an autoscaler can add, cheapest first. As a flag, each is JSON."""
    node_timeout_seconds: int = 900
    """How long a node may take, from being asked for until it takes pods."""

    def checked(self) -> Self:
        if not all(
            1 <= each <= 1024 for each in (self.volcano_memory_factor, self.hami_memory_factor)
        ):
            raise InputError("volcanoMemoryFactor and hamiMemoryFactor must be from 1 to 1024")
        if not 1 <= self.gang_timeout_seconds <= 3600:
            raise InputError("gangTimeoutSeconds must be from 1 to 3600")
        if self.reserve_after_seconds < 0:
            raise InputError("reserveAfterSeconds may not be negative; 0 turns it off")
        if not self.webhook and (self.delivery != "device-plugin" or self.hide_cards is True):
            raise InputError("with no webhook, delivery must be device-plugin and hideCards false")
        if self.delivery == "dra" and self.driver_limit:
            raise InputError("driverLimit needs NVIDIA's runtime, which delivery dra goes without")
        if not self.webhook and self.enforcement == "limiter":
            raise InputError("the limiter reaches pods through the webhook, so it needs that")
        if not self.webhook and self.tolerated_taints:
            raise InputError("toleratedTaints reach pods through the webhook, so they need that")
        if not self.webhook and self.resource_aliases:
            raise InputError("resourceAliases are translated by the webhook, so they need that")
        if not self.webhook and self.device_classes:
            raise InputError("claims are translated by the webhook, so deviceClasses need that")
        if not self.webhook and (self.take_cpu_pods or self.sample_nodes):
            raise InputError("takeCpuPods and sampleNodes route pods by the webhook, so need that")
        for alias in self.resource_aliases:
            if not is_resource_alias(alias):
                raise InputError(
                    f"resourceAliases: {quoted(alias)} is no name for another system's resource; "
                    "write one such as nvidia.com/vgpu"
                )
        for key in self.tolerated_taints:
            check_key(key)
        if not 1 <= self.node_timeout_seconds <= 86_400:
            raise InputError("nodeTimeoutSeconds must be from 1 to 86400")
        parse_shapes(self.node_shapes)
        return self

    @cached_property
    def shapes(self) -> tuple[NodeShape, ...]:
        return parse_shapes(self.node_shapes)

    def shape_of(self, labels: Mapping[str, str]) -> NodeShape | None:
        """That of a node with these labels."""
        return next((each for each in self.shapes if each.has(labels)), None)

    @cached_property
    def profiles(self) -> Profiles:
        name = self.scheduler_name
        return Profiles(name, f"{name}-sampled", f"{name}-cpu")

    @property
    def takes_volcano_pods(self) -> bool:
        return self.take_volcano_gangs or "volcano" in self.take_pod_groups

    def usual_name(self, resource: str) -> str:
        return self.resource_aliases.get(resource, resource)

    def enforces(self, namespace: str) -> bool:
        return self.enforcement != "none" and namespace not in self.unenforced_namespaces

    @property
    def probes_nodes(self) -> bool:
        return self.enforcement == "auto" and self.webhook

    @property
    def uses_limiter(self) -> bool:
        """Whether the limiter may be loaded into pods on any node."""
        return self.probes_nodes or self.enforcement == "limiter"

    @property
    def hides_cards(self) -> bool:
        if self.hide_cards != "auto":
            return self.hide_cards
        # Under the other strategies NVIDIA's runtime ignores a container's own list of cards.
        reads_variable = self.device_list_strategy == "envvar"
        return self.webhook and reads_variable and not self.runtime_class_name

    @property
    def uses_driver_limits(self) -> bool:
        return self.driver_limit and self.enforcement != "none"

    def has_driver_limit(self, namespace: str) -> bool:
        return self.uses_driver_limits and self.enforces(namespace)

    @classmethod
    def from_mapping(cls, written: Mapping[str, Any], *, ignore_unknown: bool = False) -> Self:
        return cls.unchecked(written, ignore_unknown=ignore_unknown).checked()

    @classmethod
    def unchecked(cls, written: Mapping[str, Any], *, ignore_unknown: bool = False) -> Self:
        """Each value is of the right type, but they may not go together."""
        types = get_type_hints(cls)
        names = {_camel_case(name): name for name in types}
        values = {}
        for key, value in written.items():
            if key not in names:
                if ignore_unknown:
                    continue
                raise InputError(f"{quoted(key)} is no setting; {suggestion(str(key), names)}")
            try:
                values[names[key]] = msgspec.convert(value, types[names[key]])
            except msgspec.ValidationError as error:
                raise InputError(f"{key}: {error}{_allowed(types[names[key]])}") from None
        if ignore_unknown:
            values["node_shapes"] = list(map(without_unknown_keys, values.get("node_shapes", ())))
        return cls(**values)

    def to_mapping(self) -> dict[str, Any]:
        return {_camel_case(each.name): getattr(self, each.name) for each in fields(self)}


def is_resource_alias(name: str) -> bool:
    return len(name) <= 253 and _EXTENDED_RESOURCE.fullmatch(name) is not None


def _camel_case(name: str) -> str:
    return re.sub(r"_(.)", lambda letter: letter[1].upper(), name)


def _allowed(kind: Any) -> str:
    described = msgspec.inspect.type_info(kind)
    if isinstance(described, msgspec.inspect.UnionType):
        return "; use true, false or auto"
    described = getattr(described, "item_type", getattr(described, "value_type", described))
    if isinstance(described, msgspec.inspect.LiteralType):
        return f"; use {' or '.join(map(str, described.values))}"
    return ""
