import jsonpatch
import pytest

from gpudeck.admission.mutation import prepare_pod
from gpudeck.model.errors import InputError
from gpudeck.model.settings import Settings
from tests.builders import cards, container, node, planner, pod, shares, slim


def hami(**amounts):
    return {f"nvidia.com/{name.replace('_', '-')}": value for name, value in amounts.items()}


def vgpu(**amounts):
    return {f"volcano.sh/vgpu-{name.replace('_', '-')}": value for name, value in amounts.items()}


def admitted(manifest, **settings):
    return jsonpatch.apply_patch(
        manifest, prepare_pod(manifest, Settings.from_mapping(settings)).patch
    )


def planned(*manifests, **settings):
    plan = planner(
        node("n", cards(model="NVIDIA A10"), cards(model="NVIDIA A100"), cards(model="Tesla T4")),
        **settings,
    )
    return [plan.place(slim(each)) for each in manifests]


@pytest.mark.parametrize(
    ("limits", "settings", "totals", "per_card_mib"),
    [
        (
            hami(gpu=2, gpumem=3000, gpucores=30, priority=1),
            {},
            {"memory": "6000Mi", "compute": "60"},
            [3000, 3000],
        ),
        (hami(gpumem=300), {"hamiMemoryFactor": 10}, {"memory": "3000Mi"}, [3000]),
        (hami(gpu=1, gpumem=3000, gpumem_percentage=50), {}, {"memory": "3000Mi"}, [3000]),
        (vgpu(number=1, memory=3000, memory_percentage=50), {}, {"memory-percent": "50"}, [8192]),
        (vgpu(number=3, memory_percentage=50), {}, {"memory-percent": "150"}, [8192] * 3),
        (hami(gpu=1, gpucores=50), {}, {"memory-percent": "100", "compute": "50"}, [16384]),
        (hami(gpu=2, gpucores=100), {}, {"gpu": "2"}, [16384] * 2),
        (vgpu(number=1), {}, {"gpu": "1"}, [16384]),
        (hami(gpu=1), {"takeNvidiaGpu": True}, {"gpu": "1"}, [16384]),
    ],
)
def test_per_card_amounts_become_native_totals_that_mean_the_same(
    limits, settings, totals, per_card_mib
):
    written = pod("p", limits)
    once = admitted(written, **settings)
    native = {f"gpudeck.io/{name}": total for name, total in totals.items()}
    assert once["spec"]["containers"][0]["resources"] == {"limits": native, "requests": native}
    assert admitted(once, **settings) == once
    (before,), (after,) = planned(written, **settings), planned(once, **settings)
    assert before.grant == after.grant
    assert [mib for _, mib in shares(after.grant)["main"]] == per_card_mib


def test_a_plain_nvidia_pod_is_left_exactly_as_it_is():
    plain = pod("p", container("main", hami(gpu=1)), container("helper"))
    assert admitted(plain) == plain
    assert "leave nvidia.com/gpu to another system" in planned(plain)[0].reason


def test_all_of_the_cores_keeps_other_pods_off_the_card():
    on_first = {"cards": "0"}
    alone, neighbour = planned(
        pod("a", hami(gpumem=1000, gpucores=100), options=on_first),
        pod("b", "1Mi", options=on_first),
    )
    assert shares(alone.grant) == {"main": [(0, 1000)]}
    assert neighbour.node is None


@pytest.mark.parametrize(
    ("annotations", "indexes"),
    [
        ({"nvidia.com/use-gputype": "a10"}, [0, 1]),
        ({"nvidia.com/use-gputype": "NVIDIA-Tesla,A100"}, [1, 2]),
        ({"nvidia.com/nouse-gputype": "A100, v100"}, [0, 2]),
    ],
)
def test_their_model_lists_match_any_part_of_the_name(annotations, indexes):
    (placed,) = planned(pod("p", hami(gpu=2, gpumem=1), annotations=annotations))
    assert [index for index, _ in shares(placed.grant)["main"]] == indexes


@pytest.mark.parametrize("prefix", ["nvidia.com/", "volcano.sh/vgpu-"])
def test_their_uuid_lists_are_honoured(prefix):
    uuids = [share.uuid for share in planned(pod("all", 3))[0].grant.containers["main"]]
    used, avoided = (
        {f"{prefix}{key}-gpuuuid": value}
        for key, value in (("use", uuids[2]), ("nouse", f"{uuids[0]},{uuids[2]}"))
    )
    placed = planned(pod("a", "1Gi", annotations=used), pod("b", "1Gi", annotations=avoided))
    assert [shares(each.grant)["main"][0][0] for each in placed] == [2, 1]


@pytest.mark.parametrize("key", ["hami.io/gpu-scheduler-policy", "volcano.sh/vgpu-podgroup-policy"])
def test_their_spread_is_spread(key):
    placed = planned(*[pod("p", hami(gpumem=1), annotations={key: "spread"})] * 2)
    assert [shares(each.grant)["main"][0][0] for each in placed] == [0, 1]


def test_a_mode_that_gpudeck_lacks_is_refused():
    with pytest.raises(InputError, match="no mode 'mps'"):
        admitted(pod("p", hami(gpumem=1), annotations={"nvidia.com/vgpu-mode": "mps"}))
