"""Helper processes that outlast the command that starts them, and end with their tenant."""

import os
import select
import signal
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from aliquot.host import linux

_ARGUMENTS_FIELD = 45
"""In /proc/PID/stat, counted from the field after the program's name."""


def _retitle(title: str) -> None:
    """Otherwise `pgrep -f train.py` would find the helper too."""
    with suppress(OSError, ValueError):
        Path("/proc/self/comm").write_text("aliquot")
        fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
        start, end = map(int, fields[_ARGUMENTS_FIELD : _ARGUMENTS_FIELD + 2])
        with Path("/proc/self/mem").open("r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), title.encode()[: end - start - 1].ljust(end - start, b"\0"), start)


def _close_all_but(kept: Collection[int]) -> None:
    """A pipe that stayed open here would keep whoever reads the program's output waiting."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in [int(entry.name) for entry in Path("/proc/self/fd").iterdir()]:
        if fd not in kept and fd != nothing:
            # The number stays taken, since an object from before the fork may yet close it.
            os.dup2(nothing, fd, inheritable=fd <= 2)


def detach(
    title: str, work: Callable[[], object], *, keep: Collection[int], prepare: Callable[[], object]
) -> None:
    """Does `work` in a copy of this process that is not its child, and has only the descriptors in `keep`.

    `prepare` has run in the copy when this returns. Raises OSError if there is no copy.
    """
    # A caller that ignores this signal hands that down, and then no child's status can be had.
    inherited = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if child := os.fork():
        failed = os.waitpid(child, 0)[1]
        signal.signal(signal.SIGCHLD, inherited)
        if failed:
            raise OSError("its helper process did not start")
        return
    status = 1
    try:
        os.setsid()
        _close_all_but(keep)
        _retitle(title)
        prepare()
        if not os.fork():
            work()
        status = 0
    finally:
        os._exit(status)


class Lifeline:
    """Tells a helper when the process that made this has ended, whatever program it has become."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.fds: list[int] = []
        """For the helper to keep."""
        with suppress(OSError):  # before Linux 5.3
            self.fds.append(linux.pidfd_open(self.pid))

    def ends_within(self, seconds: float) -> bool:
        waiting = select.poll()
        for fd in self.fds:
            waiting.register(fd, select.POLLIN)
        return bool(waiting.poll(seconds * 1000)) or not Path(f"/proc/{self.pid}").exists()
