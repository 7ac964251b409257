"""Chooses the cause of a pod's wait, and gathers the remedies for it."""

from collections.abc import Iterator, Set
from contextlib import suppress
from itertools import chain, takewhile

import msgspec

from gpudeck.cluster.convert import may_be_ours, needs_of
from gpudeck.decisions.cycle import BEHIND_OTHERS
from gpudeck.decisions.gang_plans import plan_gang
from gpudeck.decisions.placing import Shortlist, decide
from gpudeck.dialects import hami
from gpudeck.kube.objects import Pod
from gpudeck.kube.selectors import unchecked
from gpudeck.model.errors import InputError
from gpudeck.model.kept_room import Purpose
from gpudeck.model.reasons import Reason, ReasonCode
from gpudeck.model.wording import listed
from gpudeck.operations.explain.diagnosis.findings import Finding, schedulers_cause
from gpudeck.operations.explain.diagnosis.gangs import diagnose_gang, live_request
from gpudeck.operations.explain.diagnosis.new_nodes import NodeRequest, node_remedies, node_request
from gpudeck.operations.explain.diagnosis.nodes import other_nodes
from gpudeck.operations.explain.diagnosis.obstacles import closest_obstacle
from gpudeck.operations.explain.diagnosis.others import (
    evictions,
    excesses_in_the_way,
    higher_limits,
    moves,
)
from gpudeck.operations.explain.diagnosis.requests import other_cards, other_sizes
from gpudeck.operations.explain.diagnosis.rollouts import stuck_rollout
from gpudeck.operations.explain.diagnosis.waiter import Waiter
from gpudeck.operations.reports.cards import NodeReporter, PodOnCard
from gpudeck.operations.reports.gangs import gathering_report
from gpudeck.placement.engine import Placement
from gpudeck.placement.reasons import codes_of
from gpudeck.snapshots.snapshot import Snapshot

_FOR_ANOTHER_TEAM = Reason(
    ReasonCode.ROOM_FOR_ANOTHER_TEAM, "the free room goes first to another team's waiting pods"
)


class NearCard(msgspec.Struct, rename="camel"):
    node: str
    index: int
    model: str
    free_mib: int = msgspec.field(name="freeMiB")
    pods: list[PodOnCard]
    unnamed_pods: int
    """Those of namespaces that the user may not read."""
    excess_mib: int = msgspec.field(name="excessMiB")
    """What the card's pods use beyond their grants."""


class Diagnosis(msgspec.Struct, rename="camel"):
    cause: str
    nearest: list[NearCard] = []
    remedies: list[str] = []
    reason_codes: list[ReasonCode] = []
    """Empty if only kube-scheduler knows the cause."""
    members_that_fit: int | None = None
    """For a gang that waits: how many of the members that it needs would fit now."""
    not_checked: list[str] = []
    """What else kube-scheduler weighs for this pod, and might keep a remedy from working."""
    node_request: NodeRequest | None = None
    position: int | None = None
    """The pod's place in the queue, from 1. This is None for a pod that is not in the queue."""


def finding_for(now: Snapshot, pod: Pod) -> Finding:
    """This is far quicker than `diagnose`, as long as the remedies are not read."""
    with now.keeping_room(but_for=_with_its_gang(now, pod)):
        finding = _find(now, pod)
        fits = _fits(now, pod)
    reason = _given_to_others(now, pod) if fits else _kept_for_others(now, pod)
    return finding._replace(cause=reason.message, codes=[reason.code]) if reason else finding


def diagnose(now: Snapshot, pod: Pod) -> Diagnosis:
    finding = finding_for(now, pod)
    uids = _with_its_gang(now, pod)
    with now.keeping_room(but_for=uids):
        remedies = [*node_remedies(pod), *_being_gathered(now, uids), *finding.remedies]
        nearest = list(_near_cards(now, finding))
    return Diagnosis(
        finding.cause,
        nearest,
        remedies,
        list(finding.codes),
        finding.members_that_fit,
        unchecked(pod.spec) if remedies else [],
        node_request(pod),
        now.positions.get(pod.metadata.uid),
    )


def _find(now: Snapshot, pod: Pod) -> Finding:
    state, passed_on = now.state, Finding(schedulers_cause(pod))
    gang = state.gangs.of(pod.metadata.uid)
    if gang and pod.metadata.uid in gang.waiting and state.gangs.holds_back(pod):
        return diagnose_gang(state, gang)
    if now.is_stranded(pod):
        cause = (
            f"it asks only for {hami.CARDS}, which gpudeck leaves to other plugins, and nothing "
            "places it"
        )
        remedy = "Have the operator set takeNvidiaGpu, and create the pod again"
        return Finding(cause, [ReasonCode.LEFT_TO_ANOTHER_SYSTEM], [remedy])
    if pod.spec.scheduling_gates or not may_be_ours(pod, now.settings):
        return passed_on
    try:
        needs = needs_of(pod, now.settings)
    except InputError as error:
        return Finding(str(error))
    if not needs.request.asks:
        return passed_on
    waiter = Waiter(now, pod, needs)
    decision = decide(state, pod, needs, waiter.filters.feasible(pod, needs))
    if isinstance(decision, Placement | Shortlist):
        return passed_on
    if isinstance(decision, Reason):
        return Finding(decision.message, [decision.code])
    cause, closest = closest_obstacle(waiter)
    lead = stuck_rollout(waiter) or Finding(cause)
    codes = [*lead.codes, *codes_of(closest), *codes_of(decision.refusal.counts)]
    ways = (other_nodes, other_sizes, other_cards)
    # With no node left to it, what bars the closest comes before any change to its request.
    if (waiter.suited & waiter.feasible).any():
        ways = (other_sizes, other_cards, other_nodes)
    remedies = (
        way(waiter) for way in (higher_limits, excesses_in_the_way, *ways, evictions, moves)
    )
    # Which cards are nearly free says nothing to a pod that its limits keep off them all.
    is_capped = {each.reason.code for each in waiter.needs.caps} >= {*codes_of(closest)}
    nearest = () if is_capped else waiter.nearest()
    return Finding(lead.cause, [*dict.fromkeys(codes)], chain(lead.remedies, *remedies), nearest)


def _with_its_gang(now: Snapshot, pod: Pod) -> set[str]:
    gang = now.state.gangs.of(pod.metadata.uid)
    return {pod.metadata.uid, *(gang.waiting if gang else ())}


def _fits(now: Snapshot, pod: Pod) -> bool:
    state = now.state
    if (gang := state.gangs.of(pod.metadata.uid)) and state.gangs.holds_back(pod):
        return plan_gang(state, live_request(state, gang)).is_whole
    with suppress(InputError):
        needs = needs_of(pod, now.settings)
        decision = decide(state, pod, needs, state.node_filters.feasible(pod, needs))
        return isinstance(decision, Placement | Shortlist)
    return False


def _given_to_others(now: Snapshot, pod: Pod) -> Reason | None:
    """Says whether the cycle gives the room that a pod fits to entries that are ahead of it."""
    entries, given = now.forecast
    ahead = [*takewhile(lambda entry: pod.metadata.uid not in entry.pods, entries)]
    takers = [entry.first.pod.metadata.namespace for entry in ahead if entry.first.uid in given]
    if len(ahead) == len(entries) or not takers or given & _with_its_gang(now, pod):
        return None
    if entries[len(ahead)].first.is_turned_away:
        return None
    is_own_team = any(now.state.teams.are_together(pod.metadata.namespace, to) for to in takers)
    return BEHIND_OTHERS if is_own_team else _FOR_ANOTHER_TEAM


def _kept_for_others(now: Snapshot, pod: Pod) -> Reason | None:
    """Says whose room keeps a pod waiting, if the pod would fit without the leader's kept room."""
    uids = _with_its_gang(now, pod)
    purposes = {room.purpose for room in now.kept_rooms if room.pod not in uids}
    if pod.spec.scheduling_gates or not (purposes and _fits(now, pod)):
        return None
    message = "the room that it fits is held for other pods, which are about to start"
    if purposes == {Purpose.GATHERING}:
        report = gathering_report(now)
        owner = f"{report.namespace}/{report.name}" if report else "another namespace's pod"
        message = f"the room that it fits is being gathered for {owner}, which has waited long"
    return Reason(ReasonCode.ROOM_IS_RESERVED, message)


def _being_gathered(now: Snapshot, own: Set[str]) -> Iterator[str]:
    rooms = (each for each in now.kept_rooms if each.purpose == Purpose.GATHERING)
    if nodes := sorted({each.node for each in rooms if each.pod in own}):
        yield f"Wait: room is being gathered for it on {listed(nodes)}"


def _near_cards(now: Snapshot, finding: Finding) -> Iterator[NearCard]:
    reporter = NodeReporter(now)
    for node, uuid in finding.nearest:
        card = reporter.card(now.state.ledger.hosts[node], uuid)
        holders = sorted(card.pods, key=lambda holder: -holder.memory_mib)
        yield NearCard(
            node, card.index, card.model, card.free_mib, holders, card.unnamed_pods, card.excess_mib
        )
