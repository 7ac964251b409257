"""`kubectl inspect gpushare`. Scripts parse the original's output, so its layout is kept."""

import argparse
import asyncio
import sys
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import NoReturn

from gpudeck.cli import snapshot
from gpudeck.cli.options import Connection
from gpudeck.dialects import gpushare
from gpudeck.dialects.gpushare import NO_CARD
from gpudeck.kube.errors import KubeError
from gpudeck.kube.objects import Node, Pod
from gpudeck.model import quantities
from gpudeck.model.errors import InputError


@dataclass(frozen=True)
class _Sheet:
    """One node, in gpushare's units. Each mapping is by card number."""

    node: Node
    unit: str
    sizes: dict[int, int]
    used: dict[int, int]
    pods: list[tuple[Pod, dict[int, int]]]

    @property
    def address(self) -> str:
        internal = (
            each.address for each in self.node.status.addresses if each.type == "InternalIP"
        )
        return next(internal, "unknown")

    @property
    def width(self) -> int:
        return max(self.sizes, default=-1) + 1


def main() -> NoReturn:
    parser = argparse.ArgumentParser(
        prog="kubectl inspect gpushare", description="Show each card's memory."
    )
    parser.add_argument("-d", "--d", action="store_true", help="list the pods too")
    parser.add_argument("--kubeconfig", type=Path)
    parser.add_argument("--context")
    # As in the original, flags end at the node's name.
    parser.add_argument("node", nargs=argparse.REMAINDER)
    flags = parser.parse_args()
    try:
        now = asyncio.run(_read(Connection(kubeconfig=flags.kubeconfig, context=flags.context)))
        print(render(now, node=next(iter(flags.node), None), details=flags.d), end="")
    except (KubeError, InputError) as error:
        print(f"Failed due to {error}", end="")
        sys.exit(1)
    sys.exit(0)


def render(now: snapshot.Snapshot, *, node: str | None = None, details: bool = False) -> str:
    nodes = [each for each in now.nodes if node in (None, each.metadata.name)]
    if node and not nodes:
        raise InputError(f'nodes "{node}" not found')
    by_node: dict[str, list[Pod]] = {}
    for pod in now.pods:
        by_node.setdefault(pod.spec.node_name, []).append(pod)
    sheets = []
    for each in nodes:
        pods = by_node.get(each.metadata.name, [])
        if sheet := _from_ledger(now, each, pods) or _from_capacity(each, pods):
            sheets.append(sheet)
    return _align(_details(sheets) if details else _summary(sheets))


async def _read(connection: Connection) -> snapshot.Snapshot:
    async with connection.client() as client:
        return await snapshot.of_live_cluster(client)


def _from_ledger(now: snapshot.Snapshot, node: Node, pods: list[Pod]) -> _Sheet | None:
    ledger, unit_mib = now.view.ledger, gpushare.unit_mib(now.settings)
    host = ledger.hosts[node.metadata.name]
    if not host.cards:
        return None
    sizes = {card.index: card.memory_mib // unit_mib for card in host.cards}

    def in_units(mib_by_card: dict[int, int]) -> dict[int, int]:
        """Rounded up, but a card that is full never looks more than full."""
        return {
            index: min(-(-mib // unit_mib), max(sizes.get(index, mib), mib // unit_mib))
            for index, mib in mib_by_card.items()
        }

    rows, total_mib = [], dict.fromkeys(sizes, 0)
    for pod in pods:
        held_mib = {}
        for charge in ledger.claims[pod.metadata.uid].charges:
            cards = [card for card in host.cards if charge.card in (card.uuid, card.index)]
            index = cards[0].index if cards else NO_CARD
            held_mib[index] = cards[0].memory_mib if cards and charge.whole else charge.memory_mib
            total_mib[index] = total_mib.get(index, 0) + held_mib[index]
        if held_mib:
            rows.append((pod, in_units(held_mib)))
    return _Sheet(node, now.settings.gpushare_unit, sizes, in_units(total_mib), rows)


def _from_capacity(node: Node, pods: list[Pod]) -> _Sheet | None:
    """A node that gpushare still runs. All that is known of its cards is their count and total."""
    total, count = (
        int(quantities.parse(node.status.allocatable.get(name, 0)))
        for name in (gpushare.MEMORY, gpushare.COUNT)
    )
    if total <= 0 or count <= 0:
        return None
    sizes = dict.fromkeys(range(count), total // count)
    rows = [
        (pod, held)
        for pod in pods
        if (held := gpushare.recorded_units(pod.metadata.annotations, pod.spec.containers))
    ]
    used: dict[int, int] = {}
    for _, held in rows:
        for index, units in held.items():
            used[index] = used.get(index, 0) + units
    return _Sheet(node, "MiB" if total // count > 100 else "GiB", sizes, used, rows)


def _summary(sheets: list[_Sheet]) -> str:
    width = max((sheet.width for sheet in sheets), default=0)
    has_pending = any(NO_CARD in sheet.used for sheet in sheets)
    heading = ["NAME", "IPADDRESS", *(f"GPU{index}(Allocated/Total)" for index in range(width))]
    heading += ["PENDING(Allocated)"] * has_pending + [
        f"GPU Memory({sheets[0].unit if sheets else ''})"
    ]
    rows = []
    for sheet in sheets:
        cells = [sheet.node.metadata.name, sheet.address]
        cells += [
            f"{sheet.used.get(index, 0)}/{sheet.sizes.get(index, 0)}" for index in range(width)
        ]
        cells += [str(sheet.used.get(NO_CARD, ""))] * has_pending
        rows.append(
            "\t".join([*cells, f"{sum(sheet.used.values())}/{sum(sheet.sizes.values())}"]) + "\n"
        )
    rule = "-" * (len(rows[0]) + 20) if rows else ""
    total = f"Allocated/Total GPU Memory In Cluster:\n{_cluster_total(sheets)}\t\n"
    return "\t".join(heading) + "\n" + "".join(rows) + rule + "\n" + total


def _details(sheets: list[_Sheet]) -> str:
    text, rule = "", ""
    for sheet in sheets:
        columns = [*range(sheet.width), *([NO_CARD] if NO_CARD in sheet.used else [])]
        titles = ["Pending" if index == NO_CARD else f"GPU{index}" for index in columns]
        rows = "".join(
            _cells(
                pod.metadata.name,
                pod.metadata.namespace,
                *(held.get(index, 0) for index in columns),
            )
            for pod, held in sorted(sheet.pods, key=lambda row: min(row[1]) % (sheet.width + 1))
        )
        used, size = sum(sheet.used.values()), sum(sheet.sizes.values())
        rule = rule or "-" * (len(rows) + 10)
        text += f"\nNAME:\t{sheet.node.metadata.name}\nIPADDRESS:\t{sheet.address}\n\n"
        text += _cells("NAME", "NAMESPACE", *(f"{title}(Allocated)" for title in titles)) + rows
        text += (
            _cells("Allocated :", f"{used} ({_percent(used, size)}%)")
            + _cells("Total :", f"{size} ")
            + rule
            + "\n"
        )
    return text + "\n\n" + _cells("Allocated/Total GPU Memory In Cluster:", _cluster_total(sheets))


def _cells(*cells: object) -> str:
    return "".join(f"{cell}\t" for cell in cells) + "\n"


def _cluster_total(sheets: list[_Sheet]) -> str:
    used = sum(sum(sheet.used.values()) for sheet in sheets)
    size = sum(sum(sheet.sizes.values()) for sheet in sheets)
    return f"{used}/{size} ({_percent(used, size)}%)"


def _percent(part: int, whole: int) -> int:
    # In floating point and then cut, since the original shows 29 of 100 as 28%.
    return int(part / whole * 100) if whole else 0


def _align(text: str) -> str:
    """As Go's tabwriter does: a column spans each unbroken run of lines that have a tab there."""
    lines = [line.split("\t") for line in text.split("\n")]
    for column in range(max(map(len, lines)) - 1):
        for has_cell, group in groupby(lines, key=lambda cells: len(cells) - 1 > column):
            run = list(group) if has_cell else []
            width = max((len(cells[column]) for cells in run), default=0) + 2
            for cells in run:
                cells[column] = cells[column].ljust(width)
    return "\n".join(map("".join, lines))
