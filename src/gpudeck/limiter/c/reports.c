/* Queries show the share as if it were the card, so that programs size themselves to it. */
#include "limiter.h"

static uint64_t used_bytes(struct card *card) {
    return smaller(ledger_total(card), card->limit_bytes);
}

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    CUresult result = CUDA(cuMemGetInfo_v2, free_bytes, total_bytes);
    struct card *card = result ? NULL : current_card();
    if (!card) return result;
    pools_review(false);
    if (free_bytes) *free_bytes = smaller(*free_bytes, card->limit_bytes - used_bytes(card));
    if (total_bytes) *total_bytes = smaller(*total_bytes, card->limit_bytes);
    return result;
}

CUresult cuDeviceTotalMem_v2(size_t *total_bytes, CUdevice device) {
    CUresult result = CUDA(cuDeviceTotalMem_v2, total_bytes, device);
    struct card *card = result ? NULL : card_of_device(device);
    if (card) *total_bytes = card->limit_bytes;
    return result;
}

/* False if the card has no limit below `memory->total`. */
static bool narrow(nvmlDevice_t device, nvmlMemory_t *memory) {
    char uuid[96];
    struct card *card = NVML(nvmlDeviceGetUUID, device, uuid, sizeof uuid) ? NULL : card_named(uuid);
    if (!card || plus(card->limit_bytes, 2 * MIB) > memory->total) return false;
    uint64_t free_bytes = smaller(memory->free, card->limit_bytes - used_bytes(card));
    *memory = (nvmlMemory_t){card->limit_bytes, free_bytes, card->limit_bytes - free_bytes};
    return true;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    nvmlReturn_t result = NVML(nvmlDeviceGetMemoryInfo, device, memory);
    if (result == NVML_SUCCESS) narrow(device, memory);
    return result;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    nvmlReturn_t result = NVML(nvmlDeviceGetMemoryInfo_v2, device, memory);
    if (result != NVML_SUCCESS) return result;
    nvmlMemory_t share = {memory->total - memory->reserved, memory->free, memory->used};
    if (narrow(device, &share))
        *memory = (nvmlMemory_v2_t){memory->version, share.total, 0, share.free, share.used};
    return result;
}
