import pytest

from gpudeck.delivery.variables import binding_annotations, value_annotation, variables
from gpudeck.dialects.charges import read_charges
from gpudeck.dialects.parse import read_request
from gpudeck.dialects.vocabulary import Outcome
from gpudeck.model.cards import Card, model_matches
from gpudeck.model.errors import InputError
from gpudeck.model.grants import Charge, Grant, Share
from gpudeck.model.requests import Ask
from gpudeck.model.settings import Settings
from tests.builders import (
    COMPUTE,
    GPU,
    GPUSHARE_COUNT,
    GPUSHARE_MEMORY,
    MEMORY,
    PERCENT,
    VOLCANO_MEMORY,
    VOLCANO_NUMBER,
    container,
    pod,
    slim,
)


def read(manifest, **settings):
    written = slim(manifest)
    return read_request(
        written.metadata.annotations, written.containers, Settings.from_mapping(settings)
    )


@pytest.mark.parametrize(
    ("limits", "options", "settings", "ask"),
    [
        ({MEMORY: "6Gi"}, {}, {}, {"memory_mib": 6144}),
        ({MEMORY: "4G", COMPUTE: 30}, {}, {}, {"memory_mib": 3815, "compute_percent": 30}),
        ({PERCENT: "50"}, {}, {}, {"memory_percent": 50}),
        ({GPU: 2, "cpu": 4}, {}, {}, {"cards": 2}),
        (
            {MEMORY: "1025Mi", COMPUTE: 60},
            {"split": "2"},
            {},
            {"cards": 2, "memory_mib": 513, "compute_percent": 30},
        ),
        ({PERCENT: 150}, {"split": "2"}, {}, {"cards": 2, "memory_percent": 75}),
        ({GPUSHARE_MEMORY: 4}, {}, {}, {"memory_mib": 4096, "tied": True, "dialect": "gpushare"}),
        (
            {GPUSHARE_MEMORY: "8k", GPUSHARE_COUNT: 1},
            {},
            {"gpushareUnit": "MiB"},
            {"memory_mib": 8000, "tied": True, "dialect": "gpushare"},
        ),
        ({GPUSHARE_COUNT: 2}, {}, {}, {"cards": 2, "dialect": "gpushare"}),
        (
            {VOLCANO_MEMORY: 100},
            {},
            {"volcanoMemoryFactor": 10},
            {"memory_mib": 1000, "dialect": "volcano"},
        ),
        ({VOLCANO_NUMBER: 1, VOLCANO_MEMORY: 0}, {}, {}, {"dialect": "volcano"}),
    ],
)
def test_each_resource_has_its_meaning(limits, options, settings, ask):
    assert read(pod("p", limits, options=options), **settings).asks == (Ask("main", **ask),)


@pytest.mark.parametrize(
    "limits",
    [{}, {GPU: 0}, {GPUSHARE_MEMORY: "0"}, {"nvidia.com/gpu": 0, "nvidia.com/gpumem": 100}],
)
def test_these_ask_for_nothing(limits):
    assert read(pod("p", limits)).asks == ()


PAIR = container("a", {MEMORY: "1Gi", COMPUTE: 60}), container("b", {MEMORY: "1Gi", COMPUTE: 60})


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (pod("p", {MEMORY: 6}), "did you mean 6Gi?"),
        (pod("p", {MEMORY: 200}), "did you mean 200Mi?"),
        (pod("p", {MEMORY: "-1Gi"}), "less than 1Mi"),
        (pod("p", {MEMORY: "1.1Gi"}), "write 1127Mi"),
        (pod("p", {GPU: "0.5"}), "a whole number of cards"),
        (pod("p", {GPU: 10**12}), "at most 64"),
        (pod("p", {PERCENT: 101}), "write 1 to 100"),
        (pod("p", {PERCENT: 0}), "0 is no share"),
        (pod("p", {VOLCANO_MEMORY: "4Gi"}), "for 4Gi write 4096"),
        (pod("p", {MEMORY: "1Gi", GPU: 1}), "both a share and whole cards"),
        (pod("p", {VOLCANO_MEMORY: 1, VOLCANO_NUMBER: 1}), "both a share and whole cards"),
        (pod("p", {GPUSHARE_MEMORY: 1, GPUSHARE_COUNT: 2}), "both a share and whole cards"),
        (pod("p", {MEMORY: "1Gi", PERCENT: 5}), "keep one"),
        (pod("p", {MEMORY: "1Gi", GPUSHARE_MEMORY: 1}), "keep one"),
        (pod("p", {GPU: 1, COMPUTE: 50}), "goes with a share"),
        (pod("p", 1, options={"policy": "sprad"}), "did you mean spread?"),
        (pod("p", 1, options={"same-card": "yes"}), "use one of false, true"),
        (pod("p", 1, options={"colour": "red"}), "use one of gpudeck.io/models"),
        (pod("p", 1, options={"cards": "0 1"}), "with commas between"),
        (pod("p", 1, options={"cards": "1", "not-cards": "1"}), "card 1 is in both"),
        (pod("p", 1, options={"models": "Tesla T4", "not-models": "t4"}), "rules it out"),
        (pod("p", 3, options={"cards": "0,1"}), "needs 3 cards"),
        (pod("p", 2, options={"split": "2"}), "divides a share"),
        (pod("p", "1Gi", options={"split": "0"}), "no number of cards"),
        (pod("p", {GPUSHARE_MEMORY: 4}, options={"split": "2"}), "a share of one card"),
        (pod("p", "4Gi", options={"split": "2", "same-card": "true"}), "means one card"),
        (
            pod("p", container("a", 1), container("b", "1Gi"), options={"same-card": "true"}),
            "wants whole",
        ),
        (pod("p", *PAIR, options={"same-card": "true"}), "adds up to 120"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(manifest, message):
    with pytest.raises(InputError) as raised:
        read(manifest)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("wanted", "model", "matches"),
    [
        ("A10", "NVIDIA A10", True),
        ("A10", "NVIDIA A100-SXM4-80GB", False),
        ("a100 80gb", "NVIDIA A100-SXM4-80GB", True),
        ("RTX-6000", "Quadro RTX 6000", True),
        ("RTX 6000", "NVIDIA RTX A6000", False),
    ],
)
def test_models_match_by_whole_words(wanted, model, matches):
    assert model_matches(wanted, model) == matches


def test_each_dialect_gets_its_own_annotations_and_variables():
    manifest = pod(
        "p",
        container("a", {GPUSHARE_MEMORY: 2}),
        container("b", {GPUSHARE_MEMORY: 3}),
        container("c", {VOLCANO_MEMORY: 100}),
    )
    settings = Settings(volcano_memory_factor=10)
    grant = Grant.of(
        {
            "a": (Share("GPU-x", 5, 2048),),
            "b": (Share("GPU-x", 5, 3072),),
            "c": (Share("GPU-y", 2, 1000),),
        }
    )
    cards = {"GPU-x": Card("GPU-x", 5, "T4", 15360), "GPU-y": Card("GPU-y", 2, "A10", 23028)}
    outcome = Outcome(read(manifest, volcanoMemoryFactor=10), grant, cards, settings, time_ns=42)
    _, second, third = (variables(ask, outcome) for ask in outcome.request.asks)
    assert second == {
        "NVIDIA_VISIBLE_DEVICES": "GPU-x",
        "GPUDECK_CARD_UUIDS": "GPU-x",
        "GPUDECK_CARD_INDEXES": "5",
        "GPUDECK_MEMORY_MIB": "3072",
        "ALIYUN_COM_GPU_MEM_IDX": "5",
        "ALIYUN_COM_GPU_MEM_POD": "5",
        "ALIYUN_COM_GPU_MEM_DEV": "15",
        "ALIYUN_COM_GPU_MEM_CONTAINER": "3",
    }
    assert (third["VOLCANO_GPU_ALLOCATED"], third["VOLCANO_GPU_MEMORY_TOTAL"]) == ("1000", "23028")
    assert {
        key: value for key, value in binding_annotations(outcome).items() if "gpudeck.io" not in key
    } == {
        "ALIYUN_COM_GPU_MEM_IDX": "5",
        "ALIYUN_COM_GPU_MEM_POD": "5",
        "ALIYUN_COM_GPU_MEM_DEV": "15",
        "ALIYUN_COM_GPU_MEM_ASSIGNED": "true",
        "ALIYUN_COM_GPU_MEM_ASSUME_TIME": "42",
        "volcano.sh/gpu-index": "2",
        "volcano.sh/predicate-time": "42",
        "volcano.sh/gpu-assigned": "true",
    }


def test_long_container_names_get_distinct_annotations_that_kubernetes_accepts():
    keys = {
        value_annotation("x" * length + end, "ALIYUN_COM_GPU_MEM_CONTAINER")
        for length in range(63)
        for end in "ab"
    }
    assert len(keys) == 126
    assert max(len(key.partition("/")[2]) for key in keys) <= 63


@pytest.mark.parametrize(
    ("limits", "annotations", "charges", "problem"),
    [
        ({GPUSHARE_MEMORY: 4}, {"ALIYUN_COM_GPU_MEM_IDX": "2"}, [Charge(2, 4096)], ""),
        (
            {VOLCANO_NUMBER: 2},
            {"volcano.sh/gpu-index": "3,0"},
            [Charge(0, 0, whole=True), Charge(3, 0, whole=True)],
            "",
        ),
        ({GPUSHARE_MEMORY: 4}, {"ALIYUN_COM_GPU_MEM_IDX": "-1"}, [Charge(None, 4096)], "no grant"),
        ({MEMORY: "1Gi"}, {"gpudeck.io/grant": '{"v":9}'}, [Charge(None, 1024)], "version 9"),
    ],
)
def test_a_bound_pod_without_a_readable_grant_is_still_counted(
    limits, annotations, charges, problem
):
    held = read_charges(annotations, slim(pod("p", limits)).containers, Settings())
    assert list(held.charges) == charges
    assert problem in held.problem
    assert bool(problem) == bool(held.problem)
