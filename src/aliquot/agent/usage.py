"""Whose GPU processes these are, and how much memory is in use outside any grant."""

import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from aliquot.agent.holders import Holder
from aliquot.core.gpus import GPUProcess
from aliquot.core.quantities import MIB

STEP_MIB = 64
"""Memory outside grants is reported in steps, so that its every tremor is not a write to the API."""
_STATUS_LAG_SECONDS = 30
_CONTAINER_ID = re.compile(r"[0-9a-f]{64}")


def containers_of(process: Path) -> list[str]:
    """The IDs in a process's cgroup, which is the one thing about it that its container cannot disguise."""
    return _CONTAINER_ID.findall((process / "cgroup").read_text(errors="replace"))


class Usage:
    def __init__(self, proc: Path = Path("/proc")) -> None:
        self.by_tenant: dict[tuple[str, str], list[GPUProcess]] = {}
        """By `Holder.tenant` and GPU UUID."""
        self.owners: dict[int, Holder] = {}
        """By PID. A claim's tenant can have several."""
        self.strangers: dict[str, list[GPUProcess]] = {}
        """By UUID, the processes of no container that holds that GPU."""
        self._proc = proc
        self._unclaimed_since: dict[int, float] = {}

    def update(self, processes: Mapping[str, Sequence[GPUProcess]], holders: Sequence[Holder]) -> None:
        """Call it with each fresh reading."""
        now = time.monotonic()
        self.by_tenant, self.owners, self.strangers, unclaimed = {}, {}, {}, {}
        for uuid, running in processes.items():
            here = [holder for holder in holders if uuid in holder.gpus]
            owners = {each.pod.container_ids[each.container]: each for each in here if each.running}
            for process in running:
                try:
                    containers = containers_of(self._proc / str(process.pid))
                except OSError:
                    containers = []
                if owner := next((owners[each] for each in containers if each in owners), None):
                    self.by_tenant.setdefault((owner.tenant, uuid), []).append(process)
                    self.owners[process.pid] = owner
                    continue
                # A container is at work a little before its pod's status names it. And one reading proves
                # nothing: the process may have ended since, or be our own probe.
                unclaimed[process.pid] = since = self._unclaimed_since.get(process.pid, now)
                if now - since > (_STATUS_LAG_SECONDS if containers and here else 0):
                    self.strangers.setdefault(uuid, []).append(process)
        self._unclaimed_since = unclaimed

    def ungranted_mib(self, uuid: str) -> int:
        held = sum(process.memory or 0 for process in self.strangers.get(uuid, ()))
        return -(-held // (STEP_MIB * MIB)) * STEP_MIB
