"""The tests pull no image. They build gpudeck's, and make the others of this machine's files."""

import hashlib
import io
import json
import os
import platform
import re
import resource
import subprocess
import tarfile
import tempfile
from pathlib import Path

import gpudeck
from tests.limiter.standin import compile_c

WORKLOAD = "example.test/cuda:1"
PAUSE = "example.test/pause:1"
MUSL = "example.test/musl:1"
GPUDECK = "example.test/gpudeck"
KUBE_SCHEDULER = "example.test/kube-scheduler"
_TOP = Path(__file__).parents[2]
_AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"


def workload(folder, busybox):
    """Like a CUDA image, it asks for every card unless it is told otherwise."""
    links = {f"/bin/{name}": "/bin/busybox" for name in ("sh", "sleep", "env", "ls", "true")}
    config = {"Env": ["PATH=/bin", "NVIDIA_VISIBLE_DEVICES=all"], "Cmd": ["sleep", "1000000"]}
    return _archive(folder, WORKLOAD, config, {"/bin/busybox": Path(busybox)}, links)


def pause(folder, busybox):
    config = {"Cmd": ["/busybox", "sleep", "1000000"]}
    return _archive(folder, PAUSE, config, {"/busybox": Path(busybox)})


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
    """`make image`, over a Debian with Python. $GPUDECK_TEST_IMAGE may name an archive."""
    archive = folder / "gpudeck.tar"
    if archive.exists():
        return archive
    if given := os.environ.get("GPUDECK_TEST_IMAGE"):
        archive.symlink_to(Path(given).resolve())
        return archive
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        storage = Path(scratch, "storage.conf")
        storage.write_text(
            f'[storage]\ndriver = "vfs"\ngraphroot = "{scratch}/graph"\nrunroot = "{scratch}/run"\n'
        )
        # chroot isolation needs no network of its own, and works inside a container too.
        settings = {"CONTAINERS_STORAGE_CONF": str(storage), "BUILDAH_ISOLATION": "chroot"}

        def run(*command):
            ran = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
            assert ran.returncode == 0, ran.stdout[-3000:] + ran.stderr[-3000:]
            return ran.stdout.strip()

        suite, base = platform.freedesktop_os_release()["VERSION_CODENAME"], f"{scratch}/base.tar"
        packages = "ca-certificates,python3-venv,python-is-python3"
        run("mmdebstrap", "--variant=apt", f"--include={packages}", suite, base)
        working = run("buildah", "from", "scratch")
        run("buildah", "add", working, base, "/")
        # pip in the build has to trust whatever this machine does.
        run("buildah", "copy", working, _AUTHORITIES, _AUTHORITIES)
        variables = ("--env=PATH=/usr/sbin:/usr/bin", f"--env=PIP_CERT={_AUTHORITIES}")
        run("buildah", "config", *variables, working)
        run("buildah", "commit", "--rm", working, "localhost/base")
        tag, files = f"{GPUDECK}:{gpudeck.__version__}", resource.getrlimit(resource.RLIMIT_NOFILE)
        flags = f"--build-arg=BASE_IMAGE=localhost/base --ulimit=nofile={files[0]}:{files[1]}"
        run("make", "-C", _TOP, "image", "BUILDERS=buildah", f"IMAGE={tag}", f"IMAGE_ARGS={flags}")
        run("buildah", "push", tag, f"docker-archive:{archive}:{tag}")
    return archive


def _libraries(programs):
    listed = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=False).stdout
    paths = (Path(os.path.normpath(library)) for library in re.findall(r"(/\S+) \(0x", listed))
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
