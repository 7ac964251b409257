"""The limiter's files. It finds them from its own path, as `lib/`, `share/` and `usage/`."""

import sys
from pathlib import Path

BUILT = Path(__file__).parent
LIBRARY = "limiter.so"
# Where a pod has them.
MOUNTED_AT = "/.gpudeck"
PRELOAD_FILE = "ld.so.preload"
CARDS_FILE, MEMORY_FILE, LEDGER_FILE = "cards", "memory-mib", "ledger"

# These two repeat c/nvidia.h and c/ledger.c.
NEWEST_KNOWN_CUDA = 13050
ALIVE_OFFSETS = range(0x677075640000, 0x677075650000)

ABSENT = "the limiter is absent, since gpudeck was installed without a C compiler for Linux"


def is_built() -> bool:
    return (BUILT / LIBRARY).is_file()


def copy_into_pod() -> None:
    """`gpudeck-limiter FOLDER CONTAINER...`, which is a pod's init container.

    It is a program of its own, since it has to start within the memory limit of any container.
    """
    if len(sys.argv) < 3 or sys.argv[1].startswith("-"):
        sys.exit("usage: gpudeck-limiter FOLDER CONTAINER...")
    if not is_built():
        sys.exit(f"error: {ABSENT}")
    folder, containers = Path(sys.argv[1]), sys.argv[2:]
    try:
        _put(folder / "lib" / LIBRARY, (BUILT / LIBRARY).read_bytes(), mode=0o755)
        _put(folder / PRELOAD_FILE, f"{MOUNTED_AT}/lib/{LIBRARY}\n".encode(), mode=0o644)
        for container in containers:
            # A container's processes may be of any users.
            _put(folder / "usage" / container / LEDGER_FILE, b"", mode=0o666)
    except OSError as error:
        sys.exit(f"error: cannot write in {folder}: {error.strerror}")


def _put(path: Path, content: bytes, *, mode: int) -> None:
    """An init container can run twice, and a file that may be in use is never replaced."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        fresh = path.with_name(f"{path.name}.new")
        fresh.write_bytes(content)
        fresh.chmod(mode)
        fresh.replace(path)
