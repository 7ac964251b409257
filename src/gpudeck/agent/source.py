"""Where readings of cards come from.

This module and `nvml` need nothing but nvidia-ml-py, so they can be checked on a bare GPU machine.
"""

from dataclasses import dataclass
from typing import Protocol


class SourceError(Exception):
    """The driver, or one card, did not answer properly."""


@dataclass(frozen=True)
class Reading:
    uuid: str
    index: int
    model: str
    pci_address: tuple[int, ...]
    """Domain, bus and device."""
    memory_mib: int
    reserved_mib: int = 0


class CardSource(Protocol):
    """Calls may block for long, so they are made from threads."""

    def count(self) -> int: ...

    def read(self, index: int) -> Reading: ...
