import asyncio

import pytest
from aiohttp import web

from gpudeck.kube.apply import apply, collection_of
from gpudeck.sandbox.controlplane import answers
from tests.builders import cards, cpus, node, pod
from tests.lab import granted_mib
from tests.waiting import eventually


@pytest.mark.tour
async def test_a_burst_on_one_node_is_bound_with_one_write_each(lab):
    (gpu,) = await lab.add_nodes(node("gpu", cards("80Gi", 8)))
    await lab.place(pod("first", "2Gi"))
    lab.relay.reset()
    names = [f"small-{number}" for number in range(63)]
    await lab.create(*(pod(name, "2Gi") for name in names))
    pods = await lab.settled(running=64)
    for each in pods:
        assert each.env()["NVIDIA_VISIBLE_DEVICES"] == gpu.cards[each.indexes[0]].uuid
        assert each.env()["GPUDECK_MEMORY_MIB"] == "2048"
    assert granted_mib(pods) == {("gpu", 0): 40 * 2048, ("gpu", 1): 24 * 2048}
    assert sorted(lab.relay.writes_to_pods()) == sorted(
        f"{lab.pods_path}/{name}/binding" for name in names
    )


async def test_nothing_is_left_behind_by_a_pod_that_is_deleted_or_fails_on_its_node(lab):
    await lab.add_nodes(node("gpu", cards()))
    await lab.place(pod("deleted", 1))
    await lab.delete("deleted", gracePeriodSeconds=0)
    await lab.place(pod("rejected", 1))
    failure = {"phase": "Failed", "reason": "UnexpectedAdmissionError"}
    await lab.patch("rejected", {"status": failure}, "/status")
    assert (await lab.place(pod("last", 1))).indexes == [0]


async def test_nothing_is_left_behind_by_a_scheduler_killed_in_the_middle_of_a_bind(lab):
    await lab.add_nodes(node("gpu", cards()))
    in_flight = asyncio.get_running_loop().create_future()

    async def kill(request, forward):
        if not request.path.endswith("/binding") or in_flight.done():
            return await forward()
        await lab.scheduler.stop()
        in_flight.set_result(forward)
        return web.Response(status=504)

    lab.relay.intercept = kill
    await lab.create(pod("interrupted", 1, nodeSelector={"kubernetes.io/hostname": "gpu"}))
    late_binding = await in_flight
    await lab.start_scheduler()
    await lab.running("interrupted")
    assert (await late_binding()).status == 409
    await lab.delete("interrupted")
    assert (await lab.place(pod("next", 1))).indexes == [0]


async def test_a_pod_whose_binding_is_always_denied_blocks_nobody(lab):
    await lab.add_nodes(node("gpu", cards()))
    rule = {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "operations": ["CREATE"],
        "resources": ["pods/binding"],
    }
    common = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "never-denied"}}
    validation = {"expression": "request.name != 'denied'", "message": "not this one"}
    policy = [
        {
            **common,
            "kind": "ValidatingAdmissionPolicy",
            "spec": {"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]},
        },
        {
            **common,
            "kind": "ValidatingAdmissionPolicyBinding",
            "spec": {"policyName": "never-denied", "validationActions": ["Deny"]},
        },
    ]
    for each in policy:
        await apply(lab.client, each)
    try:
        binding = '{"metadata": {"name": "denied"}, "target": {"name": "gpu"}}'

        async def is_in_force():
            tried = await lab.kubectl(
                "create", f"--raw={lab.pods_path}/denied/binding", "-f-", stdin=binding
            )
            return "not this one" in tried.err

        await eventually(is_in_force)
        await lab.create(pod("denied", 1))
        await lab.waiting("denied", "not this one")
        assert (await lab.place(pod("behind", 1))).indexes == [0]
    finally:
        for each in policy:
            await lab.client.call("DELETE", f"{collection_of(each)}/never-denied")


async def test_a_deletion_during_a_broken_watch_is_found_by_listing_again(lab):
    await lab.add_nodes(node("gpu", cards()))
    await lab.place(pod("holder", 1))
    await lab.create(pod("waiter", 1))
    await lab.waiting("waiter", "no card is wholly free")
    process = lab.scheduler.process.pid
    lab.relay.watches_are_down = True
    lab.relay.cut_watches()
    await lab.delete("holder", gracePeriodSeconds=0)
    # An API server's history begins when it starts.
    await lab.plane.api_server.stop()
    lab.plane.api_server.start()
    await lab.plane.api_server.until(lambda: answers(lab.client, "/readyz"))
    assert not (await lab.pod("waiter")).node
    lab.relay.watches_are_down = False
    await lab.running("waiter")
    assert "too old resource version" in lab.scheduler.process.log.read_text()
    assert lab.scheduler.process.pid == process


async def test_a_waiter_is_not_tried_before_kube_scheduler_has_heard_of_the_room(lab):
    await lab.add_nodes(node("gpu", cards(), cpu=8))
    await lab.place(pod("holder", cpus(8, 1)))
    await lab.create(pod("waiter", cpus(8, 1)))
    await lab.waiting("waiter", "Insufficient cpu")
    # The node is new, so a refusal of its nomination would count as a change.
    overruled = 'gpudeck_overruled_nominations_total{rules="changed"}'
    before = await lab.metric(overruled)
    # The pod's reason may still be refreshed once, since the node has only just come.
    await asyncio.sleep(2)
    with lab.relay.proxied.watches_held():
        await lab.patch("holder", {"status": {"phase": "Succeeded"}}, "/status")
        await eventually(lambda: lab.metric("gpudeck_reservations"))
        await asyncio.sleep(0.5)
    assert "gpudeck.io/touched" not in (await lab.running("waiter")).annotations
    assert await lab.metric(overruled) == before


async def test_a_new_node_takes_the_waiting_pods(lab):
    await lab.add_nodes(node("cpu-only"))
    await lab.create(pod("waiter", "1Gi"))
    await lab.waiting("waiter", "node has no cards")
    lab.relay.watch_delay_s = 2
    await lab.add_nodes(node("gpu", cards()))
    assert (await lab.running("waiter")).node == "gpu"


async def test_a_node_that_is_uncordoned_takes_a_pod_that_never_reached_the_extender(lab):
    await lab.add_nodes(node("gpu", cards()))
    await lab.kubectl("cordon", "gpu")
    await lab.create(pod("waiter", "1Gi"))
    await lab.waiting("waiter", "unschedulable")
    await lab.kubectl("uncordon", "gpu")
    await lab.running("waiter")


async def test_a_pod_without_cards_that_names_gpudecks_scheduler_is_still_placed(lab):
    await lab.add_nodes(node("plain"))
    placed = await lab.place(pod("web", schedulerName="gpudeck"))
    assert placed.annotations == {}
