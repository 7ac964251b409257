"""A CUDA program that evaluates each line of its input and prints the result. Sizes are in MiB.

It needs only the standard library, so it runs in a pod and on a bare GPU machine too.
"""

import ctypes
import json
import sys
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

MIB = 1 << 20
DEVICE, HOST_NUMA = 1, 3
FLOAT = 0x20
library = ctypes.CDLL("libcuda.so.1")
held = []


class Driver:
    """Finds each call by dlsym, or else as the CUDA runtime does."""

    route = "dlsym"

    def __getattr__(self, symbol):
        if self.route == "dlsym":
            return library[symbol]
        name, _, suffixes = symbol.partition("_")
        version = 12050 if name == "cuCtxCreate" else 12000
        found = address(name, version, flags=2 * ("ptsz" in suffixes))
        return ctypes.CFUNCTYPE(c_int)(found)


cuda = Driver()


def address(name, version, flags=0):
    resolver, found = c_void_p(), c_void_p()
    library.cuGetProcAddress_v2(b"cuGetProcAddress", byref(resolver), 12000, c_uint64(0), None)
    resolve = ctypes.CFUNCTYPE(c_int)(resolver.value)
    resolve(name.encode(), byref(found), version, c_uint64(flags), None)
    return found.value


def start(device=0, route="dlsym"):
    cuda.route, context = route, c_void_p()
    return (
        cuda.cuInit(0)
        or cuda.cuDevicePrimaryCtxRetain(byref(context), device)
        or cuda.cuCtxSetCurrent(context)
    )


def memory():
    """Free and total."""
    free, total = c_size_t(), c_size_t()
    assert cuda.cuMemGetInfo_v2(byref(free), byref(total)) == 0
    return free.value // MIB, total.value // MIB


def size(mib):
    return c_size_t(int(mib * MIB))


def properties(place=DEVICE, number=0):
    """For cuMemCreate and for cuMemPoolCreate, which begin alike."""
    return (c_uint * 32)(1, 0, place, number)


def shape(width, height, *depth, flags=0):
    sizes = (width, height, *depth)
    return (c_uint64 * 5)(*sizes, FLOAT | 1 << 32, flags)


def new_pool():
    pool = c_void_p()
    assert cuda.cuMemPoolCreate(byref(pool), properties()) == 0
    return pool


def take(mib, kind="linear"):
    """The driver's result. What was taken is kept until `free`."""
    out = c_uint64()
    kind, _, form = kind.partition("_")
    form = f"_{form}" if form else ""
    if kind in ("linear", "managed", "pitched"):
        undo = [lambda: cuda.cuMemFree_v2(out)]
        if kind == "linear":
            result = cuda.cuMemAlloc_v2(byref(out), size(mib))
        elif kind == "managed":
            result = cuda.cuMemAllocManaged(byref(out), size(mib), 1)
        else:
            result = cuda.cuMemAllocPitch_v2(
                byref(out), byref(c_size_t()), size(1), c_size_t(mib), 4
            )
    elif kind == "array":
        undo = [lambda: cuda.cuArrayDestroy(out)]
        result = cuda.cuArrayCreate_v2(byref(out), shape(32768, mib * 8))
    elif kind == "volume":
        undo = [lambda: cuda.cuArrayDestroy(out)]
        result = cuda.cuArray3DCreate_v2(byref(out), shape(512, 512, mib))
    elif kind == "mipmap":
        undo = [lambda: cuda.cuMipmappedArrayDestroy(out)]
        result = cuda.cuMipmappedArrayCreate(byref(out), shape(512, 512, mib), 1)
    elif kind == "virtual":
        undo = [lambda: cuda.cuMemRelease(out)]
        result = cuda.cuMemCreate(byref(out), size(mib), properties(), c_uint64(0))
    else:
        undo = [
            lambda: getattr(cuda, f"cuMemFreeAsync{form}")(out, None),
            lambda: getattr(cuda, f"cuStreamSynchronize{form}")(None),
        ]
        if kind == "async":
            result = getattr(cuda, f"cuMemAllocAsync{form}")(byref(out), size(mib), None)
        else:
            pool = new_pool()
            undo.append(lambda: cuda.cuMemPoolDestroy(pool))
            allocate = getattr(cuda, f"cuMemAllocFromPoolAsync{form}")
            result = allocate(byref(out), size(mib), pool, None)
    if result == 0:
        held.append((out, undo))
    return result


def free():
    """All that is held."""
    while held:
        for step in held.pop()[1]:
            assert step() == 0


def reserve_addresses(mib):
    start = c_uint64()
    zero = c_uint64(0)
    assert cuda.cuMemAddressReserve(byref(start), size(mib), zero, zero, zero) == 0
    return start.value


def map_and_release(start, mib):
    """Only the mapping then keeps the memory."""
    if result := take(mib, "virtual"):
        return result
    zero = c_uint64(0)
    assert cuda.cuMemMap(c_uint64(start), size(mib), zero, held[-1][0], zero) == 0
    return held.pop()[1][0]()


def main():
    for line in sys.argv[1:] or sys.stdin:
        print(json.dumps(eval(line, globals()), default=repr), flush=True)


if __name__ == "__main__":
    main()
