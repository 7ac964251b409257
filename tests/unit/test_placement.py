import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpudeck.dialects.parse import read_request
from gpudeck.model.cards import Card
from gpudeck.model.grants import Charge
from gpudeck.model.settings import Settings
from gpudeck.placement.allocations import Allocation
from gpudeck.placement.engine import Engine
from gpudeck.placement.ledger import Host, Ledger
from gpudeck.placement.needs import PodNeeds
from gpudeck.placement.reasons import Refusal
from tests.builders import (
    GPUSHARE_MEMORY,
    PERCENT,
    cards,
    container,
    node,
    planner,
    pod,
    shares,
    sidecar,
    slim,
)


def outcomes(nodes, *pods):
    plan = planner(*nodes)
    planned = [plan.place(slim(each)) for each in pods]
    return [shares(each.grant) if each.grant else each.reason for each in planned]


def on_cards(host_cards, manifest, *charges):
    ledger = Ledger()
    ledger.put_host(Host("n", tuple(host_cards)))
    ledger.put("others", Allocation("n", charges))
    written = slim(manifest)
    request = read_request(written.metadata.annotations, written.containers, Settings())
    placement = Engine(ledger).place(PodNeeds(request), ledger.table.mask_of(["n"]))
    return (
        shares(placement.grant)
        if placement
        else Refusal(ledger, PodNeeds(request), ["n"]).messages["n"]
    )


def test_pack_fills_the_tightest_card_in_use_before_it_opens_another():
    pods = pod("a", "20Gi"), pod("b", "70Gi"), pod("c", "8Gi"), pod("d", "8Gi")
    placed = outcomes([node("n", cards("80Gi", 2), cards("16Gi"))], *pods)
    assert [each["main"][0][0] for each in placed] == [0, 1, 1, 0]


def test_pack_keeps_a_node_empty_for_a_pod_that_needs_all_of_it():
    plan = planner(node("n", cards(count=4), count=2))
    assert [plan.place(slim(pod("p", count))).node for count in (1, 1, 2, 4)] == ["n-0"] * 3 + [
        "n-1"
    ]


def test_percentages_that_add_up_to_100_fit_together():
    placed = outcomes([node("n", cards("1001Mi", reserved="2Mi"))], *[pod("p", {PERCENT: 50})] * 3)
    assert placed == [{"main": [(0, 499)]}] * 2 + ["no card has 50% of its memory free"]


def test_a_split_share_lands_on_different_cards():
    split = pod("p", "8Gi", options={"split": "2"})
    assert outcomes([node("n", cards(count=3))], split) == [{"main": [(0, 4096), (1, 4096)]}]
    assert outcomes([node("n", cards(), count=2)], split) == [
        "node has fewer than 2 cards that suit the pod"
    ]


def test_a_request_for_the_nominal_size_is_forgiven_the_reserve_and_gets_the_card_alone():
    one = [node("n", cards("15360Mi", reserved="450Mi"))]
    assert outcomes(one, pod("p", "15Gi"), pod("q", "1Mi")) == [
        {"main": [(0, 14910)]},
        "no card has 1 MiB free",
    ]
    assert outcomes(one, pod("q", "1Mi"), pod("p", "15Gi"))[1] == "no card has 15 GiB free"
    assert "large enough" in outcomes(one, pod("p", "15361Mi"))[0]


def test_gpushare_containers_that_add_up_to_the_nominal_size_share_the_reserve():
    manifest = pod("p", container("a", {GPUSHARE_MEMORY: 10}), container("b", {GPUSHARE_MEMORY: 5}))
    assert outcomes([node("n", cards("15360Mi", reserved="450Mi"))], manifest) == [
        {"a": [(0, 9940)], "b": [(0, 4970)]}
    ]


@pytest.mark.parametrize(
    ("foreign_mib", "limits", "outcome"),
    [
        (10240, "6000Mi", {"main": [(0, 6000)]}),
        (10240, "6144Mi", "no card has 6 GiB free"),
        (10240, "8Gi", "processes outside gpudeck hold too much for 8 GiB to fit"),
        (10240, 1, "processes outside gpudeck are using the cards that no pod holds"),
        (16, 1, {"main": [(0, 16268)]}),
    ],
)
def test_memory_held_outside_gpudeck_is_never_forgiven(foreign_mib, limits, outcome):
    assert on_cards([Card("GPU-a", 0, "T4", 16384, 100, foreign_mib)], pod("p", limits)) == outcome


def test_cards_are_granted_in_pci_order_whatever_their_indexes():
    host = [Card("GPU-a", 1, "T4", 100), Card("GPU-b", 0, "T4", 50)]
    assert on_cards(host, pod("p", 2)) == {"main": [(1, 100), (0, 50)]}


def test_cards_are_named_by_index_or_by_uuid_in_any_case():
    host = [
        Card(f"GPU-{digit * 8}-abcd-0000-0000-000000000000", int(digit), "T4", 100)
        for digit in "012"
    ]
    assert on_cards(host, pod("p", 1, options={"cards": f" {host[2].uuid.upper()} ,"})) == {
        "main": [(2, 100)]
    }
    assert on_cards(host, pod("p", 1, options={"not-cards": f"0,{host[1].uuid}"})) == {
        "main": [(2, 100)]
    }
    assert (
        on_cards(host, pod("p", 1, options={"cards": "7"}))
        == "no card has an index or UUID that the pod allows"
    )


def test_a_pod_on_an_unknown_card_keeps_its_memory_free_on_every_card():
    host = [Card(f"GPU-{index}", index, "T4", 8192) for index in range(2)]
    assert on_cards(host, pod("p", "5Gi"), Charge(None, 4096)) == "no card has 5 GiB free"
    assert on_cards(host, pod("p", "5Gi"), Charge("GPU-vanished", 4096)) == {"main": [(0, 5120)]}


def test_a_sidecar_is_charged_beside_the_init_containers_that_follow_it():
    early = pod("p", "4Gi", init=[sidecar("log", "7Gi"), container("load", "10Gi")])
    late = pod("p", "4Gi", init=[container("load", "10Gi"), sidecar("log", "7Gi")])
    assert outcomes([node("n", cards())], early) == [
        "the pod's containers each fit, but not all together"
    ]
    assert outcomes([node("n", cards())], late, pod("q", "5Gi"), pod("r", "1Mi"))[1:] == [
        {"main": [(0, 5120)]},
        "no card has 1 MiB free",
    ]


def test_an_init_container_uses_the_cards_that_the_app_will():
    (placed,) = outcomes(
        [node("n", cards(count=4))],
        pod("p", 2, init=[container("warm", 2), container("fetch", "1Gi")]),
    )
    assert {index for held in placed.values() for index, _ in held} == {0, 1}


def test_plan_minds_what_kube_scheduler_would():
    plan = planner(node("a", cards(), cpu=4), node("b", cards(), labels={"zone": "b"}, pods=1))
    hungry = {"gpudeck.io/memory": "1Gi", "cpu": 8}
    assert plan.place(slim(pod("p", "1Gi", nodeSelector={"zone": "b"}))).node == "b"
    assert (
        plan.place(slim(pod("p", hungry))).reason
        == "node has too little CPU free (1 node); node has too many pods (1 node)"
    )


@settings(max_examples=300)
@given(
    free=st.lists(st.integers(1, 12), min_size=1, max_size=4),
    asks=st.lists(
        st.tuples(st.sampled_from(["init", "sidecar", "app"]), st.integers(1, 8)),
        min_size=1,
        max_size=5,
    ),
)
def test_a_pod_is_placed_exactly_when_some_choice_of_cards_fits(free, asks):
    asks = [*sorted(asks, key=lambda ask: ask[0] == "app"), ("app", 1)]
    made = [
        (sidecar if role == "sidecar" else container)(f"c{n}", f"{mib}Mi")
        for n, (role, mib) in enumerate(asks)
    ]
    first_app = [role for role, _ in asks].index("app")

    def fits(choice):
        lasting = [0] * len(free)
        for (role, mib), card in zip(asks, choice, strict=True):
            if lasting[card] + mib > free[card]:
                return False
            lasting[card] += 0 if role == "init" else mib
        return True

    host = [Card(f"GPU-{index}", index, "T4", 12) for index in range(len(free))]
    taken = [Charge(card.uuid, 12 - mib) for card, mib in zip(host, free, strict=True)]
    outcome = on_cards(host, pod("p", *made[first_app:], init=made[:first_app]), *taken)
    if isinstance(outcome, dict):
        assert fits([outcome[f"c{n}"][0][0] for n in range(len(asks))])
    else:
        assert not any(map(fits, itertools.product(range(len(free)), repeat=len(asks))))
