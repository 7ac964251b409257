import asyncio
import io
import json

import aiohttp
import pytest

from tests.builders import cards, node, pod
from tests.waiting import eventually

BAD_BODIES = [
    b"",
    b"not json",
    b"[]",
    b"{}",
    b"\xff\xfe",
    b'{"Pod": 3, "request": 3}',
    b"[" * 100_000,
]


async def post(url, body, **options):
    async with (
        aiohttp.ClientSession() as session,
        session.post(url, data=body, ssl=False, **options) as answer,
    ):
        return answer.status, await answer.text()


async def test_a_bad_body_gets_an_error_and_changes_nothing(lab):
    await lab.add_nodes(node("gpu", cards()))
    extender = f"http://127.0.0.1:{lab.scheduler.extender_port}"
    webhook = f"https://127.0.0.1:{lab.scheduler.webhook_port}"
    reviews = [
        json.dumps({"request": {"uid": "1", "object": written}}).encode()
        for written in (
            {},
            {"spec": {"containers": 7}},
            {"spec": {"containers": [{}]}},
            {"spec": {"containers": [{"name": "a", "volumeMounts": [None]}]}},
        )
    ]
    for url in (
        f"{extender}/filter",
        f"{extender}/prioritize",
        f"{extender}/preempt",
        f"{extender}/bind",
        f"{webhook}/mutate",
    ):
        for body in BAD_BODIES + reviews:
            status, text = await post(url, body)
            assert (status, text[:10]) == (400, "this is no"), (url, body[:50])
    order = {"PodName": "../../nodes", "PodNamespace": "a", "PodUID": "1", "Node": "gpu"}
    assert (await post(f"{extender}/bind", json.dumps(order)))[0] == 400
    status, text = await post(f"{extender}/bind", json.dumps(order | {"PodName": "nobody"}))
    assert "not found" in json.loads(text)["Error"]
    assert lab.relay.writes_to_pods() == []
    assert (await lab.place(pod("whole", 1))).indexes == [0]


async def test_the_peer_routes_refuse_a_stranger(lab):
    url = f"https://127.0.0.1:{lab.scheduler.webhook_port}/peer/digest"
    for headers in ({}, {"Authorization": "Bearer "}, {"Authorization": "Bearer guess"}):
        assert (await post(url, b"{}", headers=headers))[0] == 401


async def test_filter_answers_in_whole_nodes_when_asked_in_them_and_holds_the_room(lab):
    await lab.add_nodes(node("a", cards("8Gi")), node("b", cards()))
    await lab.create(pod("gated", "16Gi", schedulingGates=[{"name": "example.com/never"}]))
    offer = json.dumps(
        {"Pod": await lab.pod("gated"), "Nodes": await lab.get("/api/v1/nodes"), "NodeNames": None}
    )

    async def passed():
        _, text = await post(f"http://127.0.0.1:{lab.scheduler.extender_port}/filter", offer)
        return [each["metadata"]["name"] for each in json.loads(text)["Nodes"]["items"]]

    assert await eventually(passed) == ["b"]
    await lab.create(pod("real", "16Gi"))
    await lab.waiting("real", "no card has 16 GiB free")


@pytest.mark.parametrize(
    ("account", "action"),
    [
        ("gpudeck-scheduler", "patch pods"),
        ("gpudeck-scheduler", "create pods"),
        ("gpudeck-scheduler", "list secrets"),
        ("gpudeck-scheduler", "patch nodes"),
        ("gpudeck-agent", "patch nodes"),
        ("gpudeck-agent", "get secrets"),
        ("gpudeck-agent", "delete pods"),
    ],
)
async def test_the_service_accounts_lack_rights_that_they_do_not_need(lab, account, action):
    asked = await lab.kubectl(
        "auth", "can-i", *action.split(), f"--as=system:serviceaccount:gpudeck:{account}"
    )
    assert asked.out.startswith("no")


async def test_five_thousand_whole_nodes_pass_and_a_larger_body_is_refused_unread(lab):
    await lab.add_nodes(node("gpu", cards()))
    await lab.create(pod("gated", "1Gi", schedulingGates=[{"name": "example.com/never"}]))
    real = await lab.get("/api/v1/nodes/gpu")
    # A kubelet lists up to 50 images.
    real["status"]["images"] = [{"names": ["x" * 200] * 2, "sizeBytes": 1}] * 50
    others = [real | {"metadata": {"name": f"other-{number}"}} for number in range(4999)]
    offer = json.dumps({"Pod": await lab.pod("gated"), "Nodes": {"items": [*others, real]}})
    assert len(offer) > 100 << 20
    port = lab.scheduler.extender_port
    _, text = await post(f"http://127.0.0.1:{port}/filter", io.BytesIO(offer.encode()))
    assert json.loads(text)["NodeNames"] == ["gpu"]

    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"POST /filter HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % (1 << 40))
    assert b" 413 " in await reader.readline()
    writer.close()
    webhook = f"https://127.0.0.1:{lab.scheduler.webhook_port}/mutate"
    assert (await post(webhook, io.BytesIO(b" " * (9 << 20))))[0] == 413
