"""The gangs, and how far each has come. All of it follows from the pods and the PodGroups."""

from collections import Counter
from collections.abc import Callable, Set
from contextlib import suppress
from typing import Literal, NamedTuple, TypeVar

from gpudeck.cluster.convert import may_be_ours, membership_of
from gpudeck.dialects.gangs import ATTEMPT_ANNOTATION, BOUND_ANNOTATION
from gpudeck.kube.objects import Pod
from gpudeck.kube.paths import COSCHEDULING_POD_GROUPS, VOLCANO_POD_GROUPS
from gpudeck.kube.pod_groups import PodGroup
from gpudeck.model.errors import InputError
from gpudeck.model.gangs import GangName, Membership, PodGroupSystem, Quorum
from gpudeck.model.settings import Settings

T = TypeVar("T")
Phase = Literal["waiting", "half-bound", "running", "degraded"]
"""A degraded gang has started, and lost members since."""

POD_GROUP_PATHS: dict[PodGroupSystem, str] = {
    "volcano": VOLCANO_POD_GROUPS,
    "coscheduling": COSCHEDULING_POD_GROUPS,
}


class Member(NamedTuple):
    membership: Membership
    node: str
    is_ours: bool
    is_gated: bool
    controller: str
    """A UID, or empty."""
    attempt: str
    """The one that bound it, or else the last that chose it."""


class Gang:
    """Its members that are neither finished nor being deleted, by UID.

    The tallies keep each question cheap, however many members there are.
    """

    def __init__(self, name: GangName) -> None:
        self.name = name
        self.bound: dict[str, Member] = {}
        self.waiting: dict[str, Member] = {}
        self.gated: dict[str, Member] = {}
        self.elsewhere: dict[str, Member] = {}
        """They wait for another scheduler, which may in turn be waiting for ours to be bound."""
        self.sizes, self.topologies = Counter[int](), Counter[str]()
        self.controllers, self.waiting_roles = Counter[str](), Counter[str]()
        self.present_roles = Counter[str]()
        """Of those that are bound or elsewhere."""
        self.waiting_attempts, self.bound_attempts = Counter[str](), Counter[str]()
        """The second has all that gpudeck bound, under "" if one was bound alone."""

    @property
    def members(self) -> int:
        return len(self.bound) + len(self.waiting) + len(self.gated) + len(self.elsewhere)

    @property
    def topology(self) -> str:
        return max(self.topologies, default="")

    def add(self, uid: str, member: Member) -> None:
        self._group_of(member)[uid] = member
        self._count(member, 1)

    def remove(self, uid: str, member: Member) -> None:
        del self._group_of(member)[uid]
        self._count(member, -1)

    def _group_of(self, member: Member) -> dict[str, Member]:
        if member.node:
            return self.bound
        if member.is_gated:
            return self.gated
        return self.waiting if member.is_ours else self.elsewhere

    def _count(self, member: Member, times: int) -> None:
        group, (_, size, role, topology) = self._group_of(member), member.membership
        _tally(self.sizes, size, times)
        _tally(self.topologies, topology, times)
        _tally(self.controllers, member.controller, times)
        if group is self.waiting:
            _tally(self.waiting_roles, role, times)
            _tally(self.waiting_attempts, member.attempt, times)
        elif group is not self.gated:
            _tally(self.present_roles, role, times)
        if group is self.bound and member.is_ours:
            _tally(self.bound_attempts, member.attempt, times)


class Progress(NamedTuple):
    minimum: Quorum | None
    """None while the gang's PodGroup does not exist."""
    missing: Quorum
    """What is not yet bound, or finished, of the minimum."""
    needed: Quorum
    """The waiting members that have to be bound together."""
    is_started: bool
    half_bound: str = ""
    """The attempt that has left the gang below its minimum, if one has."""

    @property
    def phase(self) -> Phase:
        if self.half_bound:
            return "half-bound"
        if self.missing.members or self.minimum is None:
            return "degraded" if self.is_started else "waiting"
        return "running"

    @property
    def holds_back(self) -> bool:
        """If not, its waiting members are placed one at a time, like any other pod."""
        return self.minimum is None or self.needed.members > 1 or bool(self.half_bound)


class Gangs:
    """The pods' observer passes each pod on to this. The other observers are its own."""

    def __init__(self, settings: Settings) -> None:
        self.by_name: dict[GangName, Gang] = {}
        self.changed: set[GangName] = set()
        """The gang controller empties it."""
        self.pod_groups = {each: PodGroups(each, self._touch) for each in POD_GROUP_PATHS}
        self.succeeded = _Succeeded(self._touch)
        self._members: dict[str, Member] = {}
        self._settings = settings

    def of(self, uid: object) -> Gang | None:
        member = self._members.get(uid) if isinstance(uid, str) else None
        return member and self.by_name[member.membership.gang]

    def named_by(self, pod: Pod) -> Gang | None:
        """Also for a pod that the watch has yet to show."""
        if (gang := self.of(pod.metadata.uid)) is not None:
            return gang
        membership = readable_membership(pod)
        return membership and self.by_name.get(membership.gang, Gang(membership.gang))

    def put(self, pod: Pod) -> None:
        self.remove(uid := pod.metadata.uid)
        if pod.is_leaving or (membership := readable_membership(pod)) is None:
            return
        node, owner = pod.spec.node_name, pod.controller
        self._members[uid] = member = Member(
            membership,
            node,
            may_be_ours(pod, self._settings),
            bool(pod.spec.scheduling_gates),
            owner.uid if owner else "",
            pod.metadata.annotations.get(BOUND_ANNOTATION if node else ATTEMPT_ANNOTATION, ""),
        )
        if membership.gang not in self.by_name:
            self.by_name[membership.gang] = Gang(membership.gang)
        self.by_name[membership.gang].add(uid, member)
        self._touch(membership.gang)

    def remove(self, uid: str) -> None:
        if member := self._members.pop(uid, None):
            gang = self.by_name[name := member.membership.gang]
            gang.remove(uid, member)
            if not gang.members:
                del self.by_name[name]
            self.changed.add(name)

    def keep_only(self, uids: Set[str]) -> None:
        for uid in self._members.keys() - uids:
            self.remove(uid)

    def pod_group(self, name: GangName) -> PodGroup | None:
        groups = self._groups_of(name)
        return groups.by_name.get(name) if groups else None

    def minimum(self, gang: Gang) -> Quorum | None:
        if (groups := self._groups_of(gang.name)) is None:
            # If members disagree, the largest size is the one that is safe for all of them.
            return Quorum(max(gang.sizes)) if gang.sizes else None
        if (group := groups.by_name.get(gang.name)) is None:
            return None if groups.is_installed else Quorum(1)
        members, by_role = group.spec.min_member, group.spec.min_task_member
        # As in Volcano, the roles' minimums count only if the group's own has room for them.
        return Quorum(members, by_role if sum(by_role.values()) <= members else {})

    def present(self, gang: Gang) -> Counter[str]:
        """By role, the members that count towards its minimum."""
        return gang.present_roles + self.succeeded.roles(gang)

    def progress(self, gang: Gang) -> Progress:
        minimum, succeeded = self.minimum(gang), self.succeeded.roles(gang)
        present = gang.present_roles + succeeded
        missing = (minimum or Quorum(0)).less(present.total(), present)
        if not (gang.bound_attempts or succeeded):
            return Progress(minimum, missing, missing, is_started=False)
        # Members that were lost are not waited for, since they may never be replaced.
        roles = dict(Counter(missing.by_role) & gang.waiting_roles)
        others = missing.members - sum(missing.by_role.values())
        needed = Quorum(min(len(gang.waiting), others + sum(roles.values())), roles)
        shared = gang.bound_attempts.keys() & gang.waiting_attempts.keys() - {""}
        half_bound = min(shared, default="") if needed.members else ""
        return Progress(minimum or Quorum(0), missing, needed, True, half_bound)

    def holds_back(self, pod: Pod) -> bool:
        """Whether the pod may be bound only together with others."""
        gang = self.named_by(pod)
        return gang is not None and self.progress(gang).holds_back

    def _groups_of(self, name: GangName) -> "PodGroups | None":
        return next((each for key, each in self.pod_groups.items() if key == name.source), None)

    def _touch(self, name: GangName) -> None:
        if name in self.by_name:
            self.changed.add(name)


class PodGroups:
    """An observer of one system's PodGroups."""

    def __init__(self, system: PodGroupSystem, on_change: Callable[[GangName], None]) -> None:
        self.by_name: dict[GangName, PodGroup] = {}
        self.is_installed = True
        """Without the CRD no PodGroup can come, so pods that name one do not wait for it."""
        self._system = system
        self._on_change = on_change

    def put(self, item: PodGroup) -> None:
        self.by_name[name := self._name_of(item)] = item
        self._on_change(name)

    def delete(self, item: PodGroup) -> None:
        self.by_name.pop(name := self._name_of(item), None)
        self._on_change(name)

    def keep_only(self, uids: Set[str], *, version: int) -> None:
        self.is_installed = True
        for gone in [each for each in self.by_name.values() if each.metadata.uid not in uids]:
            self.delete(gone)

    def not_installed(self) -> None:
        self.keep_only(set(), version=0)
        self.is_installed = False

    def _name_of(self, group: PodGroup) -> GangName:
        return GangName(group.metadata.namespace, group.metadata.name, self._system)


class _Succeeded:
    """An observer of the pods that have succeeded. A Job's last pods may be too few for a gang."""

    def __init__(self, on_change: Callable[[GangName], None]) -> None:
        self._members: dict[str, tuple[GangName, str, str]] = {}
        self._roles: dict[tuple[GangName, str], Counter[str]] = {}
        self._on_change = on_change

    def roles(self, gang: Gang) -> Counter[str]:
        """Only under a live member's controller, since an earlier run may have had this name."""
        by_controller = (self._roles.get((gang.name, each)) for each in gang.controllers)
        return sum(filter(None, by_controller), Counter[str]())

    def put(self, item: Pod) -> None:
        membership, owner, uid = readable_membership(item), item.controller, item.metadata.uid
        if membership and owner and uid not in self._members:
            self._members[uid] = membership.gang, owner.uid, membership.role
            self._count(*self._members[uid], 1)

    def delete(self, item: Pod) -> None:
        if known := self._members.pop(item.metadata.uid, None):
            self._count(*known, -1)

    def keep_only(self, uids: Set[str], *, version: int) -> None:
        for uid in self._members.keys() - uids:
            self._count(*self._members.pop(uid), -1)

    def _count(self, gang: GangName, controller: str, role: str, times: int) -> None:
        _tally(self._roles.setdefault((gang, controller), Counter()), role, times)
        if not self._roles[gang, controller]:
            del self._roles[gang, controller]
        self._on_change(gang)


def readable_membership(pod: Pod) -> Membership | None:
    """Filter refuses a pod whose annotations make no sense, so it is in no gang."""
    with suppress(InputError):
        return membership_of(pod)
    return None


def _tally(counts: Counter[T], key: T, times: int) -> None:
    counts[key] += times
    if not counts[key]:
        del counts[key]
