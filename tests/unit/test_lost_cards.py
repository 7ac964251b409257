"""A Node that is deleted, and registers again with other cards under its old pods."""

import pytest
from msgspec.structs import replace

from gpudeck.model.cards import INVENTORY_ANNOTATION, Card, Inventory
from gpudeck.model.clusters import parse_cluster
from gpudeck.model.faults import MIG_MODE, VANISHED
from gpudeck.model.grants import Grant, Share
from gpudeck.operations.doctor.findings import Context
from gpudeck.operations.doctor.tenants import grants
from gpudeck.operations.explain.report import explanation_of
from gpudeck.operations.status import status_of
from gpudeck.scheduler.controllers.eviction import pods_on_lost_cards
from gpudeck.snapshots.described import of_cluster_file
from tests.builders import allowing, cards, cut, node, pod, team, within

NEW = Card("GPU-new", 0, "Tesla T4", 16384)
SLICE = Card("MIG-new", 0, "A100 MIG 1g.10gb", 10240, profile="1g.10gb", parent="GPU-cut")


def with_old_pods(*kinds, uuid="GPU-old", mib=1024, whole=False):
    granted = {"gpudeck.io/grant": Grant.of({"main": (Share(uuid, 0, mib, 0, whole),)}).encode()}
    pods = [
        within("vision", pod(f"old-{number}", f"{mib}Mi", annotations=granted, nodeName="gpu"))
        for number in range(4)
    ]
    objects = [team("vision", allowing(8)), *pods]
    return of_cluster_file(parse_cluster({"nodes": [node("gpu", *kinds)], "objects": objects}))


@pytest.mark.parametrize(
    ("uuid", "inventory", "lost"),
    [
        ("GPU-old", Inventory.of([NEW]), 4),
        ("GPU-old", Inventory.of([NEW.failed(MIG_MODE)]), 4),
        ("MIG-old", Inventory.of([SLICE]), 4),
        ("GPU-new", Inventory.of([NEW.failed(VANISHED)]), 4),
        ("GPU-new", Inventory.of([NEW]), 0),
        ("GPU-cut", Inventory.of([SLICE]), 0),
        ("MIG-old", Inventory.of([NEW.failed(MIG_MODE)]), 0),
        ("GPU-old", replace(Inventory.of([NEW]), unread=("card 1: no answer",)), 0),
        ("GPU-old", replace(Inventory.of([NEW]), problem="the driver cannot be used"), 0),
        ("GPU-old", None, 0),
    ],
)
def test_a_card_is_lost_only_once_the_agent_has_read_all_the_others(uuid, inventory, lost):
    snapshot = with_old_pods(cards(), uuid=uuid)
    (registered,) = snapshot.nodes
    registered.metadata.annotations = (
        {INVENTORY_ANNOTATION: inventory.encode()} if inventory else {}
    )
    ledger = snapshot.state.ledger
    assert len(pods_on_lost_cards(ledger, ledger.hosts["gpu"])) == lost


def test_a_card_that_only_another_systems_record_names_is_not_taken_for_lost():
    ledger = with_old_pods(cards()).state.ledger
    for uid, allocation in [*ledger.allocations.items()][:3]:
        ledger.put(uid, replace(allocation, is_granted=False))
    assert len(pods_on_lost_cards(ledger, ledger.hosts["gpu"])) == 1


@pytest.mark.parametrize(
    ("kinds", "old", "cost"),
    [
        ([cards()], {}, 0.25),
        ([cards("80Gi", model="A100"), cards()], {}, 0.25),
        ([cards("64Gi", model="A100"), cards()], {"mib": 32768}, 2),
        ([cards()], {"mib": 16384, "whole": True}, 4),
        ([cut("1g.10gb")], {"uuid": "MIG-old", "mib": 9000, "whole": True}, 0.5),
    ],
)
def test_the_old_pods_cost_what_they_would_on_the_new_cards(kinds, old, cost):
    holdings = with_old_pods(*kinds, **old).state.ledger.holdings.by_namespace["vision"]
    assert sum(held.nanocards for held in holdings.values()) == cost * 10**9


async def test_status_explain_and_doctor_name_the_lost_card():
    snapshot = with_old_pods(cards())
    why = "gpu no longer lists the pod's card GPU-old"
    assert [(note.name, note.reason) for note in status_of(snapshot).unknown] == [
        (f"old-{number}", why) for number in range(4)
    ]
    assert explanation_of(snapshot, snapshot.pods[0]).summary == f"is on gpu, but {why}"
    problems = [found.problem async for found in grants(Context(None, snapshot, "gpudeck", "lab"))]
    assert problems == [f"{why}, so its containers cannot start again"] * 4
    assert status_of(with_old_pods(cards(uuid="GPU-old"))).unknown == []
