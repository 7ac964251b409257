"""The scenarios over the stand-in driver, and what only a stand-in can show."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.limiter.rig import OUT_OF_MEMORY
from tests.limiter.scenarios import *  # noqa: F403
from tests.limiter.standin import HERE, compile_c

CONTEXT_MIB = 128


def folder_of(share):
    return Path(share["LD_PRELOAD"].split(":")[-1]).parent


def test_racing_processes_never_pass_the_limit_and_end_at_zero(rig, driver, tmp_path):
    race = compile_c(tmp_path / "race", HERE / "race.c", driver / "libcuda.so.1", "-pthread")
    ran = subprocess.run([race], env=rig.share(12288), capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    told = json.loads(ran.stdout)
    assert told["before"] == told["after"] == 12288 - CONTEXT_MIB
    assert min(told[each] for each in ("granted", "refused", "forked", "killed")) > 0
    assert told["failed"] == 0
    assert 8192 < rig.used_mib("peak") <= 12288
    assert rig.used_mib() == 0


def test_the_race_passes_the_limit_without_the_limiter(plain_rig, driver, tmp_path):
    race = compile_c(tmp_path / "race", HERE / "race.c", driver / "libcuda.so.1", "-pthread")
    subprocess.run([race], env=plain_rig.environment, capture_output=True, check=True)
    assert plain_rig.used_mib("peak") > 12288


@pytest.mark.parametrize("kind", ["", "runtime.nvidia.com/gpu="], ids=["bare", "qualified"])
def test_each_card_has_its_own_limit_by_uuid(rig, kind):
    share = rig.share(1)
    uuids = (f"{kind}GPU-0000000{n}-0000-0000-0000-000000000000" for n in (1, 0))
    (folder_of(share) / "cards").write_text(",".join(uuids))
    (folder_of(share) / "memory-mib").write_text("2048,1024")
    tenant = rig.start(share)
    assert tenant("take(512), memory()") == [0, [512 - CONTEXT_MIB, 1024]]
    tenant("cuda.cuCtxGetCurrent(byref(first := c_void_p()))")
    assert tenant("start(1), take(1024), memory()") == [0, 0, [1024 - CONTEXT_MIB, 2048]]
    on_first_cards_stream = "cuda.cuMemAllocAsync(byref(c_uint64()), size(512), first)"
    assert tenant(on_first_cards_stream) == OUT_OF_MEMORY


@pytest.mark.parametrize(("contexts", "is_enough"), [(12, False), (13, True)])
def test_vllms_default_fraction_is_free_only_in_a_share_of_over_twelve_contexts(
    rig, contexts, is_enough
):
    free_mib, total_mib = rig.start(rig.share(contexts * CONTEXT_MIB))("memory()")
    assert (free_mib >= 0.92 * total_mib) == is_enough


def test_a_share_that_is_all_of_the_card_is_left_to_the_driver(rig):
    assert rig.start(rig.share(16384))("take(16384 - 100)") == 0


def test_the_drivers_own_errors_come_back_and_cost_nothing(rig):
    tenant = rig.spawn(rig.share(1024))
    plain = rig.spawn()
    calls = "take(1), cuda.cuInit(0), take(1), start(), take(0), cuda.cuMemFree_v2(c_uint64(7))"
    assert tenant(calls) == plain(calls) == [3, 0, 201, 0, 1, 1]
    assert tenant("cuda.cuMemAlloc_v2(None, size(512))") == 1
    assert tenant("cuda.cuMemAlloc_v2(byref(c_uint64()), c_size_t(-1))") == OUT_OF_MEMORY
    assert plain("take(16384 - 400)") == 0
    assert tenant("take(512)") == OUT_OF_MEMORY
    plain.kill()
    assert tenant("memory()") == [1024 - CONTEXT_MIB, 1024]


def test_a_pitch_wider_than_expected_is_what_counts(rig):
    tenant = rig.start(rig.share(1024))
    pitched = (
        "cuda.cuMemAllocPitch_v2(byref(c_uint64()), byref(c_size_t()), c_size_t(8), size({}), 4)"
    )
    assert tenant(pitched.format(1)) == OUT_OF_MEMORY
    assert tenant(f"{pitched.format(0.5)}, memory()") == [0, [512 - CONTEXT_MIB, 1024]]


def test_sparse_arrays_and_captured_allocations_are_passed_on(rig):
    tenant = rig.start(rig.share(1024))
    assert (
        tenant("cuda.cuArray3DCreate_v2(byref(c_uint64()), shape(512, 512, 4096, flags=64))") == 0
    )
    assert tenant("cuda.cuMemAllocAsync(byref(c_uint64()), size(4096), c_void_p(0xCA))") == 0
    assert tenant("memory()") == [1024 - CONTEXT_MIB, 1024]


def test_a_pool_that_grows_unexpectedly_is_emptied_and_tried_again(rig):
    share = rig.share(4096)
    tenant, witness = rig.start(share), rig.start(share)
    assert tenant("take(3072, 'async') or cuda.cuMemFreeAsync(held.pop()[0], None)") == 0
    assert tenant("take(3072, 'async')") == 0
    assert rig.used_mib() == 3072 + 200
    tenant("free()")
    assert witness("memory()")[0] == 4096 - 2 * CONTEXT_MIB


def test_an_allocation_outlives_its_pool(rig):
    tenant = rig.start(rig.share(1024))
    assert tenant("take(500, 'pool') or held[0][1].pop()(), memory()[0]") == [0, 524 - CONTEXT_MIB]
    assert tenant("free(), memory()[0]") == [None, 1024 - CONTEXT_MIB]


def test_a_killed_process_frees_its_part_though_its_forked_child_lives(rig):
    share = rig.share(1024)
    parent = rig.start(share)
    assert parent("take(512)") == 0
    # As a data loader's workers do, it outlives its parent and never touches the card.
    child = parent("(os := __import__('os')).fork() or os._exit(len(os.read(0, 1)))")
    parent.kill()
    assert Path(f"/proc/{child}").exists()
    assert rig.start(share)("take(768)") == 0


def test_without_its_ledger_each_process_is_still_limited(rig):
    share = rig.share(1024)
    (folder_of(share) / "ledger").unlink()
    (folder_of(share) / "ledger").mkdir()
    tenant = rig.start(share)
    assert tenant("take(512), take(512)") == [0, OUT_OF_MEMORY]
    assert tenant.errors.count("each process is limited alone") == 1


def test_nvml_shows_the_share(plain_rig):
    share = plain_rig.share(4096)
    assert plain_rig.start(share)("take(1024)") == 0
    program = """
import pynvml
pynvml.nvmlInit()
for version in (None, pynvml.nvmlMemory_v2):
    seen = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0), version)
    print(seen.total >> 20, seen.used >> 20, seen.free >> 20)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], env=share, text=True)
    assert printed == f"4096 {1024 + CONTEXT_MIB} {3072 - CONTEXT_MIB}\n" * 2


def test_a_running_process_follows_its_share_up_at_once_and_down_within_a_second(rig):
    share = rig.share(2048)
    tenant, size = rig.start(share), folder_of(share) / "memory-mib"
    assert tenant("take(3072)") == OUT_OF_MEMORY
    size.write_text("8192")
    assert tenant("take(3072)") == 0
    size.write_text("1024")
    assert tenant("__import__('time').sleep(1.1) or take(64)") == OUT_OF_MEMORY
    assert tenant("memory()") == [0, 1024]
    size.unlink()
    assert tenant("take(64)") == OUT_OF_MEMORY


def test_a_refused_pool_allocation_spoils_no_capture_and_waits_for_no_context(rig):
    tenant = rig.start(rig.share(1024))
    for stream in ("own", "other"):
        assert tenant(f"cuda.cuStreamCreate(byref({stream} := c_void_p()), 1)") == 0
    allocate = "cuda.cuMemAllocAsync(byref(pointer := c_uint64()), size({}), own)"
    assert tenant(f"{allocate.format(512)} or cuda.cuMemFreeAsync(pointer, own)") == 0
    assert tenant("cuda.cuStreamBeginCapture_v2(other, 0)") == 0
    # The second request fits only once the earlier free has been waited for.
    assert tenant(f"{allocate.format(2048)}, {allocate.format(768)}") == [OUT_OF_MEMORY, 0]
    assert tenant("cuda.cuStreamEndCapture(other, byref(c_void_p()))") == 0
    assert tenant("c_int.in_dll(library, 'standin_context_waits').value") == 0
    exchange = "cuda.cuThreadExchangeStreamCaptureMode(byref(mode := c_int())) or mode.value"
    assert tenant(exchange) == 0


PINNED, MANAGED = 1, 2
NOWHERE, DEVICE, HOST, DOMAIN = 0, 1, 2, 6
WAYS_TO_A_POOL = (
    "cuda.cuMemGetDefaultMemPool(byref(pool), (c_uint * 2)({place}, {card}), {type})",
    "cuda.cuMemGetMemPool(byref(pool), (c_uint * 2)({place}, {card}), {type})",
    "cuda.cuMemPoolCreate(byref(pool), (c_uint * 32)({type}, 0, {place}, {card}))",
)


@pytest.mark.parametrize(
    ("kind", "place", "paying_card"),
    [
        pytest.param(MANAGED, DEVICE, 0, id="managed on a card"),
        pytest.param(MANAGED, NOWHERE, 1, id="managed with no location"),
        pytest.param(MANAGED, HOST, 1, id="managed on the host"),
        pytest.param(PINNED, DOMAIN, 0, id="locality domain"),
        pytest.param(PINNED, HOST, None, id="pinned on the host"),
    ],
)
def test_cuda_13s_pools_are_charged_to_the_right_card(rig, kind, place, paying_card):
    """The pool's location names card 0, if it names any, and the stream is on card 1."""
    free_on_each_card = "[start(card) or memory()[0] for card in (0, 1)]"
    allocate = "cuda.cuMemAllocFromPoolAsync(byref(pointer), size({}), pool, None)"
    empty = [1024 - CONTEXT_MIB] * 2
    taken = [free_mib - 512 * (card == paying_card) for card, free_mib in enumerate(empty)]
    for way in WAYS_TO_A_POOL:
        tenant = rig.start(
            rig.share(1024), route="cuGetProcAddress" if "Create" in way else "dlsym"
        )
        tenant(f"(pool := c_void_p()), (pointer := c_uint64()), {free_on_each_card}")
        assert tenant(way.format(type=kind, place=place, card=0)) == 0
        assert tenant(f"{allocate.format(512)}, {free_on_each_card}") == [0, taken], way
        tenant("(first := c_uint64(pointer.value))")
        assert tenant(allocate.format(512)) == (0 if paying_card is None else OUT_OF_MEMORY)
        assert tenant("cuda.cuMemFreeAsync(first, None) or cuda.cuStreamSynchronize(None)") == 0
        assert tenant(free_on_each_card) == empty, way
