"""`import gpudeck`, on files. The control-plane tier covers the live cluster."""

import json
import re
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import yaml

import gpudeck
from gpudeck.cli.main import run
from gpudeck.model.reasons import ReasonCode
from gpudeck.workloads.documents import read_cluster
from tests.builders import cards, deployment, node, pod

CLUSTER = {"nodes": [node("gpu", cards(count=2))]}
PODS = [pod("big", 1), deployment(pod("web", "9Gi"), replicas=2)]


def test_paths_and_parsed_objects_give_what_the_command_prints(tmp_path, capsys):
    pods, cluster = tmp_path / "pods.yaml", tmp_path / "cluster.yaml"
    pods.write_text(yaml.safe_dump_all([*PODS, None]))
    cluster.write_text(yaml.safe_dump(CLUSTER))
    result = gpudeck.plan(pods, cluster=str(cluster), more=True)
    assert isinstance(result, gpudeck.Plan)
    assert [(each.node, each.reason_codes) for each in result.pods] == [
        ("gpu", []),
        ("gpu", []),
        (None, ["InsufficientMemory"]),
    ]
    for parsed in (
        PODS,
        yaml.safe_load_all(pods.read_text()),
        {"kind": "List", "items": tuple(PODS)},
    ):
        assert gpudeck.plan(parsed, cluster=CLUSTER, more=True) == result
    run(["plan", "-f", str(pods), "--cluster", str(cluster), "--more", "-o", "json"])
    assert json.loads(capsys.readouterr().out) == json.loads(msgspec.json.encode(result))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gpudeck.plan("absent.yaml", cluster=CLUSTER), "absent.yaml: No such file"),
        (lambda: gpudeck.plan("x" * 5000, cluster=CLUSTER), "File name too long"),
        (lambda: gpudeck.plan("kind: Pod\nspec: {}", cluster=CLUSTER), "parse YAML text first"),
        (lambda: gpudeck.plan([], cluster=CLUSTER), "manifests: there is no Kubernetes object"),
        (lambda: gpudeck.plan([PODS[0], 7], cluster=CLUSTER), "manifests[1]: expected a Kubern"),
        (lambda: gpudeck.plan(object(), cluster=CLUSTER), "cannot be written as JSON"),
        (lambda: gpudeck.plan(pod("p", "6GB"), cluster=CLUSTER), "write 6Gi"),
        (lambda: gpudeck.plan(PODS, cluster={"node": []}), "cluster: unknown key 'node'"),
        (lambda: gpudeck.plan(PODS, cluster=[]), "cluster: expected a mapping"),
        (lambda: gpudeck.status(kubeconfig="absent"), "no kubeconfig at absent"),
        (lambda: gpudeck.explain("p", kubeconfig=Path("absent")), "no kubeconfig at absent"),
    ],
)
def test_a_mistake_raises_the_one_error_and_names_its_cause(call, message):
    with pytest.raises(gpudeck.Error, match=re.escape(message)):
        call()


def test_an_empty_kubeconfig_is_called_empty(tmp_path):
    (file := tmp_path / "config").touch()
    with pytest.raises(gpudeck.Error, match="config: it is empty"):
        gpudeck.status(kubeconfig=file)


@pytest.mark.parametrize("model", ["T4 \N{ROCKET}", r"T4 \ud83d\ude80", "T4 \\\N{ROCKET}"])
def test_json_with_escapes_is_read_as_it_was_meant(tmp_path, model):
    cluster = {"nodes": [{"name": "gpu", "cards": [{"model": model, "memory": "16Gi"}]}]}
    (file := tmp_path / "cluster.json").write_text(json.dumps(cluster))
    assert read_cluster(file).nodes[0].cards[0].model == model


def test_all_is_the_whole_surface_and_importing_it_loads_nothing_heavy():
    assert all(getattr(gpudeck, name) for name in gpudeck.__all__)
    assert not hasattr(gpudeck, "Client")
    assert Path(gpudeck.__file__).with_name("py.typed").exists()
    script = "import gpudeck, sys; print(*[each for each in sys.modules if 'gpudeck' in each])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "gpudeck\n"


def test_the_docs_list_every_reason_code():
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text()
    assert [code for code in ReasonCode if f"`{code}`" not in page] == []
