"""defrag moves pods with volumes, ports, affinity and spread only where they really can go."""

from collections import Counter
from datetime import timedelta

import pytest
from msgspec.structs import replace

from gpudeck.decisions.upkeep import follow_defrag
from gpudeck.delivery import dra
from gpudeck.kube.footprints import rules_of
from gpudeck.kube.objects import Pod, PodClaim
from gpudeck.model.expectations import Expectation
from gpudeck.model.grants import Share
from gpudeck.model.settings import Settings
from gpudeck.operations.defrag.planner import DefragPlanner, moved_pod
from tests.unit.whole_fleets import WholeFleet


def has_its_affinity(fleet, uid, nodes):
    return "affinity" not in dict(fleet.attempt(uid, nodes).refusals(nodes[uid]))


@pytest.mark.parametrize("goal", ["waiting", "cards", "nodes"])
def test_kube_scheduler_would_accept_every_step_and_no_affinity_breaks(goal):
    seen = Counter()
    for seed in range(150 if goal == "waiting" else 50):
        fleet = WholeFleet(seed)
        snapshot = fleet.snapshot(fleet.waiter)
        nodes = {bound.metadata.uid: bound.spec.node_name for bound in fleet.pods}
        followers = [bound.metadata.uid for bound in fleet.pods if rules_of(bound).affinity]
        planner = DefragPlanner(snapshot)
        stages = planner.stages(goal, most_moves=6)
        for stage in stages:
            for move in stage.gain.moves:
                attempt = fleet.attempt(move.uid, nodes)
                assert attempt.passes(move.source.node), seed
                assert attempt.passes(move.target.node), seed
                content = [uid for uid in followers if has_its_affinity(fleet, uid, nodes)]
                nodes[move.uid] = move.target.node
                assert all(has_its_affinity(fleet, uid, nodes) for uid in content), seed
                if move.target.node != move.source.node:
                    moved = moved_pod(snapshot, move)
                    seen.update(name for name, rule in rules_of(moved)._asdict().items() if rule)
                    seen["volumes"] += bool(moved.spec.volumes)
            if stage.waiter:
                assert fleet.attempt(stage.waiter.metadata.uid, nodes).passes(stage.gain.room.node)
                seen["more than cards"] += stage.gain.frees_more_than_cards
        assert planner.objections(stages, {made.metadata.uid: made for made in fleet.pods}) == []
    assert all(seen[name] for name in ("volumes", "host_ports", "anti_affinity", "spreads")), seen
    assert bool(seen["more than cards"]) == (goal == "waiting")


def test_only_gpudecks_own_resource_claim_lets_a_pod_leave_its_node():
    def moves_between_nodes(seed, template):
        fleet = WholeFleet(seed)
        for bound in fleet.pods:
            bound.spec.resource_claims = (PodClaim("cards", resource_claim_template_name=template),)
        snapshot = fleet.snapshot()
        snapshot.settings = Settings.from_mapping({"delivery": "dra"})
        stages = DefragPlanner(snapshot).stages("cards", most_moves=6)
        moves = (move for stage in stages for move in stage.gain.moves)
        return sum(move.source.node != move.target.node for move in moves)

    assert sum(moves_between_nodes(seed, dra.TEMPLATE) for seed in range(8)) > 0
    assert sum(moves_between_nodes(seed, "network") for seed in range(8)) == 0


def test_running_pods_of_the_removed_profile_are_moved_like_any_others():
    def moves(scheduler_name):
        for seed in range(8):
            fleet = WholeFleet(seed)
            for bound in fleet.pods:
                bound.spec.scheduler_name = scheduler_name
            planner = DefragPlanner(fleet.snapshot())
            stages = planner.stages("cards", most_moves=6)
            copies = {
                bound.metadata.uid: Pod(bound.metadata, replace(bound.spec, node_name=""))
                for bound in fleet.pods
            }
            assert planner.objections(stages, copies) == []
            yield from ((move.uid, move.target) for stage in stages for move in stage.gain.moves)

    assert list(moves("gpudeck-sampled")) == list(moves("gpudeck")) != []


def test_the_leader_keeps_room_for_nobody_on_several_nodes():
    state = WholeFleet(0).snapshot().state
    until = state.clock.now() + timedelta(minutes=1)
    for name in ("node-0", "node-1"):
        share = Share(state.ledger.hosts[name].cards[0].uuid, 0, 1024)
        state.nodes.expected[name] = (Expectation("", (share,), until),)
    list(follow_defrag(state))
    assert {room.allocation.node for room in state.reservations} == {"node-0", "node-1"}
