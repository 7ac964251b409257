"""What the leader has learnt about a shape. A new leader reads it, and so repeats no mistake."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from enum import StrEnum
from typing import Annotated, NamedTuple, Self

import msgspec

from gpudeck.model import records
from gpudeck.model.cards import Card, model_matches
from gpudeck.model.errors import UnreadableRecord
from gpudeck.model.quantities import format_mib
from gpudeck.model.shapes import NodeShape

CONFIG_MAP = "gpudeck-autoscaling"
# gpudeck stops asking for a shape after this many nodes in a row were bought in vain.
MOST_FAILURES = 3

Time = Annotated[datetime, msgspec.Meta(tz=True)]


class Cause(StrEnum):
    NO_NODE_CAME = "NoNodeCame"
    NODE_NOT_USABLE = "NodeNotUsable"


class Measurement(msgspec.Struct, frozen=True, rename="camel"):
    """What a real node of the shape had for GPU pods."""

    cards: tuple[Card, ...]
    cpu_milli: records.Mebibytes
    memory_mib: records.Mebibytes = msgspec.field(name="memoryMiB")

    def __str__(self) -> str:
        kinds = Counter((card.model, card.usable_mib) for card in self.cards)
        cards = (f"{count} {model} of {format_mib(mib)}" for (model, mib), count in kinds.items())
        return (
            f"{', '.join(cards)}, {self.cpu_milli / 1000:g} CPUs and {format_mib(self.memory_mib)}"
        )

    def applied_to(self, shape: NodeShape) -> NodeShape:
        machine = replace(
            shape.machine,
            cards=self.cards,
            cpu_milli=min(self.cpu_milli, shape.machine.cpu_milli),
            memory_mib=min(self.memory_mib, shape.machine.memory_mib),
        )
        return replace(shape, machine=machine)

    def lacks_cards_of(self, shape: NodeShape) -> bool:
        stated = shape.machine.cards
        return len(self.cards) < len(stated) or any(
            real.memory_mib < card.memory_mib or not model_matches(card.model, real.model)
            for real, card in zip(self.cards, stated, strict=False)
        )


class Setback(msgspec.Struct, frozen=True):
    cause: Cause
    message: str
    at: Time
    until: Time | None
    """This is None if gpudeck has stopped asking for good."""
    failures: int = 0
    """How many of the latest setbacks in a row had a node bought for them."""
    node: str = ""
    """The node that was not usable."""

    def __str__(self) -> str:
        """In a message, this text follows the shape's name."""
        if self.until:
            return f"is paused until {self.until:%H:%M:%S} UTC, as {self.message}"
        return f"is stopped after {self.failures} tries, as {self.message}"


class ShapeStatus(records.Record, frozen=True, omit_defaults=True, rename="camel"):
    NAME = "shape's status"

    definition: str
    """A hash of the shape. A status that was stored for another definition is ignored."""
    measured: Measurement | None = None
    setback: Setback | None = None
    unfinished_gangs: dict[str, int] = msgspec.field(default_factory=dict)
    """How often each waiting gang got only some of its nodes."""

    @classmethod
    def of(cls, shape: NodeShape, stored: Mapping[str, str]) -> Self:
        """`stored` is the ConfigMap's data."""
        blank = cls(1, _definition(shape))
        with suppress(KeyError, UnreadableRecord):
            status = cls.decode(stored[shape.name])
            return status if status.definition == blank.definition else blank
        return blank

    def corrected(self, shape: NodeShape) -> NodeShape:
        return self.measured.applied_to(shape) if self.measured else shape

    def has_failed(self, gang: str) -> bool:
        return self.unfinished_gangs.get(gang, 0) >= MOST_FAILURES

    def pause(self, now: datetime) -> Setback | None:
        """Returns the setback that keeps the shape from being asked for now, if there is one."""
        setback = self.setback
        return setback if setback and (setback.until is None or now < setback.until) else None


class ShapeReport(NamedTuple):
    name: str
    nodes: int
    max_nodes: int
    placeholders: int
    is_paused: bool


def _definition(shape: NodeShape) -> str:
    """The hash is stored, so the fields that it covers must not change."""
    machine = shape.machine
    cards = [(card.model, card.memory_mib, card.reserved_mib) for card in machine.cards]
    stated = machine.labels, machine.taints, machine.cpu_milli, machine.memory_mib, cards
    return hashlib.sha256(msgspec.json.encode(stated, order="sorted")).hexdigest()[:16]
