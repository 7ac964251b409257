"""Why a card, or all of a node's cards, are out of service."""

from enum import StrEnum
from typing import NamedTuple


class FaultCode(StrEnum):
    VANISHED = "Vanished"
    RETURNING = "Returning"
    XID = "Xid"
    NEEDS_RECOVERY = "NeedsRecovery"
    MIG_MODE = "MigMode"
    UNKNOWN_SIZE = "UnknownSize"
    UNREADABLE = "Unreadable"
    CORDONED = "Cordoned"
    NO_DRIVER = "NoDriver"
    OTHER = "Other"

    @classmethod
    def _missing_(cls, value: object) -> "FaultCode":
        """A newer agent may know more codes."""
        return cls.OTHER


class Fault(NamedTuple):
    code: FaultCode
    message: str


# A scheduler from before the codes acts on this message, so it may not be reworded.
VANISHED = Fault(FaultCode.VANISHED, "the card has vanished")
CORDONED = Fault(FaultCode.CORDONED, "cordoned")
MIG_MODE = Fault(FaultCode.MIG_MODE, "the card is in MIG mode")
