"""What the stored formats have in common: JSON with a version, read strictly."""

from typing import Annotated, TypeVar

import msgspec

from gpudeck.model.errors import UnreadableRecord

# Bounded, so that no sum of stored sizes can overflow the ledger's 64-bit arrays.
Mebibytes = Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]
CardIndex = Annotated[int, msgspec.Meta(ge=0, le=1 << 16)]

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    v: int


def decode(text: str, kind: type[T], *, name: str, version: int) -> T:
    """Unknown fields are ignored: a format gains fields without a new version."""
    try:
        found = msgspec.json.decode(text, type=_Versioned).v
        if found == version:
            return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise UnreadableRecord(f"the {name} is damaged: {error}") from None
    raise UnreadableRecord(f"the {name} has version {found}, and this gpudeck reads {version}")
