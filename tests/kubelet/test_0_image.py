"""This file runs first, so that the image is built under the longer timeout of its test."""

import json
import tarfile

import pytest


@pytest.mark.timeout(900)
def test_the_image_runs_gpudeck_and_not_as_root(image):
    with tarfile.open(image) as archive:
        (manifest,) = json.load(archive.extractfile("manifest.json"))
        config = json.load(archive.extractfile(manifest["Config"]))["config"]
    assert config["Entrypoint"] == ["gpudeck"]
    assert int(config["User"].partition(":")[0]) > 0
