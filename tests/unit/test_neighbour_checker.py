"""The checker of host ports and attach limits, over synthetic histories."""

import pytest

from tests.faults.histories import History
from tests.faults.neighbours import NeighbourChecker
from tests.whole_pods import attach_limit, bound_claim, kept_apart, mounting

STORAGE = [manifest for name in "xyz" for manifest in bound_claim(name, namespace="default")]


class Judge(NeighbourChecker):
    def __init__(self, cluster):
        self.violations = []
        super().__init__(cluster.model, self.violations)

    def see(self, change, manifest, time_s):
        super().see(change, manifest)


class Neighbours(History):
    new_checker = Judge

    def __init__(self):
        super().__init__(*STORAGE, attach_limit("a", 2), attach_limit("b", 2), a=2, b=1)

    def broken_rules(self):
        return [violation.split("the rule of ")[1] for violation in self.checker.violations]


def port(number, **more):
    ports = [{"containerPort": 80, "hostPort": number, **more}]
    return {"containers": [{"name": "main", "ports": ports}]}


CLASHES = [
    pytest.param(port(80), port(80), "host ports", id="one port"),
    pytest.param(mounting("x", "y"), mounting("z"), "attach limits", id="a third volume"),
    pytest.param({"labels": {"app": "web"}}, kept_apart("web"), "anti-affinity", id="a replica"),
]


@pytest.mark.parametrize(("first", "second", "rule"), CLASHES)
def test_a_clash_on_one_node_is_a_violation(first, second, rule):
    history = Neighbours()
    history.run("first", "a0", **first)
    history.run("second", "a1", **second)
    assert history.broken_rules() == [rule]
    assert len(history.checker.contenders[rule]) == 1


@pytest.mark.parametrize(("first", "second", "rule"), CLASHES)
def test_pods_on_two_nodes_do_not_clash(first, second, rule):
    history = Neighbours()
    history.run("first", "a0", **first)
    history.run("second", "b0", **second)
    assert history.broken_rules() == []


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param(port(80), port(81), id="two ports"),
        pytest.param(port(80), port(80, protocol="UDP"), id="two protocols"),
        pytest.param(mounting("x"), mounting("y"), id="up to the limit"),
        pytest.param(mounting("x", "y"), mounting("x"), id="a volume that is attached"),
    ],
)
def test_neighbours_that_suit_each_other_are_no_violation(first, second):
    history = Neighbours()
    history.run("first", "a0", **first)
    history.run("second", "a1", **second)
    assert history.broken_rules() == []
    assert not any(history.checker.contenders.values())


@pytest.mark.parametrize(("first", "second", "rule"), CLASHES)
@pytest.mark.parametrize("state", ["deleted", "finished", "terminating"])
def test_a_pod_holds_its_port_and_its_volumes_until_it_has_ended(first, second, rule, state):
    history = Neighbours()
    history.run("first", "a0", **first)
    if state == "deleted":
        history.delete("first")
    else:
        manifest = history.pods["first"]
        manifest["metadata"]["deletionTimestamp"] = "now"
        manifest["status"]["phase"] = "Succeeded" if state == "finished" else "Running"
        history.annotate("first", "state", state)
    history.run("second", "a1", **second)
    assert history.broken_rules() == [rule] * (state == "terminating")


def test_ports_clash_on_a_node_that_the_autoscaler_added():
    history = Neighbours()
    history.run("first", "n0", **port(80))
    history.run("second", "n1", **port(80))
    assert history.broken_rules() == ["host ports"]
