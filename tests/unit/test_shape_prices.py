"""Which nodes are asked for, when several shapes would do."""

import itertools
import math
import random

import msgspec
import pytest

import gpudeck
from gpudeck.cli.main import run
from gpudeck.model.errors import InputError
from gpudeck.model.shapes import parse_shapes
from tests.builders import cards, cpus, deployment, gang, names, pod, shape
from tests.unit.elastic import Elastic
from tests.unit.virtual_time import in_virtual_time

ENCODER = pod("a-encoder", cpus(3, "3Gi"))


def small_and_large(small=None, large=None, *, most=10):
    """Both have one card. The small shape holds one encoder, and the large one holds four."""
    return [
        shape("small", cpu=4, price=small, most=most),
        shape("large", cpu=14, price=large, most=most),
    ]


def encoders(count, first=0):
    return [pod(f"a-encoder{first + number}", cpus(3, "3Gi")) for number in range(count)]


def needed(shapes, manifests):
    plan = gpudeck.plan(manifests, cluster={"settings": {"nodeShapes": shapes}})
    assert plan.fits_with_new_nodes
    return {nodes.shape: nodes.count for nodes in plan.new_nodes}


@pytest.mark.parametrize(
    ("prices", "replicas", "expected"),
    [
        ((1, 3), 2, {"small": 2}),
        ((1, 3), 4, {"large": 1}),
        ((1, 3), 5, {"small": 1, "large": 1}),
        ((1, 4), 4, {"small": 4}),
        ((1, 5), 11, {"small": 7, "large": 1}),
        ((2, 1), 1, {"large": 1}),
        ((0, 1), 10, {"small": 10}),
        ((None, None), 1, {"small": 1}),
        ((None, None), 4, {"large": 1}),
        ((None, None), 9, {"small": 1, "large": 2}),
    ],
)
def test_the_plan_with_the_lowest_price_wins(prices, replicas, expected):
    assert needed(small_and_large(*prices), deployment(ENCODER, replicas)) == expected


def test_a_long_queue_is_repacked_to_its_end():
    shapes = small_and_large(1, 3, most=1000)
    assert needed(shapes, deployment(ENCODER, 401)) == {"small": 1, "large": 100}


def test_a_gang_gets_the_shape_that_costs_least_for_all_of_it():
    assert needed(small_and_large(1, 3), gang("job", 8, cpus(3, "3Gi"))) == {"large": 2}


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        pytest.param(cards("80Gi", model="A100"), {"t4": 4}, id="another model may cost more"),
        pytest.param(cards(count=4), {"t4": 4}, id="as many cards save nothing"),
    ],
)
def test_without_prices_only_fewer_cards_of_a_model_outweigh_the_order(later, expected):
    assert needed([shape(), shape("later", later)], deployment(pod("nine", "9Gi"), 4)) == expected


def test_each_model_gets_its_own_cheapest_shape():
    shapes = [
        shape(f"{model}-{count}", cards(count=count, model=model), price=price)
        for model, count, price in [("t4", 1, 1), ("t4", 4, 5), ("l4", 1, 2), ("l4", 4, 6)]
    ]
    manifests = [deployment(pod(model, 1, options={"models": model}), 4) for model in ("t4", "l4")]
    assert needed(shapes, manifests) == {"t4-1": 4, "l4-4": 1}


def lowest_price(offers, pods):
    """Tries every purchase. An offer has a node's cards, its price and its maxNodes."""
    return min(
        (
            sum(count * price for count, (_, price, _) in zip(counts, offers, strict=True))
            for counts in itertools.product(*(range(most + 1) for *_, most in offers))
            if sum(count * size for count, (size, *_) in zip(counts, offers, strict=True)) >= pods
        ),
        default=math.inf,
    )


@pytest.mark.parametrize("seed", [*range(15), 71, 98, 140])
def test_identical_pods_get_the_lowest_price_that_any_purchase_has(seed):
    chance = random.Random(seed)
    offers = [
        (size, round(size * chance.uniform(70, 130)), chance.choice([2, 20]))
        for size in chance.sample([1, 2, 4, 8], 3)
    ]
    pods = chance.randint(1, min(20, sum(size * most for size, _, most in offers)))
    shapes = [shape(f"x{n}", cards(count=n), price=price, most=most) for n, price, most in offers]
    plan = gpudeck.plan(
        deployment(pod("one", 1), pods), cluster={"settings": {"nodeShapes": shapes}}
    )
    assert plan.fits_with_new_nodes
    assert sum(nodes.price for nodes in plan.new_nodes) == lowest_price(offers, pods)


@pytest.mark.parametrize("prices", [(1, 3), (None, None)])
@pytest.mark.parametrize("first", ["small", "large"])
@in_virtual_time
async def test_the_leader_buys_that_plan_and_keeps_to_it_while_the_nodes_come(prices, first):
    cloud = Elastic(*small_and_large(*prices))
    cloud[first].boots_s = itertools.repeat(5)
    await cloud.after(*(pods := encoders(9)), seconds=10)
    cloud.lead()
    assert await cloud.after(seconds=45) == names(pods)
    assert (cloud.bought, cloud.placeholders) == ({"small": 1, "large": 2}, {})


@in_virtual_time
async def test_nodes_that_are_on_their_way_are_not_given_up_for_a_cheaper_plan():
    cloud = Elastic(*small_and_large(1, 3))
    await cloud.after(*encoders(2), seconds=8)
    assert len(await cloud.after(*encoders(2, first=2), seconds=45)) == 4
    assert cloud.bought == {"small": 4}


@in_virtual_time
async def test_nor_when_fewer_pods_wait():
    cloud = Elastic(*small_and_large(1, 3))
    await cloud.after(*encoders(4), seconds=8)
    cloud.delete(*names(encoders(3)))
    assert len(await cloud.after(seconds=45)) == 1
    assert cloud.bought == {"large": 1}


def test_plan_prints_what_the_nodes_cost(tmp_path, capsys):
    cluster, pods = tmp_path / "cluster.json", tmp_path / "pods.json"
    cluster.write_bytes(
        msgspec.json.encode({"settings": {"nodeShapes": small_and_large(0.526, "1.2")}})
    )
    pods.write_bytes(msgspec.json.encode(deployment(ENCODER, 13)))
    assert run(["plan", f"--cluster={cluster}", "-f", str(pods), "--add-nodes", "2:large"]) == 3
    printed = " ".join(capsys.readouterr().out.split())
    assert "The added nodes cost 2.40 an hour." in printed
    assert "1 node of the shape small and 1 node of the shape large, for 1.726 an hour." in printed


@pytest.mark.parametrize(
    "price", [-1, "$3", "3,5", True, math.nan, math.inf, 1e13, "1e999", [1], ""]
)
def test_a_price_has_to_be_a_number(price):
    with pytest.raises(InputError, match=r"nodeShapes\[0\]\.price: .* is not a price"):
        parse_shapes([shape(price=price)])
