"""Removing a simulated node once the command that ran on it has ended."""

import os
import select
import shutil
import time
from pathlib import Path

from aliquot.host import linux


def _wait_for_end(pid: int) -> None:
    try:
        select.select([linux.pidfd_open(pid)], [], [])
    except OSError:
        # Either it has ended already, or the kernel is older than 5.3.
        while Path(f"/proc/{pid}").exists():
            time.sleep(0.5)


def remove_after_exit(folder: Path) -> None:
    """Have the folder removed when this process ends, however it ends and whatever it has become."""
    watched = os.getpid()
    # Forking twice leaves the command no child that it does not know of.
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if os.fork() == 0:
            # Or a pipe from the command would stay open after it has closed its end.
            os.closerange(0, os.sysconf("SC_OPEN_MAX"))
            _wait_for_end(watched)
            shutil.rmtree(folder, ignore_errors=True)
    finally:
        os._exit(0)
