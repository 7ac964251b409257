"""What the limiter promises, whatever the driver. The stand-in and a real card both run these.

The `rig` fixture has `used_mib()`, which is the driver's own figure for the first card.
"""

import os

import pytest

from tests.limiter.rig import KINDS, OUT_OF_MEMORY

# How far the limiter's count may lie from the driver's, for each process.
MARGIN_MIB = 160


@pytest.mark.parametrize("route", ["dlsym", "cuGetProcAddress"])
def test_each_kind_of_allocation_is_counted_refused_and_refunded(rig, route):
    tenant = rig.start(rig.share(4096), route=route)
    free_mib, total_mib = tenant("memory()")
    assert total_mib == 4096
    for kind in KINDS:
        assert tenant(f"take(4096, {kind!r})") == OUT_OF_MEMORY, kind
        assert tenant(f"take(2048, {kind!r})") == 0, kind
        assert tenant("memory()") == [free_mib - 2048, 4096], kind
        assert tenant(f"take(2048, {kind!r})") == OUT_OF_MEMORY, kind
        tenant("free()")
        assert tenant("memory()") == [free_mib, 4096], kind


def test_a_tenant_is_refused_past_its_share_while_its_neighbour_goes_on(rig):
    greedy, neighbour = rig.start(rig.share(4096)), rig.start(rig.share(4096))
    assert greedy("take(6144)") == OUT_OF_MEMORY
    assert (neighbour("take(3072)"), greedy("take(3072)")) == (0, 0)


def test_processes_share_one_limit_even_with_an_empty_environment(rig):
    share = rig.share(4096)
    # It still has to find the driver, its card and any sanitizer.
    needed = [
        f"{key}={value}"
        for key, value in rig.environment.items()
        if os.getenv(key) != value or key == "LD_LIBRARY_PATH"
    ]
    tenants = [rig.start(share), rig.start(share), rig.start(share, through=["env", "-i", *needed])]
    free_mib, _ = tenants[0]("memory()")
    assert [each("memory()") for each in tenants] == [[free_mib, 4096]] * 3
    part_mib = free_mib // 5 * 2
    assert [each(f"take({part_mib})") for each in tenants] == [0, 0, OUT_OF_MEMORY]


def test_shares_that_fill_the_card_can_all_be_used_at_once(rig):
    probe = rig.start()
    _, card_mib = probe("memory()")
    probe.kill()
    tenants = [rig.start(rig.share(card_mib // 4)) for _ in range(4)]
    # What each is told at the start, before its neighbours have taken theirs.
    told_mib = [each("memory()")[0] // 2 * 2 for each in tenants]
    assert min(told_mib) > card_mib // 4 - 700
    assert [each(f"take({mib})") for each, mib in zip(tenants, told_mib, strict=True)] == [0] * 4
    assert [each("take(4)") for each in tenants] == [OUT_OF_MEMORY] * 4


def test_the_count_follows_the_drivers_and_returns_to_where_it_was_after_a_kill(rig):
    before_mib, share = rig.used_mib(), rig.share(8192)
    steady = rig.start(share)
    baseline = steady("memory()")
    doomed = rig.start(share)
    for _ in range(3):
        for tenant in (steady, doomed):
            tenant("free()")
            for kind in ("linear", "async", "pool", "virtual"):
                assert tenant(f"take(512, {kind!r})") == 0
        counted_mib = 8192 - steady("memory()")[0]
        assert counted_mib == pytest.approx(rig.used_mib() - before_mib, abs=2 * MARGIN_MIB)
    doomed.kill()
    steady("free()")
    assert steady("memory()") == baseline


def test_a_process_killed_as_it_starts_holds_up_nobody(rig):
    share = rig.share(8192)
    tenants = [rig.spawn(share) for _ in range(8)]
    for tenant in tenants:
        tenant("0")
    for tenant in tenants:
        tenant.send("start() or take(256)")
    tenants[0].kill()
    assert [each.answer() for each in tenants[1:]] == [0] * 7


def test_mapped_memory_counts_until_it_is_unmapped(rig):
    tenant = rig.start(rig.share(2048))
    free_mib, _ = tenant("memory()")
    start = tenant("reserve_addresses(4096)")
    results = [tenant(f"map_and_release({start} + {n} * 512 * MIB, 512)") for n in range(8)]
    fitting = free_mib // 512
    assert results == [0] * fitting + [OUT_OF_MEMORY] * (8 - fitting)
    retain = (
        f"cuda.cuMemRetainAllocationHandle(byref(kept := c_uint64()), c_uint64({start} + 4096))"
    )
    assert tenant(retain) == 0
    assert tenant(f"cuda.cuMemUnmap(c_uint64({start}), size({fitting} * 512))") == 0
    assert tenant("memory()")[0] == free_mib - 512
    assert tenant("cuda.cuMemRelease(kept)") == 0
    assert tenant("memory()")[0] == free_mib


def test_host_memory_with_no_context_is_as_without_the_limiter(rig):
    create = "cuda.cuMemCreate(byref(c_uint64()), size(2048), properties(HOST_NUMA), c_uint64(0))"
    plain, tenant = rig.spawn(), rig.spawn(rig.share(1024))
    assert tenant(f"cuda.cuInit(0) or {create}") == plain(f"cuda.cuInit(0) or {create}")
    assert tenant("start() or take(256)") == 0


def test_what_a_pool_has_cached_is_given_up_before_a_refusal(rig):
    tenant = rig.start(rig.share(4096))
    tenant("cuda.cuDeviceGetDefaultMemPool(byref(pool := c_void_p()), 0)")
    assert tenant("cuda.cuMemPoolSetAttribute(pool, 4, byref(c_uint64(1 << 40)))") == 0
    assert tenant("take(3072, 'async') or free() or take(3072) or free() or 0") == 0
    assert tenant("take(3072, 'async') or cuda.cuMemFreeAsync(held.pop()[0], None)") == 0
    assert tenant("take(3072, 'pool')") == 0


def test_the_end_of_a_context_frees_all_that_was_in_it(rig):
    share = rig.share(4096)
    witness = rig.start(share)
    baseline, tenant = witness("memory()"), rig.start(share)
    assert tenant("start() or take(512) or take(512, 'array')") == 0
    taken = witness("memory()")
    assert tenant("cuda.cuDevicePrimaryCtxRelease_v2(0)") == 0
    assert witness("memory()") == taken
    assert tenant("cuda.cuDevicePrimaryCtxRelease_v2(0)") == 0
    assert witness("memory()") == baseline
    assert tenant("cuda.cuCtxCreate_v2(byref(own := c_void_p()), 0, 0) or take(1024)") == 0
    assert witness("memory()") == taken
    assert tenant("cuda.cuCtxDestroy_v2(own) or start() or take(512)") == 0
    assert tenant("cuda.cuDevicePrimaryCtxReset_v2(0)") == 0
    assert witness("memory()") == baseline


def test_a_share_too_small_for_a_context_says_so(rig):
    tenant = rig.spawn(rig.share(64))
    assert tenant("start()") == OUT_OF_MEMORY
    assert "a CUDA context takes about" in tenant.errors
    assert "share of 64 MiB" in tenant.errors
