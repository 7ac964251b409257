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
        """Reads an unknown code as OTHER, since a newer agent may know more codes."""
        return cls.OTHER


class Fault(NamedTuple):
    code: FaultCode
    message: str


VANISHED = Fault(FaultCode.VANISHED, "the card has vanished")
CORDONED = Fault(FaultCode.CORDONED, "cordoned")
MIG_MODE = Fault(FaultCode.MIG_MODE, "the card is in MIG mode")
