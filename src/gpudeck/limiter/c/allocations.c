/* Linear, pitched, managed and array allocations: reserve, call the driver, then keep or cancel. */
#include "limiter.h"

#define PITCH_BYTES 512

/* The driver carves small allocations out of shared pages, and gives larger ones whole pages. */
static bool reserve_here(struct reservation *room, uint64_t bytes) {
    return reserve(room, current_card(), rounded_up(bytes, bytes > MIB ? 2 * MIB : 512));
}

static CUresult conclude(struct reservation room, CUresult result, enum kind kind, uint64_t key) {
    CUcontext context = NULL;
    if (result != CUDA_SUCCESS) {
        cancel(room);
    } else if (room.card) {
        CUDA(cuCtxGetCurrent, &context);
        hold(room, kind, key, room.bytes, context);
    }
    return result;
}

CUresult cuMemAlloc_v2(CUdeviceptr *pointer, size_t bytes) {
    struct reservation room;
    if (!reserve_here(&room, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = CUDA(cuMemAlloc_v2, pointer, bytes);
    return conclude(room, result, POINTER, result ? 0 : *pointer);
}

/* It is charged in full, though some of it may stay on the host. */
CUresult cuMemAllocManaged(CUdeviceptr *pointer, size_t bytes, unsigned flags) {
    struct reservation room;
    if (!reserve_here(&room, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = CUDA(cuMemAllocManaged, pointer, bytes, flags);
    return conclude(room, result, POINTER, result ? 0 : *pointer);
}

CUresult cuMemAllocPitch_v2(CUdeviceptr *pointer, size_t *pitch, size_t width, size_t height,
                            unsigned element_bytes) {
    struct reservation room;
    uint64_t expected_pitch = rounded_up(width, PITCH_BYTES);
    if (!reserve_here(&room, times(expected_pitch, height))) return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = CUDA(cuMemAllocPitch_v2, pointer, pitch, width, height, element_bytes);
    if (result == CUDA_SUCCESS && *pitch != expected_pitch) {
        cancel(room);
        if (!reserve_here(&room, times(*pitch, height))) {
            CUDA(cuMemFree_v2, *pointer);
            return CUDA_ERROR_OUT_OF_MEMORY;
        }
    }
    return conclude(room, result, POINTER, result ? 0 : *pointer);
}

/* Any of the three frees takes any pointer, from a pool or not. */
CUresult cuMemFree_v2(CUdeviceptr pointer) {
    struct holding *taken = take(POINTER, pointer);
    CUresult result = settle(taken, CUDA(cuMemFree_v2, pointer));
    pools_review(false);
    return result;
}

CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream stream) {
    struct holding *taken = take(POINTER, pointer);
    return settle(taken, CUDA(cuMemFreeAsync, pointer, stream));
}

CUresult cuMemFreeAsync_ptsz(CUdeviceptr pointer, CUstream stream) {
    struct holding *taken = take(POINTER, pointer);
    return settle(taken, CUDA(cuMemFreeAsync_ptsz, pointer, stream));
}

/* The compressed and video formats count as a byte a channel. */
static uint64_t channel_bytes(unsigned format) {
    switch (format) {
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT:
        return 4;
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF:
    case CU_AD_FORMAT_UNORM_INT16X1 ... CU_AD_FORMAT_UNORM_INT16X4:
    case CU_AD_FORMAT_SNORM_INT16X1 ... CU_AD_FORMAT_SNORM_INT16X4:
        return 2;
    default:
        return 1;
    }
}

static uint64_t extent(size_t size, unsigned level) { return size >> level ? size >> level : 1; }

static uint64_t array_bytes(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels) {
    /* The memory of these comes from cuMemCreate, and is charged there. */
    if (!shape || shape->Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)) return 0;
    bool depth_is_layers = shape->Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
    uint64_t elements = 0;
    for (unsigned level = 0; level < extent(levels, 0) && level < 32; level++) {
        uint64_t face = times(extent(shape->Width, level), extent(shape->Height, level));
        elements = plus(elements, times(face, extent(shape->Depth, depth_is_layers ? 0 : level)));
    }
    return times(elements, shape->NumChannels * channel_bytes(shape->Format));
}

CUresult cuArrayCreate_v2(CUarray *array, const CUDA_ARRAY_DESCRIPTOR *flat) {
    struct reservation room;
    CUDA_ARRAY3D_DESCRIPTOR shape = {0};
    if (flat)
        shape = (CUDA_ARRAY3D_DESCRIPTOR){flat->Width, flat->Height, 0, flat->Format,
                                          flat->NumChannels, 0};
    if (!reserve_here(&room, array_bytes(&shape, 1))) return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = CUDA(cuArrayCreate_v2, array, flat);
    return conclude(room, result, ARRAY, result ? 0 : (uintptr_t)*array);
}

CUresult cuArray3DCreate_v2(CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape) {
    struct reservation room;
    if (!reserve_here(&room, array_bytes(shape, 1))) return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = CUDA(cuArray3DCreate_v2, array, shape);
    return conclude(room, result, ARRAY, result ? 0 : (uintptr_t)*array);
}

CUresult cuMipmappedArrayCreate(CUmipmappedArray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape,
                                unsigned levels) {
    struct reservation room;
    if (!reserve_here(&room, array_bytes(shape, levels))) return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = CUDA(cuMipmappedArrayCreate, array, shape, levels);
    return conclude(room, result, ARRAY, result ? 0 : (uintptr_t)*array);
}

CUresult cuArrayDestroy(CUarray array) {
    struct holding *taken = take(ARRAY, (uintptr_t)array);
    return settle(taken, CUDA(cuArrayDestroy, array));
}

CUresult cuMipmappedArrayDestroy(CUmipmappedArray array) {
    struct holding *taken = take(ARRAY, (uintptr_t)array);
    return settle(taken, CUDA(cuMipmappedArrayDestroy, array));
}
