"""Corners in which the comparison with the real kube-scheduler has found gpudeck to differ."""

import msgspec
import pytest

from gpudeck.cluster.convert import needs_of
from gpudeck.kube.objects import Pod
from gpudeck.kube.releases import parse_release
from tests.builders import container, pod, sidecar, within
from tests.comparison.mismatches import state_of
from tests.comparison.samples import NAMESPACES, Sample
from tests.whole_pods import HOSTNAME, REQUIRED

PORT = {"ports": [{"containerPort": 80, "hostPort": 80}]}


def answer(probe, neighbour, *, memory="1Ti", version="v1.34.3"):
    """Returns whether the one node is feasible, and the rules that gpudeck cannot judge."""
    node = {
        "kind": "Node",
        "metadata": {"name": "node", "labels": {HOSTNAME: "node"}},
        "status": {"allocatable": {"cpu": "8", "memory": memory, "pods": "110"}},
    }
    neighbour = within("red", neighbour) | {"spec": neighbour["spec"] | {"nodeName": "node"}}
    state = state_of(Sample([*NAMESPACES, node], [neighbour], []), parse_release(version))
    asking = msgspec.convert(within("red", probe), Pod)
    feasible = state.node_filters.feasible(asking, needs_of(asking, state.settings))
    return bool(feasible.names), state.node_filters.unknown_rules(asking)


@pytest.mark.parametrize(("memory", "fits"), [("2791728743", True), ("2791728742", False)])
def test_fractions_of_a_byte_are_added_up_before_they_are_rounded(memory, fits):
    twice = pod("probe", *(container(name, {"memory": "1.3Gi"}) for name in ("one", "two")))
    assert answer(twice, pod("neighbour"), memory=memory) == (fits, [])


@pytest.mark.parametrize(("version", "fits"), [("v1.31.4-gke.1", True), ("v1.34.3", False)])
def test_the_host_port_of_a_sidecar_counts_only_where_kube_scheduler_counts_it(version, fits):
    in_app = pod("app", container("main", **PORT))
    in_sidecar = pod("sidecar", init=[sidecar("proxy", **PORT)])
    assert answer(in_app, in_sidecar, version=version) == (fits, [])
    assert answer(in_sidecar, in_app, version=version) == (fits, [])
    assert answer(in_app, in_app, version=version) == (False, [])


@pytest.mark.parametrize("kind", ["podAffinity", "podAntiAffinity"])
def test_a_namespace_selector_on_which_the_releases_disagree_is_unknown(kind):
    untiered = {"matchExpressions": [{"key": "tier", "operator": "DoesNotExist"}]}
    term = {
        "labelSelector": {"matchLabels": {"app": "db"}},
        "namespaceSelector": untiered,
        "topologyKey": HOSTNAME,
    }
    probe = pod("probe", affinity={kind: {REQUIRED: [term]}})
    assert answer(probe, pod("db", labels={"app": "db"})) == (True, ["affinity between pods"])
