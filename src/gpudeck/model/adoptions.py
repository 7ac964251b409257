"""Where the kubelet's record of another system's pod differs from the pod's own annotations."""

from typing import Self

import msgspec

from gpudeck.model import records
from gpudeck.model.grants import Charge, Share

ADOPTIONS_ANNOTATION = "gpudeck.io/adopted"


class Adoptions(msgspec.Struct, frozen=True):
    v: int
    pods: dict[str, tuple[Share, ...]]
    """By UID: the pod's peak on each card that it really has."""

    @classmethod
    def of(cls, pods: dict[str, tuple[Share, ...]]) -> Self:
        return cls(v=1, pods=pods)

    @classmethod
    def decode(cls, text: str) -> Self:
        return records.decode(text, cls, name="record of adopted pods", version=1)

    def encode(self) -> str:
        return msgspec.json.encode(self, order="deterministic").decode()

    def charges(self) -> dict[str, tuple[Charge, ...]]:
        return {uid: tuple(each.charge for each in shares) for uid, shares in self.pods.items()}
