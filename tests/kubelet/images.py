"""Images put together from this machine's own files, since the tests pull none."""

import hashlib
import io
import json
import os
import platform
import re
import subprocess
import sys
import sysconfig
import tarfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

import gpudeck
from tests.limiter.standin import compile_c

WORKLOAD = "example.test/cuda:1"
MUSL = "example.test/musl:1"
GPUDECK = "example.test/gpudeck"
KUBE_SCHEDULER = "example.test/kube-scheduler"
_UNUSED_STDLIB = re.compile(
    r"/(test|idlelib|tkinter|ensurepip|site-packages|dist-packages|config-[^/]*)/|\.opt-\d\.pyc$"
)


def workload(folder, busybox):
    """Like a CUDA image, it asks for every card unless it is told otherwise."""
    links = {f"/bin/{name}": "/bin/busybox" for name in ("sh", "sleep", "env", "ls", "true")}
    config = {"Env": ["PATH=/bin", "NVIDIA_VISIBLE_DEVICES=all"], "Cmd": ["sleep", "1000000"]}
    return _archive(folder, WORKLOAD, config, {"/bin/busybox": Path(busybox)}, links)


def musl(folder):
    """As Alpine is. Its one program stays."""
    source = "#include <unistd.h>\nint main(void) { return pause(); }"
    program = compile_c(folder / "stay", source=source, compiler="musl-gcc")
    loader = Path(f"/lib/ld-musl-{platform.machine()}.so.1")
    return _archive(folder, MUSL, {"Cmd": ["/stay"]}, {"/stay": program, str(loader): loader})


def kube_scheduler(folder, program, release):
    # It needs the dynamic loader, which ldd names only for a program with libraries.
    files = {"/usr/local/bin/kube-scheduler": program, **_libraries([program, "/bin/sh"])}
    config = {"Env": ["PATH=/usr/local/bin"]}
    return _archive(folder, f"{KUBE_SCHEDULER}:v{release}", config, files)


def gpudeck_itself(folder):
    """What the Dockerfile makes: Python, gpudeck, and its run-time dependencies alone."""
    python, stdlib = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    files = {str(python): python}
    files |= {
        str(path): path
        for path in stdlib.rglob("*")
        if not _UNUSED_STDLIB.search(f"/{path.relative_to(stdlib)}")
    }
    for distribution in _needed_by("gpudeck"):
        files |= {
            f"/app/{path}": Path(path.locate())
            for path in distribution.files
            if ".." not in path.parts
        }
    source = Path(gpudeck.__file__).parent
    files |= {f"/app/gpudeck/{path.relative_to(source)}": path for path in source.rglob("*.py")}
    files = {name: path for name, path in files.items() if path.is_file()}
    libraries = _libraries([python, *(path for path in files.values() if path.suffix == ".so")])
    files |= {f"/app/gpudeck/{path.relative_to(source)}": path for path in source.rglob("*.so")}
    # Those that the limiter and the stand-in for CUDA need.
    libraries |= _libraries([source / "limiter" / "limiter.so"])
    script = files["/bin/gpudeck-limiter"] = folder / "gpudeck-limiter"
    _, _, program = Path(sys.executable).with_name(script.name).read_text().partition("\n")
    script.write_text(f"#!{python}\n{program}")
    config = {
        "Env": ["PYTHONPATH=/app", "PATH=/bin"],
        "Entrypoint": [str(python), "-m", "gpudeck"],
        "User": "65532:65532",
    }
    return _archive(folder, f"{GPUDECK}:{gpudeck.__version__}", config, libraries | files)


def _needed_by(name, found=None):
    found = {} if found is None else found
    for requirement in map(Requirement, metadata.requires(name) or []):
        applies = not requirement.marker or requirement.marker.evaluate({"extra": ""})
        if applies and requirement.name not in found:
            found[requirement.name] = metadata.distribution(requirement.name)
            _needed_by(requirement.name, found)
    return found.values()


def _libraries(programs):
    listed = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=False).stdout
    paths = (Path(os.path.normpath(each)) for each in re.findall(r"(/\S+) \(0x", listed))
    return {str(path): path for path in paths}


def _archive(folder, tag, config, files, links=None):
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        for parent in sorted(
            {parent for name in [*files, *(links or {})] for parent in Path(name).parents[:-1]}
        ):
            _add(tar, str(parent), type=tarfile.DIRTYPE)
        for name, path in files.items():
            _add(tar, name, path.read_bytes(), mtime=int(path.stat().st_mtime))
        for name, target in (links or {}).items():
            _add(tar, name, type=tarfile.SYMTYPE, linkname=target)
    image = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": config,
        "rootfs": {
            "type": "layers",
            "diff_ids": [f"sha256:{hashlib.sha256(layer.getbuffer()).hexdigest()}"],
        },
    }
    path = folder / f"{re.sub('[/:]', '-', tag)}.tar"
    with tarfile.open(path, "w") as tar:
        _add(tar, "layer.tar", layer.getvalue())
        _add(tar, "config.json", json.dumps(image).encode())
        _add(
            tar,
            "manifest.json",
            json.dumps(
                [{"Config": "config.json", "RepoTags": [tag], "Layers": ["layer.tar"]}]
            ).encode(),
        )
    return path


def _add(tar, name, content=b"", **fields):
    entry = tarfile.TarInfo(name.lstrip("/"))
    for key, value in {"mode": 0o755, "size": len(content), **fields}.items():
        setattr(entry, key, value)
    tar.addfile(entry, io.BytesIO(content))
