"""Makes the package's own build compile the C libraries."""

import platform
import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeLibraries(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        native = runpy.run_path(str(Path(self.root, "native", "build.py")))
        native["build"](native["PACKAGE_OUTPUT"])
        glibc = native["OLDEST_GLIBC"].replace(".", "_")
        build_data["artifacts"].append("/src/aliquot/_native/")
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-manylinux_{glibc}_{platform.machine()}"
