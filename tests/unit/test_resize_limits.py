"""A resize under a LimitRange, and a request to resize a pod that is only being created."""

import msgspec
import pytest

import gpudeck
from gpudeck.admission.mutation import prepare_pod
from gpudeck.decisions.resizing import decide_resize
from gpudeck.kube.limit_ranges import LimitRange
from gpudeck.model.errors import InputError
from gpudeck.model.resizes import RESIZE_ANNOTATION, ResizeRequest
from gpudeck.model.settings import Settings
from tests.builders import (
    COMPUTE,
    GPUSHARE_MEMORY,
    MEMORY,
    PERCENT,
    VOLCANO_MEMORY,
    cards,
    container,
    node,
    pod,
)
from tests.unit.test_resizing import running


def resized(state, made, mib, kind, name="main", **bounds):
    written = {"metadata": {"name": "small"}, "spec": {"limits": [{"type": kind, **bounds}]}}
    ranges = [msgspec.convert(written, LimitRange)]
    return decide_resize(state, made, ResizeRequest(1, name, mib), [], ranges)


@pytest.mark.parametrize("kind", ["Container", "Pod"])
@pytest.mark.parametrize(
    ("asked", "bounds", "allowed_mib", "refused_mib"),
    [
        ("2Gi", {"max": {MEMORY: "4Gi", "cpu": "1"}}, 4096, 4097),
        ("2Gi", {"max": {MEMORY: "4G"}}, 3815, 3816),
        ("2Gi", {"min": {MEMORY: "1Gi"}}, 1024, 1023),
        ({PERCENT: 10}, {"max": {PERCENT: "25"}}, 4096, 4097),
        ({PERCENT: 50}, {"min": {PERCENT: "25"}}, 4096, 3900),
        ({GPUSHARE_MEMORY: 2}, {"max": {GPUSHARE_MEMORY: "4"}}, 4096, 4097),
        ({VOLCANO_MEMORY: 2000}, {"max": {VOLCANO_MEMORY: "4k"}}, 4000, 4001),
        ({GPUSHARE_MEMORY: 2}, {"max": {MEMORY: "4Gi"}}, 4096, 4097),
        ({MEMORY: "2Gi", COMPUTE: 30}, {"max": {MEMORY: "4Gi", COMPUTE: "30"}}, 4096, 4097),
    ],
)
def test_a_resize_keeps_within_the_range(asked, bounds, allowed_mib, refused_mib, kind):
    state, made = running(pod("p", asked))
    assert resized(state, made, allowed_mib, kind, **bounds).annotations
    with pytest.raises(InputError, match=f"the LimitRange small allows a {kind.lower()} at"):
        resized(state, made, refused_mib, kind, **bounds)


def test_a_pods_limit_counts_the_containers_that_run_together():
    both = container("main", "2Gi"), container("side", "3Gi")
    state, made = running(pod("p", *both, init=[container("load", "6Gi")]))
    most = {"max": {MEMORY: "7Gi"}}
    assert resized(state, made, 4096, "Pod", **most).annotations
    assert resized(state, made, 5120, "Container", **most).annotations
    with pytest.raises(InputError, match=f"at most 7Gi of {MEMORY}, and this one would have 8 GiB"):
        resized(state, made, 5120, "Pod", **most)


def test_two_shrinks_do_not_pass_a_pods_minimum_together():
    state, made = running(pod("p", container("main", "3Gi"), container("side", "3Gi")))
    least = {"min": {MEMORY: "4Gi"}}
    made.metadata.annotations |= resized(state, made, 1024, "Pod", "side", **least).annotations
    with pytest.raises(InputError, match="would have 2 GiB"):
        resized(state, made, 1024, "Pod", **least)


def test_a_pod_that_is_older_than_the_range_may_move_only_towards_it():
    state, made = running(pod("p", "8Gi"))
    most = {"max": {MEMORY: "4Gi"}}
    assert resized(state, made, 6144, "Container", **most).outcome == "Shrinking"
    assert resized(state, made, 8192, "Container", **most).outcome == "Resized"
    with pytest.raises(InputError, match="at most 4Gi"):
        resized(state, made, 8193, "Container", **most)


@pytest.mark.parametrize("limits", ["2Gi", None], ids=["a share", "no card"])
def test_a_new_pod_that_asks_to_be_resized_is_warned(limits):
    asking = {RESIZE_ANNOTATION: ResizeRequest(1, "main", 4096).encode()}
    written = pod("p", limits, annotations=asking)
    (warning,) = prepare_pod(written, Settings()).warnings
    assert warning.startswith(f"{RESIZE_ANNOTATION} is for a running pod")
    (planned,) = gpudeck.plan(written, cluster={"nodes": [node("gpu", cards())]}).warnings
    assert planned.endswith(warning)
