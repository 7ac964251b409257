"""The cluster file, which describes simulated nodes for `demo`, `sandbox` and `plan`."""

import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from gpudeck.model import quantities
from gpudeck.model.cards import MAX_CARDS_PER_NODE, Card
from gpudeck.model.errors import InputError, quoted, suggestion
from gpudeck.model.settings import Settings
from gpudeck.model.taints import EFFECTS, NodeTaint, check_key

MAX_NODES = 20_000
_MAX_CARD_MIB = 1 << 24
_MAX_HOST_UNITS = 1 << 40
_NODE_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,55}[a-z0-9])?")


@dataclass(frozen=True)
class SimulatedNode:
    name: str
    cards: tuple[Card, ...]
    cpu_milli: int = 64_000
    memory_mib: int = 256 * 1024
    pods: int = 110
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[NodeTaint, ...] = ()

    @property
    def all_labels(self) -> dict[str, str]:
        """With those that a kubelet would add."""
        own = {"hostname": self.name, "os": "linux", "arch": "amd64"}
        return {f"kubernetes.io/{key}": value for key, value in own.items()} | dict(self.labels)


@dataclass(frozen=True)
class Cluster:
    nodes: tuple[SimulatedNode, ...]
    settings: Settings = field(default_factory=Settings)


def parse_cluster(document: object) -> Cluster:
    top = _mapping(document, ("v", "settings", "nodes"))
    if top.get("v", 1) not in (1, "1"):
        raise InputError(f"it has version {quoted(top['v'])}, and this gpudeck reads 1")
    with _at("settings"):
        settings = Settings.from_mapping(_mapping(top.get("settings", {})))
    with _at("nodes"):
        entries = _list(top.get("nodes"))
    nodes: dict[str, SimulatedNode] = {}
    for position, entry in enumerate(entries):
        with _at(f"nodes[{position}]"):
            for node in _nodes(entry):
                if nodes.setdefault(node.name, node) is not node:
                    raise InputError(f"the name {node.name} is used twice")
                if len(nodes) > MAX_NODES:
                    raise InputError(f"a cluster file may describe at most {MAX_NODES:,} nodes")
    return Cluster(tuple(nodes.values()), settings)


def _nodes(entry: object) -> Iterator[SimulatedNode]:
    node = _mapping(entry, ("name", "count", "cpu", "memory", "pods", "labels", "taints", "cards"))
    name = node.get("name")
    if not isinstance(name, str) or not _NODE_NAME.fullmatch(name):
        raise InputError("it needs a name of at most 57 lower-case letters, digits, '-' and '.'")
    with _at("cpu"):
        cpu_milli = quantities.to_milli(node.get("cpu", 64))
        if not 0 < cpu_milli < _MAX_HOST_UNITS:
            raise InputError(f"{quoted(node['cpu'])} is not a number of CPUs")
    with _at("memory"):
        memory_mib = _size_mib(node.get("memory", "256Gi"), most=_MAX_HOST_UNITS)
    with _at("pods"):
        pods = _count(node.get("pods", 110), most=100_000)
    with _at("labels"):
        labels = {key: _label(value) for key, value in _mapping(node.get("labels", {})).items()}
    with _at("taints"):
        taints = tuple(map(_taint, _list(node.get("taints", []))))
    with _at("count"):
        count = _count(node.get("count", 1), most=MAX_NODES)
    with _at("cards"):
        entries = _list(node.get("cards", []))
    kinds: list[Card] = []
    for position, card in enumerate(entries):
        with _at(f"cards[{position}]"):
            kinds += _cards(card)
            if len(kinds) > MAX_CARDS_PER_NODE:
                raise InputError(f"a node may have at most {MAX_CARDS_PER_NODE} cards")
    for each in [name] if count == 1 else (f"{name}-{n}" for n in range(count)):
        cards = tuple(replace(kind, uuid=_uuid(each, n), index=n) for n, kind in enumerate(kinds))
        yield SimulatedNode(each, cards, cpu_milli, memory_mib, pods, labels, taints)


def _taint(entry: object) -> NodeTaint:
    taint = _mapping(entry, ("key", "value", "effect"))
    key, effect = check_key(_label(taint.get("key", ""))), _label(taint.get("effect", "NoSchedule"))
    if effect not in EFFECTS:
        raise InputError(f"{quoted(effect)} is no effect; {suggestion(effect, EFFECTS)}")
    return NodeTaint(key, effect, _label(taint.get("value", "")))


def _cards(entry: object) -> list[Card]:
    card = _mapping(entry, ("model", "memory", "reserved", "count", "linkGroup", "numaNode"))
    for needed in ("model", "memory"):
        if card.get(needed) in (None, ""):
            raise InputError(f"it needs a {needed}, as in {{model: Tesla T4, memory: 15360Mi}}")
    with _at("model"):
        model = _label(card["model"])
    with _at("memory"):
        memory_mib = _size_mib(card["memory"], most=_MAX_CARD_MIB)
    with _at("reserved"):
        reserved = card.get("reserved", 0)
        reserved_mib = _size_mib(reserved, most=memory_mib - 1) if quantities.parse(reserved) else 0
    with _at("count"):
        count = _count(card.get("count", 1), most=MAX_CARDS_PER_NODE)
    groups = []
    for key in ("linkGroup", "numaNode"):
        with _at(key):
            groups.append(_count(card[key], most=MAX_CARDS_PER_NODE) if key in card else None)
    return [
        Card("", 0, model, memory_mib, reserved_mib, link_group=groups[0], numa_node=groups[1])
    ] * count


def _uuid(node: str, index: int) -> str:
    """The same in every run, so that `plan` and a sandbox name a card alike."""
    return f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{index}.{node}.gpudeck.io')}"


class _PlacedError(InputError):
    pass


@contextmanager
def _at(place: str) -> Iterator[None]:
    """Builds the path in `nodes[0].cards[1].memory: ...` as an error travels outwards."""
    try:
        yield
    except InputError as error:
        joint = "." if isinstance(error, _PlacedError) else ": "
        raise _PlacedError(f"{place}{joint}{error}") from None


def _mapping(value: object, keys: tuple[str, ...] = ()) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"expected a mapping{' with ' + ', '.join(keys) if keys else ''}")
    for key in value:
        if keys and key not in keys:
            raise InputError(f"unknown key {quoted(key)}; {suggestion(str(key), keys)}")
    return {str(key): each for key, each in value.items() if each is not None}


def _list(value: object) -> list[object]:
    if not isinstance(value, list):
        raise InputError("expected a list")
    return value


def _label(value: object) -> str:
    if isinstance(value, dict | list) or not str(value).isprintable():
        raise InputError(f"expected one line of text, not {quoted(value)}")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _count(value: object, *, most: int) -> int:
    if isinstance(value, str) and re.fullmatch("[0-9]{1,9}", value):
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or not 0 <= value <= most:
        raise InputError(f"expected a whole number from 0 to {most:,}, not {quoted(value)}")
    return value


def _size_mib(value: Any, *, most: int) -> int:
    size_bytes = quantities.parse(value)
    if size_bytes < quantities.MIB:
        raise InputError(f"{quoted(value)} is less than 1Mi; give a unit, as in 15360Mi or 16Gi")
    if (size_mib := quantities.to_mib(value)) > most:
        raise InputError(f"{quoted(value)} is more than {quantities.format_mib(most)}")
    return size_mib
