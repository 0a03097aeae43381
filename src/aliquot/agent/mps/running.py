"""One planned server while it runs, with the thread that looks after it."""

import logging
import threading
import time
from contextlib import suppress
from pathlib import Path

from aliquot.agent.mps.files import PlannedServer
from aliquot.gpu.mps import ControlDaemon, MPSError
from aliquot.gpu.mps_service import Service

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25
_CLIENTS_SECONDS = 10
_BEFORE_KILL_SECONDS = 1.5
_DRAIN_SECONDS = 1


def _is_in_pod(pid: int, uid: str) -> bool:
    """systemd's cgroups spell the UID with underscores."""
    try:
        return uid in Path(f"/proc/{pid}/cgroup").read_text().replace("_", "-")
    except OSError:
        return False


class RunningServer:
    """Starting it raises MPSError or OSError. Afterwards it mends itself, and says so in `problem`."""

    def __init__(self, planned: PlannedServer, daemon: ControlDaemon) -> None:
        self.daemon = daemon
        self.problem = ""
        self.ceiling_confirmed = True
        self._planned = planned
        self._service = Service(daemon, multi_user=True)
        self._limited: tuple[int, int] | None = None
        self._stopped_clients: set[int] = set()
        self._stopping = threading.Event()
        try:
            self._service.start()
        except BaseException:
            self._service.stop(0)
            raise
        self._thread = threading.Thread(target=self._tend, daemon=True)
        self._thread.start()

    def follow(self, planned: PlannedServer) -> None:
        """Returns once a new member would get its whole share."""
        self._planned = planned
        self._limit()

    def _limit(self) -> None:
        wanted = self._service.starts, self._planned.ceiling_mib
        if wanted != self._limited and self._planned.ceiling_mib:
            self.ceiling_confirmed = self.daemon.limit_memory(self._planned.ceiling_mib)
        self._limited = wanted

    def _tend(self) -> None:
        while not self._stopping.is_set():
            try:
                self._service.tend(_LOOK_SECONDS)
                if self.daemon.running:
                    self._limit()
                    self.problem = ""
            except (MPSError, OSError) as error:
                log.error("%s: %s", self._planned.group, error)
                self.problem = str(error)
            with suppress(MPSError):
                self._stop_work_of_ending_pods()

    def _stop_work_of_ending_pods(self) -> None:
        """Until then a pod may finish its requests. A kill in the middle of a kernel could end the others."""
        due = [uid for uid, at in self._planned.ending.items() if time.time() > at - _BEFORE_KILL_SECONDS]
        clients = set(self.daemon.clients() if due else ())
        self._stopped_clients &= clients
        pids = {pid for pid in clients - self._stopped_clients if any(_is_in_pod(pid, uid) for uid in due)}
        if pids:
            self._stopped_clients.update(self.daemon.stop_work(pids, _DRAIN_SECONDS))

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
        self._service.stop(_CLIENTS_SECONDS)
