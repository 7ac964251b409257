"""A gang's waiting members as the planner takes them, and the reasons why a gang waits."""

from collections.abc import Iterable, Sequence

from gpudeck.cluster.gangs import Gang, Progress
from gpudeck.cluster.state import ClusterState
from gpudeck.decisions.gang_plans import GangPlan, GangRequest, WaitingMember
from gpudeck.kube.affinity import affinity_terms, may_name
from gpudeck.kube.fit_errors import fit_error_of
from gpudeck.kube.objects import Pod
from gpudeck.model.gangs import MAX_GANG_SIZE
from gpudeck.model.reasons import Reason, ReasonCode

# No reason has a count in it, because each new message is a write to every member.
STARTING = Reason(ReasonCode.GANG_STARTING, "its gang is being placed")
MAKING_ROOM = Reason(ReasonCode.GANG_STARTING, "its gang waits for other pods to leave its room")
BEING_EVICTED = Reason(ReasonCode.GANG_INCOMPLETE, "its gang is being evicted, and will start anew")
NO_ROOM = Reason(ReasonCode.GANG_DOES_NOT_FIT, "its gang does not fit as a whole")
MEMBER_REFUSED = Reason(
    ReasonCode.GANG_DOES_NOT_FIT, "its gang has a member that no node would take"
)
_NO_POD_GROUP = Reason(ReasonCode.GANG_INCOMPLETE, "its gang has no PodGroup yet")
_TOO_FEW = Reason(ReasonCode.GANG_INCOMPLETE, "its gang waits for more members")
_TOO_LARGE = Reason(
    ReasonCode.GANG_DOES_NOT_FIT,
    f"its gang is larger than the {MAX_GANG_SIZE:,} pods that gpudeck allows",
)
_OVER_CAPS = (
    Reason(ReasonCode.OVER_TEAM_LIMIT, "its gang would pass its team's limit"),
    Reason(ReasonCode.OVER_QUOTA, "its gang would pass its namespace's quota"),
)


def why_incomplete(gang: Gang, progress: Progress) -> Reason | None:
    if progress.minimum is None:
        return _NO_POD_GROUP
    if progress.needed.members > MAX_GANG_SIZE:
        return _TOO_LARGE
    return _TOO_FEW if progress.needed.less(len(gang.waiting), gang.waiting_roles).members else None


def why_unplanned(plan: GangPlan) -> Reason:
    codes = {reason.code for reason in plan.reasons}
    return next((reason for reason in _OVER_CAPS if reason.code in codes), NO_ROOM)


def may_yet_pass(state: ClusterState, gang: Gang, pod: Pod) -> bool:
    """Whether a member that was turned away lacks only room, or other members to be near."""
    error = fit_error_of(pod)
    if error.lacks_host_room and not error.other_resources_lacking:
        return True
    others = (state.pods.unbound[uid] for uid in gang.waiting if uid != pod.metadata.uid)
    terms = affinity_terms(pod)
    return bool(terms) and any(may_name(pod, term, other) for other in others for term in terms)


def request_of(state: ClusterState, gang: Gang, members: Iterable[WaitingMember]) -> GangRequest:
    progress = state.gangs.progress(gang)

    def preference(member: WaitingMember) -> tuple[bool, str, int, str]:
        """The members of an unfinished attempt come first, and then the oldest."""
        metadata = member.pod.metadata
        attempt = gang.waiting[member.uid].attempt
        is_marked = progress.half_bound and attempt == progress.half_bound
        return not is_marked, metadata.creation_timestamp or "", len(metadata.name), metadata.name

    waiting = sorted((member for member in members if member.uid in gang.waiting), key=preference)
    near = list(filter(None, map(state.ledger.allocations.get, gang.bound)))
    return GangRequest(waiting, progress.needed, gang.topology or _attracting_key(waiting), near)


def _attracting_key(members: Sequence[WaitingMember]) -> str:
    """Members whose required affinity names each other have to share that topology."""
    pods = [member.pod for member in (*members[:1], *members[-1:])]
    keys = (
        term.topology_key
        for pod in pods
        for term in affinity_terms(pod)
        if all(may_name(pod, term, member.pod) for member in members)
    )
    return next(keys, "")
