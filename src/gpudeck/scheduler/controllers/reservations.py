"""Keeps the reservations true: those that defrag asks for, their expiry, and waking their pods."""

import asyncio
import time
from dataclasses import replace
from datetime import UTC, datetime

from gpudeck.cluster.convert import workload_of
from gpudeck.cluster.state import View
from gpudeck.kube.isolation import isolated
from gpudeck.placement.ledger import Claim
from gpudeck.placement.policies import Applicant
from gpudeck.placement.reservations import Reservation

_PERIOD_SECONDS = 0.1


def steered(applicant: Applicant, kept: Reservation) -> Applicant:
    """The same pod, willing to take only the cards that are kept for it."""
    uuids = frozenset(str(charge.card).lower() for charge in kept.claim.charges)
    choice = replace(applicant.request.choice, cards=uuids)
    return replace(applicant, request=replace(applicant.request, choice=choice))


def is_awaiting_predecessor(view: View, kept: Reservation) -> bool:
    """That pod's CPU or ports may be all that keeps its replacement off the planned node."""
    return bool(kept.workload) and view.reservations.awaits_anyone(kept)


async def tend_reservations(view: View) -> None:
    while True:
        await asyncio.sleep(_PERIOD_SECONDS)
        with isolated("tending the reservations"):
            tend_once(view)


def tend_once(view: View) -> None:
    _follow_expectations(view)
    for key, kept in list(view.reservations.by_key.items()):
        if kept.expires_s <= time.monotonic():
            view.reservations.drop(key)
            _wake_owner(view, kept)
        elif not kept.has_woken and view.reservations.is_ready(key):
            kept.has_woken = True
            _wake_owner(view, kept)


def _follow_expectations(view: View) -> None:
    reservations, now, now_s = view.reservations, datetime.now(UTC), time.monotonic()
    asked = {
        (each.pod, each.workload, Claim(node, each.charges, is_pod=False)): (
            now_s + (each.until - now).total_seconds()
        )
        for node, expected in view.nodes.expected.items()
        for each in expected
        if each.until > now and (each.workload or not each.pod or each.pod in view.pods.unbound)
    }
    for kept in reservations.by_key.values():
        if kept.priority is None:
            kept.expires_s = asked.pop((kept.pod, kept.workload, kept.claim), 0)
    for (pod, workload, claim), expires_s in asked.items():
        reservations.keep(Reservation(claim, pod, expires_s, [pod] if workload else [], workload))


def _wake_owner(view: View, kept: Reservation) -> None:
    for uid, pod in view.pods.unbound.items():
        if uid == kept.pod or (kept.workload and workload_of(pod) == kept.workload):
            view.wake(uid)
