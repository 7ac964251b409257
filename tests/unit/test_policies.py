"""The node policy and the card policy, and keeping large cards for the pods that need them."""

import pytest

from gpudeck.model.errors import InputError
from tests.builders import cards, container, node, planner, pod, slim

HAMIS = "hami.io/node-scheduler-policy", "hami.io/gpu-scheduler-policy"
NATIVE = "gpudeck.io/node-policy", "gpudeck.io/card-policy"
FLEET = [
    node("large", cards("80Gi", 8, "H100", linkGroup=0), count=3),
    node("medium", cards("24Gi", 4, "A10"), count=2),
    node("small", cards(count=2), count=4),
]


def places(plan, *pods):
    """Such as `b1`, for card 1 of node b."""
    planned = [plan.place(slim(each)) for each in pods]
    return [
        each.node and each.node + "".join(str(share.index) for share in each.grant.shares)
        for each in planned
    ]


def two_nodes(**settings):
    return planner(node("a", cards(count=2)), node("b", cards(count=2)), **settings)


@pytest.mark.parametrize("keys", [HAMIS, NATIVE, None])
@pytest.mark.parametrize(
    ("pair", "expected"),
    [
        (("binpack", "binpack"), ["a0", "a0", "a0", "a0"]),
        (("binpack", "spread"), ["a0", "a1", "a0", "a1"]),
        (("spread", "binpack"), ["a0", "b0", "a0", "b0"]),
        (("spread", "spread"), ["a0", "b0", "a1", "b1"]),
    ],
)
def test_the_node_and_the_card_are_two_choices(keys, pair, expected):
    defaults = {} if keys else dict(zip(("nodePolicy", "cardPolicy"), pair, strict=True))
    manifest = pod("p", "1Gi", annotations=dict(zip(keys or (), pair, strict=False)))
    assert places(two_nodes(**defaults), *[manifest] * 4) == expected


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("spread, numa", ["n2", "n3", "n0"]),
        ("numa,spread", ["n2", "n3", "n2"]),
        ("numa,binpack", ["n2", "n2", "n2"]),
        ("binpack,spread", ["n0", "n0", "n0"]),
        ("binpack,mutex", ["n0", "n1", "n2"]),
        ("topology-aware", ["n2", "n3", "n2"]),
        ("spraed", ["n0", "n0", "n0"]),
    ],
)
def test_the_first_of_a_list_decides_and_the_next_breaks_ties(listed, expected):
    plan = planner(node("n", cards(count=2, numaNode=0, linkGroup=0), cards(count=2, numaNode=1)))
    assert places(plan, *[pod("p", "1Gi", annotations={HAMIS[1]: listed})] * 3) == expected


def test_mutex_starts_on_an_idle_card_and_others_may_join_it():
    plan, mutex = planner(node("n", cards(count=3))), {HAMIS[1]: "mutex"}
    pair = pod("pair", container("a", "1Gi"), container("b", "1Gi"), annotations=mutex)
    joiner = pod("joiner", "1Gi", options={"cards": "1"})
    assert places(plan, pod("resident", "1Gi"), pair, joiner) == ["n0", "n12", "n1"]
    assert (
        plan.place(slim(pod("late", "1Gi", annotations=mutex))).reason == "no card is wholly free"
    )


@pytest.mark.parametrize(
    ("annotations", "message"),
    [
        ({NATIVE[0]: "spraed"}, "did you mean spread?"),
        ({NATIVE[0]: "spread,pack"}, "is not known"),
        ({NATIVE[1]: "spread", "gpudeck.io/policy": "pack"}, "chooses both the node and the cards"),
    ],
)
def test_a_mistake_in_gpudecks_own_words_is_refused(annotations, message):
    with pytest.raises(InputError, match=message):
        places(two_nodes(), pod("p", "1Gi", annotations=annotations))


@pytest.mark.parametrize(
    "annotations",
    [{HAMIS[0]: "spread"}, dict.fromkeys(HAMIS, "spread"), {"gpudeck.io/policy": "spread"}],
)
def test_spread_uses_every_small_node_before_it_touches_a_large_one(annotations):
    placed = places(planner(*FLEET), *[pod("p", "2Gi", annotations=annotations)] * 16)
    assert len({each[:-1] for each in placed[:6]}) == 6
    assert [each for each in placed if each.startswith("large")] == []


def test_a_large_card_is_taken_once_no_small_one_is_idle_or_if_the_pod_prefers_it():
    plan, spread = planner(*FLEET), pod("p", "2Gi", options={"policy": "spread"})
    assert places(plan, pod("keen", 1, options={"prefer-models": "H100"})) == ["large-00"]
    assert places(plan, *[spread] * 17)[-1].startswith("large")


def test_linked_large_cards_are_kept_from_a_pod_that_takes_any_two():
    placed = places(planner(*FLEET), *[pod("p", 2)] * 9)
    assert [each.partition("-")[0] for each in placed] == ["small"] * 4 + ["medium"] * 4 + ["large"]


def test_large_cards_that_are_the_common_ones_are_spread_over():
    plan = planner(node("large", cards("80Gi", 8), count=3), node("small", cards(count=4)))
    placed = places(plan, *[pod("p", "2Gi", annotations={HAMIS[0]: "spread"})] * 4)
    assert len({each[:-1] for each in placed}) == 4
