"""Handing this process over to a user's command."""

import errno
import os
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from aliquot.core.errors import AliquotError, InputError


class CannotRunError(AliquotError):
    """Exits as a shell does: 127 for a command that is not found, 126 for one that cannot run."""

    def __init__(self, program: str, error: OSError) -> None:
        super().__init__(f"cannot run {program}: {error.strerror}")
        self.exit_status = 127 if isinstance(error, FileNotFoundError) else 126


def refuse_missing(program: str) -> None:
    """Raises now what `become` would raise later for a program that is not there."""
    folders = [""] if "/" in program else os.get_exec_path()
    if not any(os.path.lexists(Path(folder, program)) for folder in folders):
        raise CannotRunError(program, FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT)))


def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Replace this process, so that the command's status and signals need no passing on."""
    if not command[0]:
        raise InputError("the command is empty: name a program after --")
    # Python ignores these two, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        raise CannotRunError(command[0], error) from error
