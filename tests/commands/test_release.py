import shutil
import subprocess
from pathlib import Path

from grpc_tools import protoc

from gpudeck import __version__
from gpudeck.sandbox import binaries
from tests.lab import run

TOP = Path(__file__).parents[2]


async def test_actionlint_accepts_the_release_workflow():
    programs = await binaries.install("actionlint", ["actionlint==1.7.12"])
    ran = await run(programs / "actionlint", TOP / ".github" / "workflows" / "release.yaml")
    assert (ran.status, ran.out) == (0, "")


def test_make_image_uses_the_first_builder_that_works(tmp_path):
    def make_image(**builders):
        for name, script in builders.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        command = [shutil.which("make"), "--silent", "-C", TOP, "image"]
        return subprocess.run(command, env={"PATH": tmp_path}, capture_output=True, text=True)

    (tmp_path / "sed").symlink_to(shutil.which("sed"))
    assert "needs a working one of: docker podman buildah" in make_image(docker="exit 1").stderr
    built = make_image(podman='echo podman "$@"', buildah='echo buildah "$@"')
    assert built.stdout == f"podman build --tag gpudeck:{__version__} .\n"


def test_the_grpc_stubs_are_those_that_the_proto_files_generate(tmp_path):
    folder = Path("gpudeck/agent/kubelet/api")
    outputs = [f"--{kind}_out={tmp_path}" for kind in ("python", "pyi", "grpc_python")]
    protos = (TOP / "src" / folder).glob("*.proto")
    assert protoc.main(["protoc", f"-I{TOP / 'src'}", *outputs, *map(str, protos)]) == 0
    fresh, committed = (
        {each.name: each.read_text() for each in (root / folder).glob("*_pb2*")}
        for root in (tmp_path, TOP / "src")
    )
    assert fresh == committed, "run make generate"
