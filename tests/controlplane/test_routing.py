"""sampleNodes and takeCpuPods, each of which sends pods to a profile of its own."""

import pytest

from tests.builders import allowing, cards, cpus, node, pod, team
from tests.waiting import eventually

pytestmark = pytest.mark.settings(sampleNodes=True, takeCpuPods=True)


async def test_cards_outside_the_sample_are_found_waited_for_and_preempted(lab, priorities):
    # Two samples in three have no card.
    await lab.add_nodes(node("plain", count=298))
    await lab.add_nodes(
        node("small", cards(count=1), labels={"host": "small"}), node("large", cards(count=4))
    )
    before = await lab.metric("gpudeck_nominations_total")

    # The best node is one that only kube-scheduler knows a reason against.
    term = {"labelSelector": {"matchLabels": {"app": "shy"}}, "topologyKey": "host"}
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    repels = await lab.place(pod("repels", "8Gi", affinity=apart, nodeSelector={"host": "small"}))
    assert repels["spec"]["schedulerName"] == "gpudeck"
    shy = await lab.place(pod("shy", "8Gi", labels={"app": "shy"}))
    assert (shy["spec"]["schedulerName"], shy.node) == ("gpudeck-sampled", "large")

    await lab.create(*(pod(f"whole-{number}", 1) for number in range(3)))
    await lab.settled(running=5)
    await lab.create(pod("waits", 1))
    await lab.waiting("waits", "2 no card is wholly free")
    await lab.delete("whole-0")
    assert (await lab.running("waits")).node == "large"
    assert (await lab.place(pod("urgent", 4, priorityClassName="high"))).node == "large"
    assert await lab.metric("gpudeck_nominations_total") > before


async def test_a_pod_with_no_card_strands_none_and_is_created_while_gpudeck_is_down(lab):
    await lab.add_nodes(node("full", cards(), cpu=8))
    await lab.place(pod("tenant", cpus(4, 1)))
    await lab.add_nodes(node("idle", cards(), cpu=32), node("plain", cpu=2))
    first = await lab.place(pod("first", cpus(2)))
    assert (first["spec"]["schedulerName"], first.node) == ("gpudeck-cpu", "plain")
    assert (await lab.place(pod("second", cpus(2)))).node == "full"
    assert await lab.verdict("stranded cards") == ("ok", [])

    await lab.scheduler.process.stop()
    hog = await lab.place(pod("hog", cpus(30)))
    assert (hog["spec"]["schedulerName"], hog.node) == ("default-scheduler", "idle")
    await lab.start_scheduler()
    (finding,) = await eventually(lambda: lab.findings("stranded cards"))
    assert (finding["subject"], finding["warning"]) == ("idle", True)
    assert "1 idle card stranded: the node lacks the 4 CPUs" in finding["problem"]
    assert "pods that want no card" in finding["mend"]


async def test_a_pod_with_no_card_evicts_a_borrower_but_no_guaranteed_pod(lab, priorities):
    await lab.add_nodes(node("gpu", cards(), cpu=8))
    other = await lab.neighbour()
    await lab.set_team(team("owner", allowing(1), namespaces=[lab.namespace]))
    await lab.place(pod("guaranteed", cpus(6, 1), terminationGracePeriodSeconds=0))
    await other.create(pod("urgent", cpus(6), priorityClassName="high"))
    await other.waiting("urgent", "Insufficient cpu")
    await lab.settled(running=1)
    await lab.set_team(team("owner", allowing(0, 1), namespaces=[lab.namespace]))
    await other.delete("urgent")
    await other.place(pod("later", cpus(6), priorityClassName="high"))
    assert await lab.pods() == []
