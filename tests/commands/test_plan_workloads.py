"""`plan` reads other projects' workloads, names what it skips, and warns as the webhook does."""

import json
from collections import Counter

import pytest

import gpudeck
from gpudeck.cli.main import run
from tests.builders import allowing, cards, deployment, node, pod, quota, team, within

CLUSTER = {"nodes": [node("gpu", cards(count=8), count=4)]}
GPU, CPU = ({"spec": pod("", limits)["spec"]} for limits in ("1Gi", None))
RAY = {
    "headGroupSpec": {"template": CPU},
    "workerGroupSpecs": [
        {"groupName": "small", "replicas": 9, "maxReplicas": 2, "numOfHosts": 2, "template": GPU},
        {"groupName": "least", "minReplicas": 1, "template": GPU},
        {"groupName": "off", "replicas": 5, "suspend": True, "template": GPU},
    ],
}
RAY_PODS = {"w-head": 1, "w-small": 4, "w-least": 1}


def workload(version, kind, **spec):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": "w"}, "spec": spec}


CASES = [
    (
        workload(
            "batch.volcano.sh/v1alpha1",
            "Job",
            tasks=[{"name": "ps", "replicas": 2, "template": GPU}],
        ),
        {"w-ps": 2},
    ),
    (
        workload(
            "leaderworkerset.x-k8s.io/v1",
            "LeaderWorkerSet",
            replicas=2,
            leaderWorkerTemplate={"size": 3, "workerTemplate": GPU},
        ),
        {"w-leader": 2, "w-worker": 4},
    ),
    (
        workload(
            "jobset.x-k8s.io/v1alpha2",
            "JobSet",
            replicatedJobs=[
                {
                    "name": "a",
                    "replicas": 2,
                    "template": {"spec": {"parallelism": 3, "template": GPU}},
                }
            ],
        ),
        {"w-a": 6},
    ),
    (
        workload(
            "kubeflow.org/v1",
            "PyTorchJob",
            pytorchReplicaSpecs={
                "Master": {"template": GPU},
                "Worker": {"replicas": 3, "template": GPU},
            },
        ),
        {"w-master": 1, "w-worker": 3},
    ),
    (
        workload("kubeflow.org/v2beta1", "MPIJob", mpiReplicaSpecs={"Launcher": {"template": CPU}}),
        {"w-launcher": 1},
    ),
    (
        workload(
            "trainer.kubeflow.org/v1alpha1",
            "TrainJob",
            trainer={"numNodes": 2, "resourcesPerNode": {"limits": {"gpudeck.io/gpu": 2}}},
        ),
        {"w-node": 2},
    ),
    (workload("ray.io/v1", "RayCluster", **RAY), RAY_PODS),
    (workload("ray.io/v1", "RayJob", rayClusterSpec=RAY), RAY_PODS),
    (workload("ray.io/v1", "RayService", rayClusterConfig=RAY), RAY_PODS),
]
WORKLOADS = [manifest for manifest, _ in CASES]


@pytest.mark.parametrize(("manifest", "pods"), CASES, ids=[each["kind"] for each in WORKLOADS])
def test_a_workload_becomes_the_pods_that_its_controller_makes(manifest, pods):
    plan = gpudeck.plan(manifest, cluster=CLUSTER)
    assert Counter(each.name.rpartition("-")[0] for each in plan.pods if each.node) == pods
    assert plan.skipped == []


@pytest.mark.parametrize(("takes_gangs", "code"), [(False, ["LeftToAnotherSystem"]), (True, [])])
def test_a_volcano_jobs_pods_are_in_a_gang(takes_gangs, code):
    template = {"spec": pod("", {"volcano.sh/gpu-number": 1})["spec"]}
    job = workload(
        "batch.volcano.sh/v1alpha1", "Job", tasks=[{"replicas": 1, "template": template}]
    )
    cluster = CLUSTER | {"settings": {"takeVolcanoGangs": takes_gangs}}
    assert [each.reason_codes for each in gpudeck.plan(job, cluster=cluster).pods] == [code]


@pytest.mark.parametrize(
    ("other", "status", "is_named"),
    [
        (workload("example.com/v1", "Trainer", pod=GPU), 3, True),
        (workload("example.com/v1", "Flow", patch='{"nvidia.com/gpu": 8}'), 3, True),
        (workload("v1", "LimitRange", limits=[{"max": {"gpudeck.io/gpu": 1}}]), 0, True),
        (workload("example.com/v1", "Trainer", pod=CPU), 0, False),
    ],
)
def test_a_skipped_object_with_gpus_is_named_and_fails_the_plan(
    tmp_path, capsys, other, status, is_named
):
    (tmp_path / "pods").write_text(json.dumps([pod("router"), other]))
    (tmp_path / "cluster").write_text(json.dumps(CLUSTER))
    assert run(["plan", "-f", f"{tmp_path}/pods", "--cluster", f"{tmp_path}/cluster"]) == status
    assert (f"the {other['kind']} 'w' mentions" in capsys.readouterr().err) == is_named


def test_the_webhooks_warnings_are_shown_once_for_a_workload():
    manifest = deployment(pod("web", "100Mi", schedulerName="volcano"), replicas=3)
    manifest["metadata"]["annotations"] = {"hami.io/gpu-scheduler-policy": "spread"}
    warnings = gpudeck.plan(manifest, cluster=CLUSTER).warnings
    wanted = ["move it to its pod template", "too small for CUDA", "volcano was replaced"]
    assert len(warnings) == 3
    assert [text in warning for text, warning in zip(wanted, warnings, strict=True)] == [True] * 3


def test_preferred_node_affinity_outweighs_packing():
    fast = {"matchExpressions": [{"key": "tier", "operator": "Exists"}]}
    preferred = {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": fast}]
    }
    cluster = {"nodes": [node("a", cards()), node("b", cards(), labels={"tier": "fast"})]}
    pods = [pod("first", "1Gi"), pod("picky", "1Gi", affinity={"nodeAffinity": preferred})]
    placed = gpudeck.plan(pods, cluster=cluster).pods
    assert [(each.node, each.chosen_by_scores) for each in placed] == [("a", False), ("b", False)]


def test_teams_and_namespaces_hold_for_every_pod_wherever_they_stand():
    vision = team("vision", allowing(1, 2), namespaceSelector={"matchLabels": {"org": "vision"}})
    labelled = {"name": "dev", "labels": {"org": "vision"}}
    manifests = [
        within("dev", deployment(pod("web", 1), replicas=3)),
        pod("other", 1),
        vision,
        team("huge", allowing(99)),
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "huge"}},
        {"apiVersion": "v1", "kind": "Namespace", "metadata": labelled},
        quota({"requests.gpudeck.io/gpu": 1}),
    ]
    result = gpudeck.plan(manifests, cluster={"nodes": [node("gpu", cards(count=4))]}, more=True)
    assert [(each.team, each.borrows, each.reason_codes) for each in result.pods] == [
        ("vision", False, []),
        ("vision", True, []),
        ("vision", False, ["OverTeamLimit"]),
        (None, True, []),
    ]
    assert [each.count for each in result.more] == [0, 1]
    assert "requests.gpudeck.io/gpu, which plan does not check" in result.warnings[0]
    assert "team huge: the teams' guarantees come to 2,500%" in result.warnings[1]
