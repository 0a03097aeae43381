"""One overlap group's control daemon, kept in working order."""

import logging
import socket
import time
from contextlib import suppress

from aliquot.gpu.mps import ControlDaemon, MPSError
from aliquot.host.sockets import peer_pid, pinned

log = logging.getLogger(__name__)

LEAVE_SOCKET = "aliquot-leave"
"""In the pipe folder. A member that cannot drain connects, and waits until we hang up: see leaving.c."""

_LOOK_SECONDS = 2


class Service:
    """Terminates the work of members that are ending, and replaces a daemon that has died or failed.

    It belongs to one thread.
    """

    def __init__(self, daemon: ControlDaemon, *, multi_user: bool = False) -> None:
        self.daemon = daemon
        self.starts = 0
        self._multi_user = multi_user
        self._listener: socket.socket | None = None
        self._look_at = 0.0
        self._had_fault = False

    def start(self) -> None:
        self._listener = self._listener or self._listen()
        self.daemon.start(multi_user=self._multi_user)
        self.starts += 1

    def _listen(self) -> socket.socket:
        """Members can write in the folder, so no path in it is followed once the socket is there."""
        (path := self.daemon.pipes / LEAVE_SOCKET).unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(path))
        if self._multi_user:
            with pinned(path) as own:
                own.chmod(0o666)
        listener.listen(socket.SOMAXCONN)
        return listener

    def tend(self, seconds: float) -> None:
        """Returns after that long, or once it has answered a member. Raises MPSError if no daemon starts."""
        assert self._listener is not None
        self._listener.settimeout(seconds)
        with suppress(TimeoutError, MPSError), self._listener.accept()[0] as member:
            self.daemon.terminate([peer_pid(member)])
        if time.monotonic() >= self._look_at:
            self._look_at = time.monotonic() + _LOOK_SECONDS
            self._mend()

    def _mend(self) -> None:
        """A server mends itself once its clients have gone. One that lingers would keep new members out."""
        try:
            fault = self.daemon.has_fault()
        except MPSError:
            fault = False
        lasting, self._had_fault = fault and self._had_fault, fault
        if lasting or not self.daemon.running:
            log.warning("replacing the MPS control daemon in %s, which has failed", self.daemon.pipes)
            self._had_fault = False
            self.daemon.stop(1)
            self.start()

    def stop(self, patience: int | None) -> None:
        self.daemon.stop(patience)
        if self._listener:
            self._listener.close()
        self._listener = None
