"""Builds the stand-in for libnvidia-ml, and sets what it reports."""

import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.requirements import require

NOT_SUPPORTED, FUNCTION_NOT_FOUND, GPU_IS_LOST, HANGS = 3, 13, 15, -1
MIG_ON, MIG_HIDDEN = 1, 2
# An A100 of 80 GB: each profile's possible starts, its size in eighths, and its MiB.
_A100_PROFILES = {
    "1g.10gb": (range(7), 1, 9728),
    "2g.20gb": ((0, 2, 4), 2, 19968),
    "3g.40gb": ((0, 4), 4, 40192),
    "4g.40gb": ((0,), 4, 40192),
    "7g.80gb": ((0,), 8, 80384),
}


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


@dataclass
class StandInSlice:
    """`card` is its parent's index. Its own number is its start, so the numbers have gaps."""

    card: int
    start: int
    uuid: str
    profile: str
    used_mib: int = 37

    @property
    def place(self):
        """As the card of a process."""
        return self.card + 256 * (self.start + 1)


def _slice_rows(cards, slices):
    taken = set()
    for each in slices:
        starts, size, mib = _A100_PROFILES[each.profile.rpartition("c.")[2]]
        eighths = {(each.card, each.start + n) for n in range(size)}
        if not cards[each.card].mig or each.start not in starts or eighths & taken:
            raise ValueError(f"no card could be cut into {each}")
        taken |= eighths
        name = f"{cards[each.card].model} MIG {each.profile}"
        yield each.card, each.start, each.uuid, mib, each.used_mib, name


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
            ["cc", "-shared", "-fPIC", "-Wall", "-Werror", "-o", self.library, source, "-ldl"],
            check=True,
        )

    def show(self, cards, *, slices=(), processes=(), xids=()):
        """Processes are (card, PID, MiB), and Xids (card, code). Xids add to those shown before."""
        earlier = self.state.read_text().splitlines() if self.state.exists() else []
        lines = [line for line in earlier if line.startswith("xid")]
        for kind, rows in (
            ("card", [vars(card).values() for card in cards]),
            ("slice", _slice_rows(cards, slices)),
            ("process", processes),
            ("xid", xids),
        ):
            lines += [" ".join(map(str, [kind, *row])) for row in rows]
        (self.folder / "next").write_text("".join(f"{line}\n" for line in lines))
        (self.folder / "next").replace(self.state)

    def tell(self, name, number):
        """Sets one of the driver's answers.

        `driver` is the driver's major version, which is 580 at first. `cuda` is the version of
        CUDA, `busy` is the utilisation, and a cgroup's name is that cgroup's limit in MiB.
        The stand-in for CUDA reads `cuda` too, and the names in tests/limiter/standin.py.
        """
        self.state.with_name(f"state.{name}").write_text(str(number))

    def unload(self):
        self.state.unlink(missing_ok=True)
