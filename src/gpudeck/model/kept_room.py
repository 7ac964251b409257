"""Room that is kept for pods which are not bound yet, as the leader tells the commands of it."""

from enum import StrEnum
from typing import Self

import msgspec
from msgspec import field

from gpudeck.model import records
from gpudeck.model.grants import Share

KEPT_ROOM_ANNOTATION = "gpudeck.io/gathered"


class Purpose(StrEnum):
    GATHERING = "gathering"
    PREEMPTION = "preemption"
    GANG = "gang"
    NEW_NODE = "new-node"
    DEFRAG = "defrag"
    BINDING = "binding"


class KeptRoom(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    pod: str
    """A UID. For defrag it may be empty, or that of the pod whose replacement is to come."""
    node: str
    shares: tuple[Share, ...]
    cpu_milli: records.Mebibytes = 0
    memory_mib: records.Mebibytes = field(name="memoryMiB", default=0)
    purpose: str = Purpose.GATHERING
    """A newer leader may know more purposes than `Purpose` has."""


class KeptRooms(msgspec.Struct, frozen=True, omit_defaults=True):
    v: int
    gathered: tuple[KeptRoom, ...] = field(name="rooms")
    held: tuple[KeptRoom, ...] = ()
    """Apart from `gathered`, since older commands take all of that to be gathered."""

    @classmethod
    def decode(cls, text: str) -> Self:
        return records.decode(text, cls, name="record of kept room", version=1)

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()
