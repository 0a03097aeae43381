"""Whose GPU processes these are, and how much memory is in use outside any grant."""

import os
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


class Usage:
    def __init__(self, proc: Path = Path("/proc")) -> None:
        self.by_tenant: dict[tuple[str, str], list[GPUProcess]] = {}
        """By `Holder.tenant` and GPU UUID."""
        self.strangers: dict[str, list[GPUProcess]] = {}
        """By UUID, the processes of no container that holds that GPU."""
        self._proc = proc
        self._unclaimed_since: dict[int, float] = {}

    def update(self, processes: Mapping[str, Sequence[GPUProcess]], holders: Sequence[Holder]) -> None:
        now = time.monotonic()
        self.by_tenant, self.strangers, unclaimed = {}, {}, {}
        for uuid, running in processes.items():
            here = [holder for holder in holders if uuid in holder.gpus]
            owners = {each.pod.container_ids[each.container]: each for each in here if each.running}
            for process in running:
                # The cgroup is the one thing about a process that its container cannot disguise.
                containers = self._containers_of(process.pid)
                if containers is None:
                    continue
                if owner := next((owners[each] for each in containers if each in owners), None):
                    self.by_tenant.setdefault((owner.tenant, uuid), []).append(process)
                    continue
                # A container is at work a little before its pod's status names it.
                unclaimed[process.pid] = since = self._unclaimed_since.get(process.pid, now)
                if not (containers and here) or now - since > _STATUS_LAG_SECONDS:
                    self.strangers.setdefault(uuid, []).append(process)
        self._unclaimed_since = unclaimed

    def ungranted_mib(self, uuid: str) -> int:
        held = sum(process.memory or 0 for process in self.strangers.get(uuid, ()))
        return -(-held // (STEP_MIB * MIB)) * STEP_MIB

    def _containers_of(self, pid: int) -> list[str] | None:
        """None for one of our own probes."""
        try:
            if self._is_ours(pid):
                return None
            return _CONTAINER_ID.findall((self._proc / f"{pid}/cgroup").read_text(errors="replace"))
        except OSError:
            return []

    def _is_ours(self, pid: int) -> bool:
        return f"\nPPid:\t{os.getpid()}\n" in (self._proc / f"{pid}/status").read_text(errors="replace")
