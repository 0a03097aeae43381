"""Unix sockets that other processes make, answer at or could replace."""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aliquot.host import linux

_CREDENTIALS = struct.Struct("3i")


def peer_pid(connection: socket.socket) -> int:
    """As our PID namespace numbers it, or 0 if it is outside that."""
    pid: int = _CREDENTIALS.unpack(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )[0]
    return pid


@contextmanager
def pinned(path: Path) -> Iterator[Path]:
    """A short path to the file that is there now. A link is not followed."""
    handle = os.open(path, linux.O_PATH | os.O_NOFOLLOW)
    try:
        yield Path(f"/proc/self/fd/{handle}")
    finally:
        os.close(handle)
