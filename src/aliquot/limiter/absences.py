"""Crediting processes whose memory a checkpoint from outside their tenant has taken off the card.

Such a process stands still in the driver and in NVML. If no other process of its tenant is on the card, its
record goes on charging it, so whoever reads the record and NVML takes that off.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from aliquot.core.gpus import GPUProcess
from aliquot.limiter.members import owner_of
from aliquot.limiter.records import ProcessUsage, Usage
from aliquot.limiter.state import Tenant

_PROC = Path("/proc")


def _is(pid: int, process: ProcessUsage) -> bool:
    """Whether a process of another PID namespace has this number in ours."""
    with suppress(OSError):
        if (_PROC / f"{pid}/ns/pid").stat().st_ino == process.pid_namespace:
            status = (_PROC / f"{pid}/status").read_bytes()
            return bool(re.search(rb"(?m)^NSpid:.*\t%d$" % process.pid, status))
    return False


def _is_absent(process: ProcessUsage, listed: set[int]) -> bool:
    """Only one that has found itself in NVML can be missed there, and only while it can be seen to live."""
    if not process.settled or not process.memory:
        return False
    if process.pid_namespace == (_PROC / "self/ns/pid").stat().st_ino:
        return process.pid not in listed and owner_of(process.pid) is not None
    # A PID that is not here shows that NVML numbers processes otherwise.
    if any(_is(pid, process) for pid in listed) or not all((_PROC / str(pid)).exists() for pid in listed):
        return False
    return any(_is(int(entry.name), process) for entry in _PROC.glob("[0-9]*"))


def usage_on_card(usage: Usage, listed: Iterable[GPUProcess]) -> Usage:
    """`listed` is what NVML shows for the GPU."""
    pids = {process.pid for process in listed}
    if not (absent := [process for process in usage.processes if _is_absent(process, pids)]):
        return usage
    return replace(
        usage,
        processes=tuple(
            replace(each, memory=0, managed_memory=0) if each in absent else each for each in usage.processes
        ),
        memory=max(usage.memory - sum(each.memory for each in absent), 0),
    )


def tenant_on_card(tenant: Tenant, uuid: str, listed: Iterable[GPUProcess]) -> Tenant:
    if uuid not in tenant.usage:
        return tenant
    return replace(tenant, usage=tenant.usage | {uuid: usage_on_card(tenant.usage[uuid], listed)})
