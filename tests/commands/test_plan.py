import io
import json
import sys

import pytest
import yaml

from gpudeck.cli.main import run
from tests.builders import cards, deployment, node, pod

CLUSTER = yaml.safe_dump({"nodes": [node("gpu", cards(count=2), count=2)]})
POD = yaml.safe_dump(pod("web", "4Gi"))


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def plan(pods, *flags, cluster=CLUSTER, source="pods.yaml"):
        for name, content in (("pods.yaml", pods), ("cluster.yaml", cluster)):
            (tmp_path / name).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        status = run(["plan", "-f", source, "--cluster", "cluster.yaml", "-o", "json", *flags])
        out, err = capsys.readouterr()
        return status, json.loads(out)["pods"] if out else err

    return plan


def workload(kind, version, **spec):
    template = deployment(pod("x", "1Gi"))["spec"]["template"]
    return {
        "apiVersion": version,
        "kind": kind,
        "metadata": {"name": kind.lower()},
        "spec": {"template": template, **spec},
    }


def test_the_json_has_the_documented_shape_and_the_status_says_whether_all_fit(plan):
    status, (placed, waiting) = plan(
        yaml.safe_dump_all([pod("web", "4Gi"), pod("huge", "40Gi")]), "-n", "team"
    )
    (share,) = placed["grant"]["containers"]["main"]
    assert status == 3
    assert placed == {
        "namespace": "team",
        "name": "web",
        "node": "gpu-0",
        "grant": {
            "v": 1,
            "containers": {"main": [{"uuid": share["uuid"], "index": 0, "memoryMiB": 4096}]},
        },
        "reason": None,
    }
    assert (waiting["node"], waiting["grant"]) == (None, None)
    assert "the largest has 16 GiB" in waiting["reason"]
    assert waiting["reasonCodes"] == ["CardsTooSmall"]


def test_workloads_become_their_pods_and_other_kinds_are_skipped(plan):
    job = workload("Job", "batch/v1", parallelism=5, completions=2)
    documents = [
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "skipped"}},
        {
            "apiVersion": "v1",
            "kind": "List",
            "items": [workload("Deployment", "apps/v1", replicas=2), pod("cpu-only")],
        },
        workload("StatefulSet", "apps/v1"),
        workload("ReplicaSet", "apps/v1", replicas=0),
        workload("DaemonSet", "apps/v1"),
        job,
        {
            **workload("CronJob", "batch/v1"),
            "spec": {"jobTemplate": {"spec": job["spec"] | {"completions": 1}}},
        },
        {"apiVersion": "example.com/v1", "kind": "Job", "metadata": {"name": "anothers"}},
    ]
    status, pods = plan(yaml.safe_dump_all(documents))
    assert status == 0
    assert " ".join(each["name"] for each in pods) == (
        "deployment-0 deployment-1 cpu-only statefulset-0 "
        "daemonset-0 daemonset-1 job-0 job-1 cronjob-0"
    )
    assert [each["node"] for each in pods if "daemon" in each["name"]] == ["gpu-0", "gpu-1"]


@pytest.mark.parametrize(
    "saved",
    [
        POD.replace("\n", "\r\n").encode("utf-8-sig"),
        POD.encode("utf-16"),
        f"---\n# nothing\n---\n{POD}---\n",
        json.dumps(pod("web", "4Gi"), indent="\t"),
        POD.replace("labels: {}", "labels:\n  creationTimestamp: 2024-01-01T00:00:00Z"),
        "shared: &share {gpudeck.io/memory: 4Gi}\n"
        + POD.replace("gpudeck.io/memory: 4Gi", "<<: *share"),
    ],
    ids=["windows", "utf-16", "empty documents", "json", "nulls and dates", "anchors"],
)
def test_a_file_as_people_save_it_gives_the_same_plan(plan, saved):
    assert plan(saved) == plan(POD)


def test_a_folder_and_standard_input_are_read(plan, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(POD.encode())))
    assert plan(POD, source=".") == plan(POD, source="-") == plan(POD)


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("pods", "message"),
    [
        ("kind: Pod\nspec: [\n", "pods.yaml:3:1: did not find"),
        (
            "kind: Pod\nspec:\n\tcontainers: []\n",
            "pods.yaml:3:1: found character that cannot start any token; YAML is indented",
        ),
        ("kind: Pod\nkind: Pod\n", "pods.yaml:2:1: the key 'kind' appears twice"),
        (b"kind: Pod\nname: caf\xe9\n", "pods.yaml:2: this is not UTF-8"),
        ("kind: Pod\nname: \x01\n", "pods.yaml:2: control characters"),
        ("", "pods.yaml: there is no Kubernetes object"),
        ("```yaml\nkind: Pod\n```", "remove the Markdown fence"),
        ("kind:\xa0Pod\nspec: {}", "replace the no-break space"),
        ("kind: Deployement", "the kind 'Deployement' is written Deployment"),
        ("apiVersion: scheduling.x-k8s.io/v1alpha1\nkind: Podgroup", "is written PodGroup"),
        ("kind: list\nitems: []", "the kind 'list' is written List"),
        ('{"kind": " List ", "items": []}', "the kind ' List ' is written List"),
        ('// pods\n{\n  "kind": "List",\n  "items": []\n}', "a comment starts with #"),
        ("kind: !!bool Pod", "pods.yaml:1:7: this is no bool"),
        ("kind: !!set [a]", "pods.yaml:1:7: expected a mapping"),
        ("just text", "pods.yaml: expected a Kubernetes object"),
        ("metadata: {name: a}", "pods.yaml: this is no Kubernetes object"),
        (POD.replace("kind: Pod", "kind: pod"), "pods.yaml: the kind 'pod' is written Pod"),
        (
            POD.replace("limits", "requests"),
            "pods.yaml: container main: Kubernetes wants gpudeck.io/memory under limits",
        ),
        (
            f"{POD}---\n{POD.replace('4Gi', '4GB')}",
            "pods.yaml:16: pod web: container main: gpudeck.io/memory: '4GB' is not a quantity",
        ),
        (
            yaml.safe_dump(pod("a", 1, options={"cards": 1})),
            "`metadata.annotations[...]`; put the value in quotes",
        ),
        (
            yaml.safe_dump(deployment(pod("a", 1), replicas=10**9)),
            "pods.yaml: the Deployment asks for 1,000,000,000 pods",
        ),
        ("[" * 500, "pods.yaml:1:101: values are nested more than 100 deep"),
        (LAUGHS, "aliases expand to more than"),
        ("a: &a [*a]", "lies inside its own anchor"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_gets_one_line_with_the_file_and_the_place(plan, pods, message):
    status, error = plan(pods)
    assert status == 1
    assert message in error
    assert error.count("\n") == 1


@pytest.mark.parametrize("value", ["gpu.", "gpu ", "\N{FULLWIDTH LATIN SMALL LETTER G}pu"])
def test_a_label_that_no_node_could_have_is_refused(plan, value):
    status, error = plan(
        POD, cluster=yaml.safe_dump({"nodes": [{"name": "a", "labels": {"pool": value}}]})
    )
    assert status == 1
    assert error.startswith(f"error: cluster.yaml: nodes[0].labels: 'pool: {value}' is not a label")


def test_a_bad_cluster_file_or_a_missing_file_is_named(plan):
    assert plan(POD, cluster=CLUSTER.replace("16Gi", "16 GB"))[1].startswith(
        "error: cluster.yaml: nodes[0].cards[0].memory: "
    )
    assert plan(POD, source="absent.yaml") == (1, "error: absent.yaml: No such file or directory\n")


@pytest.mark.parametrize(
    "arguments",
    [["plan"], ["statsu"], ["status", "-o", "xml"], ["--kubeconfig", "/absent", "status"]],
)
def test_a_mistake_on_the_command_line_gets_one_line(arguments, capsys):
    assert run(arguments) in (1, 2)
    assert capsys.readouterr().err.count("\n") == 1
