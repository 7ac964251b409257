"""The probe passes on a sound stand-in driver, and says what is wrong with each defective one."""

import ctypes
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from gpudeck.limiter.probe import declarations
from tests.limiter.standin import DEFECTS, compile_c, nvidia_file
from tests.waiting import eventually

CARD = "GPU-00000000-0000-0000-0000-000000000000"
PROBE = (sys.executable, "-m", "gpudeck.limiter.probe")
HEADERS = "#define __CUDA_API_VERSION_INTERNAL\n#include <cuda.h>\n#include <nvml.h>\n"


@pytest.fixture
def pod(driver, new_volume, environment, tmp_path):
    """Makes a probe pod's environment. The keywords are what `StandIn.tell` would be told."""

    def make(limited_by, defect="sound", **told):
        state = Path(shutil.copy(driver / "state", tmp_path))
        told = {"defect": DEFECTS[defect], "limit": 2048 * (limited_by == "driver"), **told}
        for name, number in told.items():
            state.with_name(f"state.{name}").write_text(str(number))
        base = new_volume(2048, CARD).environment if limited_by == "limiter" else environment
        return base | {"GPUDECK_MEMORY_MIB": "2048", "STANDIN_NVML_STATE": str(state)}

    return make


def probe(tier, environment, *flags):
    ran = subprocess.run([*PROBE, tier, *flags], env=environment, capture_output=True, text=True)
    return ran.returncode, ran.stdout + ran.stderr


def proven(tier):
    return 0, f"the {tier} holds this container to 2048 MiB\n"


def processes_with(environment):
    mark = environment["STANDIN_NVML_STATE"].encode()
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            found += [path.parent] * (mark in path.read_bytes())
    return found


@pytest.mark.parametrize("tier", ["limiter", "driver"])
def test_a_sound_driver_passes_and_no_neighbour_loses_memory(pod, plain_rig, tier):
    assert probe(tier, pod(tier)) == proven(tier)
    assert 1024 < plain_rig.used_mib("peak") <= 2048


def test_a_card_that_has_no_pools_passes(pod):
    assert probe("limiter", pod("limiter", pools=0)) == proven("limiter")


def test_the_probe_finds_its_own_figure_beside_a_busy_neighbour(pod, plain_rig):
    neighbour = plain_rig.start()
    assert neighbour("take(4096)") == 0
    neighbour.send(
        "any(take(64) or __import__('time').sleep(0.005) or free() for _ in range(9999))"
    )
    assert probe("limiter", pod("limiter")) == proven("limiter")


FAILURES = {
    ("limiter", "bypass"): "while allocating linear memory through cuGetProcAddress for CUDA 13.6, "
    "256 MiB were counted as 0 MiB",
    ("limiter", "crash"): "while allocating managed memory through dlsym, "
    "the process crashed with signal 11 (Segmentation fault)",
    ("limiter", "larger_context"): "while measuring the context, "
    "the limiter counted 128 MiB and NVML showed 500 MiB",
    ("limiter", "leaking_free"): "while freeing array memory through dlsym, "
    "the limiter counted 128 MiB and NVML showed 356 MiB",
    ("limiter", "pool_hides_size"): "while allocating async memory through dlsym, "
    "256 MiB were counted as 0 MiB",
    ("limiter", "other_uuid"): "while finding the card, "
    "NVML listed no card with CUDA's UUID, GPU-01000000-0000-0000-0000-000000000000",
    ("limiter", "wrong_result"): "while running a kernel, the result was 43 instead of 42",
    ("limiter", "broken_graph"): "while replaying a graph, the result was 11 instead of 135",
    ("driver", "limit_only_shown"): "while allocating linear memory through dlsym, "
    "1,756 MiB were granted with only 1,692 MiB left",
    ("driver", "leaking_free"): "while freeing array memory through dlsym, "
    "1,692 MiB were free instead of 1,948",
    ("driver", "dead_process_keeps_memory"): "while killing the second process, "
    "1,590 MiB were free instead of 1,946",
}


@pytest.mark.parametrize(("tier", "defect"), FAILURES)
def test_each_defect_fails_with_one_sentence(pod, tier, defect):
    assert probe(tier, pod(tier, defect)) == (1, f"{FAILURES[tier, defect]}\n")


@pytest.mark.parametrize("tier", ["limiter", "driver"])
def test_with_no_limit_the_probe_fails_before_it_allocates(pod, plain_rig, tier):
    sentence = (
        "while reading the card's size, CUDA showed 16,384 MiB instead of the share of 2,048 MiB\n"
    )
    assert probe(tier, pod(None)) == (1, sentence)
    assert plain_rig.used_mib("peak") == 100


def test_processes_that_share_no_ledger_fail(pod):
    environment = pod("limiter")
    Path(environment["LD_PRELOAD"]).with_name("ledger").mkdir()
    sentence = "while sharing the limit with a second process, each process was counted alone\n"
    assert probe("limiter", environment) == (1, sentence)


@pytest.mark.parametrize(
    ("variable", "sentence"),
    [
        ("GPUDECK_MEMORY_MIB", "while reading the share, GPUDECK_MEMORY_MIB held no number"),
        ("STANDIN_NVML_DEVICES", "while starting CUDA, cuInit gave error 100"),
        ("STANDIN_NVML_STATE", "while finding the card, nvmlInit_v2 gave error 9"),
    ],
)
def test_a_pod_that_lacks_its_share_or_its_card_fails(pod, tmp_path, variable, sentence):
    environment = pod("limiter") | {variable: str(tmp_path / "missing")}
    assert probe("limiter", environment) == (1, f"{sentence}\n")


async def all_have_ended(environment):
    return not processes_with(environment)


async def test_a_hang_is_reported_with_its_step_and_ended(pod):
    environment = pod("limiter", "hang")
    sentence = (
        "while allocating array memory through dlsym, the process hung, and was killed after 5 s\n"
    )
    assert probe("limiter", environment, "--timeout-seconds=5") == (1, sentence)
    await eventually(lambda: all_have_ended(environment))


async def test_sigterm_ends_the_probe_and_its_trials(pod):
    environment = pod("limiter", "hang")
    running = subprocess.Popen([*PROBE, "limiter"], env=environment, stderr=subprocess.PIPE)

    async def has_started_its_trials():
        return len(processes_with(environment)) == 2

    try:
        await eventually(has_started_its_trials)
    finally:
        running.terminate()
    _, sentence = running.communicate(timeout=30)
    assert running.returncode == 1
    assert re.fullmatch(rb"while .*, the probe was told to stop\n", sentence)
    await eventually(lambda: all_have_ended(environment))


def nvidias_values(folder, statements):
    """Runs C statements that each print one number, against NVIDIA's headers."""
    show = '#define SHOW(value) printf("%zu\\n", (size_t)(value));'
    body = "\n".join(statements)
    source = f"{HEADERS}#include <stddef.h>\n#include <stdio.h>\n{show}\nint main(void) {{{body}}}"
    printed = subprocess.check_output([compile_c(folder / "values", source=source)], text=True)
    return dict(zip(statements, map(int, printed.split()), strict=True))


def test_each_constant_and_structure_is_nvidias(tmp_path):
    ours = {
        f"SHOW({name})": value
        for name, value in vars(declarations).items()
        if name.startswith(("CU", "NVML"))
    }
    for name, structure in {
        "CUmemLocation": declarations.Location,
        "CUmemAllocationProp": declarations.AllocationProperties,
        "CUmemPoolProps": declarations.PoolProperties,
        "CUmemAccessDesc": declarations.Access,
        "CUDA_ARRAY_DESCRIPTOR": declarations.ArrayShape,
        "nvmlMemory_t": declarations.NvmlMemory,
        "nvmlProcessInfo_t": declarations.NvmlProcess,
    }.items():
        ours[f"SHOW(sizeof({name}))"] = ctypes.sizeof(structure)
        for field in dict(structure._fields_).keys() - {"_zeros"}:
            ours[f"SHOW(offsetof({name}, {field}))"] = getattr(structure, field).offset
            ours[f"SHOW(sizeof((({name} *)0)->{field}))"] = getattr(structure, field).size
    assert ours == nvidias_values(tmp_path, ours)


def test_each_signature_is_nvidias(tmp_path):
    command = ["cc", "-E", f"-I{nvidia_file('cuda.h').parent}", "-"]
    headers = subprocess.check_output(command, input=HEADERS, text=True)
    pointer_class = 5
    ours = {}
    for symbol, types in declarations.PARAMETERS.items():
        listed = re.search(rf"\b{symbol} *\(([^)]*)\);", headers)[1]
        parameters = [] if listed == "void" else listed.split(",")
        for parameter, our_type in zip(parameters, types, strict=True):
            name = re.findall(r"\w+", parameter)[-1]
            is_pointer = f"__builtin_classify_type({name}) == {pointer_class}"
            start = f"/* {symbol} */ {{ {parameter};"
            ours[f"{start} SHOW(sizeof {name}) }}"] = ctypes.sizeof(our_type)
            ours[f"{start} SHOW({is_pointer}) }}"] = our_type is ctypes.c_void_p
    assert ours == nvidias_values(tmp_path, ours)
