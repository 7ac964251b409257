"""Whom a pod may preempt, and how the victims that kube-scheduler picks have to be corrected."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from gpudeck.kube.objects import Pod
from gpudeck.kube.selectors import is_drawn_to
from gpudeck.placement.clearing import Clearing, Expendable, Search, Terms
from gpudeck.placement.ledger import Claim
from gpudeck.placement.policies import Applicant
from gpudeck.scheduler.view import View

# A pod that is still there this long after its grace period may never go.
OVERDUE = timedelta(seconds=60)
MOST_TRIALS = 100
# Below any pod's, since nothing is evicted for it.
_OF_A_RESERVATION = -(1 << 40)


def may_preempt(view: View, pod: Pod) -> bool:
    return view.settings.preemption and pod.spec.preemption_policy != "Never"


def outranks_anyone(view: View, pod: Pod) -> bool:
    reserved = (each.priority for each in view.reservations.by_key.values())
    priorities = (*view.pods.priorities, *(each for each in reserved if each is not None))
    return any(each < pod.spec.priority for each in priorities)


def terms_for(view: View, pod: Pod, *, now: datetime) -> Terms:
    def expendable(uid: str) -> Expendable | None:
        if not may_preempt(view, pod):
            return None
        if reservation := view.reservations.by_key.get(uid):
            is_lower = reservation.priority is not None and reservation.priority < pod.spec.priority
            return Expendable(_OF_A_RESERVATION) if is_lower else None
        other = view.pods.occupants.get(uid)
        if other is None or other.spec.priority >= pod.spec.priority or other.is_leaving:
            return None
        # The pod could not run without one that it has to be near.
        if is_drawn_to(pod.spec, other.metadata.labels):
            return None
        return Expendable(other.spec.priority, view.budgets.covering(other.metadata))

    def is_leaving(uid: str) -> bool:
        due = (other := view.pods.occupants.get(uid)) and other.metadata.deletion_timestamp
        return bool(due and now < datetime.fromisoformat(due) + OVERDUE)

    return Terms(expendable, view.budgets.allowed, is_leaving)


def corrected(
    view: View, applicant: Applicant, terms: Terms, node: str, picked: Sequence[str]
) -> Clearing | None:
    """kube-scheduler `picked` them for CPU, memory or the like, blind to the node's cards."""
    claims, host = view.ledger.claims_on(node), view.ledger.hosts.get(node)
    if host is None:
        return None
    # kube-scheduler may know of a pod that we have yet to hear of.
    claims = dict.fromkeys(picked, Claim(node)) | dict(claims)
    spent = Counter(each.budget for uid in picked if (each := terms.expendable(uid)))
    left = {key: allowed - spent[key] for key, allowed in terms.budgets.items()}
    without_them = Terms(terms.expendable, left, lambda uid: uid in picked or terms.is_leaving(uid))
    search = Search(view.ledger, applicant, without_them)
    search.consider([node])
    if (found := next(search.clearings(most_trials=MOST_TRIALS), None)) is None:
        return None

    def has_room_without(victims: Sequence[str]) -> bool:
        room = view.ledger.room(node, without=victims)
        needs = applicant.cpu_milli, applicant.memory_mib, 1
        return all(has >= wanted for has, wanted in zip(room, needs, strict=True))

    victims = [*picked, *found.victims]
    # Those that go for their cards may free enough CPU too. If a spared pod was in the way for some
    # other reason as well, kube-scheduler picks it again.
    if found.victims and not has_room_without([]):
        for uid in [uid for uid in picked if not claims[uid].charges]:
            if has_room_without([each for each in victims if each != uid]):
                victims.remove(uid)
    priorities = (claims[uid].priority for uid in victims if uid not in view.reservations.by_key)
    return replace(found, victims=tuple(victims), cost=tuple(sorted(priorities, reverse=True)))
