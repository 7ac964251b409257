"""The room that the leader is gathering, as it tells the commands on its Lease."""

from typing import Self

import msgspec

from gpudeck.model import records
from gpudeck.model.grants import Share

GATHERED_ANNOTATION = "gpudeck.io/gathered"
# The Lease is written every few seconds, so the record of a large gang names only this many.
MOST_CARDS_RECORDED = 512


class GatheredRoom(msgspec.Struct, frozen=True):
    pod: str
    """A UID."""
    node: str
    shares: tuple[Share, ...]


class Gathered(msgspec.Struct, frozen=True):
    v: int
    rooms: tuple[GatheredRoom, ...]

    @classmethod
    def decode(cls, text: str) -> Self:
        return records.decode(text, cls, name="record of gathered room", version=1)

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()
