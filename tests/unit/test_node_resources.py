"""The resources of a described node, beside its CPU, its memory and its cards."""

import pytest

from gpudeck.cluster.described import node_of
from gpudeck.model.clusters import parse_cluster
from gpudeck.model.errors import InputError
from gpudeck.sandbox.nodes import registration


def described(**resources):
    return parse_cluster({"nodes": [{"name": "n", "cpu": 2, "resources": resources}]}).nodes[0]


@pytest.mark.parametrize(
    ("written", "listed"),
    [
        ({}, {"ephemeral-storage": "1Ti"}),
        ({"ephemeral-storage": "9Gi"}, {"ephemeral-storage": "9Gi"}),
        (
            {"rdma/hca": 2, "hugepages-2Mi": "4Gi"},
            {"ephemeral-storage": "1Ti", "rdma/hca": "2", "hugepages-2Mi": "4Gi"},
        ),
    ],
)
def test_a_node_lists_the_same_resources_to_plan_and_in_a_sandbox(written, listed):
    node = described(**written)
    expected = {"cpu": "2000m", "memory": "262144Mi", "pods": "110", **listed}
    status = registration(node, "")["status"]
    assert node_of(node).status.allocatable == status["allocatable"] == expected
    assert status["capacity"] == expected


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({"cpu": 4}, r"nodes\[0\].resources: cpu has a key of its own"),
        ({"hca": 1}, "hca.? is not a resource's name"),
        ({"rdma/h c a": 1}, "is not a resource's name"),
        ({"rdma/hca": -1}, "resources.rdma/hca: .?-1.? is not an amount"),
        ({"rdma/hca": "1e40"}, "is not an amount"),
        ({"ephemeral-storage": "1 TB"}, "write 1Ti"),
    ],
)
def test_a_resource_that_no_node_could_have_is_refused(written, message):
    with pytest.raises(InputError, match=message):
        described(**written)
