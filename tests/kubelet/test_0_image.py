"""It needs no cluster, so it builds the image while the other worker runs the control plane's."""

import json
import tarfile

import pytest


@pytest.mark.xdist_group("rest")
@pytest.mark.timeout(900)
def test_the_image_runs_gpudeck_and_not_as_root(image):
    with tarfile.open(image) as archive:
        (manifest,) = json.load(archive.extractfile("manifest.json"))
        config = json.load(archive.extractfile(manifest["Config"]))["config"]
    assert config["Entrypoint"] == ["gpudeck"]
    assert int(config["User"].partition(":")[0]) > 0
