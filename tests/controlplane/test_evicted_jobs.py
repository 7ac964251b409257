"""How the real Job controller counts the pods that gpudeck evicts."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.builders import GPU, MEMORY, allowing, cards, node, pod, simulated, team
from tests.controlplane.test_order import bound
from tests.waiting import eventually

pytestmark = pytest.mark.usefixtures("priorities")
FINALIZER = "batch.kubernetes.io/job-tracking"


def job(name, limits=1, *, pods=1, restart="Never", rules=(), spec=None, **fields):
    """A Job that its first counted failure ends."""
    template = pod("", limits, restartPolicy=restart, **fields)
    spec = {
        "backoffLimit": 0,
        "completions": pods,
        "parallelism": pods,
        "template": {"metadata": template["metadata"], "spec": template["spec"]},
        **({"podFailurePolicy": {"rules": list(rules)}} if rules else {}),
        **(spec or {}),
    }
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def on_disruption(action):
    return [{"action": action, "onPodConditions": [{"type": "DisruptionTarget"}]}]


async def status_of(lab, name):
    return (await lab.get(f"/apis/batch/v1/namespaces/{lab.namespace}/jobs/{name}"))["status"]


async def ends_as(lab, name, reason):
    async def look():
        conditions = (await status_of(lab, name)).get("conditions", ())
        return any(reason in (found["type"], found.get("reason")) for found in conditions)

    await eventually(look, f"{reason} of {name}")


async def test_a_gang_job_that_borrows_waits_after_a_reclaim_and_runs_again(lab):
    await lab.add_nodes(node("gpu", cards(count=8)))
    borrower = await lab.neighbour()
    await lab.set_team(team("lender", allowing(8), namespaces=[lab.namespace]))
    await lab.set_team(team("borrower", allowing(0, 8), namespaces=[borrower.namespace]))
    slow = simulated(stops_after="2s")
    train = job("train", {GPU: "1"}, pods=8, options={"gang-size": "8"}, annotations=slow)
    written = json.dumps(train)
    assert (await borrower.kubectl("apply", "-f-", stdin=written)).status == 0
    first = await bound(borrower, 8)
    await lab.place(pod("owner", 1))
    await borrower.settled(running=0, waiting=8)
    await lab.delete("owner")
    assert not first & await bound(borrower, 8)
    assert "failed" not in await status_of(borrower, "train")
    # gpudeck has not touched the Job, so a sync finds nothing to undo.
    assert (await borrower.kubectl("diff", "-f-", stdin=written)).status == 0
    assert (await borrower.kubectl("apply", "--server-side", "-f-", stdin=written)).err == ""


async def test_no_kind_of_job_counts_a_preemption_unless_its_own_rule_says_so(lab):
    await lab.add_nodes(node("gpu", cards(count=7)))
    on_exit = [{"action": "FailJob", "onExitCodes": {"operator": "In", "values": [42]}}]
    spared = [
        job("plain"),
        job("restarting", restart="OnFailure"),
        job("indexed", spec={"completionMode": "Indexed", "backoffLimitPerIndex": 0}),
        job("exit-codes", rules=on_exit),
        job("ignoring", rules=on_disruption("Ignore")),
    ]
    strict = job("counting", rules=on_disruption("Count"))
    await lab.create(*spared, strict, job("failing", rules=on_disruption("FailJob")))
    await lab.settled(running=7)
    await lab.place(pod("urgent", 7, priorityClassName="high"))
    await ends_as(lab, "counting", "BackoffLimitExceeded")
    await ends_as(lab, "failing", "PodFailurePolicy")
    await lab.delete("urgent")
    await lab.settled(running=5)
    for written in spared:
        assert "failed" not in await status_of(lab, written["metadata"]["name"])


async def test_a_job_does_not_count_a_victim_that_kube_scheduler_deletes(lab):
    await lab.add_nodes(node("gpu", cards(), cpu=8))
    other = await lab.neighbour()
    await other.create(job("no-cards", {"cpu": 8}))
    await bound(other, 1)
    await lab.place(pod("urgent", {MEMORY: "8Gi", "cpu": 4}, priorityClassName="high"))
    await other.settled(running=0, waiting=1)
    assert "failed" not in await status_of(other, "no-cards")
    # kube-scheduler's own Event has the preemptor as its related object.
    await lab.events("Preempted", other.namespace, at_least=1)
    told = json.dumps(await lab.get(f"/api/v1/namespaces/{other.namespace}/events"))
    assert "urgent" not in told
    assert f'"{lab.namespace}"' not in told


@pytest.mark.settings(takeCpuPods=True)
async def test_a_pod_without_cards_preempts_the_lowest_job_which_does_not_count_it(lab):
    await lab.add_nodes(node("gpu", cards(), cpu=8, count=3))
    limits = {GPU: 1, "cpu": 8}
    await lab.create(*(job(name, limits, priorityClassName="middle") for name in ("one", "two")))
    kept = await bound(lab, 2)
    await lab.create(job("lowest", limits))
    await bound(lab, 3)
    await lab.place(pod("urgent", {"cpu": 8}, priorityClassName="high"))
    await lab.settled(running=3, waiting=1)
    assert await bound(lab, 3) == {"urgent", *kept}
    assert "failed" not in await status_of(lab, "lowest")


@pytest.mark.parametrize("is_leader_lost", [False, True])
async def test_a_pod_that_stays_after_all_is_counted_again(lab, is_leader_lost):
    await lab.add_nodes(node("gpu", cards()))
    await lab.create(job("train"))
    (name,) = await bound(lab, 1)
    await lab.running(name)
    was_refused = asyncio.Event()

    async def refuse(request, forward):
        if request.path.endswith("/eviction") and b"All" not in await request.read():
            was_refused.set()
            return web.Response(status=429)
        return await forward()

    lab.relay.intercept = refuse
    await lab.create(pod("urgent", 1, priorityClassName="high"))
    await was_refused.wait()
    if is_leader_lost:
        await lab.scheduler.stop()
    assert "finalizers" not in (await lab.pod(name))["metadata"]
    await lab.delete("urgent")
    if is_leader_lost:
        await lab.start_scheduler()

    async def is_tracked():
        metadata = (await lab.pod(name))["metadata"]
        is_marked = "gpudeck.io/untracked" in metadata["labels"]
        return metadata.get("finalizers") == [FINALIZER] and not is_marked

    await eventually(is_tracked)
    await lab.patch(name, {"metadata": {"annotations": simulated(runs_for="1s")}})
    await ends_as(lab, "train", "Complete")


async def test_a_gang_job_survives_a_change_of_leader_halfway_through_its_eviction(lab):
    await lab.add_nodes(node("gpu", cards(count=4)))
    await lab.create(job("train", pods=4, options={"gang-size": "4"}))
    first = await bound(lab, 4)
    evictions = []

    async def refuse_after_one(request, forward):
        if request.path.endswith("/eviction") and b"All" not in await request.read():
            evictions.append(request.path)
            if len(evictions) > 1:
                return web.Response(status=502)
        return await forward()

    async def is_stuck():
        return len(evictions) > 1

    lab.relay.intercept = refuse_after_one
    await lab.create(pod("urgent", 1, priorityClassName="high"))
    await eventually(is_stuck)
    await lab.scheduler.stop()
    # A member crashes, now that a peer has gone.
    crashed = next(found.name for found in await lab.pods() if found.name in evictions[1])
    await lab.patch(crashed, {"status": {"phase": "Failed"}}, "/status")
    lab.relay.reset()
    await lab.start_scheduler()
    await lab.running("urgent")
    await lab.settled(running=1, waiting=4)
    assert not first & {found.name for found in await lab.pods() if found.name != crashed}
    assert "failed" not in await status_of(lab, "train")


@pytest.mark.settings(overSharePolicy="evict")
async def test_an_eviction_for_the_pods_own_fault_counts_even_where_disruptions_do_not(lab):
    lab.box.nodes.check_period_s = 0.5
    await lab.add_nodes(node("gpu", cards()))
    greedy = simulated(uses="6Gi", stops_after="1s")
    await lab.create(
        job("plain", "1Gi", annotations=greedy),
        job("ignoring", "1Gi", annotations=greedy, rules=on_disruption("Ignore")),
    )
    await ends_as(lab, "plain", "BackoffLimitExceeded")
    await ends_as(lab, "ignoring", "BackoffLimitExceeded")
