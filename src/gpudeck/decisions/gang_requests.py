"""A gang's waiting members as the planner takes them, and why a gang cannot be planned yet."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from gpudeck.cluster.gangs import Gang, Progress
from gpudeck.cluster.node_filters import KubeFilters
from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.gang_plans import GangPlan, GangRequest, WaitingMember
from gpudeck.decisions.placing import Candidates
from gpudeck.kube.affinity import affinity_terms, may_name
from gpudeck.kube.fit_errors import lacks_only_host_room
from gpudeck.kube.objects import Pod
from gpudeck.kube.selectors import unchecked
from gpudeck.model.gangs import MAX_GANG_SIZE
from gpudeck.model.reasons import Reason, ReasonCode
from gpudeck.placement.needs import PodNeeds

# Whatever gpudeck tells kube-scheduler about a member has these words. So a member whose condition
# lacks them was turned away by kube-scheduler itself.
_OURS = "its gang"


def gang_reason(code: ReasonCode, rest: str) -> Reason:
    """It holds no count, since each new message is a write to every member."""
    return Reason(code, f"{_OURS} {rest}")


STARTING = gang_reason(ReasonCode.GANG_STARTING, "is being placed")
MAKING_ROOM = gang_reason(ReasonCode.GANG_STARTING, "waits for other pods to leave its room")
BEING_EVICTED = gang_reason(ReasonCode.GANG_INCOMPLETE, "is being evicted, and will start anew")
MEMBER_REFUSED = gang_reason(ReasonCode.GANG_DOES_NOT_FIT, "has a member that no node would take")
_NO_POD_GROUP = gang_reason(ReasonCode.GANG_INCOMPLETE, "has no PodGroup yet")
_TOO_FEW = gang_reason(ReasonCode.GANG_INCOMPLETE, "waits for more members")
NO_ROOM = gang_reason(ReasonCode.GANG_DOES_NOT_FIT, "does not fit as a whole")
_TOO_LARGE = gang_reason(
    ReasonCode.GANG_DOES_NOT_FIT, f"is larger than the {MAX_GANG_SIZE:,} pods that gpudeck allows"
)
_BESIDES_ROOM = (
    gang_reason(ReasonCode.OVER_TEAM_LIMIT, "would pass its team's limit"),
    gang_reason(ReasonCode.OVER_QUOTA, "would pass its namespace's quota"),
    gang_reason(ReasonCode.ROOM_FOR_ANOTHER_TEAM, "waits behind another team's pods"),
)


def why_incomplete(gang: Gang, progress: Progress) -> Reason | None:
    if progress.minimum is None:
        return _NO_POD_GROUP
    if progress.needed.members > MAX_GANG_SIZE:
        return _TOO_LARGE
    return _TOO_FEW if progress.needed.less(len(gang.waiting), gang.waiting_roles).members else None


def why_unplanned(plan: GangPlan) -> Reason:
    codes = {each.code for each in plan.reasons}
    return next((each for each in _BESIDES_ROOM if each.code in codes), NO_ROOM)


def is_turned_away(pod: Pod) -> bool:
    """Whether kube-scheduler last found no node for the member without asking gpudeck."""
    return bool(pod.why_unscheduled) and _OURS not in pod.why_unscheduled


def may_yet_pass(state: ClusterState, gang: Gang, pod: Pod) -> bool:
    """For a member that was turned away: whether it lacks only room, or members to be near."""
    if lacks_only_host_room(pod.why_unscheduled) and not unchecked(pod.spec):
        return True
    others = (state.pods.unbound[uid] for uid in gang.waiting if uid != pod.metadata.uid)
    terms = affinity_terms(pod)
    return bool(terms) and any(may_name(pod, term, other) for other in others for term in terms)


def barred_nodes(
    state: ClusterState, pod: Pod, needs: PodNeeds, offered: Candidates
) -> frozenset[str]:
    """The nodes that kube-scheduler may go on refusing the member, however much room they have."""
    if affinity_terms(pod):
        return frozenset()
    table = state.ledger.table
    barred = ~offered.mask(table) & (True if unchecked(pod.spec) else table.with_room_for(needs))
    return _shared(frozenset(table.names_of(barred)))


def waiting_member(
    state: ClusterState, filters: KubeFilters, pod: Pod, needs: PodNeeds, barred: frozenset[str]
) -> WaitingMember:
    """`barred` are nodes that kube-scheduler is known to refuse it."""
    gang = state.gangs.of(uid := pod.metadata.uid)
    role = gang.waiting[uid].membership.role if gang else ""
    return WaitingMember(pod, needs, _without(filters.eligible_names(pod), barred), role)


def request_of(state: ClusterState, gang: Gang, members: Iterable[WaitingMember]) -> GangRequest:
    progress, allocations = state.gangs.progress(gang), state.ledger.allocations

    def order(member: WaitingMember) -> tuple[bool, str, int, str]:
        """Those of an unfinished attempt, then the oldest, and then worker-2 before worker-10."""
        own = member.pod.metadata
        is_marked = progress.half_bound and gang.waiting[own.uid].attempt == progress.half_bound
        return not is_marked, own.creation_timestamp or "", len(own.name), own.name

    waiting = sorted((each for each in members if each.uid in gang.waiting), key=order)
    near = [allocations[uid] for uid in gang.bound if uid in allocations]
    return GangRequest(waiting, progress.needed, gang.topology or _attracting_key(waiting), near)


def _attracting_key(members: Sequence[WaitingMember]) -> str:
    """Members whose required affinity names each other have to share that topology."""
    pods = [each.pod for each in (*members[:1], *members[-1:])]
    keys = (
        term.topology_key
        for pod in pods
        for term in affinity_terms(pod)
        if all(may_name(pod, term, each.pod) for each in members)
    )
    return next(keys, "")


@lru_cache(maxsize=64)
def _shared(nodes: frozenset[str]) -> frozenset[str]:
    """Members that are alike then share one set, which saves memory and makes comparing quick."""
    return nodes


@lru_cache(maxsize=64)
def _without(nodes: frozenset[str], barred: frozenset[str]) -> frozenset[str]:
    return nodes - barred
