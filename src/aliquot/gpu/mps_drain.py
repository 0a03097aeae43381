"""Telling members of an overlap group that they are about to be killed. The other end is in leaving.c."""

import socket
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path

from aliquot.host.sockets import peer_pid, pinned

MEMBER_SOCKETS = "member-*"
"""In the pipe folder, one for each process. A byte asks it to drain, and it answers with one when it has."""


def _connect(path: Path, connection: socket.socket) -> None:
    """Members can write in the folder, so no link in it is followed."""
    with pinned(path) as address:
        connection.setblocking(False)
        connection.connect(str(address))


def drain(pipes: Path, pids: Collection[int], seconds: float) -> set[int]:
    """Those processes launch nothing more. Returns the ones whose work has ended within that time."""
    deadline, asked, drained = time.monotonic() + seconds, {}, set()
    with ExitStack() as stack:
        for path in pipes.glob(MEMBER_SOCKETS):
            with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
                _connect(path, connection)
                if (pid := peer_pid(connection)) in pids and pid not in asked:
                    connection.send(b"\n")
                    asked[pid] = stack.enter_context(connection.dup())
        for pid, connection in asked.items():
            with suppress(OSError):
                connection.settimeout(max(deadline - time.monotonic(), 0))
                if connection.recv(1):
                    drained.add(pid)
    return drained
