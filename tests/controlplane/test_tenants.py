"""The commands, for real service accounts that may read only a part of the cluster."""

import asyncio
import json
from dataclasses import replace

import pytest

import gpudeck
from gpudeck.kube.errors import ApiError
from gpudeck.kube.objects import Object
from gpudeck.kube.paths import CONFIG_MAPS, NAMESPACES, path_to
from gpudeck.kube.watching import list_all
from gpudeck.snapshots import visible
from gpudeck.snapshots.digest import KEY_CONFIG_MAP, KEY_HEADER, alias_of
from tests.builders import (
    MEMORY,
    allowing,
    cards,
    deployment,
    node,
    pod,
    quota,
    team,
)
from tests.waiting import eventually


@pytest.fixture
async def others(lab):
    """Our team has a second namespace, and a third is another team's. 6 GiB are free on card 1."""
    await lab.add_nodes(node("gpu", cards(count=2)))
    sibling, stranger = await lab.neighbour(), await lab.neighbour()
    namespaces = [lab.namespace, sibling.namespace]
    await lab.set_team(team("ours", allowing("8Gi", "20Gi"), namespaces=namespaces))
    await lab.set_team(team("secret-team", allowing(2), namespaces=[stranger.namespace]))
    await lab.place(pod("mine", "4Gi", options={"cards": "0"}))
    await sibling.place(pod("secret-sibling", "12Gi", options={"cards": "0"}))
    await stranger.place(pod("secret-stranger", "10Gi"))
    return sibling, stranger


@pytest.mark.tour
async def test_a_tenant_sees_their_own_and_no_other_name(lab, others):
    viewer = await lab.user("view")
    await lab.create(pod("waiter", "4Gi", options={"cards": "0"}))
    await lab.waiting("waiter", "no card has 4 GiB free")

    async def has_caught_up():
        report = await lab.ask(gpudeck.status, kubeconfig=viewer)
        assert [(each.name, each.waiting_pods) for each in report.teams] == [("ours", 1)]
        return report

    report = await eventually(has_caught_up)
    assert [
        ([each.name for each in card.pods], card.unnamed_pods, card.free_mib)
        for card in report.nodes[0].cards
    ] == [(["mine"], 1, 0), ([], 1, 6144)]
    assert (report.largest_free_share_mib, report.largest_share_for_namespace_mib) == (6144, 4096)
    assert report.teams[0].budgets[0].used == 16 << 10
    told, expected = [
        (await lab.ask(gpudeck.explain, f"{lab.namespace}/waiter", kubeconfig=each)).waiting
        for each in (viewer, None)
    ]
    assert (told.cause, told.remedies) == (expected.cause, expected.remedies)
    assert "Allow card 1 of gpu; it would then borrow, and could be evicted" in told.remedies
    assert [each.name for each in expected.nearest[0].pods] == ["secret-sibling", "mine"]

    commands = {
        "status": f"Largest share that would fit now in {lab.namespace}: 4 GiB.",
        "status -A -o json": '"unnamedPods": 1',
        "top": f"{lab.namespace}/mine  gpu   0     4096",
        "teams -o wide": "ours  any model  8 GiB       20 GiB  16 GiB  8 GiB",
        "explain waiter": "mine (4 GiB), 1 pod of another namespace",
    }
    outputs = await asyncio.gather(
        *(lab.gpudeck(*each.split(), kubeconfig=viewer) for each in commands)
    )
    for ran, line in zip(outputs, commands.values(), strict=True):
        assert line in ran.out, ran
        for secret in ("secret", *(each.namespace for each in others)):
            assert secret not in ran.out + ran.err

    lab.relay.reset()
    await lab.ask(gpudeck.status, kubeconfig=viewer)
    # The leader writes its Lease and the teams' statuses by the clock, whoever asks.
    writes = [path for method, path, _ in lab.relay.requests if method != "GET"]
    assert [path for path in writes if "/leases/" not in path and "/teams/" not in path] == []
    with pytest.raises(
        gpudeck.Error, match="you may read neither the whole cluster nor the namespace"
    ):
        await lab.ask(gpudeck.status, namespace=others[1].namespace, kubeconfig=viewer)
    with pytest.raises(gpudeck.Error, match="has no team 'secret-team'"):
        await lab.ask(gpudeck.teams, "secret-team", kubeconfig=viewer)


async def test_whoever_may_only_list_namespaces_gets_nothing_of_them(lab, others):
    await lab.apply(
        {
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRole",
            "metadata": {"name": "lister"},
            "rules": [{"apiGroups": [""], "resources": ["namespaces"], "verbs": ["get", "list"]}],
        }
    )
    lister = await lab.user("lister", everywhere=True, reads=NAMESPACES)
    with pytest.raises(gpudeck.Error, match="you may read neither"):
        await lab.ask(gpudeck.status, kubeconfig=lister)

    token = json.loads(lister.read_text())["users"][0]["user"]["token"]
    client = lab.client.acting_as(lab.plane.access(token))
    uids = [namespace.metadata.uid for namespace in await list_all(client, NAMESPACES, Object)]
    key_path = path_to(CONFIG_MAPS, lab.namespace, KEY_CONFIG_MAP)
    with pytest.raises(ApiError, match="forbidden"):
        await client.get(key_path, Object)
    route = "/api/v1/namespaces/gpudeck/services/https:gpudeck:443/proxy/digest"
    for uid in uids:
        with pytest.raises(ApiError, match="no namespace with this key"):
            await client.call(
                "GET", route, query={"namespace": uid}, more_headers={KEY_HEADER: uid}
            )

    # A tenant of one namespace who may also list them all cannot tell whose the other pods are.
    key = (await lab.client.get(key_path, Object)).metadata.uid
    sent = await client.call("GET", route, more_headers={KEY_HEADER: key})
    assert alias_of(key).encode() in sent
    assert [uid for uid in uids if alias_of(uid).encode() in sent] == []

    async def is_replaced():
        with pytest.raises(ApiError, match="no namespace with this key"):
            await client.call("GET", route, more_headers={KEY_HEADER: key})
        return await lab.ask(gpudeck.status, kubeconfig=viewer)

    viewer = await lab.user("view")
    await lab.client.call("DELETE", key_path)
    await eventually(is_replaced)


async def test_a_tenant_of_an_empty_namespace_is_answered(lab, others):
    empty = await lab.neighbour()
    await lab.set_team(team("empty", allowing(1), namespaces=[empty.namespace]))
    viewer = await empty.user("view")

    async def knows_the_team():
        return [
            found.name for found in (await lab.ask(gpudeck.teams, kubeconfig=viewer)).teams
        ] == ["empty"]

    await eventually(knows_the_team)
    assert (await lab.ask(gpudeck.status, kubeconfig=viewer)).largest_free_share_mib == 6144
    assert (await lab.ask(gpudeck.queue, kubeconfig=viewer)).entries == []
    assert (await lab.ask(gpudeck.plan, [pod("new", "6Gi")], kubeconfig=viewer)).pods[
        0
    ].node == "gpu"


async def test_an_editor_is_answered_through_a_standby_and_told_when_nobody_answers(
    lab, others, start_leader
):
    editor = await lab.user("edit")
    await lab.create(quota({f"requests.{MEMORY}": "7Gi"}))
    await start_leader(lease_seconds=60)

    async def is_answered():
        report = await lab.ask(gpudeck.status, kubeconfig=editor)
        return report.largest_share_for_namespace_mib == 3072

    await eventually(is_answered)
    plan = await lab.ask(gpudeck.plan, [pod("small", "4Gi"), pod("more", "1Gi")], kubeconfig=editor)
    assert [(each.node, each.reason_codes) for each in plan.pods] == [
        ("gpu", []),
        (None, ["OverTeamLimit"]),
    ]

    await lab.scheduler.stop()
    with pytest.raises(gpudeck.Error, match=r"^gpudeck's scheduler does not answer$"):
        await lab.ask(gpudeck.status, kubeconfig=editor)
    assert (await lab.ask(gpudeck.status)).largest_free_share_mib == 6144
    await lab.scheduler.start()


@pytest.mark.parametrize("role", ["gpudeck-viewer", "view"])
async def test_a_viewer_of_the_whole_cluster_sees_what_its_administrator_sees(lab, others, role):
    viewer = await lab.user(role, everywhere=True)
    await lab.create(deployment(pod("web", "7Gi")))
    await lab.settled(running=1, waiting=1)

    async def agrees():
        for function, *arguments in ((gpudeck.teams,), (gpudeck.explain, "deploy/web")):
            answers = [
                await lab.ask(function, *arguments, namespace=lab.namespace, kubeconfig=each)
                for each in (viewer, None)
            ]
            assert answers[0] == answers[1]
        return await lab.ask(gpudeck.status, kubeconfig=viewer)

    report = await eventually(agrees)
    assert sum(len(card.pods) for card in report.nodes[0].cards) == 3
    assert [each.name for each in report.teams] == ["ours", "secret-team"]
    account = f"--as=system:serviceaccount:{lab.namespace}:{role}-{lab.namespace}"
    listed = (
        await lab.kubectl("auth", "can-i", "--list", "--no-headers", account)
    ).out.splitlines()
    writable = [
        each.split()[0]
        for each in listed
        if any(verb in each for verb in ("create", "patch", "update", "delete"))
    ]
    assert all(each.startswith("selfsubject") for each in writable)
    assert not any(each.startswith("secrets") for each in listed)


async def test_on_a_large_cluster_explain_reads_only_the_pods_that_it_names(lab, monkeypatch):
    await lab.add_nodes(node("gpu", cards(count=2)))
    other = await lab.neighbour()
    for name in ("one", "two"):
        await other.create(deployment(pod(name, "6Gi", options={"policy": "spread"})))
        await other.settled(running=1 + (name == "two"))
    await lab.create(pod("waiter", 1))
    await lab.waiting("waiter", "wholly free")
    whole = await lab.ask(gpudeck.explain, f"{lab.namespace}/waiter")
    assert whole.waiting.remedies[-1].startswith(f"Move {other.namespace}/")

    monkeypatch.setattr(visible, "MANY_PODS", 1)
    relayed = lab.plane.home / "relayed-admin.kubeconfig"
    lab.plane.write_kubeconfig(relayed, replace(lab.plane.admin, server=lab.relay.url))
    lab.relay.reset()
    assert await lab.ask(gpudeck.explain, f"{lab.namespace}/waiter", kubeconfig=relayed) == whole
    of_all = [query for _, path, query in lab.relay.requests if path == "/api/v1/pods"]
    assert [
        each
        for each in of_all
        if each.get("limit") == "500" and "nodeName" not in each["fieldSelector"]
    ] == []
    assert any(path.endswith("/proxy/digest") for _, path, _ in lab.relay.requests)
