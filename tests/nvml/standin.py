"""Builds the stand-in for libnvidia-ml, and sets what it reports."""

import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.requirements import require

NOT_SUPPORTED, FUNCTION_NOT_FOUND, GPU_IS_LOST, HANGS = 3, 13, 15, -1


@dataclass
class StandInCard:
    uuid: str
    bus: int
    total_mib: int = 16384
    reserved_mib: int = 0
    used_mib: int = 0
    mig: int = 0
    error: int = 0
    memory_error: int = 0
    memory_v2_error: int = 0
    linked_bus: int = -1
    recovery: int = 0
    """NVML's number for the recovery action, or -1 for a driver that has none."""
    numa_node: int = -1
    """Set if the card is a NUMA node of its own."""
    model: str = "Tesla T4"


def stand_in_cards(count, **fields):
    return [
        StandInCard(f"GPU-{n:08d}-0000-0000-0000-000000000000", n, **fields) for n in range(count)
    ]


class StandIn:
    def __init__(self, folder):
        require(shutil.which("cc"), "the stand-in for NVML needs a C compiler")
        self.folder = folder
        self.library = folder / "libnvidia-ml.so.1"
        self.state = folder / "state"
        source = Path(__file__).with_suffix(".c")
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-Wall", "-Werror", "-o", self.library, source], check=True
        )

    def show(self, cards, *, processes=(), xids=()):
        """Processes are (card, PID, MiB), and Xids (card, code). Xids add to those shown before."""
        earlier = self.state.read_text().splitlines() if self.state.exists() else []
        lines = [line for line in earlier if line.startswith("xid")]
        for kind, rows in (
            ("card", [vars(card).values() for card in cards]),
            ("process", processes),
            ("xid", xids),
        ):
            lines += [" ".join(map(str, [kind, *row])) for row in rows]
        (self.folder / "next").write_text("".join(f"{line}\n" for line in lines))
        (self.folder / "next").replace(self.state)

    def tell(self, name, number):
        """`cuda` is its version, `busy` its utilisation, and a cgroup's name that cgroup's MiB."""
        self.state.with_name(f"state.{name}").write_text(str(number))

    def unload(self):
        self.state.unlink(missing_ok=True)
