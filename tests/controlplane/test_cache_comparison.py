"""The fault run's comparison of kube-scheduler's cache, over a proxy that loses events."""

from contextlib import asynccontextmanager

from tests.builders import cards, node, pod
from tests.faults.caches import Comparison
from tests.whole_pods import asking

# Nothing in the product can make the proxy lose an event, so the test patches its own process.
DROPPING = """
import json
from gpudeck.cli.main import main
from gpudeck.scheduler.proxy.pod_view import PodView
read_event = PodView.read_event
def lossy(view, line):
    event, told = json.loads(line), read_event(view, line)
    name = event["object"]["metadata"].get("name")
    return b"" if name == "unseen" or (name, event["type"]) == ("undead", "DELETED") else told
PodView.read_event = lossy
main()
"""


@asynccontextmanager
async def patched(lab):
    process = lab.scheduler.process
    usual = process.command
    process.command = [usual[0], "-c", DROPPING, *usual[3:]]
    try:
        await lab.restart_scheduler()
        yield
    finally:
        process.command = usual
        await lab.restart_scheduler()


async def differences(lab, **options):
    async def is_leading():
        return True

    await lab.add_nodes(node("gpu", cards()))
    await lab.place(pod("undead", containers=[asking("1Gi", host_port=80, cpu=1)]))
    await lab.create(pod("unseen", nodeName="gpu"))
    await lab.client.call("DELETE", f"{lab.pods_path}/undead", {"gracePeriodSeconds": 0})
    comparison = Comparison(lab.client, lab.scheduler.kube_scheduler, is_leading, **options)
    lines = await comparison.differences(marker_node="gpu")
    assert comparison.compared > 0
    return [line.partition(" ")[2] for line in lines]


async def test_kube_scheduler_has_what_the_api_server_holds(lab):
    assert await differences(lab) == []


async def test_a_lost_event_is_found(lab):
    async with patched(lab):
        found = await differences(lab, surplus_lasts_s=2)
    assert found == ["lacks unseen on gpu", "keeps undead in gpu"]
