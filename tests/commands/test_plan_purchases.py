"""`plan` with more nodes, with fewer, with shapes, and for a rolling update."""

import re

import msgspec
import pytest

import gpudeck
from gpudeck.cli.main import run
from gpudeck.model.grants import Grant, Share
from tests.builders import allowing, budget, cards, cpus, deployment, gang, node, pod, shape, team

SHAPES = {"settings": {"nodeShapes": [shape(most=4), shape("a100", cards("40Gi", model="A100"))]}}
ZONE = "topology.kubernetes.io/zone"


def card(name, **fields):
    return node(name, cards(uuid=f"GPU-{name}"), **fields)


def bound(name, on, gib, *, owner="ReplicaSet", options=None, **fields):
    written = pod(name, f"{gib}Gi", nodeName=on, schedulerName="gpudeck", options=options, **fields)
    own = written["metadata"]
    own["annotations"]["gpudeck.io/grant"] = Grant.of(
        {"main": (Share(f"GPU-{on}", 0, gib * 1024),)}
    ).encode()
    own["ownerReferences"] = [{"kind": owner, "name": name, "controller": True}] * bool(owner)
    return written


@pytest.mark.parametrize(
    ("manifests", "needed", "is_enough"),
    [
        (deployment(pod("nine", "9Gi"), 3), [("t4", 3, "")], True),
        (deployment(pod("nine", "9Gi"), 8), [("t4", 4, ""), ("a100", 1, "")], True),
        ([pod("small", "9Gi"), pod("large", "30Gi")], [("a100", 1, "")], True),
        (pod("zonal", 1, nodeSelector={ZONE: "b"}), [("t4", 1, "b")], True),
        (gang("job", 5, 1), [("a100", 5, "")], True),
        ([team("default", allowing(2)), deployment(pod("whole", 1), 3)], [("t4", 2, "")], False),
        (pod("huge", "50Gi"), [], False),
    ],
)
def test_with_shapes_it_says_which_nodes_are_needed(manifests, needed, is_enough):
    plan = gpudeck.plan(manifests, cluster=SHAPES)
    assert [(nodes.shape, nodes.count, nodes.zone) for nodes in plan.new_nodes] == needed
    assert (plan.fits_with_new_nodes, {each.node for each in plan.pods}) == (is_enough, {None})


def test_a_shapes_own_nodes_count_against_its_maximum_and_correct_it():
    cluster = SHAPES | {"nodes": [node("old", cards("8Gi"), count=3, labels={"pool": "t4"})]}
    plan = gpudeck.plan(deployment(pod("five", "5Gi"), 12), cluster=cluster)
    assert [(each.node, each.new_node_shape) for each in plan.pods[2:]] == [
        ("old-2", None),
        (None, "t4"),
        *[(None, "a100")] * 8,
    ]


def test_added_nodes_are_like_a_shape_or_like_a_node_without_its_tenants():
    daemon = pod("daemon", cpus(2), nodeName="own")
    daemon["metadata"]["ownerReferences"] = [{"kind": "DaemonSet", "name": "d", "controller": True}]
    own = card("own", cpu=4, labels={"rack": "1"}, unschedulable=True)
    cluster = SHAPES | {"nodes": [own], "objects": [bound("old", "own", 16), daemon]}
    pods = [
        *(pod(f"racked-{n}", cpus(2, "1Gi"), nodeSelector={"rack": "1"}) for n in range(3)),
        pod("large", "40Gi"),
    ]
    plan = gpudeck.plan(pods, cluster=cluster, add_nodes=["2:own", "1:a100"])
    assert [each.node for each in plan.pods] == ["own-new-1", "own-new-2", None, "a100-new-1"]


def test_a_drained_nodes_pods_are_placed_first_and_what_would_stop_a_drain_is_named():
    objects = [
        bound("web", "a", 6, labels={"app": "web"}),
        bound("bare", "a", 6, owner=""),
        bound("daemon", "a", 1, owner="DaemonSet"),
        bound("other", "b", 8),
        budget("web"),
    ]
    cluster = {"nodes": [card("a"), card("b")], "objects": objects}
    plan = gpudeck.plan(pod("new", "2Gi"), cluster=cluster, without_nodes=["a"])
    assert [(each.name, each.evicted_from, each.node) for each in plan.pods] == [
        ("bare", "a", "b"),
        ("web", "a", None),
        ("new", None, "b"),
    ]
    assert plan.warnings == [
        "default/bare has no controller, so nothing would create it again",
        "the disruption budget of default/web does not let it go now",
    ]


def test_a_drained_member_rejoins_its_gang():
    members = [bound(f"job-{on}", on, 4, options={"gang": "job", "gang-size": "2"}) for on in "ab"]
    cluster = {"nodes": [card("a"), card("b")], "objects": members}
    (planned,) = gpudeck.plan(cluster=cluster, without_nodes=["a"]).pods
    assert (planned.node, planned.gang) == ("b", "job")


@pytest.mark.parametrize(
    ("replicas", "strategy", "runs", "expected"),
    [
        (3, {}, False, [(1, 1, False)]),
        (4, {}, False, [(1, 0, False)]),
        (4, {"rollingUpdate": {"maxUnavailable": "10%"}}, False, [(1, 0, True)]),
        (3, {"rollingUpdate": {"maxSurge": 2}}, False, [(2, 1, False)]),
        (4, {"type": "Recreate"}, False, []),
        (4, {"rollingUpdate": {"maxSurge": 0}}, False, []),
        (5, {}, False, []),
        # Its old pod holds one card, and its new replicas are not counted against the surge.
        (3, {"rollingUpdate": {"maxSurge": "100%"}}, True, [(3, 3, False)]),
    ],
)
def test_it_says_whether_a_surge_fits(replicas, strategy, runs, expected):
    written = deployment(pod("web", "9Gi"), replicas)
    written["spec"]["strategy"] = strategy
    cluster = {"nodes": list(map(card, "abcd")), "objects": [bound("web", "a", 9)] * runs}
    rollouts = gpudeck.plan(written, cluster=cluster).rollouts
    assert [(each.surge, each.surge_that_fits, each.stalls) for each in rollouts] == expected


def test_the_command_says_it_in_words(tmp_path, capsys):
    (cluster := tmp_path / "cluster.json").write_bytes(
        msgspec.json.encode(SHAPES | {"nodes": [card("a")], "objects": [bound("web", "a", 9)]})
    )
    (web := tmp_path / "web.json").write_bytes(msgspec.json.encode(deployment(pod("web", "9Gi"))))
    assert run(["plan", f"--cluster={cluster}", "-f", str(web)]) == 3
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "The rest would fit on 1 node of the shape t4.",
        "A rolling update of web has room for 0 of 1 surge pod. It would stall, unless you raise "
        "maxUnavailable.",
    ]
    assert run(["plan", f"--cluster={cluster}", "--without-node", "a"]) == 3
    assert run(["plan", f"--cluster={cluster}", "--without-node", "a", "--add-nodes", "1:t4"]) == 0
    assert run(["plan", f"--cluster={cluster}"]) == 2


@pytest.mark.parametrize(
    ("cluster", "options", "words"),
    [
        (SHAPES, {"add_nodes": ["t4"]}, "is not COUNT:SHAPE-OR-NODE"),
        (SHAPES, {"add_nodes": ["0:t4"]}, "with a count from 1"),
        (SHAPES, {"add_nodes": ["2:a10"]}, "is neither a shape nor a node; did you mean a100"),
        (SHAPES, {"without_nodes": ["a"]}, "there is no node"),
        (
            {"settings": {"nodeShapes": [shape(), shape()]}},
            {},
            "nodeShapes[1]: the name t4 is used",
        ),
        ({"settings": {"nodeShapes": [shape(labels={})]}}, {}, "it needs labels"),
        ({"settings": {"nodeShapes": [shape(labels={"a": "b c"})]}}, {}, "is not a label"),
        ({"settings": {"nodeShapes": [shape(most=None)]}}, {}, "it needs maxNodes"),
        ({"settings": {"nodeShapes": [shape("t4", cards(count=0))]}}, {}, "it needs cards"),
        ({"settings": {"nodeShapes": [shape("t4", cards(uuid="GPU-1"))]}}, {}, "unknown key"),
        (
            {"settings": {"nodeShapes": [shape(), shape("spot", labels={"pool": "t4", "a": "b"})]}},
            {},
            "its labels do not tell its nodes from those of t4",
        ),
        ({"nodes": [node("a", cards(count=2, uuid="GPU-1"))]}, {}, "the same index or uuid"),
        ({"nodes": [], "objects": [deployment(pod("web"))]}, {}, "objects[0]: "),
        ({"nodes": [], "objects": [pod("twin")] * 2}, {}, "appears twice"),
    ],
)
def test_bad_input_names_its_cause(cluster, options, words):
    with pytest.raises(gpudeck.Error, match=re.escape(words)):
        gpudeck.plan(pod("one", 1), cluster=cluster, **options)
