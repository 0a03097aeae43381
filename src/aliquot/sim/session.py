"""Becoming a command that runs on a simulated node."""

import os
import select
import shutil
import signal
import time
from collections.abc import Sequence
from pathlib import Path

from aliquot.core.errors import AliquotError
from aliquot.sim.node import SimulatedNode


class CannotRunError(AliquotError):
    """Exits as a shell does: 127 for a command that is not found, 126 for one that cannot run."""

    def __init__(self, program: str, error: OSError) -> None:
        super().__init__(f"cannot run {program}: {error.strerror}")
        self.exit_status = 127 if isinstance(error, FileNotFoundError) else 126


def _wait_for_end(pid: int) -> None:
    try:
        select.select([os.pidfd_open(pid)], [], [])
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


def become(node: SimulatedNode, command: Sequence[str]) -> None:
    """Replace this process, so that the command's status and signals need no passing on."""
    # Python ignores these two, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), node.environment())
    except OSError as error:
        raise CannotRunError(command[0], error) from error
