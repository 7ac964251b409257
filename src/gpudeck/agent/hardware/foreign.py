"""How much of a card is held by processes that the ledger does not count. Pure."""

from collections.abc import Callable

from gpudeck.agent.hardware.source import Reading

# The driver uses a little for each process that it attributes to none: 9 MiB, measured on an H100.
_UNBOOKED_MIB_PER_PROCESS = 32
# An idle slice shows some memory in use, about 15 MiB for each seventh of the card.
_SLICE_OVERHEAD_MIB = 128
_STEP_MIB = 64
_WORTH_PUBLISHING_MIB = 256


def foreign_mib(reading: Reading, is_counted: Callable[[int], bool], granted_mib: int) -> int:
    """`is_counted` tells whether a PID belongs to a pod that holds part of this card."""
    if reading.is_in_mig_mode:
        # Its slices are read by themselves.
        return 0
    used_mib = reading.used_mib - _SLICE_OVERHEAD_MIB * bool(reading.parent)
    listed_mib = sum(
        each.memory_mib for each in reading.processes or () if not is_counted(each.pid)
    )
    if reading.is_numa_node:
        # The rest is the kernel's cache and the pages of dead processes, which it frees on demand.
        return listed_mib
    if reading.processes is None:
        # Nobody can tell whose it is. Only what passes all the grants is surely another's.
        return max(0, used_mib - granted_mib)
    unlisted_mib = used_mib - sum(each.memory_mib for each in reading.processes)
    if unlisted_mib > _UNBOOKED_MIB_PER_PROCESS * (1 + len(reading.processes)):
        return listed_mib + unlisted_mib
    return listed_mib


def smoothed_mib(published_mib: int, previous_mib: int, latest_mib: int) -> int:
    """What to publish. Each change is a write to the Node, so few are made.

    A change has to last for two readings, since a pod that is just then allocating or exiting makes
    one reading disagree with itself.
    """
    low, high = sorted(-(-each // _STEP_MIB) * _STEP_MIB for each in (previous_mib, latest_mib))
    if low > published_mib:
        return low
    if high <= _STEP_MIB or published_mib - high >= _WORTH_PUBLISHING_MIB:
        return min(high, published_mib)
    return published_mib
