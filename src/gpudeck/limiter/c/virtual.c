/* Virtual memory management. It names its card itself, and needs no current context. */
#include "limiter.h"

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    struct reservation room;
    if (!reserve(&room, properties ? card_at(&properties->location) : NULL, bytes))
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = CUDA(cuMemCreate, handle, bytes, properties, flags);
    if (result == CUDA_SUCCESS)
        hold(room, HANDLE, *handle, bytes, NULL);
    else
        cancel(room);
    return result;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    struct holding *taken = take(HANDLE, handle);
    return settle(taken, CUDA(cuMemRelease, handle));
}

CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    CUresult result = CUDA(cuMemMap, start, bytes, offset, handle, flags);
    if (result == CUDA_SUCCESS) hold_again(HANDLE, handle, MAPPING, start, bytes);
    return result;
}

/* One call may undo several mappings. */
CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) {
    struct holding *taken = take_mappings(start, bytes);
    return settle(taken, CUDA(cuMemUnmap, start, bytes));
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    CUresult result = CUDA(cuMemRetainAllocationHandle, handle, address);
    if (result == CUDA_SUCCESS) hold_again(MAPPING, (uintptr_t)address, HANDLE, *handle, 0);
    return result;
}
