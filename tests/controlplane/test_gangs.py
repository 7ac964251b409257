import asyncio
import json
from collections import Counter

import pytest
from aiohttp import web

import gpudeck
from gpudeck.kube.apply import apply
from gpudeck.sandbox.controlplane import answers
from gpudeck.sandbox.pod_groups import definition
from gpudeck.snapshots.listing import of_live_cluster
from tests.builders import (
    allowing,
    cards,
    container,
    cpus,
    deployment,
    gang,
    node,
    pod,
    pod_group,
    team,
)
from tests.lab import granted_mib
from tests.waiting import eventually

# Each change of settings restarts the scheduler, so the tests that need any of these share them.
# The other tests keep the default timeout, which a slow machine cannot reach by chance.
hasty = pytest.mark.settings(gangTimeoutSeconds=5, reserveAfterSeconds=8, takePodGroups=["volcano"])
NO_ROOM = "its gang does not fit as a whole"
GROUP = "scheduling.k8s.io/group-name"


def job(name, pods, limits, *, completions=None, options=None):
    template = pod("", limits, options=options, restartPolicy="Never")
    spec = {
        "completionMode": "Indexed",
        "completions": completions or pods,
        "parallelism": pods,
        "template": {"metadata": template["metadata"], "spec": template["spec"]},
    }
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def is_binding(request, name=""):
    return request.path.endswith(f"{name}/binding") and "dryRun" not in request.query


async def bound(lab):
    return {each.name for each in await lab.pods() if each.node}


async def has_event(lab, reason, text):
    async def look():
        return any(text in each for each in await lab.events(reason, lab.namespace))

    await eventually(look, f"the Event {reason}")


@pytest.mark.tour
async def test_of_two_jobs_one_runs_whole_and_every_command_tells_of_the_other(lab):
    await lab.add_nodes(node("gpu", cards(count=2), count=3))
    await lab.create(*(job(name, 2, 2, options={"gang-size": "2"}) for name in ("one", "two")))
    pods = await lab.settled(running=2, waiting=2)
    winner, loser = ({each.name[:3] for each in pods if bool(each.node) == runs} for runs in (1, 0))
    assert len(winner) == len(loser) == 1
    waiter = await lab.waiting(next(each.name for each in pods if not each.node), NO_ROOM)
    explained, status = await asyncio.gather(
        lab.gpudeck("explain", f"{lab.namespace}/{waiter.name}"),
        lab.gpudeck("status", "-o", "json"),
    )
    words = " ".join(explained.out.split())
    assert "needs 2 members to start together; 2 wait here, and 1 would fit" in words
    assert "fewer than 2 cards are wholly free" in words
    phases = {each["name"][-3:]: each["phase"] for each in json.loads(status.out)["gangs"]}
    assert phases == {winner.pop(): "running", loser.pop(): "waiting"}
    assert await lab.metric('gpudeck_gangs{phase="waiting"}') == 1
    for each in (each for each in pods if each.node):
        await lab.patch(each.name, {"status": {"phase": "Succeeded"}}, "/status")
    await lab.running(waiter.name)


async def test_doctor_points_out_a_job_that_is_partly_placed_and_no_gang(lab):
    await lab.add_nodes(node("gpu", cards()))
    await lab.create(job("loose", 2, 1))
    await lab.settled(running=1, waiting=1)
    status, (finding,) = await lab.verdict("gangs")
    assert (status, finding["subject"]) == ("warning", f"{lab.namespace}/job/loose")


async def test_finished_members_cause_no_rollback_and_a_replacement_binds_alone(lab):
    await lab.add_nodes(node("gpu", cards(count=3)))
    await lab.create(job("train", 3, 1, completions=4, options={"gang-size": "3"}))
    first = await lab.settled(running=3)
    await lab.delete(first[0].name)
    await eventually(lambda: replaced(lab, first[0].name))
    for each in await lab.settled(running=3):
        await lab.patch(each.name, {"status": {"phase": "Succeeded"}}, "/status")
    pods = await lab.settled(running=1)
    assert Counter(each["status"]["phase"] for each in pods) == {"Succeeded": 3, "Running": 1}
    assert await lab.events("GangRolledBack", lab.namespace) == []


async def replaced(lab, name):
    return name not in (running := await bound(lab)) and len(running) == 3


@pytest.mark.parametrize("bound_first", [0, 1], ids=["before", "amid"])
async def test_a_leader_is_killed_at_the_bindings_and_the_next_completes_the_gang(lab, bound_first):
    await lab.add_nodes(node("gpu", cards(count=3)))
    to_lose = [f"job-{n}" for n in range(bound_first, 3)]
    lost, killed = [], asyncio.Event()

    async def lose(request, forward):
        if any(is_binding(request, name) for name in to_lose) and not killed.is_set():
            lost.append(request.path)
            await killed.wait()
            return web.Response(status=502)
        return await forward()

    async def all_are_sent():
        return len(lost) == len(to_lose) and len(await bound(lab)) == bound_first

    lab.relay.intercept = lose
    await lab.create(*gang("job", 3, 1))
    await eventually(all_are_sent)
    if bound_first:
        await lab.create(pod("other", 1))
    await lab.scheduler.stop()
    killed.set()
    await lab.start_scheduler()
    await lab.settled(running=3, waiting=bound_first)
    assert await bound(lab) == {"job-0", "job-1", "job-2"}


async def test_a_member_that_changes_just_before_its_binding_still_starts_with_the_others(lab):
    await lab.add_nodes(node("gpu", cards(count=2)))
    statuses = []

    async def change(request, forward):
        if not is_binding(request, "job-1"):
            return await forward()
        await lab.patch("job-1", {"metadata": {"labels": {"changed": "once"}}})
        statuses.append((answer := await forward()).status)
        return answer

    lab.relay.intercept = change
    await lab.create(*gang("job", 2, 1))
    await lab.settled(running=2)
    assert statuses == [409, 201]
    assert await lab.events("GangNotStarted", lab.namespace) == []


async def test_a_member_keeps_its_place_in_its_teams_limit_while_its_binding_is_in_flight(lab):
    await lab.add_nodes(node("gpu", cards(count=2)), node("spare", cards()))
    await lab.set_team(team("vision", allowing(2, 2), namespaces=[lab.namespace]))
    changed, other_was_tried = asyncio.Event(), asyncio.Event()

    async def change(request, forward):
        if is_binding(request, "job-1") and not changed.is_set():
            await lab.patch("job-1", {"metadata": {"labels": {"changed": "once"}}})
            changed.set()
            await other_was_tried.wait()
        return await forward()

    async def is_tried():
        return (other := await lab.pod("other")).node or other.reason

    lab.relay.intercept = change
    await lab.create(*gang("job", 2, 1, nodeSelector={"kubernetes.io/hostname": "gpu"}))
    await changed.wait()
    await lab.create(pod("other", 1, nodeSelector={"kubernetes.io/hostname": "spare"}))
    await eventually(is_tried)
    other_was_tried.set()
    await lab.running("job-1")
    assert await bound(lab) == {"job-0", "job-1"}


@hasty
async def test_one_binding_fails_so_the_gang_keeps_its_room_and_is_then_rolled_back(lab):
    await lab.add_nodes(node("gpu", cards(count=2)))
    attempts = []

    async def fail(request, forward):
        if is_binding(request, "job-1"):
            attempts.append(await bound(lab))
            return web.json_response({"code": 504, "message": "no"}, status=504)
        return await forward()

    lab.relay.intercept = fail
    await lab.create(*gang("job", 2, 1))
    await lab.running("job-0")
    await lab.place(pod("other", 1))
    await has_event(lab, "GangRolledBack", "only partly bound after 5 s")
    assert len(attempts) > 1
    assert all("other" not in each for each in attempts)
    await lab.settled(running=1, waiting=1)
    assert await bound(lab) == {"other"}


async def test_a_launcher_that_is_short_of_cpu_keeps_the_whole_gang_waiting(lab):
    await lab.add_nodes(node("gpu", cards(count=2), cpu=8))
    await lab.place(pod("hog", cpus(5)))
    launcher = pod("launcher", cpus(4), options={"gang": "job", "gang-size": "3"})
    await lab.create(launcher, *gang("job", 2, cpus(1, 1), size=3))
    await lab.waiting("launcher", "Insufficient cpu")
    await lab.waiting("job-0", NO_ROOM)
    assert await lab.metric("gpudeck_reservations") == 0
    await lab.delete("hog")
    await lab.settled(running=3)


async def test_cpu_that_is_taken_while_the_members_wait_leads_to_another_plan(lab):
    await lab.add_nodes(node("gpu", cards(count=2), cpu=8, count=2))
    rehearsed, taken = asyncio.get_running_loop().create_future(), asyncio.Event()

    async def pause(request, forward):
        if "dryRun" in request.query and not rehearsed.done():
            rehearsed.set_result((await request.json())["target"]["name"])
            await taken.wait()
        return await forward()

    lab.relay.intercept = pause
    await lab.create(*gang("job", 2, cpus(3, 1)))
    hog = await lab.place(
        pod("hog", cpus(6), nodeSelector={"kubernetes.io/hostname": await rehearsed})
    )
    taken.set()
    pods = await lab.settled(running=3)
    assert [each.name for each in pods if each.node == hog.node] == ["hog"]
    await has_event(lab, "GangNotStarted", "other pods took the CPU or memory")


def with_slow_volume(member):
    """Nothing provisions it, so kube-scheduler waits for it after filter and before bind."""
    member["spec"]["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": "slow",
        "resources": {"requests": {"storage": "1Gi"}},
    }
    claim = {"kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": spec}
    return {"apiVersion": "v1", **claim}


@hasty
@pytest.mark.parametrize("cause", ["was not ready to be bound in 5 s", "job-0 has left it"])
async def test_a_slow_volume_or_a_deleted_member_ends_the_attempt_and_frees_the_room(lab, cause):
    await lab.add_nodes(node("gpu", cards(count=2)))
    kind = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "slow"}}
    await apply(
        lab.client,
        kind | {"provisioner": "example.com/none", "volumeBindingMode": "WaitForFirstConsumer"},
    )
    members = gang("job", 2, 1)
    await lab.create(with_slow_volume(members[1]))
    await lab.create(*members)

    async def is_being_provisioned():
        claim = await lab.get(f"/api/v1/namespaces/{lab.namespace}/persistentvolumeclaims/data")
        return "volume.kubernetes.io/selected-node" in claim["metadata"].get("annotations", {})

    await eventually(is_being_provisioned)
    if "left" in cause:
        await lab.delete("job-0")
    await has_event(lab, "GangNotStarted", cause)
    await lab.place(pod("other", 2))
    assert await bound(lab) == {"other"}


async def test_kube_schedulers_own_checks_hold_between_the_members(lab):
    nodes = (node(name, cards(count=2), count=2, labels={"rack": name}) for name in ("a", "b"))
    await lab.add_nodes(*nodes)
    term = {"labelSelector": {"matchLabels": {"app": "job"}}, "topologyKey": "rack"}
    near = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    main = container("main", 1, ports=[{"containerPort": 80, "hostPort": 80}])
    await lab.create(*gang("job", 2, main, labels={"app": "job"}, affinity=near))
    assert {each.node for each in await lab.settled(running=2)} in ({"a-0", "a-1"}, {"b-0", "b-1"})
    await lab.create(*gang("ports", 3, main))
    await lab.waiting("ports-2", NO_ROOM)
    assert await bound(lab) == {"job-0", "job-1"}


@pytest.mark.usefixtures("priorities")
async def test_a_gang_preempts_only_with_a_whole_plan_and_its_victim_gang_goes_whole(lab):
    await lab.add_nodes(node("gpu", cards(count=2), count=2))
    await lab.place(pod("top", 1, priorityClassName="top"))
    await lab.create(*gang("low", 3, 1, size=2))
    await lab.settled(running=4)
    await lab.create(*gang("large", 4, 1, priorityClassName="high"))
    await lab.waiting("large-3", NO_ROOM)
    await lab.place(pod("first", 1, priorityClassName="top"))
    assert len(await lab.events("Preempted", lab.namespace, at_least=1)) == 1
    await lab.delete("top")
    await lab.delete("first")
    await lab.running("large-0")
    assert {each.name for each in await lab.settled(running=4)} == {f"large-{n}" for n in range(4)}


async def test_defrag_moves_a_lone_pod_and_not_the_member_of_a_gang(lab):
    await lab.add_nodes(node("gpu", cards(count=3)))
    spread = {"policy": "spread"}
    await lab.create(
        deployment(pod("member", "2Gi", options=spread | {"gang-size": "2"}), replicas=2),
        deployment(pod("lone", "2Gi", options=spread)),
    )
    assert len(granted_mib(await lab.settled(running=3))) == 3
    (gain,) = json.loads((await lab.gpudeck("defrag", "-o", "json")).out)["gains"]
    assert [each["name"].split("-")[0] for each in gain["moves"]] == ["lone"]


async def test_150_members_bind_through_a_standby(lab, start_leader):
    await lab.add_nodes(node("gpu", cards(count=8), count=2))
    await start_leader(lease_seconds=3600)
    await lab.create(*gang("job", 150, "1Gi"))
    await lab.settled(running=150)
    assert not await answers(lab.scheduler.status, "/leading")


@hasty
async def test_pod_groups_are_noticed_when_their_definitions_arrive(lab):
    await lab.add_nodes(node("gpu", cards(count=4)))
    await lab.place(pod("early", "1Gi", annotations={GROUP: "none"}, schedulerName="volcano"))
    paths = {}
    for system in ("volcano", "coscheduling"):
        await apply(lab.client, definition(system))
        version = pod_group("", 1, system=system)["apiVersion"]
        paths[system] = f"/apis/{version}/namespaces/{lab.namespace}/podgroups"

    async def both_are_watched():
        watches = {path for _, path, query in lab.relay.requests if "watch" in query}
        return sum(each.endswith("/podgroups") for each in watches) == 2

    async def phase(system):
        return (await lab.get(f"{paths[system]}/job")).get("status", {}).get("phase")

    async def has_phase(wanted):
        return await phase("volcano") == wanted

    await eventually(both_are_watched)
    await lab.create(pod_group("job", 2), pod_group("job", 2, system="coscheduling"))
    await eventually(lambda: has_phase("Inqueue"))
    volcanos = {"annotations": {GROUP: "job"}, "schedulerName": "volcano"}
    labelled = {"labels": {"scheduling.x-k8s.io/pod-group": "job"}}
    await lab.create(
        pod("worker", {"volcano.sh/gpu-number": 1}, **volcanos), pod("co-0", 1, **labelled)
    )
    for name in ("worker", "co-0"):
        await lab.waiting(name, "its gang waits for more members")
    report = await lab.ask(gpudeck.status, kubeconfig=await lab.user("view"))
    assert [each.minimum for each in report.gangs if each.name == "job"] == [2, 2]
    await lab.create(pod("launcher", **volcanos), pod("co-1", 1, **labelled))
    await lab.settled(running=5)
    await eventually(lambda: has_phase("Running"))
    assert await phase("coscheduling") is None
    for system in paths:
        crds = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        await lab.client.call("DELETE", f"{crds}/{definition(system)['metadata']['name']}")


@hasty
async def test_room_is_gathered_for_a_large_pod_and_younger_shares_wait(lab):
    await lab.add_nodes(node("gpu", cards(count=2)))
    await lab.place(pod("share", "4Gi"))
    await lab.create(pod("large", 2))

    async def is_on_the_lease():
        return (await of_live_cluster(lab.client)).kept_rooms

    await has_event(lab, "GatheringRoom", "on gpu")
    await lab.create(pod("younger", "4Gi"))
    await lab.waiting("younger", "no card has 4 GiB free")
    assert await lab.metric("gpudeck_gathered_cards") == 2
    await eventually(is_on_the_lease)
    await lab.delete("share")
    await lab.running("large")
