"""Traces in the openb format, from CSV as people and spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice, zip_longest

from gpudeck.model.cards import MAX_CARDS_PER_NODE
from gpudeck.model.errors import InputError, quoted

# A trace counts in thousandths of a card, so a replayed card has that many MiB.
CARD_MILLI = 1000
_MOST = 1 << 40
_TITLE_ROWS = 20


@dataclass(frozen=True, slots=True)
class TraceNode:
    name: str
    cpu_milli: int
    memory_mib: int
    cards: int
    model: str


@dataclass(frozen=True, slots=True)
class TracePod:
    name: str
    cpu_milli: int
    memory_mib: int
    cards: int
    card_milli: int
    models: tuple[str, ...] = ()

    @property
    def gpu_milli(self) -> int:
        return self.cards * self.card_milli


class _Row(dict[str, str]):
    def __init__(self, header: list[str], cells: list[str], place: str) -> None:
        if any(map(str.strip, cells[len(header) :])):
            raise InputError(f"{place}: the row has more cells than the header")
        super().__init__(zip_longest(header, map(str.strip, cells), fillvalue=""))
        self.place = place

    def number(self, column: str, most: int = _MOST) -> int:
        # As 4, 4.0 or 4.0E+00. Three digits after a point or a comma may be thousands.
        match = re.fullmatch(
            r"([0-9]{1,15})(?:[.,]0{1,2})?|([0-9]\.?[0-9]{0,15}[eE]\+?[0-9]{1,2})", self[column]
        )
        value = Fraction(match[1] or match[2]) if match else None
        if value is None or value.denominator != 1 or value > most:
            raise InputError(
                f"{self.place}: {column} is {quoted(self[column])}; "
                f"write a plain whole number, at most {most:,}"
            )
        return int(value)


def parse_nodes(text: str, source: str) -> list[TraceNode]:
    nodes: dict[str, TraceNode] = {}
    for row in _rows(text, source, ("sn", "cpu_milli", "memory_mib", "gpu", "model")):
        if not row["sn"] or row["sn"] in nodes:
            raise InputError(
                f"{row.place}: each node needs a name of its own, not {quoted(row['sn'])}"
            )
        cards = row.number("gpu", MAX_CARDS_PER_NODE)
        if cards and not row["model"]:
            raise InputError(
                f"{row.place}: the node has cards but no model; is it a row of totals?"
            )
        nodes[row["sn"]] = TraceNode(
            row["sn"], row.number("cpu_milli"), row.number("memory_mib"), cards, row["model"]
        )
    if not any(node.cards for node in nodes.values()):
        raise InputError(f"{source}: no node has a card")
    return list(nodes.values())


def parse_pods(text: str, source: str) -> list[TracePod]:
    pods = []
    for row in _rows(text, source, ("name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli")):
        cards = row.number("num_gpu", MAX_CARDS_PER_NODE)
        card_milli = row.number("gpu_milli", CARD_MILLI)
        if cards and not card_milli:
            raise InputError(
                f"{row.place}: num_gpu is {cards}, so gpu_milli has to be from 1 to {CARD_MILLI}"
            )
        models = tuple(
            sorted({model.strip() for model in row.get("gpu_spec", "").split("|")} - {"", "nan"})
        )
        pods.append(
            TracePod(
                row["name"],
                row.number("cpu_milli"),
                row.number("memory_mib"),
                cards,
                card_milli * bool(cards),
                models,
            )
        )
    if not pods:
        raise InputError(f"{source}: there are no pods under the header")
    return pods


def _rows(text: str, source: str, needed: tuple[str, ...]) -> Iterator[_Row]:
    """The header is the first line that has the needed columns, under any usual separator."""
    try:
        for separator in ",;\t|":
            reader = csv.reader(
                io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True
            )
            for cells in islice(reader, _TITLE_ROWS):
                header = [cell.strip().lower() for cell in cells]
                if set(needed) <= set(header):
                    if twice := [name for name in header if name and header.count(name) > 1]:
                        raise InputError(
                            f"{source}:{reader.line_num}: {quoted(twice[0])} appears twice"
                        )
                    for cells in reader:
                        if any(map(str.strip, cells)):
                            yield _Row(header, cells, f"{source}:{reader.line_num}")
                    return
    except csv.Error as error:
        raise InputError(f"{source}:{reader.line_num}: {error}") from None
    raise InputError(f"{source}: no line near the top has the columns {', '.join(needed)}")
