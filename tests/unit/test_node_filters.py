"""Rules of newer releases, and resizes. tests/comparison has the other rules."""

import pytest

from gpudeck.cluster.requests import requests_of
from gpudeck.kube.objects import Taint, Toleration
from gpudeck.kube.selectors import tolerates
from tests.builders import container, cpus, gpus, pod, slim
from tests.unit.test_any_object import snapshot_of
from tests.whole_pods import asking


@pytest.mark.parametrize(
    ("operator", "taint_value", "is_tolerated"),
    [
        ("Gt", "950", True),
        ("Gt", "900", False),
        ("Gt", "1000", True),
        ("Lt", "95", True),
        ("Lt", "900", False),
        ("Lt", "gold", False),
    ],
)
def test_a_toleration_can_compare_numbers(operator, taint_value, is_tolerated):
    toleration = Toleration("sla", operator, "900")
    assert tolerates([toleration], Taint("sla", "NoSchedule", taint_value)) == is_tolerated


def test_a_rule_that_needs_a_node_feature_or_is_enormous_is_unknown():
    filters = snapshot_of(gpus(1)).state.node_filters
    restarts = container("main", 1, restartPolicyRules=[{"action": "RestartAllContainers"}])
    ports = asking(1) | {"ports": [{"hostPort": port} for port in range(1, 1000)]}
    unknown = [filters.unknown_rules(slim(pod("p", main))) for main in (asking(1), restarts, ports)]
    assert unknown == [[], ["node features"], ["affinity between pods"]]


@pytest.mark.parametrize(
    ("wanted", "reason", "counted_milli"),
    [(4, "Deferred", 4000), (1, "", 2000), (100, "Infeasible", 2000)],
    ids=["growing", "shrinking", "infeasible"],
)
def test_a_resize_in_flight_counts_as_in_kube_scheduler(wanted, reason, counted_milli):
    has = {"name": "main", "resources": {"requests": {"cpu": 2}}, "allocatedResources": {"cpu": 2}}
    pending = [{"type": "PodResizePending", "status": "True", "reason": reason}] if reason else []
    status = {"containerStatuses": [has], "conditions": pending}
    assert requests_of(slim(pod("p", cpus(wanted)) | {"status": status}))["cpu"] == counted_milli
