import json

import pytest

from gpudeck.kube import watching
from gpudeck.kube.objects import Pod
from tests.builders import cards, deployment, node, pod
from tests.whole_pods import unbound_claim


@pytest.mark.tour
async def test_status_shows_each_card_its_pods_and_what_is_free(lab):
    await lab.add_nodes(node("gpu", cards(count=3, model="[bold]T4[/]")))
    await lab.place(pod("whole", 1))
    await lab.place(pod("share", "6Gi"))
    await lab.create(pod("waiter", 2))
    await lab.waiting("waiter", "fewer than 2 cards are wholly free")
    assert (await lab.gpudeck("status")).out.replace(f"{lab.namespace}/", "").splitlines()[:7] == [
        "gpu",
        "CARD  MODEL                    GRANTED MiB  PODS",
        "0     [bold]T4[/]  ██████████  16384/16384  whole (whole)",
        "1     [bold]T4[/]  ████░░░░░░  6144/16384   share (6 GiB, watchdog)",
        "2     [bold]T4[/]  ░░░░░░░░░░  0/16384",
        "",
        "Free whole cards: 1. Largest free share: 16 GiB.",
    ]
    report = json.loads((await lab.gpudeck("status", "-o", "json")).out)
    assert [card["freeMiB"] for card in report["nodes"][0]["cards"]] == [0, 10240, 16384]
    assert [each["name"] for each in report["waiting"]] == ["waiter"]
    elsewhere = json.loads((await lab.gpudeck("status", "-n", "default", "-o", "json")).out)
    assert [(card["grantedMiB"], card["pods"]) for card in elsewhere["nodes"][0]["cards"]] == [
        (16384, []),
        (6144, []),
        (0, []),
    ]


@pytest.mark.tour
async def test_plan_starts_from_the_live_cluster_and_foretells_the_grant(lab):
    await lab.add_nodes(node("a", cards(count=2)), node("b", cards("24Gi")))
    await lab.place(pod("holder", "10Gi"))
    planned = await lab.gpudeck(
        "plan",
        "-f",
        "-",
        "-o",
        "json",
        stdin=json.dumps(deployment(pod("new", "12Gi"), replicas=4)),
    )
    pods = json.loads(planned.out)["pods"]
    assert planned.status == 3
    assert [each["node"] for each in pods] == ["a", "b", "b", None]
    assert len(await lab.pods()) == 1
    assert json.loads(planned.out)["more"] == [
        {"namespace": "default", "name": "new", "count": 0, "atLeast": False}
    ]
    assert (await lab.place(pod("new", "12Gi"))).grant == pods[0]["grant"]["containers"]


async def test_a_list_is_read_page_by_page(lab, monkeypatch):
    monkeypatch.setattr(watching, "PAGE_SIZE", 2)
    await lab.create(*(pod(f"cpu-{number}") for number in range(5)))
    sizes = [len(page.items) async for page in watching.pages(lab.client, lab.pods_path, Pod)]
    assert sizes == [2, 2, 1]


async def test_plan_counts_what_more_would_fit_where_the_pod_may_go(lab):
    await lab.add_nodes(
        *(node(name, cards(count=2), labels={"zone": name[0]}) for name in ("a1", "a2", "b1"))
    )
    await lab.kubectl("taint", "node", "a2", "example.com/mine:NoSchedule")
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    written = pod("new", "5Gi", nodeSelector={"zone": "a"}, volumes=volumes)
    manifests = [written, unbound_claim("data", namespace="default")]
    shown = (await lab.gpudeck("plan", "-f", "-", stdin=json.dumps(manifests))).out
    assert "After that, 5 more of new would fit.\nNot checked: volumes; the quotas" in shown


@pytest.mark.tour
async def test_explain_gives_the_gap_and_its_holders_after_the_events_have_gone(lab):
    await lab.add_nodes(node("gpu", cards(count=2)))
    for name in ("first", "second"):
        await lab.place(pod(name, "10Gi"))
    # One after the other, so that their positions in the queue are no matter of chance.
    await lab.create(pod("hungry", {"gpudeck.io/memory": "1Gi", "cpu": 999}))
    await lab.create(pod("waiter", "10Gi"))
    await lab.settled(running=2, waiting=2)
    await lab.kubectl("delete", "events", "--all")

    async def explained(name):
        ran = await lab.gpudeck("explain", name, "-n", lab.namespace)
        return (ran.out + ran.err).replace(f"{lab.namespace}/", "").splitlines()

    assert await explained("waiter") == [
        "waiter waits: 12 GiB are free, but the largest gap on one card is 6 GiB, "
        "and it needs 10 GiB.",
        "Its position in the queue is 2.",
        "",
        "NEAREST  CARD  FREE   HELD BY",
        "gpu      0     6 GiB  first (10 GiB)",
        "gpu      1     6 GiB  second (10 GiB)",
        "",
        "What would help:",
        "  Ask for at most 6 GiB.",
        '  If it can use 2 cards, set gpudeck.io/split: "2".',
    ]
    assert await explained("hungry") == [
        "hungry waits: the cards of 1 node have room for it, but that node has too little CPU "
        "free.",
        "Its position in the queue is 1.",
        "",
        "What would help:",
        "  Lower its CPU request to 64000m, for the cards of gpu.",
    ]
    assert (await explained("pod/second"))[3].split()[:5] == ["main", "0", "1", "10", "GiB"]
    assert await explained("nobody") == [
        f"error: the namespace '{lab.namespace}' has no pod 'nobody'"
    ]


async def test_plan_reads_what_kubectl_get_prints_as_the_manifest_that_it_came_from(lab):
    await lab.add_nodes(node("gpu", cards(count=2)))
    written = pod("copied", "6Gi", options={"models": " tesla t4 ,A10 ", "policy": "Pack"})
    await lab.place(written)
    printed = (await lab.kubectl("get", "pods", "-o", "yaml", "--show-managed-fields")).out
    plans = [
        (await lab.gpudeck("plan", "-f", "-", "-o", "json", "-n", lab.namespace, stdin=each)).out
        for each in (printed, json.dumps(written))
    ]
    copied, original = map(json.loads, plans)
    assert "gpudeck.io/grant was dropped" in copied.pop("warnings")[0]
    assert copied == original
    assert copied["pods"][0]["node"] == "gpu"
