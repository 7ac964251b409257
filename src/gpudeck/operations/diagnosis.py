"""Why a pod waits, with current figures, and what would make it fit.

Each remedy is tried on the engine before it is offered.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

import msgspec
import numpy as np

from gpudeck.cluster.budgets import capped
from gpudeck.cluster.convert import may_be_ours, needs_of
from gpudeck.cluster.decide import Shortlist, best_placement, decide
from gpudeck.cluster.feasibility import KubeFilters
from gpudeck.cluster.gang_plans import plan_gang
from gpudeck.cluster.refusals import Unschedulable
from gpudeck.cluster.snapshot import Snapshot
from gpudeck.dialects import hami
from gpudeck.dialects.options import SPLIT
from gpudeck.dialects.parse import DIALECTS, per_card_names
from gpudeck.kube.objects import Pod
from gpudeck.model.errors import InputError
from gpudeck.model.quantities import format_mib
from gpudeck.model.reasons import ReasonCode
from gpudeck.model.requests import Ask, CardChoice, Request
from gpudeck.model.wording import counted, listed
from gpudeck.operations.defrag.planner import DefragPlanner
from gpudeck.operations.defrag.report import described
from gpudeck.operations.gang_diagnosis import diagnose_gang, live_request
from gpudeck.operations.gangs import gathering_report
from gpudeck.operations.remedies import evictions, higher_limits
from gpudeck.operations.status import PodOnCard, brief, node_report
from gpudeck.placement.allocations import Key
from gpudeck.placement.engine import Placement
from gpudeck.placement.fit import allowed_cards, parts_of
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.reasons import Refusal, codes_of, summary
from gpudeck.placement.transaction import Transaction

_CARDS_SHOWN = 5
_MOST_MOVES = 8


class NearCard(msgspec.Struct, rename="camel"):
    node: str
    index: int
    model: str
    free_mib: int = msgspec.field(name="freeMiB")
    pods: list[PodOnCard]


class Diagnosis(msgspec.Struct, rename="camel"):
    cause: str
    nearest: list[NearCard] = []
    remedies: list[str] = []
    reason_codes: list[ReasonCode] = []
    """Empty if the cause is not the cards."""
    members_that_fit: int | None = None
    """For a gang that waits: how many of the members that it needs would fit now."""


def diagnose(now: Snapshot, pod: Pod) -> Diagnosis:
    state, uid, gathering = now.state, pod.metadata.uid, gathering_report(now)
    gang = state.gangs.of(uid)
    own = {uid, *(gang.waiting if gang else ())}
    is_own = any(each.pod in own for each in now.gathered_rooms)
    if gathering and not is_own and _fits(now, pod):
        with Transaction(state.ledger) as transaction:
            now.keep_gathered_room(transaction)
            if not _fits(now, pod):
                owner = f"{gathering.namespace}/{gathering.name}"
                cause = (
                    f"the room that it fits is being gathered for {owner}, which has waited long"
                )
                return Diagnosis(cause, reason_codes=[ReasonCode.ROOM_IS_RESERVED])
    if gang and uid in gang.waiting and state.gangs.holds_back(pod):
        case = diagnose_gang(state, gang)
        diagnosis = Diagnosis(case.cause, [], case.remedies, case.codes, case.would_fit)
    else:
        diagnosis = _diagnose_alone(now, pod)
    if gathering and is_own:
        nodes = listed(sorted({each.node for each in gathering.cards}))
        diagnosis.remedies.insert(0, f"Wait: room is being gathered for it on {nodes}")
    return diagnosis


def _fits(now: Snapshot, pod: Pod) -> bool:
    state = now.state
    if (gang := state.gangs.of(pod.metadata.uid)) and state.gangs.holds_back(pod):
        return plan_gang(state, live_request(state, gang)).is_whole
    try:
        needs = needs_of(pod, now.settings)
    except InputError:
        return False
    decision = decide(state, pod, needs, KubeFilters(state).feasible(pod, needs))
    return isinstance(decision, Placement | Shortlist)


def _diagnose_alone(now: Snapshot, pod: Pod) -> Diagnosis:
    passed_on = Diagnosis(brief(pod.why_unscheduled) or "no scheduler has tried it yet")
    if now.is_stranded(pod):
        cause = (
            f"it asks only for {hami.CARDS}, which gpudeck leaves to other plugins, and nothing "
            "places it"
        )
        remedy = "Have the operator set takeNvidiaGpu, and create the pod again"
        return Diagnosis(cause, [], [remedy], [ReasonCode.LEFT_TO_ANOTHER_SYSTEM])
    if pod.spec.scheduling_gates or not may_be_ours(pod, now.settings):
        return passed_on
    try:
        needs = needs_of(pod, now.settings)
    except InputError as error:
        return Diagnosis(str(error))
    if not needs.request.asks:
        return passed_on
    case = _Case(now, pod, needs)
    decision = decide(now.state, pod, needs, case.candidates)
    if not (isinstance(decision, Unschedulable) and decision.nodes):
        return passed_on
    codes = codes_of(decision.refusal.counts)
    return Diagnosis(case.cause(), case.nearest(), list(case.remedies()), codes)


class _Case:
    """A pod that passes kube-scheduler's filters on some nodes, and may not fit their cards."""

    def __init__(self, now: Snapshot, pod: Pod, needs: PodNeeds) -> None:
        self._now, self._pod, self._needs = now, pod, capped(now.state, needs)
        self._ledger, self._request = now.state.ledger, needs.request
        self._filters = KubeFilters(now.state)
        self.candidates = self._filters.feasible(pod, needs)
        self._feasible = self.candidates.nodes
        table = self._ledger.table
        self._open = allowed_cards(table, self._request.choice) & table.in_service & self._feasible
        self._part = max(parts_of(self._request), key=lambda each: (each.whole, each.memory_mib))
        self._large = self._open & (self._part.wanted_mib(table.usable_mib) <= table.nominal_mib)

    def place(self, request: Request) -> Placement | None:
        needs = replace(self._needs, request=request)
        return best_placement(self._now.state, needs, self._pod.spec.tolerations, self._feasible)

    def cause(self) -> str:
        table, part = self._ledger.table, self._part
        nodes = table.names_of(self._feasible & table.present.any(axis=0)) or table.names_of(
            self._feasible
        )
        reasons = Refusal(self._ledger, self._needs, nodes).counts
        codes = {each.reason.code for each in self._needs.caps}
        if capping := Counter(
            {each: count for each, count in reasons.items() if each.code in codes}
        ):
            return "; on other nodes, ".join(
                map(summary, filter(None, (capping, reasons - capping)))
            )
        if (self._large.sum(axis=0) >= part.cards).any():
            free_mib = table.free_mib * self._open
            free, gap_mib = format_mib(int(free_mib.sum())), int(free_mib.max())
            idle = (table.idle & self._large).sum(axis=0)
            if not gap_mib:
                return "every card that it could use is full"
            if part.whole and not idle.any():
                return f"{free} are free, but no card is wholly free"
            if part.whole and idle.max() < part.cards:
                most = idle.max()
                return f"it needs {part.cards} whole cards, and no node has more than {most} free"
            if part.memory_mib > gap_mib == free_mib.sum():
                return f"it needs {format_mib(part.memory_mib)}, and only {free} are free"
            if part.memory_mib > gap_mib:
                return (
                    f"{free} are free, but the largest gap on one card is {format_mib(gap_mib)}, "
                    f"and it needs {format_mib(part.memory_mib)}"
                )
        return summary(reasons)

    def nearest(self) -> list[NearCard]:
        table = self._ledger.table
        positions, columns = np.nonzero(self._large)
        short_mib = (table.offered_mib * self._part.whole - table.free_mib)[positions, columns]
        named: dict[Key, Pod] = {pod.metadata.uid: pod for pod in self._now.pods}
        cards = []
        for each in np.lexsort((positions, table.name_ranks[columns], short_mib))[:_CARDS_SHOWN]:
            host = self._ledger.hosts[table.names[columns[each]]]
            uuid, report = host.cards[positions[each]].uuid, node_report(self._now, host, named)
            card = next(card for card in report.cards if card.uuid == uuid)
            holders = sorted(card.pods, key=lambda holder: -holder.memory_mib)
            cards.append(NearCard(host.name, card.index, card.model, card.free_mib, holders))
        return cards

    def remedies(self) -> Iterator[str]:
        yield from higher_limits(self._now.state, self._pod, self._needs, self._feasible)
        yield from self._other_sizes()
        yield from self._other_cards()
        yield from self._other_nodes()
        yield from evictions(self._now.state, self._pod, self._needs, {*self.candidates.names})
        # Last, since it writes its plan to the ledger.
        for stage in DefragPlanner(self._now).for_waiters([self._pod], _MOST_MOVES):
            gain = described(self._now, stage)
            moves = [f"{each.namespace}/{each.name} to {each.target}" for each in gain.moves]
            yield f"Move {listed(moves)}, as `gpudeck defrag` would"

    def _other_sizes(self) -> Iterator[str]:
        request = self._request
        ask = max(request.asks, key=lambda each: (each.memory_mib, each.cards))
        whose = f" in container {ask.container}" if len(request.asks) > 1 else ""

        def fits(changed: Ask) -> bool:
            asks = tuple(changed if each is ask else each for each in request.asks)
            return self.place(replace(request, asks=asks)) is not None

        def largest(asked: int, resized: Callable[[int], Ask]) -> int:
            return bisect_left(range(1, asked), True, key=lambda size: not fits(resized(size)))

        hint = request.unit_hint
        if hint and not self._large.any() and fits(replace(ask, memory_mib=hint.smaller_mib)):
            yield f"Check the unit: {hint.advice}"
        # A dialect can ask only for whole numbers of its unit.
        unit_mib = DIALECTS[ask.dialect].unit_mib(self._now.settings)
        if units := largest(
            ask.memory_mib // unit_mib, lambda n: replace(ask, memory_mib=n * unit_mib)
        ):
            each = f" on each of its {ask.cards} cards" if ask.cards > 1 else ""
            yield f"Ask for at most {format_mib(units * unit_mib)}{each}{whose}"
        if percent := largest(ask.memory_percent, lambda size: replace(ask, memory_percent=size)):
            yield f"Ask for at most {percent}% of a card{whose}"
        if percent := largest(ask.compute_percent, lambda size: replace(ask, compute_percent=size)):
            yield f"Ask for at most {percent}% compute{whose}"
        gap_mib = int((self._ledger.table.free_mib * self._open).max()) // unit_mib * unit_mib
        if ask.whole and (cards := largest(ask.cards, lambda size: replace(ask, cards=size))):
            yield f"Ask for {counted(cards, 'card')}{whose}"
        elif ask.whole and gap_mib and fits(replace(ask, cards=1, memory_mib=gap_mib)):
            yield f"Ask for a share of at most {format_mib(gap_mib)}{whose}"
        if len(request.asks) == ask.cards == 1 and ask.memory_mib and not ask.tied:
            for count in range(2, len(self._open) + 1):
                names = per_card_names(ask.dialect, self._now.settings)
                step_mib = unit_mib if names else 1
                steps = -(-ask.memory_mib // (count * step_mib))
                if fits(replace(ask, cards=count, memory_mib=steps * step_mib)):
                    words = (
                        f"{names.cards}: {count} and {names.memory}: {steps}"
                        if names
                        else f'{SPLIT}: "{count}"'
                    )
                    yield f"If it can use {count} cards, set {words}"
                    break
        shared = tuple(replace(each, wants_idle=False) for each in request.asks)
        if ask.wants_idle and self.place(replace(request, asks=shared)):
            yield "Let it join a card that is in use, by taking mutex out of its card policy"

    def _other_cards(self) -> Iterator[str]:
        choice = self._request.choice
        if choice.is_narrow and (found := self.place(replace(self._request, choice=CardChoice()))):
            uuids = {share.uuid for share in found.grant.shares}
            cards = [each for each in self._ledger.hosts[found.node].cards if each.uuid in uuids]
            if models := {each.model for each in cards if not choice.allows_model(each.model)}:
                yield f"Allow the model {' and '.join(sorted(models))}"
            else:
                yield f"Allow card {', '.join(str(each.index) for each in cards)} of {found.node}"

    def _other_nodes(self) -> Iterator[str]:
        why_not = self._filters.why_not(self._pod, self._needs)
        fitting = self._now.state.engine.fitting_nodes(self._needs, ~self._feasible)
        for reason, count in Counter(why_not[node] for node in fitting).most_common(2):
            yield f"Its cards are free on {counted(count, 'other node')}, but that {reason.message}"
