"""Each kind of memory that a program can allocate, and how to free it."""

from collections.abc import Callable
from ctypes import byref, c_float, c_size_t, c_uint64, c_void_p, sizeof
from dataclasses import dataclass

from gpudeck.limiter.probe import declarations as nvidia
from gpudeck.limiter.probe.card import Card
from gpudeck.limiter.probe.declarations import MIB
from gpudeck.limiter.probe.routes import Route

# At this width, an array of 4 GiB is still within every card's limit on height.
_ARRAY_WIDTH = 16384


class Allocation:
    """Remembers how to undo each call, so that even a refused allocation leaves nothing behind."""

    def __init__(self, card: Card, route: Route, mib: int) -> None:
        self.card = card
        self.call = route.call
        self.size_bytes = mib * MIB
        # An array has no address, so its pointer stays 0.
        self.pointer = c_uint64()
        self._undoing: list[tuple[str, tuple[object, ...]]] = []

    def undo_with(self, symbol: str, *arguments: object) -> None:
        self._undoing.append((symbol, arguments))

    def free(self) -> None:
        while self._undoing:
            symbol, arguments = self._undoing.pop()
            self.call(symbol, *arguments)


@dataclass(frozen=True)
class Kind:
    name: str
    take: Callable[[Allocation], None]
    attribute: int | None = None
    """The attribute by which a card says whether it supports this kind."""


def _linear(memory: Allocation) -> None:
    memory.call("cuMemAlloc_v2", byref(memory.pointer), memory.size_bytes)
    memory.undo_with("cuMemFree_v2", memory.pointer)


def _pitched(memory: Allocation) -> None:
    rows = memory.size_bytes // MIB
    pitch = c_size_t()
    memory.call("cuMemAllocPitch_v2", byref(memory.pointer), byref(pitch), MIB, rows, 4)
    memory.undo_with("cuMemFree_v2", memory.pointer)


def _managed(memory: Allocation) -> None:
    flags = nvidia.CU_MEM_ATTACH_GLOBAL
    memory.call("cuMemAllocManaged", byref(memory.pointer), memory.size_bytes, flags)
    memory.undo_with("cuMemFree_v2", memory.pointer)


def _array(memory: Allocation) -> None:
    height = memory.size_bytes // (_ARRAY_WIDTH * sizeof(c_float))
    shape = nvidia.ArrayShape(_ARRAY_WIDTH, height, nvidia.CU_AD_FORMAT_FLOAT, 1)
    array = c_void_p()
    memory.call("cuArrayCreate_v2", byref(array), byref(shape))
    memory.undo_with("cuArrayDestroy", array)


def _virtual(memory: Allocation) -> None:
    location = _location_of(memory.card)
    properties = nvidia.AllocationProperties(nvidia.CU_MEM_ALLOCATION_TYPE_PINNED, 0, location)
    granule = c_size_t()
    minimum = nvidia.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    memory.call("cuMemGetAllocationGranularity", byref(granule), byref(properties), minimum)
    size_bytes = memory.size_bytes + -memory.size_bytes % granule.value
    handle = c_uint64()
    memory.call("cuMemCreate", byref(handle), size_bytes, byref(properties), 0)
    memory.undo_with("cuMemRelease", handle)
    memory.call("cuMemAddressReserve", byref(memory.pointer), size_bytes, 0, 0, 0)
    memory.undo_with("cuMemAddressFree", memory.pointer, size_bytes)
    memory.call("cuMemMap", memory.pointer, size_bytes, 0, handle, 0)
    memory.undo_with("cuMemUnmap", memory.pointer, size_bytes)
    access = nvidia.Access(location, nvidia.CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
    memory.call("cuMemSetAccess", memory.pointer, size_bytes, byref(access), 1)


def _async(memory: Allocation) -> None:
    pool = c_void_p()
    memory.call("cuDeviceGetDefaultMemPool", byref(pool), memory.card.device)
    # A pool may keep freed memory until it is trimmed.
    memory.undo_with("cuMemPoolTrimTo", pool, 0)
    memory.call("cuMemAllocAsync", byref(memory.pointer), memory.size_bytes, memory.card.stream)
    _undo_in_stream(memory)


def _pool(memory: Allocation) -> None:
    location = _location_of(memory.card)
    properties = nvidia.PoolProperties(nvidia.CU_MEM_ALLOCATION_TYPE_PINNED, 0, location)
    pool = c_void_p()
    memory.call("cuMemPoolCreate", byref(pool), byref(properties))
    memory.undo_with("cuMemPoolDestroy", pool)
    stream = memory.card.stream
    memory.call("cuMemAllocFromPoolAsync", byref(memory.pointer), memory.size_bytes, pool, stream)
    _undo_in_stream(memory)


def _undo_in_stream(memory: Allocation) -> None:
    """Undoing runs backwards, so the free comes before the wait."""
    memory.undo_with("cuStreamSynchronize", memory.card.stream)
    memory.undo_with("cuMemFreeAsync", memory.pointer, memory.card.stream)


def _location_of(card: Card) -> nvidia.Location:
    return nvidia.Location(nvidia.CU_MEM_LOCATION_TYPE_DEVICE, card.device)


LINEAR = Kind("linear", _linear)
MANAGED = Kind("managed", _managed, nvidia.CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY)
KINDS = (
    LINEAR,
    Kind("pitched", _pitched),
    MANAGED,
    Kind("array", _array),
    Kind("virtual", _virtual, nvidia.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED),
    Kind("async", _async, nvidia.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED),
    Kind("pool", _pool, nvidia.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED),
)


def take_linear(card: Card, mib: int) -> Allocation:
    memory = Allocation(card, card.dlsym, mib)
    LINEAR.take(memory)
    return memory
