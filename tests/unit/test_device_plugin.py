import json

import pytest

from gpudeck.agent.hardware.source import SourceError
from gpudeck.agent.kubelet.api import deviceplugin_pb2 as api
from gpudeck.agent.kubelet.checkpoint import Checkpoint, Record, read_checkpoint
from gpudeck.agent.kubelet.identity import AllocationRefused, Listed, identify, verify
from gpudeck.agent.kubelet.responses import response_for
from gpudeck.cli.main import build_app
from gpudeck.cli.options import InheritedFlags
from gpudeck.delivery.devices import MAX_MESSAGE_BYTES, listing
from gpudeck.model.cards import Card
from gpudeck.model.errors import InputError
from gpudeck.model.settings import Settings
from tests.builders import (
    GPUSHARE_MEMORY,
    VOLCANO_MEMORY,
    VOLCANO_NUMBER,
    container,
    pod,
    sidecar,
    slim,
)

SLOT = "gpudeck.io/slot"
ONE = {SLOT: 1}
WITH_WEBHOOK = Settings(delivery="device-plugin", gpushare_unit="MiB")


def bound(name, *containers, uid=None, status=None, **fields):
    manifest = pod(name, *(containers or [container("main", ONE)]), **fields)
    manifest["metadata"] |= {"uid": uid or name, "namespace": "ns"}
    return slim(manifest | {"status": status or {}})


def served(*pairs, stamps=()):
    return Checkpoint(
        tuple(Record(uid, name, SLOT, frozenset("7"), {}, dict(stamps)) for uid, name in pairs)
    )


def who(listed, pods, checkpoint):
    found, its = identify(
        SLOT,
        [each if isinstance(each, Listed) else Listed("ns", each) for each in listed],
        pods,
        checkpoint,
    )
    return found.metadata.uid, its.name


def test_a_pod_that_the_kubelet_has_not_come_to_is_never_taken():
    assert who(
        ["done", "b"], [bound("a"), bound("done"), bound("b")], served(("done", "main"))
    ) == ("b", "main")


def test_a_plugin_that_starts_in_the_middle_of_a_pod_goes_on_from_the_checkpoint():
    init = [container("fetch", ONE), container("plain"), sidecar("log", ONE)]
    pods, done = [bound("p", container("a", ONE), container("b", ONE), init=init)], []
    for name in ("fetch", "log", "a", "b"):
        assert who(["p"], pods, served(*done)) == ("p", name)
        done.append(("p", name))


def test_a_new_pod_is_not_mistaken_for_its_namesake_that_the_kubelet_still_has():
    old = Listed("ns", "web-0", frozenset({("main", SLOT)}))
    pods, checkpoint = [bound("web-0", uid="new"), bound("other")], served(("old", "main"))
    assert who([old, "other"], pods, checkpoint) == ("other", "main")
    assert who([old, "web-0"], pods, checkpoint) == ("new", "main")


def test_a_rejected_pod_is_a_doubt_until_it_is_seen_to_have_failed():
    with pytest.raises(AllocationRefused, match="it may be rejected, next"):
        who(["rejected", "next"], [bound("rejected"), bound("next")], served())
    failed = bound("rejected", status={"phase": "Failed"})
    assert who(["rejected", "next"], [failed, bound("next")], served()) == ("next", "main")


def test_an_answer_that_went_to_the_wrong_pod_stops_its_container():
    verify(SLOT, {"7"}, served(("a", "main"), stamps={"gpudeck.io/served": "a/main"}))
    verify(SLOT, {"7"}, served(("of-an-older-plugin", "main")))
    with pytest.raises(AllocationRefused, match="the grant of b/main was given to a/main"):
        verify(SLOT, {"7"}, served(("a", "main"), stamps={"gpudeck.io/served": "b/main"}))
    with pytest.raises(AllocationRefused, match="no record"):
        verify(SLOT, {"8"}, served(("a", "main")))


@pytest.mark.parametrize(
    ("strategy", "variable", "mounts", "cdi"),
    [
        ("envvar", "GPU-a,GPU-b", [], []),
        ("volume-mounts", "/var/run/nvidia-container-devices", ["GPU-a", "GPU-b"], []),
        ("cdi-cri", "void", [], ["nvidia.com/gpu=GPU-a", "nvidia.com/gpu=GPU-b"]),
    ],
)
def test_each_strategy_names_the_granted_cards(strategy, variable, mounts, cdi):
    granted = bound("p", annotations={"env.gpudeck.io/main.NVIDIA_VISIBLE_DEVICES": "GPU-a,GPU-b"})
    answer = response_for(granted, "main", served(), Settings(device_list_strategy=strategy))
    assert dict(answer.envs) == {
        "NVIDIA_VISIBLE_DEVICES": variable,
        "GPUDECK_CARD_UUIDS": "GPU-a,GPU-b",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }
    assert [each.container_path.rpartition("/")[2] for each in answer.mounts] == mounts
    assert [each.name for each in answer.cdi_devices] == cdi


def test_each_strategy_takes_the_qualified_names_of_a_cdi_node():
    name = "runtime.nvidia.com/gpu=GPU-a"
    granted = bound("p", annotations={"env.gpudeck.io/main.NVIDIA_VISIBLE_DEVICES": name})
    by_variable, by_mount, by_cri = (
        response_for(granted, "main", served(), Settings(device_list_strategy=strategy))
        for strategy in ("envvar", "volume-mounts", "cdi-cri")
    )
    assert by_variable.envs["NVIDIA_VISIBLE_DEVICES"] == name
    assert by_variable.envs["GPUDECK_CARD_UUIDS"] == "GPU-a"
    assert [each.container_path for each in by_mount.mounts] == [
        "/var/run/nvidia-container-devices/cdi/runtime.nvidia.com/gpu/GPU-a"
    ]
    assert [each.name for each in by_cri.cdi_devices] == ["nvidia.com/gpu=GPU-a"]


def test_a_checkpoint_is_absent_empty_or_refused(tmp_path):
    file = tmp_path / "kubelet_internal_checkpoint"
    assert read_checkpoint(tmp_path) == Checkpoint()
    file.write_text(
        json.dumps({"Data": {"PodDeviceEntries": None, "RegisteredDevices": {"a/b": []}}})
    )
    assert read_checkpoint(tmp_path) == Checkpoint((), frozenset({"a/b"}))
    file.write_text('{"Data": [')
    with pytest.raises(SourceError, match="cannot be read"):
        read_checkpoint(tmp_path)


def host(count, memory_mib):
    return [Card(f"GPU-{index:036d}", index, "card", memory_mib) for index in range(count)]


def size_bytes(ids):
    return api.ListAndWatchResponse(
        devices=[api.Device(id=each, health="Healthy") for each in ids]
    ).ByteSize()


def test_with_the_webhook_the_largest_node_needs_only_a_short_list():
    lists = listing(host(16, 192 * 1024), {VOLCANO_MEMORY}, {}, WITH_WEBHOOK)
    assert list(lists.serves) == [SLOT]
    assert size_bytes(lists.serves[SLOT]) < 1 << 20


def test_with_no_webhook_a_list_that_is_too_long_names_a_unit_that_fits():
    def listed(factor):
        return listing(
            host(8, 81920),
            set(),
            {},
            Settings(delivery="device-plugin", webhook=False, volcano_memory_factor=factor),
        ).serves

    with pytest.raises(InputError, match="set volcanoMemoryFactor to 3 or more"):
        listed(2)
    assert size_bytes(listed(3)[VOLCANO_MEMORY]) <= MAX_MESSAGE_BYTES
    assert (len(listed(3)[GPUSHARE_MEMORY]), len(listed(3)[VOLCANO_NUMBER])) == (640, 8)


def test_every_id_that_an_adopted_pod_holds_stays_listed_and_no_more_of_a_foreign_resource():
    (card,) = host(1, 2048)
    # gpushare took every card to be as large as the first.
    held = {
        GPUSHARE_MEMORY: {f"{card.uuid}-_-7", f"{card.uuid}-_-5000"},
        "nvidia.com/gpu": {"x-3"},
        "example.com/nic": {"0"},
    }
    lists = listing([card], held.keys(), held, WITH_WEBHOOK)
    assert held[GPUSHARE_MEMORY] <= set(lists.serves[GPUSHARE_MEMORY])
    assert len(lists.serves[GPUSHARE_MEMORY]) == 2049
    assert lists.keeps == {"nvidia.com/gpu": ["x-3"]}


def test_the_older_plugins_flags_and_variables_are_accepted(monkeypatch):
    monkeypatch.setenv("GPU_MEMORY_FACTOR", "10")
    _, bound_arguments, _ = build_app().parse_args(
        ["agent", "--memory-unit=MiB", "--gpu-strategy=number"]
    )
    inherited = bound_arguments.arguments["inherited"]
    assert inherited == InheritedFlags(
        memory_unit="MiB", gpu_memory_factor=10, gpu_strategy="number"
    )
    assert inherited.over(Settings()) == Settings(gpushare_unit="MiB", volcano_memory_factor=10)


def test_a_profile_that_an_old_plugin_served_is_listed_for_every_possible_slice():
    name, settings = "nvidia.com/mig-1g.10gb", Settings(delivery="device-plugin", dialects=("mig",))
    listed = listing([Card("GPU-a", 0, "A100", 81920)], {name}, {name: {"MIG-old"}}, settings)
    assert listed.serves[name] == [*"0123456", "MIG-old"]
