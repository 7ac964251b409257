import json

from gpudeck.kube import watching
from gpudeck.kube.objects import Pod
from tests.builders import cards, deployment, node, pod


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
        "1     [bold]T4[/]  ████░░░░░░  6144/16384   share (6 GiB)",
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
    assert (await lab.place(pod("new", "12Gi"))).grant == pods[0]["grant"]["containers"]


async def test_a_list_is_read_page_by_page(lab, monkeypatch):
    monkeypatch.setattr(watching, "PAGE_SIZE", 2)
    await lab.create(*(pod(f"cpu-{number}") for number in range(5)))
    sizes = [len(page.items) async for page in watching.pages(lab.client, lab.pods_path, Pod)]
    assert sizes == [2, 2, 1]
