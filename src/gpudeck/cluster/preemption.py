"""Whom a pod may preempt, and how the victims that kube-scheduler picks have to be corrected."""

from collections import ChainMap, Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from gpudeck.cluster.state import View
from gpudeck.kube.objects import Pod
from gpudeck.kube.selectors import is_drawn_to
from gpudeck.placement.effort import Effort
from gpudeck.placement.ledger import Claim
from gpudeck.placement.losses import Loss, cost_of
from gpudeck.placement.policies import Applicant
from gpudeck.placement.victims import Clearing, Expendable, Search, Terms

# A pod that is still there this long after its grace period may never go.
OVERDUE = timedelta(seconds=60)
# Below any pod's, since nothing is evicted for it.
_OF_A_RESERVATION = -(1 << 40)
# Added to a priority, so that any other pod goes before one whose budget would be broken.
_PROTECTED = 1 << 40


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

    allowed = view.budgets.allowed
    left = {key: allowed[key] - pods for key, pods in promised(view).items()}
    return Terms(expendable, ChainMap(left, allowed), is_leaving)


def promised(view: View) -> Counter[str]:
    """By budget, the victims of other preemptors that it has yet to count."""
    uids = {
        uid
        for each in view.reservations.by_key.values()
        if each.priority is not None
        for uid in each.awaited
    }
    victims = (pod for uid in uids if (pod := view.pods.occupants.get(uid)) and not pod.is_leaving)
    return Counter(filter(None, (view.budgets.covering(pod.metadata) for pod in victims)))


def breaking_budgets(terms: Terms) -> Terms:
    def expendable(uid: str) -> Expendable | None:
        if (pod := terms.expendable(uid)) is None:
            return None
        return Expendable(pod.priority + _PROTECTED * (terms.budgets.get(pod.budget, 1) < 1))

    return replace(terms, expendable=expendable)


def corrected(
    view: View, applicant: Applicant, terms: Terms, node: str, picked: Sequence[str], effort: Effort
) -> Clearing | None:
    """kube-scheduler `picked` them for CPU, memory or the like, blind to the node's cards."""
    claims, host = view.ledger.claims_on(node), view.ledger.hosts.get(node)
    if host is None or effort.is_spent:
        return None
    # kube-scheduler may know of a pod that we have yet to hear of.
    claims = dict.fromkeys(picked, Claim(node)) | dict(claims)
    spent = Counter(each.budget for uid in picked if (each := terms.expendable(uid)))
    left = {key: terms.budgets[key] - pods for key, pods in spent.items() if key}
    if min(left.values(), default=0) < 0:
        return None
    without_them = Terms(
        terms.expendable,
        {**terms.budgets, **left},
        lambda uid: uid in picked or terms.is_leaving(uid),
    )
    search = Search(view.ledger, applicant, without_them, effort)
    search.consider([node])
    if (found := next(search.clearings(), None)) is None:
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
    losses = (
        Loss((terms.expendable(uid) or claims[uid]).priority, host.capacity_mib(claims[uid]))
        for uid in victims
    )
    return replace(found, victims=tuple(victims), cost=cost_of(losses))
