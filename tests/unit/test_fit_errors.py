"""kube-scheduler's messages, as its releases 1.31 to 1.34 write them."""

import pytest

from gpudeck.kube.fit_errors import read_fit_error

FLAGS = "is_turned_away", "fails_before_nodes", "blames_other_pods"
PREEMPTION = " preemption: 0/3 nodes are available: 3 Preemption is not helpful for scheduling."


@pytest.mark.parametrize(
    ("reasons", "flags"),
    [
        ("3 no card is wholly free.", set()),
        ("1 Insufficient cpu, 2 no card is wholly free.", {"blames_other_pods"}),
        ("1 Too many pods, 2 Insufficient memory.", {"is_turned_away", "blames_other_pods"}),
        ("3 Insufficient rdma/hca.", {"is_turned_away", "blames_other_pods"}),
        (
            "3 node(s) didn't match pod anti-affinity rules.",
            {"is_turned_away", "blames_other_pods"},
        ),
        ("3 node(s) exceed max volume count.", {"is_turned_away", "blames_other_pods"}),
        ("3 node(s) had volume node affinity conflict.", {"is_turned_away"}),
        ("3 its gang is being evicted, and will start anew.", set()),
        ('persistentvolumeclaim "data" not found.', {"is_turned_away", "fails_before_nodes"}),
    ],
)
@pytest.mark.parametrize(
    "suffix",
    [
        "",
        PREEMPTION,
        f" no new claims to deallocate,{PREEMPTION}",
        f" still not schedulable,{PREEMPTION}",
        " deallocation and deletion of ResourceClaim completed",
    ],
)
def test_a_refusal_is_read_whatever_follows_it(reasons, flags, suffix):
    error = read_fit_error(f"0/3 nodes are available: {reasons}{suffix}")
    assert {flag for flag in FLAGS if getattr(error, flag)} == flags
    assert sum(error.nodes_by_reason.values()) == (0 if error.fails_before_nodes else 3)
    assert error.summary == f"0/3 nodes are available: {reasons[:-1]}"


@pytest.mark.parametrize("reason", ["SchedulingGated", "SchedulerError"])
def test_a_gate_or_an_error_is_no_refusal(reason):
    error = read_fit_error("0/3 nodes are available: 3 Insufficient cpu.", reason)
    assert not any(getattr(error, flag) for flag in (*FLAGS, "is_unschedulable"))
