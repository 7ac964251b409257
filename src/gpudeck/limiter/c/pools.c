/* Stream-ordered allocations. A pool keeps freed memory, so it is charged for all that it has. */
#include <stdlib.h>

#include "limiter.h"

/* A pool grows by whole chunks. */
#define CHUNK_BYTES (32 * MIB)

struct pool {
    struct pool *next;
    CUmemoryPool handle;
    struct card *card;
    uint64_t charged_bytes;
};

struct request {
    CUdeviceptr *pointer;
    size_t bytes;
    CUmemoryPool pool;
    CUstream stream;
};

static struct pool *pools;

static uint64_t attribute(const struct pool *pool, CUmemPool_attribute which) {
    cuuint64_t bytes = 0;
    return CUDA(cuMemPoolGetAttribute, pool->handle, which, &bytes) ? 0 : bytes;
}

static void charge_for(struct pool *pool, uint64_t bytes) {
    ledger_correct(pool->card, pool->charged_bytes, bytes);
    pool->charged_bytes = bytes;
}

void pools_review(bool trim) {
    if (!__atomic_load_n(&pools, __ATOMIC_RELAXED)) return;
    lock(POOLS);
    for (struct pool *pool = pools; pool; pool = pool->next) {
        if (!pool->charged_bytes) continue;
        if (trim) CUDA(cuMemPoolTrimTo, pool->handle, 0);
        charge_for(pool, attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT));
    }
    unlock(POOLS);
}

bool reserve(struct reservation *reservation, struct card *card, uint64_t bytes) {
    *reservation = (struct reservation){card, bytes};
    if (!card || ledger_charge(card, bytes)) return true;
    /* The driver, too, empties a process's pools before it refuses that process. */
    pools_review(true);
    return ledger_charge(card, bytes);
}

static void forget(void) { pools = NULL; }
AFTER_FORK(forget);

static struct pool *add(CUmemoryPool handle, struct card *card) {
    struct pool *pool = card ? malloc(sizeof *pool) : NULL;
    if (pool) {
        *pool = (struct pool){pools, handle, card, 0};
        __atomic_store_n(&pools, pool, __ATOMIC_RELAXED);
    }
    return pool;
}

/* NULL for a pool that is not on a card with a limit: one on the host, or an imported one. */
static struct pool *find(CUmemoryPool handle) {
    for (struct pool *pool = pools; pool; pool = pool->next)
        if (pool->handle == handle) return pool;
    CUmemoryPool usual;
    for (CUdevice device = 0; device < MOST_CARDS; device++) {
        struct card *card = card_of_device(device);
        if (card && !CUDA(cuDeviceGetDefaultMemPool, &usual, device) && usual == handle)
            return add(handle, card);
    }
    return NULL;
}

static CUresult ask_driver(enum call call, struct request asked) {
    __typeof__(&cuMemAllocAsync) from_usual = driver_function(call);
    __typeof__(&cuMemAllocFromPoolAsync) from_named = driver_function(call);
    if (!from_usual) return CUDA_ERROR_NOT_FOUND;
    return call == CALL_cuMemAllocAsync || call == CALL_cuMemAllocAsync_ptsz
               ? from_usual(asked.pointer, asked.bytes, asked.stream)
               : from_named(asked.pointer, asked.bytes, asked.pool, asked.stream);
}

static bool grow_to(struct pool *pool, uint64_t bytes) {
    if (bytes <= pool->charged_bytes) return true;
    if (!ledger_charge(pool->card, bytes - pool->charged_bytes)) return false;
    pool->charged_bytes = bytes;
    return true;
}

static CUresult attempt(enum call call, struct request asked, struct pool *pool, CUstream stream) {
    uint64_t has = attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT);
    uint64_t cached = less(has, attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT));
    if (!grow_to(pool, plus(has, rounded_up(less(asked.bytes, cached), CHUNK_BYTES))))
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = ask_driver(call, asked);
    has = attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT);
    /* It grows further than expected when what is cached is still in use on another stream. */
    if (result == CUDA_SUCCESS && !grow_to(pool, has)) {
        CUDA(cuMemFreeAsync, *asked.pointer, stream);
        result = CUDA_ERROR_OUT_OF_MEMORY;
    }
    charge_for(pool, has);
    if (result == CUDA_SUCCESS)
        hold((struct reservation){pool->card, 0}, POINTER, *asked.pointer, asked.bytes, pool->handle);
    return result;
}

/* The pool of the stream's own card, which need not be the current one. */
static CUmemoryPool pool_of(CUstream stream) {
    CUcontext own, current;
    CUdevice device;
    CUmemoryPool handle;
    if (CUDA(cuStreamGetCtx, stream, &own) || CUDA(cuCtxGetCurrent, &current)) return NULL;
    if (own != current && CUDA(cuCtxPushCurrent_v2, own)) return NULL;
    CUresult result = CUDA(cuCtxGetDevice, &device);
    if (own != current) CUDA(cuCtxPopCurrent_v2, &own);
    return result || CUDA(cuDeviceGetMemPool, &handle, device) ? NULL : handle;
}

/* `stream` is the request's, in a form that means the same to every call. */
static CUresult allocate(enum call call, struct request asked, CUstream stream) {
    /* During capture nothing is allocated. The graph's memory is left to the watchdog. */
    CUstreamCaptureStatus capture;
    if (CUDA(cuStreamIsCapturing, stream, &capture) || capture != CU_STREAM_CAPTURE_STATUS_NONE)
        return ask_driver(call, asked);
    CUmemoryPool handle = asked.pool ? asked.pool : pool_of(stream);
    for (bool is_last = false;; is_last = true) {
        lock(POOLS);
        struct pool *pool = find(handle);
        CUresult result = pool ? attempt(call, asked, pool, stream) : ask_driver(call, asked);
        unlock(POOLS);
        if (!pool || result != CUDA_ERROR_OUT_OF_MEMORY) return result;
        /* Only memory whose free has been waited for can be given up. */
        CUDA(cuCtxSynchronize);
        pools_review(true);
        if (is_last) return result;
    }
}

static CUstream per_thread(CUstream stream) {
    return stream ? stream : (CUstream)CU_STREAM_PER_THREAD;
}

CUresult cuMemAllocAsync(CUdeviceptr *pointer, size_t bytes, CUstream stream) {
    return allocate(CALL_cuMemAllocAsync, (struct request){pointer, bytes, NULL, stream}, stream);
}

CUresult cuMemAllocAsync_ptsz(CUdeviceptr *pointer, size_t bytes, CUstream stream) {
    struct request asked = {pointer, bytes, NULL, stream};
    return allocate(CALL_cuMemAllocAsync_ptsz, asked, per_thread(stream));
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *pointer, size_t bytes, CUmemoryPool pool,
                                 CUstream stream) {
    struct request asked = {pointer, bytes, pool, stream};
    return allocate(CALL_cuMemAllocFromPoolAsync, asked, stream);
}

CUresult cuMemAllocFromPoolAsync_ptsz(CUdeviceptr *pointer, size_t bytes, CUmemoryPool pool,
                                      CUstream stream) {
    struct request asked = {pointer, bytes, pool, stream};
    return allocate(CALL_cuMemAllocFromPoolAsync_ptsz, asked, per_thread(stream));
}

CUresult cuMemPoolCreate(CUmemoryPool *handle, const CUmemPoolProps *properties) {
    CUresult result = CUDA(cuMemPoolCreate, handle, properties);
    if (result == CUDA_SUCCESS) {
        lock(POOLS);
        add(*handle, card_at(&properties->location));
        unlock(POOLS);
    }
    return result;
}

/* Its allocations stay until they are freed. */
CUresult cuMemPoolDestroy(CUmemoryPool handle) {
    __typeof__(&cuMemPoolDestroy) destroy = driver_function(CALL_cuMemPoolDestroy);
    if (!destroy) return CUDA_ERROR_NOT_FOUND;
    lock(POOLS);
    CUresult result = destroy(handle);
    struct pool **place = &pools;
    while (*place && (*place)->handle != handle) place = &(*place)->next;
    if (result == CUDA_SUCCESS && *place) {
        struct pool *pool = *place;
        charge_for(pool, outlive_pool(handle));
        __atomic_store_n(place, pool->next, __ATOMIC_RELAXED);
        free(pool);
    }
    unlock(POOLS);
    return result;
}

/* A pool shrinks in each of these. If that went unseen, other processes would be refused for it. */
static CUresult reviewed(CUresult result) {
    pools_review(false);
    return result;
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t kept_bytes) {
    return reviewed(CUDA(cuMemPoolTrimTo, pool, kept_bytes));
}

CUresult cuStreamSynchronize(CUstream stream) {
    return reviewed(CUDA(cuStreamSynchronize, stream));
}

CUresult cuStreamSynchronize_ptsz(CUstream stream) {
    return reviewed(CUDA(cuStreamSynchronize_ptsz, stream));
}

CUresult cuEventSynchronize(CUevent event) { return reviewed(CUDA(cuEventSynchronize, event)); }
CUresult cuCtxSynchronize(void) { return reviewed(CUDA(cuCtxSynchronize)); }

CUresult cuCtxSynchronize_v2(CUcontext context) {
    return reviewed(CUDA(cuCtxSynchronize_v2, context));
}
