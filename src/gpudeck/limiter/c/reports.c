/* Queries show the share as if it were the card, so that programs size themselves to it. */
#include "limiter.h"

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    CUresult result = CUDA(cuMemGetInfo_v2, free_bytes, total_bytes);
    struct card *card = result ? NULL : current_card();
    if (!card) return result;
    pools_review(false);
    uint64_t limit_bytes = current_limit(card, false);
    if (free_bytes) *free_bytes = smaller(*free_bytes, less(limit_bytes, ledger_total(card)));
    if (total_bytes) *total_bytes = smaller(*total_bytes, limit_bytes);
    return result;
}

CUresult cuDeviceTotalMem_v2(size_t *total_bytes, CUdevice device) {
    CUresult result = CUDA(cuDeviceTotalMem_v2, total_bytes, device);
    struct card *card = result ? NULL : card_of_device(device);
    if (card) *total_bytes = current_limit(card, false);
    return result;
}

/* False if the card has no limit below `memory->total`. */
static bool narrow(nvmlDevice_t device, nvmlMemory_t *memory) {
    char uuid[96];
    struct card *card = NVML(nvmlDeviceGetUUID, device, uuid, sizeof uuid) ? NULL : card_named(uuid);
    uint64_t limit_bytes = card ? current_limit(card, false) : 0;
    if (!card || plus(limit_bytes, 2 * MIB) > memory->total) return false;
    uint64_t free_bytes = smaller(memory->free, less(limit_bytes, ledger_total(card)));
    *memory = (nvmlMemory_t){limit_bytes, free_bytes, limit_bytes - free_bytes};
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
