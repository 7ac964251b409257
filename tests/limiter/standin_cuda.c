/* A stand-in for libcuda. It keeps its own count of what all processes hold, in the file
 * $STANDIN_CUDA_STATE, so that a test can see the truth behind the limiter's figures.
 *
 * It shows two cards. Where $STANDIN_NVML_DEVICES names a folder, it shows the cards whose device is
 * in that folder, as the real library does in a container.
 *
 * It is compiled against NVIDIA's headers, and shares no code with the limiter. */
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define __CUDA_API_VERSION_INTERNAL
#include <cuda.h>

#define MIB (1ULL << 20)
#define CARDS 8
#define CARD_BYTES (16384 * MIB)
#define CONTEXT_BYTES (100 * MIB)
#define CHUNK_BYTES (32 * MIB)
#define PROCESSES 256
#define THINGS 4096
#define CAPTURING ((CUstream)0xca)
#define UP(bytes, step) (((bytes) + (step) - 1) / (step) * (step))

/* The whole machine. A process's row counts for as long as it holds the lock on that byte. */

static struct { uint64_t peak[CARDS], used[PROCESSES][CARDS]; } *machine;
static int file = -1, row;
/* A card is an ordinal in this process, and a minor number on the machine. */
static int cards_shown, minor_of[CARDS];
static pid_t registered;
static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
int standin_version = 13050;
const char *standin_last_call = "";

static int on_byte(int command, short type, int byte) {
    struct flock range = {.l_type = type, .l_start = byte, .l_len = 1};
    return fcntl(file, command, &range) == 0 && (command != F_GETLK || range.l_type != F_UNLCK);
}

static uint64_t used_by_all(int card) {
    uint64_t total = 0;
    for (int n = 1; n < PROCESSES; n++)
        if (machine->used[n][minor_of[card]] && (n == row || on_byte(F_GETLK, F_WRLCK, n)))
            total += machine->used[n][minor_of[card]];
    return total;
}

static CUresult use(int card, int64_t bytes) {
    if (card < 0) return CUDA_SUCCESS;
    on_byte(F_SETLKW, F_WRLCK, 0);
    uint64_t total = bytes > 0 ? used_by_all(card) + bytes : 0;
    if (total <= CARD_BYTES) {
        machine->used[row][minor_of[card]] += bytes;
        if (total > machine->peak[minor_of[card]]) machine->peak[minor_of[card]] = total;
    }
    on_byte(F_SETLK, F_UNLCK, 0);
    return total <= CARD_BYTES ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

uint64_t standin_used(int card) { return used_by_all(card); }
uint64_t standin_peak(int card) { return machine->peak[minor_of[card]]; }

/* This process. Each thing's address is its handle, and is given out again once it is free. */

typedef struct Thing {
    enum { UNUSED, CONTEXT, MEMORY, POOL, FROM_POOL, BLOCK, MAPPING } kind;
    int card, references;
    uint64_t bytes, in_use, pending, start;
    struct Thing *parent;
} Thing;

static Thing things[THINGS], *primary[CARDS], *usual_pool[CARDS];
static __thread Thing *stack[8];
static __thread int depth;
#define CURRENT stack[depth]
#define EACH(each) for (Thing *each = things; each < things + THINGS; each++)

static void leave(int *unused) { pthread_mutex_unlock(&mutex); }
#define ENTER                                                             \
    __attribute__((cleanup(leave))) int entered = pthread_mutex_lock(&mutex); \
    if (registered != getpid()) return CUDA_ERROR_NOT_INITIALIZED
#define IN_CONTEXT ENTER; if (!CURRENT) return CUDA_ERROR_INVALID_CONTEXT

static Thing *new(Thing made) {
    EACH(each) if (!each->kind) return *each = made, each;
    abort();
}

static CUresult take(void *out, Thing made) {
    CUresult result = made.bytes > CARD_BYTES ? CUDA_ERROR_OUT_OF_MEMORY : use(made.card, made.bytes);
    if (!result) *(Thing **)out = new(made);
    return result;
}

static CUresult give_back(Thing *thing) {
    use(thing->card, -thing->bytes);
    thing->kind = UNUSED;
    return CUDA_SUCCESS;
}

static int is(void *thing, unsigned kind) {
    return (Thing *)thing >= things && (Thing *)thing < things + THINGS && ((Thing *)thing)->kind == kind;
}

static int find_cards(void) {
    const char *folder = getenv("STANDIN_NVML_DEVICES");
    cards_shown = 0;
    for (int minor = 0; minor < CARDS; minor++) {
        char path[4096];
        snprintf(path, sizeof path, "%s/nvidia%d", folder ?: "", minor);
        if (folder ? !access(path, F_OK) : minor < 2) minor_of[cards_shown++] = minor;
    }
    return cards_shown;
}

/* Unlike the real one, it starts afresh in a forked child. */
CUresult cuInit(unsigned flags) {
    if (registered == getpid()) return CUDA_SUCCESS;
    if (!find_cards()) return CUDA_ERROR_NO_DEVICE;
    if (file < 0) {
        file = open(getenv("STANDIN_CUDA_STATE"), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
        if (file < 0 || ftruncate(file, sizeof *machine)) return CUDA_ERROR_NO_DEVICE;
        machine = mmap(NULL, sizeof *machine, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    }
    on_byte(F_SETLKW, F_WRLCK, 0);
    for (row = 1; !on_byte(F_SETLK, F_WRLCK, row);) row++;
    memset(machine->used[row], 0, sizeof machine->used[row]);
    on_byte(F_SETLK, F_UNLCK, 0);
    memset(things, 0, sizeof things);
    CURRENT = NULL;
    for (int card = 0; card < CARDS; card++)
        primary[card] = NULL, usual_pool[card] = new((Thing){POOL, card});
    registered = getpid();
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) { return *version = standin_version, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { ENTER; return *count = cards_shown, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device) { return *bytes = CARD_BYTES, CUDA_SUCCESS; }

/* The same as the stand-in for NVML has. */
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    ENTER;
    if (device >= cards_shown) return CUDA_ERROR_INVALID_DEVICE;
    return *uuid = (CUuuid){{0, 0, 0, minor_of[device]}}, CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    *value = which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT ? 32 : 1024;
    return CUDA_SUCCESS;
}

/* Contexts. */

CUresult cuCtxGetCurrent(CUcontext *context) { return *context = (CUcontext)CURRENT, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return CURRENT = (Thing *)context, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent_v2(CUcontext context) { return depth++, cuCtxSetCurrent(context); }
CUresult cuCtxPopCurrent_v2(CUcontext *context) { return *context = (CUcontext)stack[depth--], CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { IN_CONTEXT; return *device = CURRENT->card, CUDA_SUCCESS; }

CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device) {
    ENTER;
    return take(context, (Thing){CONTEXT, device, .bytes = CONTEXT_BYTES}) ?: cuCtxSetCurrent(*context);
}

CUresult cuCtxCreate_v4(CUcontext *context, CUctxCreateParams *p, unsigned flags, CUdevice device) {
    return cuCtxCreate_v2(context, flags, device);
}

CUresult cuCtxDestroy_v2(CUcontext context) {
    ENTER;
    if (!is(context, CONTEXT)) return CUDA_ERROR_INVALID_CONTEXT;
    EACH(each) if (each->kind == MEMORY && each->parent == (Thing *)context) give_back(each);
    if (CURRENT == (Thing *)context) CURRENT = NULL;
    return give_back((Thing *)context);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER;
    if (!primary[device] && take(&primary[device], (Thing){CONTEXT, device, .bytes = CONTEXT_BYTES}))
        return CUDA_ERROR_OUT_OF_MEMORY;
    primary[device]->references++;
    return *context = (CUcontext)primary[device], CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
    ENTER;
    cuCtxDestroy_v2((CUcontext)primary[device]);
    return primary[device] = NULL, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    ENTER;
    if (!primary[device]) return CUDA_ERROR_INVALID_CONTEXT;
    return --primary[device]->references ? CUDA_SUCCESS : cuDevicePrimaryCtxReset_v2(device);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    return *active = primary[device] != NULL, CUDA_SUCCESS;
}

/* Plain allocations. */

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total) {
    IN_CONTEXT;
    *free_bytes = CARD_BYTES - used_by_all(CURRENT->card), *total = CARD_BYTES;
    return CUDA_SUCCESS;
}

static CUresult allocate(void *out, uint64_t bytes) {
    IN_CONTEXT;
    if (!out || !bytes) return CUDA_ERROR_INVALID_VALUE;
    return take(out, (Thing){MEMORY, CURRENT->card, .bytes = bytes, .parent = CURRENT});
}

CUresult cuMemAlloc_v2(CUdeviceptr *out, size_t bytes) { return allocate(out, bytes); }
CUresult cuMemAllocManaged(CUdeviceptr *out, size_t bytes, unsigned flags) { return allocate(out, bytes); }

/* Wider than the limiter expects. */
CUresult cuMemAllocPitch_v2(CUdeviceptr *out, size_t *pitch, size_t width, size_t height, unsigned element) {
    return allocate(out, (*pitch = UP(width, 1024)) * height);
}

CUresult cuArrayCreate_v2(CUarray *out, const CUDA_ARRAY_DESCRIPTOR *d) {
    return allocate(out, d->Width * d->Height * d->NumChannels * sizeof(float));
}

CUresult cuArray3DCreate_v2(CUarray *out, const CUDA_ARRAY3D_DESCRIPTOR *d) {
    uint64_t bytes = d->Width * d->Height * (d->Depth ?: 1) * d->NumChannels * sizeof(float);
    return allocate(out, d->Flags & CUDA_ARRAY3D_SPARSE ? 1 : bytes);
}

CUresult cuMipmappedArrayCreate(CUmipmappedArray *out, const CUDA_ARRAY3D_DESCRIPTOR *d, unsigned levels) {
    return cuArray3DCreate_v2((CUarray *)out, d);
}

static void shrink(Thing *pool, uint64_t kept) {
    uint64_t bytes = UP(pool->in_use + pool->pending, CHUNK_BYTES);
    if (bytes < kept) bytes = kept;
    if (bytes < pool->bytes) use(pool->card, bytes - pool->bytes), pool->bytes = bytes;
}

static CUresult release(void *handle, int at_once) {
    ENTER;
    Thing *thing = handle;
    if (is(thing, MEMORY)) return give_back(thing);
    if (!is(thing, FROM_POOL)) return CUDA_ERROR_INVALID_VALUE;
    thing->kind = UNUSED;
    thing->parent->in_use -= thing->bytes;
    if (!at_once) thing->parent->pending += thing->bytes;
    else shrink(thing->parent, 0);
    return CUDA_SUCCESS;
}

CUresult cuMemFree_v2(CUdeviceptr pointer) { return release((void *)pointer, 1); }
CUresult cuArrayDestroy(CUarray array) { return release(array, 1); }
CUresult cuMipmappedArrayDestroy(CUmipmappedArray array) { return release(array, 1); }

/* Pools. Freed memory is neither reused nor given up until a synchronisation. A stream other than
 * the special ones is the context that it belongs to. */

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
    IN_CONTEXT;
    return *context = (CUcontext)(is(stream, CONTEXT) ? (Thing *)stream : CURRENT), CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    return *status = stream == CAPTURING, CUDA_SUCCESS;
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice device) {
    return *pool = (CUmemoryPool)usual_pool[device], CUDA_SUCCESS;
}

CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice device) { return cuDeviceGetDefaultMemPool(pool, device); }

static int card_at(CUmemLocation place) { return place.type == CU_MEM_LOCATION_TYPE_DEVICE ? place.id : -1; }

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *p) {
    ENTER;
    return take(pool, (Thing){POOL, card_at(p->location)});
}

CUresult cuMemPoolDestroy(CUmemoryPool handle) {
    ENTER;
    Thing *pool = (Thing *)handle;
    EACH(each) if (each->kind == FROM_POOL && each->parent == pool) each->kind = MEMORY, pool->bytes -= each->bytes;
    return give_back(pool);
}

CUresult cuMemPoolGetAttribute(CUmemoryPool handle, CUmemPool_attribute which, void *value) {
    Thing *pool = (Thing *)handle;
    *(uint64_t *)value = which == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT ? pool->bytes : pool->in_use;
    return CUDA_SUCCESS;
}

/* The release threshold. */
CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute which, void *value) {
    return ((Thing *)pool)->start = *(uint64_t *)value, CUDA_SUCCESS;
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t kept) { ENTER; return shrink((Thing *)pool, kept), CUDA_SUCCESS; }

CUresult cuCtxSynchronize(void) {
    IN_CONTEXT;
    EACH(pool) if (pool->kind == POOL) pool->pending = 0, shrink(pool, pool->start);
    return CUDA_SUCCESS;
}

static CUresult from_pool(CUdeviceptr *out, size_t bytes, CUmemoryPool handle, CUstream stream) {
    IN_CONTEXT;
    if (stream == CAPTURING) return *out = 1, CUDA_SUCCESS;
    Thing *pool = (Thing *)handle ?: usual_pool[(is(stream, CONTEXT) ? (Thing *)stream : CURRENT)->card];
    uint64_t needed = UP(pool->in_use + pool->pending + bytes, CHUNK_BYTES);
    if (needed > pool->bytes) {
        if (use(pool->card, needed - pool->bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
        pool->bytes = needed;
    }
    pool->in_use += bytes;
    return *out = (CUdeviceptr) new((Thing){FROM_POOL, pool->card, .bytes = bytes, .parent = pool}), CUDA_SUCCESS;
}

#define BOTH_FORMS(name, parameters, body)                               \
    CUresult name parameters { standin_last_call = #name; return body; } \
    CUresult name##_ptsz parameters { standin_last_call = #name "_ptsz"; return body; }

BOTH_FORMS(cuMemAllocAsync, (CUdeviceptr *out, size_t bytes, CUstream s), from_pool(out, bytes, NULL, s))
BOTH_FORMS(cuMemAllocFromPoolAsync, (CUdeviceptr *out, size_t bytes, CUmemoryPool p, CUstream s), from_pool(out, bytes, p, s))
BOTH_FORMS(cuMemFreeAsync, (CUdeviceptr pointer, CUstream s), release((void *)pointer, 0))
BOTH_FORMS(cuStreamSynchronize, (CUstream s), cuCtxSynchronize())

/* Virtual memory. */

static CUresult let_go(Thing *block) { return --block->references ? CUDA_SUCCESS : give_back(block); }

CUresult cuMemCreate(CUmemGenericAllocationHandle *out, size_t bytes, const CUmemAllocationProp *p, unsigned long long flags) {
    ENTER;
    return take(out, (Thing){BLOCK, card_at(p->location), 1, bytes});
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    ENTER;
    return is((void *)handle, BLOCK) ? let_go((Thing *)handle) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemAddressReserve(CUdeviceptr *out, size_t bytes, size_t alignment, CUdeviceptr hint, unsigned long long flags) {
    static uint64_t next = 1ULL << 60;
    return *out = __atomic_fetch_add(&next, bytes, __ATOMIC_RELAXED), CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) {
    ENTER;
    new((Thing){MAPPING, .bytes = bytes, .start = start, .parent = (Thing *)handle})->parent->references++;
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) {
    ENTER;
    EACH(each) if (each->kind == MAPPING && each->start - start < bytes) let_go(each->parent), each->kind = UNUSED;
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *out, void *address) {
    ENTER;
    EACH(each) if (each->kind == MAPPING && (uint64_t)address - each->start < each->bytes)
        return each->parent->references++, *out = (uint64_t)each->parent, CUDA_SUCCESS;
    return CUDA_ERROR_INVALID_VALUE;
}

/* Lookups. standin.py makes the table from NVIDIA's list of versions. */

CUresult cuLaunchKernel(CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                        unsigned shared, CUstream stream, void **parameters, void **extra) {
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v9(void) { return 99; }
CUresult cuMemAllocTomorrow(void) { return 98; }

static const struct { const char *name; int since, is_per_thread; void *function; } table[] = {
#include "table.inc"
    {"cuMemAlloc", 14000, 0, cuMemAlloc_v9},
    {"cuMemAllocTomorrow", 14000, 0, cuMemAllocTomorrow},
};

/* Where it put its last answer for cuMemAlloc, which shows what the caller was left with. */
void **standin_alloc_slot;

CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *status) {
    if (version > standin_version) return CUDA_ERROR_INVALID_VALUE;
    if (!strcmp(name, "cuMemAlloc")) standin_alloc_slot = function;
    *function = NULL;
    for (size_t n = 0; n < sizeof table / sizeof *table; n++)
        if (!strcmp(table[n].name, name) && table[n].since <= version &&
            (!table[n].is_per_thread || flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM))
            *function = table[n].function;
    if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags) {
    return cuGetProcAddress_v2(name, function, version, flags, NULL) ?: *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
