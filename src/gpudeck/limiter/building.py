"""Compiles the limiter. A wheel's build loads this by its path, so it imports nothing of ours."""

import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

SOURCES = Path(__file__).with_name("c")
_OLDEST_GLIBC = {"x86_64": "GLIBC_2.2.5", "aarch64": "GLIBC_2.17"}
_FLAGS = (
    *("-std=gnu11", "-O2", "-Wall", "-Wextra", "-shared", "-fPIC", "-fvisibility=hidden"),
    # Fortified calls would need a newer glibc, and musl has none of them.
    *("-D_GNU_SOURCE", "-U_FORTIFY_SOURCE", "-Wl,-Bsymbolic-functions,--no-as-needed,-z,nodelete"),
)


class CannotBuild(Exception):
    pass


def build(folder: Path, *flags: str, machine: str = platform.machine()) -> list[Path]:
    """The libraries need no more than glibc 2.17, whichever they are built on."""
    if sys.platform != "linux" or machine not in _OLDEST_GLIBC:
        raise CannotBuild(f"it runs on Linux, on {' or '.join(_OLDEST_GLIBC)}")
    oldest, inherit = _OLDEST_GLIBC[machine], SOURCES / "inherit.c"
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # glibc 2.34 moved these into libc under new versions. Linking to a stub asks for none.
        stub, versions = scratch / "libdl.so.2", scratch / "versions"
        functions = (f"void {each}(void) {{}}" for each in ("dladdr", "dlopen", "dlsym", "dlvsym"))
        (scratch / "dl.c").write_text("\n".join(functions))
        _compile(stub, [scratch / "dl.c", "-fvisibility=default", f"-Wl,-soname,{stub.name}"])
        versions.write_text(
            f"{oldest} {{ global: dlsym; local: gpudeck_*; }}; GLIBC_2.34 {{ global: dlsym; }};"
        )
        limiter = [each for each in sorted(SOURCES.glob("*.c")) if each != inherit]
        own = (f'-DOLDEST_GLIBC="{oldest}"', f"-Wl,--version-script={versions}")
        return [
            _compile(folder / "limiter.so", [*limiter, stub, *own, *flags]),
            _compile(folder / "inherit.so", [inherit, stub, *flags]),
        ]


def _compile(library: Path, arguments: Sequence[str | Path]) -> Path:
    """Under another name first, since a process may have the old one mapped."""
    compiler, fresh = shlex.split(os.environ.get("CC") or "cc"), library.with_suffix(".new")
    try:
        ran = subprocess.run(
            [*compiler, *_FLAGS, "-o", fresh, *arguments], capture_output=True, text=True
        )
    except OSError:
        raise CannotBuild(f"there is no C compiler named {compiler[0]}") from None
    if ran.returncode:
        raise CannotBuild(f"{compiler[0]} failed: {ran.stderr}")
    return fresh.replace(library)
