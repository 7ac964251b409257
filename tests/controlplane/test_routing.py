"""takeCpuPods, which sends pods that want no card to a profile of their own."""

import pytest

from tests.builders import allowing, cards, cpus, node, pod, team
from tests.waiting import eventually

pytestmark = pytest.mark.settings(takeCpuPods=True)


async def test_a_pod_with_no_card_strands_none_and_is_created_while_gpudeck_is_down(lab):
    await lab.add_nodes(node("full", cards(), cpu=8))
    await lab.place(pod("tenant", cpus(4, 1)))
    await lab.add_nodes(node("idle", cards(), cpu=32), node("plain", cpu=2))
    first = await lab.place(pod("first", cpus(2)))
    assert (first["spec"]["schedulerName"], first.node) == ("gpudeck-cpu", "plain")
    assert (await lab.place(pod("second", cpus(2)))).node == "full"
    assert await lab.verdict("stranded cards") == ("ok", [])

    await lab.scheduler.stop()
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
