"""Compiles the limiter. A wheel's build loads this by its path, so it imports nothing of ours."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

SOURCES = Path(__file__).with_name("c")
LIBRARY = "limiter.so"
# This maps Linux's name for a kind of machine to Kubernetes' name.
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
OLDEST_GLIBC = {"x86_64": "GLIBC_2.2.5", "aarch64": "GLIBC_2.17"}
_LOADER_FUNCTIONS = ("dladdr", "dladdr1", "dlclose", "dlerror", "dlopen", "dlsym", "dlvsym")
_INHERIT = SOURCES / "inherit.c"
_FLAGS = (
    *("-std=gnu11", "-O2", "-Wall", "-Wextra", "-shared", "-fPIC", "-fvisibility=hidden"),
    # Fortified calls would need a newer glibc, and musl has none of them.
    *("-D_GNU_SOURCE", "-U_FORTIFY_SOURCE", "-Wl,-Bsymbolic-functions,--no-as-needed,-z,nodelete"),
    # Lazy binding would enter the loader while one of the limiter's mutexes is held.
    "-Wl,-z,now",
)


class CannotBuild(Exception):
    pass


def cross_built_name(architecture: str) -> str:
    return f"limiter-{architecture}.so"


def build(folder: Path, *flags: str) -> list[Path]:
    """Builds for this machine. The libraries need only glibc 2.17, wherever they are built."""
    machine = platform.machine()
    if sys.platform != "linux" or machine not in ARCHITECTURES:
        raise CannotBuild(f"it runs on Linux, on {' or '.join(ARCHITECTURES)}")
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory() as scratch:
        stub = _loader_stub(compiler, Path(scratch))
        return [
            _compile(compiler, folder / LIBRARY, [*_limiter_arguments(machine, stub), *flags]),
            _compile(compiler, folder / "inherit.so", [_INHERIT, stub, *flags]),
        ]


def cross_build(folder: Path, *flags: str) -> list[Path]:
    """Builds the limiter for each other kind of machine whose cross compiler is on the PATH."""
    libraries = []
    for machine, architecture in ARCHITECTURES.items():
        compiler = [f"{machine}-linux-gnu-gcc"]
        if machine != platform.machine() and shutil.which(compiler[0]):
            with tempfile.TemporaryDirectory() as scratch:
                arguments = _limiter_arguments(machine, _loader_stub(compiler, Path(scratch)))
                library = folder / cross_built_name(architecture)
                libraries.append(_compile(compiler, library, [*arguments, *flags]))
    return libraries


def _loader_stub(compiler: Sequence[str], scratch: Path) -> Path:
    """glibc 2.34 moved libdl's functions to new versions. Linking to a stub asks for no version."""
    source = scratch / "dl.c"
    source.write_text("\n".join(f"void {name}(void) {{}}" for name in _LOADER_FUNCTIONS))
    stub = scratch / "libdl.so.2"
    return _compile(compiler, stub, [source, "-fvisibility=default", f"-Wl,-soname,{stub.name}"])


def _limiter_arguments(machine: str, stub: Path) -> list[str | Path]:
    oldest = OLDEST_GLIBC[machine]
    versions = stub.with_name("versions")
    versions.write_text(
        f"{oldest} {{ global: dlsym; local: gpudeck_*; }}; GLIBC_2.34 {{ global: dlsym; }};"
    )
    sources = [source for source in sorted(SOURCES.glob("*.c")) if source != _INHERIT]
    return [*sources, stub, f'-DOLDEST_GLIBC="{oldest}"', f"-Wl,--version-script={versions}"]


def _compile(compiler: Sequence[str], library: Path, arguments: Sequence[str | Path]) -> Path:
    """Writes under another name first, since a process may have the old library mapped."""
    fresh = library.with_suffix(".new")
    try:
        ran = subprocess.run(
            [*compiler, *_FLAGS, "-o", fresh, *arguments], capture_output=True, text=True
        )
    except OSError:
        raise CannotBuild(f"there is no C compiler named {compiler[0]}") from None
    if ran.returncode:
        raise CannotBuild(f"{compiler[0]} failed: {ran.stderr}")
    return fresh.replace(library)
