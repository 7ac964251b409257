import copy
import json

import jsonpatch
import pytest

from gpudeck.admission.mutation import prepare_pod
from gpudeck.agent.hardware.source import Process, Reading
from gpudeck.agent.tenants import Tenants
from gpudeck.agent.watchdog import Evidence, Watchdog
from gpudeck.delivery.enforcement import driver_variables
from gpudeck.model.cards import Card
from gpudeck.model.grants import Grant, Share
from gpudeck.model.settings import Settings
from tests.builders import PERCENT, container, pod, slim
from tests.unit.test_stored_formats import RELEASED

LIMITER = Settings(enforcement="limiter", driver_limit=True, unenforced_namespaces=("free",))


def admitted(manifest, settings=LIMITER, namespace="team"):
    manifest = copy.deepcopy(manifest)
    manifest["metadata"]["namespace"] = namespace
    changes = prepare_pod(manifest, settings)
    return jsonpatch.apply_patch(manifest, changes.patch), changes


def enforced(manifest):
    """The containers that have the limiter, and those that have the driver's variables."""
    everyone = manifest["spec"]["initContainers"] + manifest["spec"]["containers"]
    return [
        [each["name"] for each in everyone if mark in str(each)]
        for mark in ("/etc/ld.so.preload", "NVIDIA_GPU_MEMORY_LIMIT")
    ]


MIXED = pod(
    "mixed",
    container("share", "2Gi"),
    container("whole", 1, env=[{"name": "NVIDIA_GPU_MEMORY_LIMIT", "value": "1"}]),
    container("all", {PERCENT: 100}),
    container("plain"),
    init=[container("first", {PERCENT: 10})],
)


def test_only_containers_with_a_share_are_limited_and_a_second_pass_changes_nothing():
    once, _ = admitted(MIXED)
    assert enforced(once) == [["first", "share"]] * 2
    assert admitted(once)[1].patch == []


@pytest.mark.parametrize(
    ("settings", "namespace"),
    [
        (LIMITER, "free"),
        (Settings(enforcement="watchdog"), "team"),
        (Settings(enforcement="none", driver_limit=True), ""),
    ],
)
def test_where_it_is_off_even_a_copied_pod_gets_none_of_it(settings, namespace):
    copied, _ = admitted(admitted(MIXED)[0], settings, namespace)
    assert enforced(copied) == [[], []]
    assert "gpudeck-limiter" not in str(copied)


def old_pod():
    """As release 0.1 admitted it, with the limiter in an init container."""
    return json.loads((RELEASED / "limited-pod-v1.json").read_text())


def test_by_default_the_limiter_brings_no_container_and_no_volume_that_stops_a_drain():
    spec = admitted(pod("plain", "2Gi"), Settings())[0]["spec"]
    assert (spec["initContainers"], len(spec["containers"])) == ([], 1)
    assert [volume.keys() - {"name"} for volume in spec["volumes"]] == [{"projected"}]


def test_a_copy_of_an_old_pod_gets_the_limiter_as_a_new_pod_does():
    old = old_pod()
    copied, _ = admitted(old, Settings())
    assert [each["name"] for each in old["spec"]["initContainers"]] == ["gpudeck-limiter"]
    assert copied["spec"]["initContainers"] == []
    assert (
        copied["spec"]["volumes"] == admitted(pod("new", "2Gi"), Settings())[0]["spec"]["volumes"]
    )


def test_a_container_with_its_own_preload_file_is_left_alone_and_told():
    mounts = [{"name": "own", "mountPath": "/etc/ld.so.preload"}]
    result, changes = admitted(pod("own", container("main", "2Gi", volumeMounts=mounts)))
    assert result["spec"]["containers"][0]["volumeMounts"] == mounts
    assert changes.warnings == ["container main mounts /etc/ld.so.preload, so it gets no limiter"]


@pytest.mark.parametrize("mib", [200, 640, 767])
def test_a_share_too_small_for_a_context_gets_a_warning(mib):
    (warning,) = admitted(pod("tiny", f"{mib}Mi"), Settings())[1].warnings
    assert warning.startswith(f"container main: {mib} MiB may be too small for CUDA to start")


@pytest.mark.parametrize("enforcement", ["auto", "watchdog"])
def test_vllm_on_a_small_share_is_told_what_to_set_and_on_a_whole_card_is_not(enforcement):
    def warnings(limits):
        main = container("main", limits, image="vllm/vllm-openai:v0.10.0")
        return admitted(pod("chat", main), Settings(enforcement=enforcement))[1].warnings

    assert ["--gpu-memory-utilization" in warning for warning in warnings("4000Mi")] == [True]
    assert warnings(1) == []


def test_the_drivers_limit_is_never_above_the_size_of_a_card():
    cards = {"T4": Card("T4", 0, "T4", 15360, 450), "A100": Card("A100", 1, "A100", 81920)}

    def limit(*shares_mib):
        shares = [Share(uuid, 0, mib) for uuid, mib in zip(cards, shares_mib, strict=True)]
        return driver_variables(shares, cards)["NVIDIA_GPU_MEMORY_LIMIT"]

    assert (limit(1491, 8192), limit(7455, 40960)) == ("8192", "14910")


def watch(used_mib, *, namespace="team", limiter_mib=None, **share):
    """The usage after each check of one pod with a share of 1 GiB."""
    grant = Grant.of({"main": (Share("GPU-0", 0, 1024, **share),)})
    tenant = slim(pod("tenant", "1Gi", annotations={"gpudeck.io/grant": grant.encode()}))
    tenant.metadata.uid, tenant.metadata.namespace = "the-uid", namespace
    tenants, watchdog = Tenants(LIMITER), Watchdog(LIMITER)
    tenants.put(tenant)
    for mib in used_mib:
        processes = None if mib is None else (Process(7, mib), Process(8, 9000))
        card = Reading("GPU-0", 0, "T4", (0,), 16384, processes=processes)
        tenants.cards = [card]
        allowances = tenants.on("GPU-0")[0].allowances
        sizes_mib = {7: next(limiter_mib), 8: 64} if limiter_mib else {}
        seen = Evidence({7: "/podthe_uid/x", 8: "/system"}, limiter_sizes_mib=sizes_mib)
        watchdog.check([(card, allowances)], seen)
        yield watchdog.usage.containers[0]


def test_only_an_excess_that_lasts_counts():
    told = watch([2000, 2000, 1152, 2000, 2000, 2000, 2000, 100])
    assert [each.is_over for each in told] == [False] * 5 + [True, True, False]


@pytest.mark.parametrize(
    ("case", "protection"), [({"namespace": "free"}, "none"), ({"whole": True}, "whole")]
)
def test_a_pod_with_no_limit_is_measured_and_never_over(case, protection):
    *_, last = watch([2000] * 5, **case)
    assert (last.used_mib, last.is_over, last.protection) == (2000, False, protection)


def test_what_the_driver_does_not_say_is_unknown():
    (only,) = watch([None])
    assert (only.used_mib, only.utilisation_percent, only.protection) == (None, None, "none")


def test_a_growth_is_done_only_when_the_limiter_shows_the_new_size():
    told = watch([300] * 5, growing="77", limiter_mib=iter([512, 512, 512, 512, 1024]))
    assert [each.grown for each in told] == ["", "", "", "", "77"]


def test_with_no_limiter_to_ask_the_kubelet_gets_a_whole_check_to_pass_on_a_growth():
    assert [each.grown for each in watch([0, 0], growing="77")] == ["", "77"]
