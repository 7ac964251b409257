"""How a gang starts and why it waits, with the real leader in virtual time."""

import json
import random
from collections import Counter

import pytest

from gpudeck.kube.errors import ApiError, KubeError
from tests import builders as b
from tests.builders import cards, cpus, gang, gpus, names, node, pod, pod_group
from tests.unit.simulation import Simulation
from tests.unit.virtual_time import in_virtual_time
from tests.whole_pods import mounting, unbound_claim

pytestmark = pytest.mark.usefixtures("no_failure_is_swallowed")
GROUP, TASK = "scheduling.k8s.io/group-name", "volcano.sh/task-spec"


def owned(pods, owner="job"):
    reference = {"kind": "Job", "name": owner, "uid": owner, "controller": True}
    return [
        each | {"metadata": each["metadata"] | {"ownerReferences": [reference]}} for each in pods
    ]


def nodes_of(sim, pods):
    return Counter(sim.pods[name].spec.node_name for name in names(pods))


def holds_nothing(sim):
    return not sim.state.reservations.by_key and not len(sim.state.holds)


def refusing(*refused, error=None, also_dry_runs=False):
    def before_binding(pod, *, dry_run):
        if pod.metadata.name in refused and (also_dry_runs or not dry_run):
            raise error or ApiError(403, "a policy denies it")

    return before_binding


@in_virtual_time
async def test_nothing_is_bound_or_held_until_all_members_exist_and_fit():
    sim, members = Simulation(gpus(4)), gang("a-job", 4, 1)
    assert await sim.after(*members[:3]) == set()
    assert "its gang waits for more members" in sim.reason("a-job-0")
    await sim.after(pod("b-other", 1))
    assert await sim.after(members[3]) == {"b-other"}
    assert "its gang does not fit as a whole" in sim.reason("a-job-0")
    assert holds_nothing(sim)
    attempts = sim.attempts.total()
    await sim.after(seconds=100)
    assert sim.attempts.total() == attempts
    sim.delete("b-other")
    assert await sim.after(seconds=3) == names(members)
    assert holds_nothing(sim)


@pytest.mark.parametrize("seed", range(8))
@in_virtual_time
async def test_gangs_that_compete_run_one_after_the_other(seed):
    sim, chance = Simulation(gpus(6, 8)), random.Random(seed)
    members = [each for name in "abc" for each in gang(f"{name}-job", 4, 8)]
    for each in chance.sample(members, len(members)):
        await sim.after(each, seconds=chance.choice([0, 0.1, 0.6]))
    for _ in range(3):
        running = await sim.after()
        assert list(Counter(name[0] for name in running).values()) == [4]
        sim.delete(*running)
    assert sim.pods == {}


@in_virtual_time
async def test_the_pods_of_one_controller_are_a_gang_without_a_name():
    sim = Simulation(gpus(3))
    first, second = (
        owned([pod(f"a-{job}-{n}", 1, options={"gang-size": "2"}) for n in range(2)], job)
        for job in ("one", "two")
    )
    assert await sim.after(first[0], second[0]) == set()
    assert await sim.after(second[1], first[1]) == names(first)


@in_virtual_time
async def test_a_launcher_without_a_card_counts_and_so_does_its_cpu():
    sim, workers = Simulation(gpus(2, cpu=8)), gang("a-job", 2, cpus(4, 1), size=3)
    launcher = pod("a-launcher", cpus(6), options={"gang": "a-job", "gang-size": "3"})
    assert await sim.after(*workers, launcher) == set()
    sim.delete("a-launcher")
    launcher["spec"]["containers"] = [cpus(4)]
    assert await sim.after(launcher) == names([*workers, launcher])
    assert "gpudeck.io/grant" not in sim.pods["a-launcher"].metadata.annotations


@in_virtual_time
async def test_a_member_that_can_use_only_some_cards_gets_them_though_it_is_the_smaller():
    sim = Simulation(node("new", cards(count=2, model="H100")), node("old", cards("80Gi", 2)))
    options = {"gang": "job", "gang-size": "2"}
    large = pod("a-large", 2, options=options | {"prefer-models": "H100"})
    await sim.after(large, pod("a-picky", 1, options=options | {"models": "H100"}))
    assert [sim.pods[each].spec.node_name for each in ("a-large", "a-picky")] == ["old", "new"]


@in_virtual_time
async def test_members_beyond_the_minimum_and_replacements_are_placed_alone():
    sim, members = Simulation(gpus(3)), gang("a-job", 5, 1, size=2)
    assert await sim.after(*members[:4]) == {"a-job-0", "a-job-1", "a-job-2"}
    assert "no card is wholly free" in sim.reason("a-job-3")
    sim.delete("a-job-0", "a-job-1", "a-job-3")
    await sim.after(pod("b-0", 1), pod("b-1", 1))
    assert await sim.after(members[4], seconds=200) == {"a-job-2", "b-0", "b-1"}
    sim.delete("b-0")
    assert await sim.after() == {"a-job-2", "a-job-4", "b-1"}
    assert sim.evicted == []


@in_virtual_time
async def test_members_that_have_succeeded_count_also_for_a_new_leader():
    sim, members = Simulation(gpus(4)), owned(gang("a-job", 6, 1, size=4))
    await sim.after(*members[:4])
    sim.finish("a-job-0", "a-job-1", "a-job-2")
    assert await sim.after(seconds=200) == {"a-job-3"}
    sim.finish("a-job-3")
    sim.lead()
    assert await sim.after(*members[4:]) == {"a-job-4", "a-job-5"}
    sim.finish("a-job-4", "a-job-5")
    assert (
        await sim.after(
            *owned([pod("a-rerun", 1, options={"gang": "a-job", "gang-size": "4"})], "new")
        )
        == set()
    )
    assert sim.evicted == []


@in_virtual_time
async def test_a_binding_that_admission_would_refuse_stops_all_of_them():
    sim, members = Simulation(gpus(3)), gang("a-job", 3, 1)
    sim.before_binding = refusing("a-job-2", also_dry_runs=True)
    assert await sim.after(*members, seconds=100) == set()
    assert ("a-job-0", "GangNotStarted") in {each[:2] for each in sim.events}
    assert len(sim.events) < 8
    sim.before_binding = refusing()
    assert await sim.after(seconds=70) == names(members)


@pytest.mark.parametrize("error", [ApiError(403, "denied"), KubeError("no answer")])
@pytest.mark.parametrize("leader_changes", [False, True])
@in_virtual_time
async def test_a_half_bound_gang_keeps_its_room_and_is_completed(error, leader_changes):
    sim, members = Simulation(gpus(3)), gang("a-job", 3, 1)
    sim.before_binding = refusing("a-job-2", error=error)
    await sim.after(*members, seconds=5)
    if leader_changes:
        sim.lead()
    assert await sim.after(pod("b-other", 1, priority=9, preemptionPolicy="Never"), seconds=30) == {
        "a-job-0",
        "a-job-1",
    }
    sim.before_binding = refusing()
    assert await sim.after(seconds=100) == names(members)
    assert sim.evicted == []


@pytest.mark.parametrize("leader_changes", [False, True])
@in_virtual_time
async def test_a_half_bound_gang_is_rolled_back_in_time_whatever_its_budget(leader_changes):
    sim, members = Simulation(gpus(3)), gang("a-job", 3, 1)
    sim.protect("a")
    sim.before_binding = refusing("a-job-2")
    await sim.after(*members, seconds=3)
    if leader_changes:
        sim.lead()
    assert len(await sim.after(seconds=55)) == 2
    assert await sim.after(seconds=10) == set()
    assert sorted(sim.evicted) == ["a-job-0", "a-job-1"]
    assert holds_nothing(sim)


@in_virtual_time
async def test_a_node_that_kube_scheduler_refuses_a_member_is_planned_around():
    sim, members = Simulation(gpus(3)), gang("a-job", 3, 1, **mounting("a-new"))
    sim.suits = lambda pod, node: pod.metadata.name != "a-job-2" or node == "gpu-0"
    assert await sim.after(unbound_claim("a-new"), *members) == names(members)
    assert sim.bind_errors == []


@in_virtual_time
async def test_nothing_is_held_for_a_gang_of_which_kube_scheduler_refuses_a_member():
    sim, members = Simulation(gpus(3)), gang("a-job", 3, 1, **mounting("a-new"))
    sim.suits = lambda pod, node: pod.metadata.name != "a-job-2"
    assert await sim.after(unbound_claim("a-new"), *members, seconds=100) == set()
    assert "has a member that no node would take" in sim.reason("a-job-0")
    assert sim.events == []


def in_group(name, role, limits=1):
    return pod(name, limits, annotations={GROUP: "group", TASK: role})


@in_virtual_time
async def test_a_pod_group_is_waited_for_and_its_roles_count():
    sim = Simulation(gpus(3), takePodGroups=["volcano"])
    workers = [in_group(f"a-worker-{n}", "worker") for n in range(4)]
    assert await sim.after(*workers) == set()
    assert "its gang has no PodGroup yet" in sim.reason("a-worker-0")
    group = b.within("a", pod_group("group", 3, minTaskMember={"master": 1, "worker": 2}))
    assert await sim.after(group) == set()
    assert sim.groups["group"].status.phase == "Inqueue"
    assert await sim.after(in_group("a-master", "master")) == {
        "a-master",
        "a-worker-0",
        "a-worker-1",
    }
    assert sim.groups["group"].status.phase == "Running"


@in_virtual_time
async def test_beside_volcano_its_own_members_count_and_its_status_is_left_alone():
    sim = Simulation(gpus(2))
    launcher = pod("a-launcher", annotations={GROUP: "group"}, schedulerName="volcano")
    workers = [in_group(f"a-worker-{n}", "worker") for n in range(2)]
    assert await sim.after(b.within("a", pod_group("group", 3)), *workers) == set()
    sim.suits = lambda pod, node: pod.spec.scheduler_name == "gpudeck"
    assert await sim.after(launcher) == names(workers)
    assert sim.groups["group"].status.phase == ""


@in_virtual_time
async def test_members_are_placed_on_few_nodes():
    sim = Simulation(node("big", cards(count=8), count=2), node("small", cards(count=2), count=4))
    await sim.after(*(members := gang("a-job", 10, 1)))
    assert sorted(nodes_of(sim, members).values()) == [2, 8]


@in_virtual_time
async def test_members_share_an_nvlink_group():
    sim = Simulation(node("gpu", cards(count=4, linkGroup=0), cards(count=4, linkGroup=1)))
    await sim.after(pod("b-other", 1, options={"cards": "1"}))
    await sim.after(*(members := gang("a-job", 4, 1)))
    grants = (
        json.loads(sim.pods[each].metadata.annotations["gpudeck.io/grant"])
        for each in names(members)
    )
    assert {each["containers"]["main"][0]["index"] for each in grants} == {4, 5, 6, 7}


def racks(**sizes):
    return [
        node(name, cards(), count=count, labels={"rack": name}) for name, count in sizes.items()
    ]


@in_virtual_time
async def test_a_gang_stays_within_one_value_of_its_topology_label():
    sim = Simulation(*racks(one=2, two=3, three=4), gpus(5))
    await sim.after(*(members := gang("a-job", 4, 1, size=3, options={"gang-topology": "rack"})))
    assert set(nodes_of(sim, members)) == {"two-0", "two-1", "two-2", ""}
    too_large = gang("b-job", 5, 1, options={"gang-topology": "rack"})
    assert names(too_large).isdisjoint(await sim.after(*too_large))


@in_virtual_time
async def test_members_that_repel_each_other_are_planned_apart():
    term = {"labelSelector": {"matchLabels": {"app": "job"}}, "topologyKey": "rack"}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    sim = Simulation(*racks(one=2, two=2))
    members = gang("a-job", 2, 1, labels={"app": "job"}, affinity=affinity)
    await sim.after(*members)
    assert {name[:3] for name in nodes_of(sim, members)} == {"one", "two"}


@in_virtual_time
async def test_explain_counts_the_members_and_says_what_is_missing():
    sim, members = (
        Simulation(*racks(one=2, two=1)),
        gang("a-job", 3, 1, options={"gang-topology": "rack"}),
    )
    await sim.after(*members[:1])
    waiting = sim.explain("a-job-0").waiting
    assert (
        waiting.cause
        == "its gang a-job needs 3 members to start together; 1 waits here, and 1 would fit"
    )
    assert waiting.remedies == ["Create 2 more members, or lower gpudeck.io/gang-size"]
    await sim.after(*members[1:])
    explanation = sim.explain("a-job-0")
    assert (explanation.gang.members, explanation.waiting.members_that_fit) == (3, 2)
    assert explanation.waiting.cause.endswith("2 would fit. For a-job-2, no card is wholly free")
    assert explanation.waiting.reason_codes == ["GangDoesNotFit", "NoIdleCard"]
    assert explanation.waiting.remedies == [
        "Let it span several values of rack, by removing gpudeck.io/gang-topology",
        "If it can run with 2 members, set gpudeck.io/gang-size to that",
    ]


@in_virtual_time
async def test_explain_names_the_member_that_kube_scheduler_refuses():
    sim = Simulation(gpus(2))
    sim.suits = lambda pod, node: pod.metadata.name != "a-job-1"
    await sim.after(*gang("a-job", 2, 1))
    assert "For a-job-1, node(s) had volume node affinity" in sim.explain("a-job-0").summary


@in_virtual_time
async def test_a_node_that_is_deleted_while_a_gang_starts_ends_only_that_attempt(caplog):
    world = Simulation(gpus(3))

    def delete_the_second_node(pod, *, dry_run):
        if "gpu-1" in world.state.ledger.hosts:
            world.state.nodes.delete(world.start.nodes[1])

    world.before_binding = delete_the_second_node
    assert await world.after(*(members := gang("a-job", 2, 1))) == names(members)
    assert "its node gpu-1 is gone" in world.events[0][2]
    assert [each.exc_text for each in caplog.records if each.exc_info] == []
