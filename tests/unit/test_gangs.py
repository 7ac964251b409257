"""Gangs, with the real leader in virtual time."""

import json
import random
from collections import Counter

import pytest

from gpudeck.admission.mutation import prepare_pod
from gpudeck.kube.errors import ApiError, KubeError
from gpudeck.model.errors import InputError
from gpudeck.model.settings import Settings
from tests import builders as b
from tests.builders import allowing, cards, gang, node, pod, pod_group, team
from tests.unit.simulation import Simulation
from tests.unit.virtual_time import in_virtual_time

pytestmark = pytest.mark.usefixtures("no_failure_is_swallowed")
GROUP, TASK = "scheduling.k8s.io/group-name", "volcano.sh/task-spec"


def gpus(nodes, each=1, **fields):
    return node("gpu", cards(count=each), count=nodes, **fields)


def names(pods):
    return {each["metadata"]["name"] for each in pods}


def cpus(count, limits=None):
    main = b.container("main", limits)
    main["resources"]["requests"] = {"cpu": count}
    return main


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
    assert await sim.after(pod("b-other", 1), members[3]) == {"b-other"}
    assert "its gang does not fit as a whole" in sim.reason("a-job-0")
    assert holds_nothing(sim)
    touches = sim.touches
    await sim.after(seconds=100)
    assert sim.touches == touches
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
    sim, members = Simulation(gpus(3)), gang("a-job", 3, 1)
    sim.suits = lambda pod, node: pod.metadata.name != "a-job-2" or node == "gpu-0"
    assert await sim.after(*members) == names(members)
    assert sim.bind_errors == []


@in_virtual_time
async def test_nothing_is_held_for_a_gang_of_which_kube_scheduler_refuses_a_member():
    sim, members = Simulation(gpus(3)), gang("a-job", 3, 1)
    sim.suits = lambda pod, node: pod.metadata.name != "a-job-2"
    assert await sim.after(*members, seconds=100) == set()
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
async def test_a_gang_is_charged_to_its_team_as_a_whole():
    sim, members = Simulation(gpus(4)), gang("a-job", 3, 1)
    assert await sim.after(team("a", allowing(1, 2)), *members) == set()
    assert "its gang would pass its team's limit" in sim.reason("a-job-0")
    assert await sim.after(team("a", allowing(1, 3))) == names(members)


def with_launcher(name, workers, limits=1, **spec):
    options = {"gang": name, "gang-size": str(workers + 1)}
    launcher = pod(f"{name}-launcher", options=options, **spec)
    return [launcher, *gang(name, workers, limits, size=workers + 1, **spec)]


@in_virtual_time
async def test_a_gangs_claim_is_that_of_its_cards_though_a_launcher_came_first():
    sim = Simulation(gpus(2), preemption=False)
    await sim.after(team("a", allowing(0, 2)), team("b", allowing(2)), pod("c-hog", 1))
    await sim.after(*with_launcher("a-job", 2))
    await sim.after(*(own := with_launcher("b-job", 2)))
    sim.delete("c-hog")
    assert await sim.after() == names(own)


@pytest.mark.parametrize("seed", range(4))
@in_virtual_time
async def test_under_random_churn_with_teams_no_gang_stays_partly_bound(seed):
    sim, chance = Simulation(gpus(3, 2), reserveAfterSeconds=20), random.Random(seed)
    sim.apply(team("a", allowing(2, 5)), team("b", allowing(3, 6)))
    jobs, started = {}, set()
    for number in range(40):
        name, spec = f"{chance.choice('abc')}-{number}", {"priority": chance.choice([0, 0, 9])}
        limits, workers = chance.choice([1, 2, "6Gi", None]), chance.randint(1, 3)
        jobs[name] = chance.choice(
            [
                with_launcher(name, workers, limits, **spec),
                gang(name, workers + 1, limits, **spec),
                [pod(name, limits or 1, **spec)],
            ]
        )
        sim.apply(*jobs[name])
        if len(jobs) > 7:
            sim.delete(*names(jobs.pop(chance.choice(sorted(jobs)))))
        if chance.random() < 0.1:
            sim.lead()
        await sim.after(seconds=chance.choice([0, 0.6, 15]))
        if number % 4 == 3:
            running = await sim.after(seconds=30)
            started |= running
            assert not any(set() < each & running < each for each in map(names, jobs.values()))
    assert any("launcher" in each for each in started)


@in_virtual_time
async def test_a_gang_evicts_nobody_until_there_is_room_for_all_of_it():
    sim = Simulation(gpus(3, cpu=8))
    low = [pod(f"a-low-{n}", cpus(6, 1)) for n in range(2)]
    await sim.after(*low, pod("a-top", 1, priority=99))
    await sim.after(*(members := gang("a-job", 3, cpus(6, 1), priority=9)), seconds=30)
    assert sim.evicted == []
    sim.grace_s = 5
    sim.delete("a-top")
    await sim.after(seconds=2)
    assert await sim.after(pod("a-new", 1), seconds=15) == names(members)
    assert set(sim.evicted) == names(low)


@in_virtual_time
async def test_a_gang_counts_all_its_victims_against_a_disruption_budget():
    sim = Simulation(gpus(2))
    await sim.after(pod("a-low", 1), pod("b-low", 1))
    sim.protect("a")
    await sim.after(*gang("c-job", 2, 1, priority=9), seconds=30)
    assert sim.evicted == []


@in_virtual_time
async def test_a_gang_reclaims_its_guarantee_but_no_more():
    sim = Simulation(gpus(4))
    await sim.after(
        team("a", allowing(2, 4)), team("b", allowing(0, 4)), *(pod(f"b-{n}", 1) for n in range(4))
    )
    await sim.after(*gang("a-large", 3, 1), seconds=30)
    assert sim.evicted == []
    assert names(members := gang("a-job", 2, 1)) <= await sim.after(*members)
    assert len(sim.evicted) == 2


@in_virtual_time
async def test_a_victim_gang_loses_its_surplus_first_and_then_goes_whole():
    sim, members = Simulation(gpus(3)), gang("a-job", 3, 1, size=3)
    launcher = pod("a-launcher", options={"gang": "a-job", "gang-size": "3"})
    await sim.after(launcher, *members)
    assert len(await sim.after(pod("a-first", 1, priority=9))) == 4
    assert len(sim.evicted) == 1
    assert await sim.after(pod("a-second", 1, priority=9)) == {"a-first", "a-second"}


@in_virtual_time
async def test_the_whole_gang_counts_in_choosing_a_victim():
    sim = Simulation(gpus(3), node("two", cards(count=2)))
    await sim.after(pod("a-pair", 2))
    await sim.after(*gang("a-job", 3, 1))
    await sim.after(pod("a-urgent", 1, priority=9))
    assert sim.evicted == ["a-pair"]


@in_virtual_time
async def test_a_gang_with_a_member_that_may_not_go_is_no_victim():
    sim, members = Simulation(gpus(2)), gang("a-job", 2, 1)
    members[1]["spec"]["priority"] = 99
    await sim.after(*members)
    assert await sim.after(pod("a-urgent", 1, priority=9), seconds=30) == names(members)


@in_virtual_time
async def test_a_gang_that_is_partly_borrowed_is_reclaimed_whole_and_does_not_strike_back():
    sim, members = Simulation(gpus(4)), gang("b-job", 4, 1)
    await sim.after(team("a", allowing(2)), team("b", allowing(2, 4)), *members)
    assert await sim.after(pod("a-own", 1)) == {"a-own"}
    assert await sim.after(*members, seconds=100) == {"a-own"}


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


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"gang": "job"}, "needs gpudeck.io/gang-size"),
        ({"gang-size": "2"}, "has no controller"),
        ({"gang": " ", "gang-size": "2"}, "has to be a name"),
        ({"gang": "job", "gang-size": "0"}, "write 1 to 1024"),
        ({"gang": "job", "gang-size": "1025"}, "write 1 to 1024"),
        ({"gang": "job", "gang-size": "two"}, "is no number of pods"),
        ({"gang-topology": "rack"}, "is for the pods of a gang"),
        ({"gang": "job", "gang-size": "2", "gang-topology": "rack=a"}, "is no key of a node label"),
        ({"gang-sise": "2"}, "did you mean gpudeck.io/gang-size"),
    ],
)
def test_a_gang_that_makes_no_sense_is_refused_at_creation(options, error):
    with pytest.raises(InputError, match=error):
        prepare_pod(pod("member", 1, options=options), Settings())


@pytest.mark.parametrize(
    ("written", "taken", "is_routed"),
    [
        ({"options": {"gang": "job", "gang-size": "2"}}, (), True),
        ({"annotations": {GROUP: "job"}}, (), False),
        ({"annotations": {GROUP: "job"}}, ("volcano",), True),
        ({"labels": {"scheduling.x-k8s.io/pod-group": "job"}}, ("volcano",), False),
        ({"labels": {"scheduling.x-k8s.io/pod-group": "job"}}, ("coscheduling",), True),
    ],
)
def test_a_member_without_cards_comes_only_where_no_other_scheduler_has_it(
    written, taken, is_routed
):
    settings = Settings(take_pod_groups=taken, runtime_class_name="nvidia")
    paths = {each["path"] for each in prepare_pod(pod("launcher", **written), settings).patch}
    assert ("/spec/schedulerName" in paths) == is_routed
    assert "/spec/runtimeClassName" not in paths
