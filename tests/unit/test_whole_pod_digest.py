"""The digest tells which nodes suit a whole pod, or says that it cannot, and names nobody else."""

from collections import Counter

import msgspec

from gpudeck.cluster.convert import needs_of
from gpudeck.operations.defrag.planner import DefragPlanner
from gpudeck.operations.defrag.report import described
from gpudeck.operations.explain.report import explanation_of
from tests.builders import pod, slim, within
from tests.unit.fleets import OTHERS, OWN
from tests.unit.test_digest import seen_by
from tests.unit.whole_fleets import WholeFleet
from tests.whole_pods import bound_claim, mounting


def verdicts(snapshot, waiter):
    snapshot.read_neighbours_of(waiter)
    filters = snapshot.state.node_filters
    return filters.why_not(waiter, needs_of(waiter, snapshot.settings)), filters.unknown_rules(
        waiter
    )


async def test_a_tenant_gets_the_true_verdict_on_each_node_or_is_told_that_it_is_unknown():
    seen = Counter()
    for seed in range(120):
        fleet = WholeFleet(seed, crosses_namespaces=seed % 2)
        whole = fleet.snapshot(fleet.waiter)
        sent, own = await seen_by(whole, is_tenant=True)
        told = msgspec.json.encode(explanation_of(own, fleet.waiter))
        assert (b"secret" in sent, b"secret" in told, b"?" in told) == (False,) * 3, seed
        expected, _ = verdicts(whole, fleet.waiter)
        refused, unknown = verdicts(own, fleet.waiter)
        assert refused.keys() <= expected.keys() if unknown else refused == expected, seed
        assert seed % 2 or not unknown, seed
        seen.update(reason.message for reason in refused.values())
        seen["hidden refusals"] += refused != expected
    for words in ("rdma/hca", "host ports", "attach", "cannot reach", "spread", "hidden refusals"):
        assert any(words in message for message in +seen), words


async def test_an_operator_plans_the_same_moves_without_listing_every_pod():
    moves = 0
    for seed in range(60):
        fleet = WholeFleet(seed)
        whole = fleet.snapshot(fleet.waiter)
        _, partial = await seen_by(whole, is_tenant=False)
        plans = [
            [described(now, stage) for stage in DefragPlanner(now).stages(None, most_moves=5)]
            for now in (partial, whole)
        ]
        assert plans[0] == plans[1], seed
        moves += len(plans[0])
    assert moves > 20


async def test_a_volumes_selector_gives_away_no_word_that_the_nodes_lack():
    fleet = WholeFleet(0)
    fleet.storage += bound_claim("secret", namespace=OTHERS[0], node="secret-node")
    fleet.storage += bound_claim("lost", namespace=OWN, node="gone")
    sent, own = await seen_by(fleet.snapshot(), is_tenant=True)
    assert b"secret" not in sent
    for claim, words in (("lost", "cannot reach"), ("secret", "does not exist")):
        refused, unknown = verdicts(own, slim(within(OWN, pod("new", 1, **mounting(claim)))))
        assert (len(refused), unknown) == (len(fleet.nodes), ["volumes"] * (claim == "secret"))
        assert all(words in reason.message for reason in refused.values())
    # Whether another namespace has a claim of some name is not the tenant's to know.
    for claim in ("secret", "absent"):
        assert verdicts(own, slim(within(OTHERS[0], pod("new", 1, **mounting(claim))))) == (
            {},
            ["volumes"],
        )
