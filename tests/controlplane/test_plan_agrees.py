"""`plan` and the live scheduler decide alike, on generated clusters and pods."""

import json
import random
from collections import Counter

import msgspec
import pytest

import gpudeck
from tests.builders import (
    COMPUTE,
    GPUSHARE_MEMORY,
    MEMORY,
    PERCENT,
    allowing,
    cards,
    container,
    node,
    pod,
    team,
)
from tests.waiting import eventually

PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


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
    spread = {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}
    rules = [
        {"nodeSelector": {"zone": "y"}},
        {"tolerations": [{"key": "spot", "operator": "Exists"}]},
        {"options": {"policy": "spread"}},
        {"options": {"prefer-models": "A10"}},
        {"affinity": {"nodeAffinity": {PREFERRED: [{"weight": 100, "preference": in_zone}]}}},
        {"topologySpreadConstraints": [spread]},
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
        # Where scores decide, the cards are still those that plan names for the chosen node.
        options = {
            each.node: json.loads(each.grant.encode())["containers"]
            for each in (on_each_node(manifest, live) if planned.chosen_by_scores else [planned])
        }
        placed = await lab.place(manifest)
        assert (len(options) > 1) == planned.chosen_by_scores
        assert placed.grant == options.get(placed.node), manifest
        seen["scored" if planned.chosen_by_scores else "certain"] += 1
    assert min(seen[each] for each in ("waits", "scored", "certain")) > 0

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


def on_each_node(manifest, live):
    selector = manifest["spec"].get("nodeSelector", {})
    for number in range(6):
        pinned = {"nodeSelector": selector | {"kubernetes.io/hostname": f"gpu-{number}"}}
        (planned,) = gpudeck.plan(manifest | {"spec": manifest["spec"] | pinned}, **live).pods
        yield from [planned] if planned.node else []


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
