"""What `plan` and `explain` say of a rolling update of a Deployment that is a gang."""

import json

import pytest

import gpudeck
from gpudeck.cli.main import run
from gpudeck.model.clusters import parse_cluster
from gpudeck.model.grants import Grant, Share
from gpudeck.operations.explain.report import explanation_of
from gpudeck.snapshots.described import of_cluster_file
from tests.builders import cards, deployment, node, pod

SIZE = {"gang-size": "4"}
IN_A_RACK = SIZE | {"gang-topology": "rack"}
# The old pods fill the first rack.
NODES = [
    node(name, cards(uuid=f"GPU-{name}"), labels={"rack": "one" if name < "e" else "two"})
    for name in "abcdefgh"
]


def replica(revision, name, options, *, is_bound):
    labels = {"pod-template-hash": revision}
    written = pod(f"web-{name}", 1, options=options, labels=labels, schedulerName="gpudeck")
    owner = {"kind": "ReplicaSet", "name": f"web-{revision}", "uid": revision, "controller": True}
    written["metadata"]["ownerReferences"] = [owner]
    if is_bound:
        grant = Grant.of({"main": (Share(f"GPU-{name}", 0, 16384, whole=True),)})
        written["metadata"]["annotations"]["gpudeck.io/grant"] = grant.encode()
        written["spec"]["nodeName"] = name
    return written


def cluster(old, new=None):
    """With `new`, the controller has stopped one old pod and has created two new pods."""
    pods = [replica("v1", name, old, is_bound=True) for name in ("abc" if new else "abcd")]
    pods += [replica("v2", name, new, is_bound=False) for name in ("xy" if new else "")]
    return {"nodes": NODES, "objects": pods}


@pytest.mark.parametrize(
    ("old", "new", "update", "expected"),
    [
        (SIZE, SIZE, {}, (1, False, None)),
        (SIZE | {"gang": "a"}, SIZE | {"gang": "a"}, {}, (1, False, None)),
        ({}, SIZE, {}, (1, True, 4)),
        (SIZE | {"gang": "a"}, SIZE | {"gang": "b"}, {}, (1, True, 4)),
        ({}, SIZE, {"maxSurge": "100%"}, (4, False, 4)),
        ({}, SIZE, {"maxSurge": 2, "maxUnavailable": 2}, (2, False, 4)),
        (IN_A_RACK, IN_A_RACK, {}, (0, False, None)),
        (IN_A_RACK, IN_A_RACK, {"maxUnavailable": 0}, (0, True, None)),
    ],
)
def test_plan_says_whether_the_update_stalls(old, new, update, expected):
    written = deployment(pod("web", 1, options=new), 4)
    written["spec"]["strategy"] = {"rollingUpdate": update}
    (rollout,) = gpudeck.plan(written, cluster=cluster(old)).rollouts
    assert (rollout.surge_that_fits, rollout.stalls, rollout.new_gang_size) == expected


def test_the_command_gives_the_remedy(tmp_path, capsys):
    (tmp_path / "cluster").write_text(json.dumps(cluster({})))
    (tmp_path / "web").write_text(json.dumps(deployment(pod("web", 1, options=SIZE), 4)))
    run(["plan", "-f", f"{tmp_path}/web", "--cluster", f"{tmp_path}/cluster"])
    words = " ".join(capsys.readouterr().out.split())
    assert "are a new gang, of which 4 start together. Set its strategy to Recreate." in words


def test_a_new_pod_replaces_the_old_member():
    snapshot = of_cluster_file(parse_cluster(cluster(SIZE, SIZE)))
    (gang,) = snapshot.state.gangs.by_name.values()
    assert (gang.name.name, gang.members) == ("deployment/web", 5)
    assert not snapshot.state.gangs.holds_back(snapshot.pods[-1])


def test_explain_says_that_a_new_gang_is_stuck():
    snapshot = of_cluster_file(parse_cluster(cluster({}, SIZE)))
    waiting = explanation_of(snapshot, snapshot.pods[-1]).waiting
    assert waiting.reason_codes[0] == "RolloutIsStuck"
    assert "a new gang, which has 2 of 4 members" in waiting.cause
    assert waiting.remedies[0].startswith("Set the strategy of deployment/web to Recreate")
