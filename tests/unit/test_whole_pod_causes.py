"""`explain` gives the true cause for a whole pod, and says truly whether room is being made."""

import pytest

from tests.builders import allowing, cards, gang, node, pod, team
from tests.unit.simulation import Simulation
from tests.unit.virtual_time import in_virtual_time
from tests.whole_pods import (
    ZONE,
    asking,
    attach_limit,
    beside,
    bound_claim,
    kept_apart,
    mounting,
    spread_over,
    unbound_claim,
)

NIC = "rdma/hca"
TEAMS = team("own", allowing(8)), team("lent", allowing(0, 8))


def simulation():
    gpu = node("gpu", cards(count=2), cpu=8, labels={ZONE: "a"}, resources={NIC: "2"})
    return Simulation(gpu, node("plain", labels={ZONE: "b"}))


@pytest.mark.parametrize(
    ("before", "waiter", "obstacle", "remedy"),
    [
        (
            [pod("a-first", asking(1, host_port=80))],
            pod("a-waiter", asking(1, host_port=80)),
            "another pod on that node has one of its host ports",
            "Use other host ports",
        ),
        (
            [pod("a-first", asking(1, **{NIC: 1}))],
            pod("a-waiter", asking(1, **{NIC: 2})),
            "that node has too little rdma/hca free",
            "Lower its rdma/hca request to 1",
        ),
        (
            [pod("a-first", asking(1, **{"ephemeral-storage": "1000Gi"}))],
            pod("a-waiter", asking(1, **{"ephemeral-storage": "100Gi"})),
            "that node has too little ephemeral-storage free",
            "Lower its ephemeral-storage request to 24 GiB",
        ),
        (
            bound_claim("a-data", zone="b"),
            pod("a-waiter", 1, **mounting("a-data")),
            "that node cannot reach one of its volumes",
            "Use volumes that the node can reach",
        ),
        (
            [attach_limit("gpu", 1), *bound_claim("a-one"), *bound_claim("a-two")],
            pod("a-waiter", 1, **mounting("a-one", "a-two")),
            "that node cannot attach any more volumes",
            "Mount fewer volumes",
        ),
        (
            [
                *bound_claim("a-data", mode="ReadWriteOncePod"),
                pod("a-first", 1, **mounting("a-data")),
            ],
            pod("a-waiter", 1, **mounting("a-data")),
            "another pod has its ReadWriteOncePod volume",
            "End the pod that has its ReadWriteOncePod volume",
        ),
        (
            [pod("a-first", asking(1, cpu=6), labels={"app": "web"})],
            pod("a-waiter", asking(1, cpu=4), **kept_apart("web")),
            "that node has too little CPU free",
            "Lower its CPU request to 2000m, and ease its anti-affinity",
        ),
        (
            [pod("a-first", 1, **kept_apart("web"))],
            pod("a-waiter", 1, labels={"app": "web"}),
            "that node is near a pod whose anti-affinity names the pod",
            "Have the anti-affinity of the pods there eased",
        ),
        (
            [],
            pod("a-waiter", 1, **beside("cache")),
            "that node is not near the pods that its affinity requires",
            "Ease its affinity to other pods",
        ),
        (
            [pod("a-first", 1, **spread_over("web", ZONE))],
            pod("a-waiter", 1, **spread_over("web", ZONE)),
            "that node would break its topology spread",
            "Ease its topology spread",
        ),
    ],
)
@in_virtual_time
async def test_the_cause_is_the_rule_that_keeps_the_pod_out(before, waiter, obstacle, remedy):
    sim = simulation()
    await sim.after(*before)
    assert "a-waiter" not in await sim.after(waiter)
    waiting = sim.explain("a-waiter").waiting
    assert waiting.cause == f"the cards of 1 node have room for it, but {obstacle}"
    assert (waiting.remedies, waiting.not_checked) == ([f"{remedy}, for the cards of gpu"], [])


@in_virtual_time
async def test_no_room_is_promised_to_a_pod_whose_claim_does_not_exist():
    sim = simulation()
    await sim.after(*TEAMS, pod("lent-pod", 2))
    await sim.after(pod("own-pod", 1, **mounting("own-data")))
    waiting = sim.explain("own-pod").waiting
    assert waiting.cause == "its PersistentVolumeClaim own-data does not exist"
    assert (waiting.remedies, sim.evicted) == ([], [])


@pytest.mark.parametrize(
    "waiters",
    [
        [pod("own-0", asking(2, cpu=4), **mounting("own-data"))],
        [pod("own-0", asking(2, cpu=4), **mounting("own-new"))],
        [pod("own-0", asking(1, **{NIC: 1}))],
        gang("own", 2, asking(1, cpu=4, **{NIC: 1}), **mounting("own-data")),
    ],
)
@in_virtual_time
async def test_room_is_said_to_be_reclaimed_while_it_is(waiters):
    sim = simulation()
    sim.grace_s = 60
    claims = *bound_claim("own-data", zone="a"), unbound_claim("own-new")
    await sim.after(*TEAMS, *claims, pod("lent-pod", asking(2, cpu=8, **{NIC: 2})))
    await sim.after(*waiters)
    assert sim.evicted == ["lent-pod"]
    remedies = sim.explain("own-0").waiting.remedies
    assert "Wait: room is being reclaimed from borrowers for it on gpu" in remedies
    assert "own-0" in await sim.after(seconds=70)


@in_virtual_time
async def test_room_is_not_said_to_be_reclaimed_if_a_pod_that_stays_has_the_other_resource():
    sim = simulation()
    await sim.after(*TEAMS, pod("own-first", asking(1, **{NIC: 2})), pod("lent-pod", 1))
    await sim.after(pod("own-waiter", asking(1, **{NIC: 1})), seconds=60)
    waiting = sim.explain("own-waiter").waiting
    assert "too little rdma/hca free" in waiting.cause
    assert sim.evicted == []
    assert waiting.remedies == [
        "It is within its team's guarantee, but evicting the pods that borrow would not make room "
        "for it"
    ]


@in_virtual_time
async def test_room_is_not_said_to_be_reclaimed_once_the_plan_for_an_unknown_rule_has_failed():
    sim = simulation()
    sim.suits = lambda waiter, name: not waiter.spec.volumes
    await sim.after(*TEAMS, unbound_claim("own-new"), pod("lent-pod", asking(2, cpu=8)))
    await sim.after(pod("own-waiter", asking(1, cpu=1), **mounting("own-new")), seconds=120)
    assert await sim.after(pod("lent-again", asking(2, cpu=8)), seconds=120) == {"lent-again"}
    waiting = sim.explain("own-waiter").waiting
    assert (sim.evicted, waiting.not_checked) == (["lent-pod"], ["volumes"])
    assert waiting.remedies[-1].startswith("No room is being reclaimed from borrowers for it now.")
