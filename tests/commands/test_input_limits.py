"""Input beyond each stated limit, under a cap on memory and on CPU time."""

import json
import os
import resource
import subprocess

import pytest

from gpudeck.model.errors import InputError
from gpudeck.workloads import documents
from tests.builders import cards, container, deployment, node, pod
from tests.lab import BIN

CLUSTER = json.dumps({"nodes": [node("gpu", cards())]})
POD = json.dumps(pod("web", "4Gi"))


def laughs():
    return "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))


def chain():
    links = "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(1500))
    return f"kind: Pod\nmetadata: {{name: a}}\na0: &a0 []\n{links}"


BEYOND = {
    "size": (lambda: "#" * (65 << 20), "pods", "larger than 64 MiB"),
    "values": (lambda: "[" + "1," * (30 << 20) + "]", "pods", "lines and commas"),
    "lines that end in CR": (lambda: "- 1\r" * 7_000_000, "pods", "lines and commas"),
    "lines that end in NEL": (lambda: "- 1\x85" * 7_000_000, "cluster", "lines and commas"),
    "nesting": (lambda: "{a: " * 900, "pods", "nested more than 100 deep"),
    "nesting by aliases": (chain, "pods", "nested more than 100 deep"),
    "aliases": (laughs, "cluster", "aliases expand to more than"),
    "digits": (lambda: "replicas: " + "9" * (1 << 20), "pods", "digits"),
    "replicas": (lambda: json.dumps(deployment(pod("a", 1), 10**18)), "pods", "write 0 to 200,000"),
    "workloads": (
        lambda: json.dumps([deployment(pod("a", 1), 150_000)] * 1000),
        "pods",
        "more than 200,000 pods",
    ),
    "containers": (
        lambda: json.dumps(pod("a", *(container(f"c{n}", "1Mi") for n in range(2000)))),
        "pods",
        "a pod may ask for 512",
    ),
    "nodes": (
        lambda: json.dumps({"nodes": [node(f"n{n}", count=15_000) for n in range(1000)]}),
        "cluster",
        "at most 20,000 nodes",
    ),
}


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


def plan(folder, **texts):
    for name, text in ({"pods": POD, "cluster": CLUSTER} | texts).items():
        (folder / name).write_text(text)
    command = [BIN / "gpudeck", "plan", "-f", "pods", "--cluster", "cluster"]
    # OpenBLAS would reserve memory for each core.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, preexec_fn=capped
    )


@pytest.mark.parametrize("case", BEYOND)
def test_beyond_a_limit_comes_one_line_that_names_it(tmp_path, case):
    make, file, cause = BEYOND[case]
    ran = plan(tmp_path, **{file: make()})
    assert (ran.returncode, ran.stderr.count("\n")) == (1, 1), ran.stderr[-500:]
    assert cause in ran.stderr


def test_values_count_even_if_they_have_no_line_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_VALUES", 1000)
    (file := tmp_path / "pods").write_text(("- " * 50 + "1\n") * 30)
    with pytest.raises(InputError, match=r"pods:20:\d+: the file has more than 1,000 keys"):
        documents.read_one(str(file))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("wrong", "words"),
    [(b"\tb: 2", "spaces, not tabs"), (b"b: \xe9", "not UTF-8"), (b"b: \x01", "characters")],
)
def test_an_error_names_its_line_whatever_ends_the_lines(tmp_path, ending, wrong, words):
    (file := tmp_path / "pods").write_bytes(ending.encode().join([b"kind: Pod", b"a:", wrong]))
    with pytest.raises(InputError, match=f"pods:3:.*{words}"):
        documents.read_one(str(file))


def test_a_pod_at_the_limit_of_cards_is_placed(tmp_path):
    crowd = pod("a", *(container(f"c{n}", "2Mi") for n in range(256)), options={"split": "2"})
    cluster = {"nodes": [node("gpu", cards(count=2))]}
    assert plan(tmp_path, pods=json.dumps(crowd), cluster=json.dumps(cluster)).returncode == 0
