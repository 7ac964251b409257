"""`gpudeck-limiter FOLDER CONTAINER...`, the init container of the pods that release 0.1 admitted.

A pod's spec cannot change, and its init containers run again after a reboot, with whichever image
has their tag by then. No new pod gets this init container.
"""

import sys
from pathlib import Path

from gpudeck.limiter.building import LIBRARY
from gpudeck.limiter.files import ABSENT, BUILT, CARDS_FILE, LEDGER_FILE, MEMORY_FILE, is_built

# Such a container has `lib`, `share` and `usage` side by side, and the library looks only in `lib`.
_LINKS = {CARDS_FILE: "share", MEMORY_FILE: "share", LEDGER_FILE: "usage"}


def install() -> None:
    if len(sys.argv) < 3 or sys.argv[1].startswith("-"):
        sys.exit("usage: gpudeck-limiter FOLDER CONTAINER...")
    if not is_built():
        sys.exit(f"error: {ABSENT}")
    folder, containers = Path(sys.argv[1]), sys.argv[2:]
    try:
        _put(folder / "lib" / LIBRARY, (BUILT / LIBRARY).read_bytes(), mode=0o755)
        _put(folder / "ld.so.preload", f"{folder}/lib/{LIBRARY}\n".encode(), mode=0o644)
        for name, home in _LINKS.items():
            if not (link := folder / "lib" / name).is_symlink():
                link.symlink_to(Path("..", home, name))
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
