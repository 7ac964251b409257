import os
import shutil

import pytest

from gpudeck.agent.hardware.nvml import NvmlSource
from gpudeck.limiter.building import build
from tests.limiter.rig import Rig


class RealRig(Rig):
    def used_mib(self):
        return self.source.read(0).used_mib


@pytest.fixture(scope="package", autouse=True)
def source():
    if not shutil.which("nvidia-smi"):
        pytest.skip("it needs a real GPU")
    source = NvmlSource()
    assert source.count() > 0
    return source


@pytest.fixture(scope="package")
def built(tmp_path_factory):
    return build(tmp_path_factory.mktemp("built"))[0].parent


@pytest.fixture
def rig(source, built, tmp_path):
    rig = RealRig(built, tmp_path, os.environ | {"CUDA_VISIBLE_DEVICES": source.read(0).uuid})
    rig.source = source
    yield rig
    rig.close()
