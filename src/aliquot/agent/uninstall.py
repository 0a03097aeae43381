"""Removes the agent's files from a host."""

import shutil
import socket
from contextlib import suppress
from pathlib import Path

from aliquot.agent import state_mount
from aliquot.agent.mps.files import SHARED_FOLDER
from aliquot.agent.settings import LIB_FOLDER, RUN_FOLDER
from aliquot.core.errors import InputError
from aliquot.gpu import cdi
from aliquot.host.root import Root

# Node set-up outlives Aliquot, and `aliquot host revert` needs this record to undo it.
KEPT = "host"


def _is_served(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


def remove_files(host: Root, kubelet_folder: str) -> None:
    folders = (host / f"{kubelet_folder}/{name}" for name in ("device-plugins", "plugins_registry"))
    sockets = [path for folder in folders for path in folder.glob("aliquot-*.sock")]
    if any(map(_is_served, sockets)):
        raise InputError("the agent is still running on this node: use `helm uninstall`, which runs this")
    state_mount.unmount(host)
    for path in (
        *(host / cdi.FOLDER).glob("aliquot*.json"),
        *sockets,
        host / SHARED_FOLDER.parent / SHARED_FOLDER.name,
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
