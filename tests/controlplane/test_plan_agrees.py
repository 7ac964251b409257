"""`plan` and the live scheduler decide alike, on generated clusters and pods."""

import asyncio
import json
import random
from collections import Counter

import msgspec
import pytest

import gpudeck
from gpudeck.kube.selectors import has_soft_preferences
from tests.builders import (
    COMPUTE,
    GPUSHARE_MEMORY,
    MEMORY,
    PERCENT,
    allowing,
    cards,
    container,
    deployment,
    node,
    pod,
    slim,
    team,
)
from tests.controlplane.storage import create_claim
from tests.waiting import eventually
from tests.whole_pods import (
    HOSTNAME,
    PREFERRED,
    REQUIRED,
    ZONE,
    asking,
    attach_limit,
    beside,
    kept_apart,
    mounting,
    rather_apart,
    rather_spread,
    spread_over,
    unbound_claim,
)

CLAIMS = {
    "anywhere": {},
    "in-a": {"zone": "a"},
    "in-b": {"zone": "b"},
    "local": {"node": "whole-0"},
    "exclusive": {"mode": "ReadWriteOncePod"},
}


def any_node(chance, name):
    kind = cards(
        *chance.choice([("16Gi", 2), ("16Gi", 3), ("24Gi", 2, "A10"), ("80Gi", 1, "A100")])
    )
    effect = chance.choice([None, None, "PreferNoSchedule", "PreferNoSchedule", "NoSchedule"])
    taints = [{"key": "spot", "effect": effect}] if effect else []
    labels = {"zone": chance.choice("xy")}
    return node(name, kind, cpu=chance.choice([4, 32]), labels=labels, taints=taints)


def any_pod(chance, name):
    share = f"{chance.randint(1, 14)}Gi"
    limits = chance.choice(
        [share, share, 1, 2, {PERCENT: 30}, {MEMORY: share, COMPUTE: 60}, {GPUSHARE_MEMORY: 5}]
    )
    containers = [container("main", limits), container("side", "3Gi")][: chance.choice([1, 1, 2])]
    containers[0]["resources"]["requests"] = {"cpu": chance.choice([0, 1, 3])}
    in_zone = {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["x"]}]}
    rules = [
        {"nodeSelector": {"zone": "y"}},
        {"tolerations": [{"key": "spot", "operator": "Exists"}]},
        {"options": {"policy": "spread"}},
        {"options": {"prefer-models": "A10"}},
        {"affinity": {"nodeAffinity": {PREFERRED: [{"weight": 100, "preference": in_zone}]}}},
        rather_spread("web", "zone"),
        rather_apart("web"),
    ]
    chosen = {key: each for rule in rules if chance.random() < 0.2 for key, each in rule.items()}
    return pod(name, *containers, **chosen)


@pytest.mark.parametrize("seed", range(3))
async def test_each_pod_gets_the_node_and_the_cards_that_plan_names(lab, seed, tmp_path):
    chance, seen = random.Random(seed), Counter()
    await lab.add_nodes(*(any_node(chance, f"gpu-{number}") for number in range(6)))
    # A new leader knows every node, and has no prices from the pods of earlier tests.
    await lab.restart_scheduler()
    live = {"namespace": lab.namespace, "kubeconfig": lab.plane.kubeconfig}
    for manifest in (any_pod(chance, f"pod-{number}") for number in range(30)):
        name, (planned,) = manifest["metadata"]["name"], gpudeck.plan(manifest, **live).pods
        if planned.node is None:
            await lab.create(manifest)
            await lab.waiting(name, "nodes are available")
            await lab.delete(name)
            seen["waits"] += 1
            continue
        placed = await lab.place(manifest)
        grant = json.loads(planned.grant.encode())["containers"]
        assert (placed.node, placed.grant) == (planned.node, grant), manifest
        assert not planned.chosen_by_scores
        seen["prefers" if has_soft_preferences(slim(manifest).spec) else "plain"] += 1
    assert min(seen[each] for each in ("waits", "prefers", "plain")) > 0

    # The same goes for a file of the cluster, with a team, and a node, a card and an agent out.
    await lab.set_team(team(lab.namespace, allowing(4, 13)))
    await lab.client.patch("/api/v1/nodes/gpu-0", {"spec": {"unschedulable": True}})
    assert (await lab.gpudeck("cordon", "gpu-1", "0")).status == 0
    lab.box.nodes.stop_agent("gpu-2")
    await lab.client.call(
        "DELETE", "/apis/coordination.k8s.io/v1/namespaces/gpudeck/leases/agent-gpu-2"
    )
    secret = {"env": [{"name": "TOKEN", "value": "hunter2"}]}
    await lab.create(
        pod("waiter", container("main", "99Gi", **secret), annotations={"note": "hunter2"})
    )
    exported = await lab.gpudeck("export")
    assert ("waiter" in exported.out, "hunter2" in exported.out) == (True, False), exported.err
    (file := tmp_path / "cluster.yaml").write_text(exported.out)
    more = [any_pod(chance, f"more-{number}") for number in range(20)]
    for changes in ({}, {"without_nodes": ["gpu-3"], "add_nodes": ["2:gpu-0"]}):
        from_file = gpudeck.plan(more, cluster=file, namespace=lab.namespace, more=True, **changes)
        assert from_file == gpudeck.plan(more, **live, **changes)
    assert {bool(each.node) for each in from_file.pods} == {True, False}


def any_whole_pod(chance, name):
    app, other_app = chance.sample(("web", "db"), 2)
    key = chance.choice((HOSTNAME, HOSTNAME, ZONE))
    by_shard = kept_apart(app, ZONE)
    by_shard["labels"]["shard"] = chance.choice("12")
    by_shard["affinity"]["podAntiAffinity"][REQUIRED][0]["matchLabelKeys"] = ["shard"]
    rules = [{}, {}, kept_apart(app), spread_over(app, key), beside(other_app, key), by_shard]
    spec = {"labels": {"app": app}} | chance.choice(rules)
    if chance.random() < 0.5:
        spec |= mounting(*chance.sample(list(CLAIMS), chance.choice((1, 1, 2))))
    main = asking("2Gi", cpu=1, **chance.choice([{}, {}, {"rdma/hca": 1}]))
    if chance.random() < 0.3:
        main["ports"] = [{"containerPort": 80}]
        spec["hostNetwork"] = True
    return pod(name, main, **spec)


@pytest.mark.parametrize("seed", range(2))
async def test_whole_pods_go_where_plan_says_for_an_operator_and_a_tenant(lab, seed, tmp_path):
    chance = random.Random(seed)
    names = [f"whole-{number}" for number in range(4)]
    await lab.add_nodes(
        *(
            node(name, cards(count=2), labels={ZONE: zone}, resources={"rdma/hca": "1"})
            for name, zone in zip(names, "aabb", strict=True)
        )
    )
    await lab.apply(*(attach_limit(name, 2) for name in names))
    other = await lab.neighbour()
    await create_claim(other, "secret", node="whole-0")
    await asyncio.gather(*(create_claim(lab, name, **CLAIMS[name]) for name in CLAIMS))
    await lab.restart_scheduler()
    taking = asking("1Gi", host_port=80, **{"rdma/hca": 1})
    await other.place(pod("secret", taking, **mounting("secret")))
    tenant = await lab.user("view")
    viewer = await lab.user("gpudeck-viewer", everywhere=True)
    live = {"namespace": lab.namespace, "kubeconfig": viewer}
    codes = Counter()
    for manifest in (any_whole_pod(chance, f"pod-{number}") for number in range(20)):
        name = manifest["metadata"]["name"]
        expected = await lab.ask(gpudeck.plan, manifest, **live)
        (planned,) = expected.pods
        assert expected.not_checked == ["the quotas that Kubernetes counts"]

        async def tenant_agrees(manifest=manifest, expected=expected):
            assert await lab.ask(gpudeck.plan, manifest, kubeconfig=tenant) == expected
            return True

        await eventually(tenant_agrees)
        codes.update(planned.reason_codes or ["placed"])
        if planned.node:
            placed = await lab.place(manifest)
            grant = json.loads(planned.grant.encode())["containers"]
            assert (placed.node, placed.grant) == (planned.node, grant), manifest
        else:
            await lab.create(manifest)
            await lab.waiting(name, "nodes are available")
            await lab.delete(name)
    assert codes.keys() == {"placed", "NodeFull", "NodeExcluded"}

    (file := tmp_path / "cluster.yaml").write_text((await lab.gpudeck("export")).out)
    more = [any_whole_pod(chance, f"more-{number}") for number in range(20)]
    from_file = gpudeck.plan(more, cluster=file, namespace=lab.namespace, more=True)
    assert from_file == await lab.ask(gpudeck.plan, more, **live)


async def test_a_stateful_sets_pods_go_where_plan_says(lab):
    await lab.add_nodes(*(node(f"{zone}-node", cards(), labels={ZONE: zone}) for zone in "ab"))
    await asyncio.gather(*(create_claim(lab, f"data-db-{at}", zone="bab"[at]) for at in range(3)))
    rule = kept_apart("db")["affinity"]
    rule["podAntiAffinity"][REQUIRED][0]["matchLabelKeys"] = ["controller-revision-hash"]
    written = deployment(pod("db", "1Gi", affinity=rule), 3) | {"kind": "StatefulSet"}
    claim = {"metadata": {"name": "data"}, "spec": unbound_claim("data")["spec"]}
    written["spec"]["volumeClaimTemplates"] = [claim]
    plan = await lab.ask(gpudeck.plan, written, namespace=lab.namespace)
    await lab.create(written)
    try:
        pods = await lab.settled(running=2, waiting=1)
        nodes = [made.node for made in sorted(pods, key=lambda made: made.name)]
        assert nodes == [planned.node for planned in plan.pods] == ["b-node", "a-node", None]
    finally:
        await lab.kubectl("delete", "statefulset", "db")


async def test_status_and_explain_return_what_their_commands_print(lab):
    await lab.add_nodes(node("gpu", cards(count=2)))
    await lab.place(pod("holder", "10Gi"))
    await lab.create(pod("waiter", 2))
    await lab.waiting("waiter", "wholly free")
    kubeconfig = str(lab.plane.kubeconfig)
    assert gpudeck.status(kubeconfig=kubeconfig).free_whole_cards == 1
    explanation = gpudeck.explain("waiter", namespace=lab.namespace, kubeconfig=kubeconfig)
    assert explanation.waiting.reason_codes == ["NoIdleCard"]

    async def agree():
        for command, result in (
            (["status"], gpudeck.status(namespace=lab.namespace, kubeconfig=kubeconfig)),
            (
                ["explain", "holder"],
                gpudeck.explain(f"{lab.namespace}/holder", kubeconfig=kubeconfig),
            ),
        ):
            printed = await lab.gpudeck(*command, "-n", lab.namespace, "-o", "json")
            assert msgspec.json.decode(printed.out, type=type(result)) == result
        return True

    await eventually(agree)
    with pytest.raises(gpudeck.Error, match="has no pod 'absent'"):
        gpudeck.explain("absent", kubeconfig=kubeconfig)
