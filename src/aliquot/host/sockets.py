"""Who is at the other end of a Unix socket."""

import socket
import struct

_CREDENTIALS = struct.Struct("3i")


def peer_pid(connection: socket.socket) -> int:
    """As our PID namespace numbers it, or 0 if it is outside that."""
    pid: int = _CREDENTIALS.unpack(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )[0]
    return pid
