"""Removes the agent's files from a host."""

import shutil
from contextlib import suppress

from aliquot.agent.settings import LIB_FOLDER, RUN_FOLDER
from aliquot.gpu import cdi
from aliquot.host.root import Root

# Node set-up outlives Aliquot, and `aliquot host revert` needs this record to undo it.
KEPT = "host"


def remove_files(host: Root, kubelet_folder: str) -> None:
    for path in (
        *(host / cdi.FOLDER).glob("aliquot*.json"),
        *(host / f"{kubelet_folder}/device-plugins").glob("aliquot-*.sock"),
        *(host / RUN_FOLDER).glob("*"),
        *(path for path in (host / LIB_FOLDER).glob("*") if path.name != KEPT),
    ):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    for folder in (RUN_FOLDER, LIB_FOLDER):
        with suppress(OSError):
            (host / folder).rmdir()
