import copy

import jsonpatch
import pytest

from gpudeck.admission.mutation import prepare_pod
from gpudeck.agent.hardware.source import Process, Reading
from gpudeck.agent.tenants import Tenants
from gpudeck.agent.watchdog import Evidence, Watchdog
from gpudeck.delivery.enforcement import driver_variables
from gpudeck.delivery.variables import needs_bare_uuids
from gpudeck.model.cards import Card
from gpudeck.model.grants import Grant, Share
from gpudeck.model.settings import Settings
from tests.builders import PERCENT, container, pod, slim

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
    assert once["spec"]["initContainers"][0]["command"][2:] == ["first", "share"]
    assert admitted(once)[1].patch == []


@pytest.mark.parametrize(
    ("settings", "namespace"),
    [
        (LIMITER, "free"),
        (Settings(), "team"),
        (Settings(enforcement="none", driver_limit=True), ""),
    ],
)
def test_where_it_is_off_even_a_copied_pod_gets_none_of_it(settings, namespace):
    copied, _ = admitted(admitted(MIXED)[0], settings, namespace)
    assert enforced(copied) == [[], []]
    assert "gpudeck-limiter" not in str(copied)


def test_the_installer_leaves_the_pods_class_and_user_workable():
    limits = {"gpudeck.io/memory": "2Gi", "cpu": "2", "memory": "1Gi"}
    written = pod("rooted", limits, securityContext={"runAsUser": 0})
    (installer,) = admitted(written)[0]["spec"]["initContainers"]
    assert installer["resources"] == {"limits": {"cpu": "2", "memory": "1Gi"}}
    assert installer["securityContext"]["runAsUser"] > 0


def test_a_container_with_its_own_preload_file_is_left_alone_and_told():
    mounts = [{"name": "own", "mountPath": "/etc/ld.so.preload"}]
    result, changes = admitted(pod("own", container("main", "2Gi", volumeMounts=mounts)))
    assert result["spec"]["containers"][0]["volumeMounts"] == mounts
    assert changes.warnings == ["container main mounts /etc/ld.so.preload, so it gets no limiter"]


def test_a_share_too_small_for_a_context_gets_a_warning():
    (warning,) = admitted(pod("tiny", "200Mi"), Settings())[1].warnings
    assert warning.startswith("container main: 200 MiB may be too small for CUDA to start")


def test_the_drivers_limit_is_never_above_the_size_of_a_card():
    cards = {"T4": Card("T4", 0, "T4", 15360, 450), "A100": Card("A100", 1, "A100", 81920)}

    def limit(*shares_mib):
        shares = [Share(uuid, 0, mib) for uuid, mib in zip(cards, shares_mib, strict=True)]
        return driver_variables(shares, cards)["NVIDIA_GPU_MEMORY_LIMIT"]

    assert (limit(1491, 8192), limit(7455, 40960)) == ("8192", "14910")


def test_only_a_pod_with_the_first_releases_limiter_needs_bare_uuids():
    def needs(manifest, *, without=""):
        for each in manifest["spec"]["containers"] + manifest["spec"]["initContainers"]:
            each["env"] = [variable for variable in each["env"] if variable["name"] != without]
        return needs_bare_uuids(slim(manifest).containers)

    assert needs(admitted(MIXED)[0], without="GPUDECK_CARD_UUIDS")
    assert not needs(admitted(MIXED, Settings())[0], without="GPUDECK_CARD_UUIDS")
    for delivery in ("env", "device-plugin"):
        assert not needs(admitted(MIXED, Settings(enforcement="limiter", delivery=delivery))[0])


def watch(used_mib, *, namespace="team", whole=False):
    """The usage after each check of one pod with a share of 1 GiB."""
    grant = Grant.of({"main": (Share("GPU-0", 0, 1024, whole=whole),)})
    tenant = slim(pod("tenant", "1Gi", annotations={"gpudeck.io/grant": grant.encode()}))
    tenant.metadata.uid, tenant.metadata.namespace = "the-uid", namespace
    tenants, watchdog = Tenants(LIMITER), Watchdog(LIMITER)
    tenants.put(tenant)
    for mib in used_mib:
        processes = None if mib is None else (Process(7, mib), Process(8, 9000))
        card = Reading("GPU-0", 0, "T4", (0,), 16384, processes=processes)
        tenants.cards = [card]
        allowances = tenants.on("GPU-0")[0].allowances
        watchdog.check([(card, allowances)], Evidence({7: "/podthe_uid/x", 8: "/system"}))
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
