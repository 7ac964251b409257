"""The five problems that gpudeck was made for, from the very manifests that the demo submits."""

import pytest
import yaml

from gpudeck.sandbox.demo import EXAMPLES
from tests.builders import deployment
from tests.lab import granted_mib


async def set_up(lab, case):
    cluster = yaml.safe_load((EXAMPLES / case / "cluster.yaml").read_text())
    (node,) = await lab.add_nodes(*cluster["nodes"])
    manifests = yaml.safe_load_all((EXAMPLES / case / "pods.yaml").read_text())
    return node, {manifest["metadata"]["name"]: manifest for manifest in manifests}


@pytest.mark.settings(gpushareUnit="MiB")
async def test_a_full_card_sends_pods_to_the_next(lab):
    node, manifests = await set_up(lab, "2-next-card")
    for count, manifest in enumerate(manifests.values(), 1):
        manifest["metadata"]["annotations"] = {}
        await lab.create(deployment(manifest))
        pods = await lab.settled(running=count)
    assert granted_mib(pods) == {(node.name, 0): 7227 + 151 + 213, (node.name, 1): 200 + 7200}
    for pod in pods:
        ((index, memory_mib),) = pod.shares["main"]
        assert pod.annotations["ALIYUN_COM_GPU_MEM_IDX"] == str(index)
        assert pod.annotations["ALIYUN_COM_GPU_MEM_ASSIGNED"] == "true"
        assert pod.env()["NVIDIA_VISIBLE_DEVICES"] == node.cards[index].uuid
        assert pod.env()["ALIYUN_COM_GPU_MEM_CONTAINER"] == str(memory_mib)
        assert pod.env()["ALIYUN_COM_GPU_MEM_DEV"] == "7611"
    shown = (await lab.inspect()).out
    assert "PENDING" not in shown
    assert shown.splitlines()[1].split()[2:] == [
        "7591/7611",
        "7400/7611",
        "0/7611",
        "0/7611",
        "14991/30444",
    ]


@pytest.mark.settings(gpushareUnit="MiB")
async def test_each_card_has_its_own_size(lab):
    _, manifests = await set_up(lab, "3-mixed-sizes")
    assert (await lab.inspect()).out.splitlines()[1].split()[2:] == ["0/1997", "0/6072", "0/8069"]
    assert (await lab.place(manifests["big"])).indexes == [1]
    assert (await lab.place(manifests["small"])).indexes == [0]
    await lab.create(manifests["too-big"])
    await lab.waiting("too-big", "the largest has 6,072 MiB")
    assert "the largest has 6,072 MiB" in (await lab.kubectl("describe", "pod", "too-big")).out


@pytest.mark.tour
async def test_mib_read_as_gib_waits_and_suggests_the_unit(lab):
    _, manifests = await set_up(lab, "2-next-card")
    await lab.create(*manifests.values())
    for name in manifests:
        await lab.waiting(name, "set gpushareUnit to MiB")


@pytest.mark.tour
async def test_whole_cards_are_never_given_twice(lab):
    _, manifests = await set_up(lab, "4-whole-cards")
    held = []
    for name in ("first-pair", "second-pair", "quartet"):
        pod = await lab.place(manifests[name])
        assert pod.annotations["volcano.sh/gpu-index"] == ",".join(map(str, pod.indexes))
        held.append(pod.indexes)
        await lab.restart_scheduler()
    assert sorted(index for indexes in held for index in indexes) == list(range(8))
    await lab.create(manifests["ninth"])
    await lab.waiting("ninth", "no card is wholly free")
    await lab.delete("second-pair")
    assert (await lab.running("ninth")).indexes[0] in held[1]


@pytest.mark.tour
async def test_whole_cards_and_shares_mix_on_one_node(lab):
    node, manifests = await set_up(lab, "5-no-modes")
    whole, *sharing = [await lab.place(manifest) for manifest in manifests.values()]
    assert whole.env()["NVIDIA_VISIBLE_DEVICES"] == node.cards[0].uuid
    assert whole.env()["VOLCANO_GPU_ALLOCATED"] == "1"
    assert [pod.shares["main"] for pod in sharing] == [[(1, 4096)], [(1, 4096)]]


@pytest.mark.tour
async def test_a_pod_chooses_cards_by_index_model_or_preference(lab):
    node, manifests = await set_up(lab, "6-choose-card")
    pods = {name: await lab.place(manifest) for name, manifest in manifests.items()}
    assert pods["pair"].env() == {
        "NVIDIA_VISIBLE_DEVICES": f"{node.cards[3].uuid},{node.cards[7].uuid}",
        "GPUDECK_CARD_UUIDS": f"{node.cards[3].uuid},{node.cards[7].uuid}",
        "GPUDECK_CARD_INDEXES": "3,7",
        "GPUDECK_MEMORY_MIB": "16384,24576",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }
    assert pods["no-p100"].indexes[0] in (4, 5, 6)
    assert pods["likes-rtx"].indexes == [6]
    assert pods["on-card-1"].env()["ALIYUN_COM_GPU_MEM_IDX"] == "1"
