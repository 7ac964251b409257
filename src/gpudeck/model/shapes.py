"""Node shapes: the kinds of node that an autoscaler can add."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpudeck.model import fields
from gpudeck.model.errors import InputError
from gpudeck.model.fields import at
from gpudeck.model.simulated_nodes import CARD_KEYS, MACHINE_KEYS, SimulatedNode, parse_machine
from gpudeck.model.taints import check_label

_KEYS = ("name", *MACHINE_KEYS, "maxNodes")
_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,38}[a-z0-9])?")
_MAX_NODES = 5000


@dataclass(frozen=True)
class NodeShape:
    name: str
    machine: SimulatedNode
    """Its labels select the autoscaler's node group."""
    max_nodes: int

    def has(self, labels: Mapping[str, str]) -> bool:
        """Whether a node with these labels is of this shape."""
        return self.machine.labels.items() <= labels.items()


def parse_shapes(entries: Sequence[object]) -> tuple[NodeShape, ...]:
    shapes: list[NodeShape] = []
    for position, entry in enumerate(entries):
        with at(f"nodeShapes[{position}]"):
            shape = _shape(entry)
            for other in shapes:
                if other.name == shape.name:
                    raise InputError(f"the name {shape.name} is used twice")
                if other.has(shape.machine.labels) or shape.has(other.machine.labels):
                    raise InputError(f"its labels do not tell its nodes from those of {other.name}")
            shapes.append(shape)
    return tuple(shapes)


def without_unknown_keys(entry: Mapping[str, Any]) -> dict[str, Any]:
    """For a shape that a newer gpudeck has accepted."""
    cards = [{key: card[key] for key in CARD_KEYS if key in card} for card in entry["cards"]]
    return {key: entry[key] for key in _KEYS if key in entry} | {"cards": cards}


def _shape(entry: object) -> NodeShape:
    written = fields.mapping(entry, _KEYS)
    name = written.get("name")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InputError("it needs a name of at most 40 lower-case letters, digits, '-' and '.'")
    machine = parse_machine(written).named(name)
    if not machine.cards:
        raise InputError("it needs cards, as in [{model: Tesla T4, memory: 15360Mi, count: 4}]")
    if not machine.labels:
        raise InputError("it needs labels that select its node group, as in {pool: t4}")
    with at("labels"):
        for key, value in machine.labels.items():
            check_label(key, value)
        if "kubernetes.io/hostname" in machine.labels:
            raise InputError("kubernetes.io/hostname selects one node, and no node group")
    if "maxNodes" not in written:
        raise InputError("it needs maxNodes, the most nodes that there may be of it")
    with at("maxNodes"):
        return NodeShape(name, machine, fields.count(written["maxNodes"], most=_MAX_NODES))
