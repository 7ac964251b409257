"""Volcano's and coscheduling's PodGroups. The fields that both have mean the same."""

from msgspec import field

from gpudeck.kube.objects import Object, Slim


class PodGroupSpec(Slim):
    min_member: int = 0
    min_task_member: dict[str, int] = field(default_factory=dict)
    network_topology: Slim | None = None
    sub_group_policy: tuple[Slim, ...] = ()


class PodGroupStatus(Slim):
    phase: str = ""


class PodGroup(Object):
    spec: PodGroupSpec = field(default_factory=PodGroupSpec)
    status: PodGroupStatus = field(default_factory=PodGroupStatus)

    @property
    def ignored_fields(self) -> list[str]:
        """Those that are set, and that would change where Volcano puts the pods."""
        fields = {
            "networkTopology": self.spec.network_topology,
            "subGroupPolicy": self.spec.sub_group_policy,
        }
        return [name for name, value in fields.items() if value]
