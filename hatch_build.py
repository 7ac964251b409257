"""Adds the limiter to a wheel, where there is a C compiler."""

import platform
import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_STRIP = "-s"


class Limiter(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        package = Path(self.root, "src", "gpudeck", "limiter")
        building = runpy.run_path(str(package / "building.py"))
        self._scratch = tempfile.TemporaryDirectory()
        folder = package if version == "editable" else Path(self._scratch.name)
        try:
            built = building["build"](folder, _STRIP)
        except building["CannotBuild"] as error:
            self.app.display_warning(f"The limiter will be absent: {error}")
            return
        try:
            built += building["cross_build"](folder, _STRIP)
        except building["CannotBuild"] as error:
            self.app.display_warning(f"The limiter will be absent for other machines: {error}")
        if version != "editable":
            build_data["pure_python"] = False
            build_data["tag"] = f"py3-none-manylinux2014_{platform.machine()}"
            for library in built:
                build_data["force_include"][str(library)] = f"gpudeck/limiter/{library.name}"
