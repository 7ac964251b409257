import random

import numpy as np
import pytest

from gpudeck.cluster.convert import needs_of
from gpudeck.model.cards import Card
from gpudeck.model.clusters import parse_cluster
from gpudeck.model.grants import Charge
from gpudeck.model.settings import Settings
from gpudeck.placement.allocations import Allocation
from gpudeck.placement.engine import Engine
from gpudeck.placement.ledger import Host, Ledger
from gpudeck.placement.pack.demand import GRID, PODS_REMEMBERED
from gpudeck.placement.pack.policy import Pack
from gpudeck.placement.pack.prices import learn
from gpudeck.placement.pack.remainders import remainder_worth
from gpudeck.snapshots.described import of_cluster_file
from gpudeck.snapshots.snapshot import Snapshot
from tests.builders import MEMORY, PERCENT, cards, container, node, planner, pod, slim


def needs(*arguments, **fields):
    return needs_of(slim(pod("p", *arguments, **fields)), Settings())


def ledger_of(*kinds):
    """Each kind is a count of nodes, their model, their four cards' GiB, and their CPUs."""
    ledger = Ledger()
    for count, model, gib, cpus in kinds:
        for name in (f"{model}-{number:02d}" for number in range(count)):
            own = tuple(Card(f"{name}/{index}", index, model, gib << 10) for index in range(4))
            ledger.put_host(Host(name, own, cpus * 1000, 1 << 20, 110))
    return ledger


def taught(ledger, *demand):
    pack = Pack()
    for count, each in demand:
        for _ in range(count):
            pack.demand.observe(each)
    pack.adopt(learn(pack.census_if_due(ledger.table)))
    return Engine(ledger, pack)


def choice(engine, wanted):
    return engine.place(wanted, engine.ledger.table.mask_of(engine.ledger.hosts)).allocation


def test_a_remainder_is_worth_what_the_coming_shares_can_make_of_it():
    free_cards = np.zeros(GRID + 1, np.int64)
    free_cards[GRID] = 100
    worth = remainder_worth({50: 100}, free_cards)
    assert worth[[0, 49, 50, 99, 100]].tolist() == pytest.approx([0, 0, 0.5, 0.5, 1])


def test_it_leaves_a_gap_that_common_pods_need_where_best_fit_would_spoil_it():
    ledger = ledger_of((10, "A100", 80, 64))
    ledger.put(
        "others",
        Allocation("A100-00", (Charge("A100-00/0", 40 << 10), Charge("A100-00/1", 20 << 10))),
    )
    small = needs("16Gi")
    assert choice(Engine(ledger), small).charges[0].card == "A100-00/0"
    assert choice(taught(ledger, (100, needs("40Gi"))), small).charges[0].card == "A100-00/1"


def test_it_keeps_a_scarce_model_for_the_pods_that_need_it_until_that_demand_is_old():
    ledger = ledger_of((2, "A10", 24, 64), (10, "L4", 24, 64))
    anywhere, particular = needs(1), needs(1, options={"models": "A10"})
    assert choice(taught(ledger, (60, anywhere), (40, particular)), anywhere).node == "L4-00"
    assert (
        choice(taught(ledger, (400, particular), (PODS_REMEMBERED, anywhere)), anywhere).node
        == "A10-00"
    )


def test_it_keeps_large_cards_for_the_shares_that_need_them():
    engine = taught(
        ledger_of((5, "A100", 80, 64), (5, "T4", 16, 64)),
        (50, needs("60Gi")),
        (50, needs("8Gi")),
    )
    assert choice(engine, needs("8Gi")).node == "T4-00"


def test_it_does_not_strand_cards_on_a_node_whose_cpu_it_uses_up():
    hungry = needs({"gpudeck.io/gpu": 1, "cpu": 16})
    engine = taught(
        ledger_of((5, "lean", 16, 16), (5, "rich", 16, 64)),
        (50, needs({"gpudeck.io/gpu": 1, "cpu": 4})),
    )
    assert choice(engine, hungry).node == "rich-00"


def test_a_small_cluster_or_a_new_one_is_left_to_best_fit():
    for nodes, pods in ((2, 500), (50, 5)):
        pack = Pack()
        for _ in range(pods):
            pack.demand.observe(needs("4Gi"))
        assert pack.census_if_due(ledger_of((nodes, "T4", 16, 64)).table) is None


def test_demand_is_rebuilt_from_a_fair_sample_of_the_pods_that_exist():
    pods = []
    for number in range(3 * PODS_REMEMBERED):
        pods.append(
            slim(pod("p", "1Gi" if number < PODS_REMEMBERED else "2Gi", nodeName="elsewhere"))
        )
        pods[-1].metadata.uid = str(number)
    nodes = of_cluster_file(parse_cluster({"nodes": [node("n", cards(count=8), count=5)]})).nodes
    state = Snapshot(Settings(), nodes, pods).state
    shapes = state.learner.pack.demand.census(state.ledger.table).signatures
    shares = {shape.memory_mib: count / PODS_REMEMBERED for shape, count in shapes.items()}
    assert shares == pytest.approx({1024: 1 / 3, 2048: 2 / 3}, abs=0.05)


def test_remembered_costs_choose_as_fresh_ones_do_and_no_pod_that_fits_is_refused():
    chance, ledger, pack = (
        random.Random(0),
        ledger_of((6, "A100", 80, 64), (6, "T4", 16, 64)),
        Pack(),
    )
    engine = Engine(ledger, pack)
    shapes = [
        *(needs({MEMORY: f"{gib}Gi", "cpu": 2}) for gib in (3, 9, 30)),
        needs({PERCENT: 40}),
        needs(2),
        needs("5Gi", options={"policy": "spread", "not-cards": "0"}),
        needs(container("a", "7Gi"), container("b", "11Gi")),
    ]
    refused = 0
    for step in range(600):
        wanted = chance.choice(shapes)
        pack.demand.observe(wanted)
        if census := pack.census_if_due(ledger.table):
            pack.adopt(learn(census))
        if step == 300:
            ledger.remove_host("T4-02")
            ledger.put_host(Host("new", (Card("new/0", 0, "H200", 141 << 10),), 8000, 1 << 20, 110))
        everywhere = ledger.table.mask_of(ledger.hosts)
        placement = engine.place(wanted, everywhere)
        fresh = Engine(ledger, pack).costs(wanted, everywhere)
        assert engine.costs(wanted, everywhere) == pytest.approx(fresh)
        assert bool(placement) == bool(Engine(ledger).place(wanted, everywhere))
        refused += not placement
        if placement:
            ledger.put(str(step), placement.allocation)
        if chance.random() < 0.4:
            ledger.release(chance.choice(list(ledger.allocations) or [""]))
    assert refused > 10
    assert pack.generation > 5


def test_plan_learns_as_the_scheduler_does():
    plan = planner(
        node("a", cards(count=4, model="A10"), count=2),
        node("b", cards(count=4, model="L4"), count=30),
    )
    for number in range(60):
        plan.place(slim(pod("p", "1Gi", options={"models": "A10" if number % 2 else "L4"})))
    assert plan.place(slim(pod("anywhere", 1))).node.startswith("b")
