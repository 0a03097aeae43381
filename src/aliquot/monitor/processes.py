"""Matching the processes that NVML lists with those that usage records name."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from aliquot.core.gpus import GPUProcess
from aliquot.limiter.records import Usage

PROC = Path("/proc")


def process_name(pid: int) -> str:
    try:
        return (PROC / f"{pid}/comm").read_text(errors="replace").removesuffix("\n")
    except OSError:
        return ""


def _namespace_of(pid: int | str) -> int | None:
    try:
        return (PROC / f"{pid}/ns/pid").stat().st_ino
    except OSError:
        return None


def _own_numbers(pid: int) -> list[int]:
    """The process's PID in our namespace and in each one below, down to its own. Empty if it is not here."""
    try:
        lines = (PROC / f"{pid}/status").read_text(errors="replace").splitlines()
    except OSError:
        return []
    return next(([*map(int, line.split()[1:])] for line in lines if line.startswith("NSpid:")), [pid])


def match_processes(listed: Sequence[GPUProcess], usages: Mapping[str, Usage]) -> dict[str, set[int]]:
    """By tenant, its processes as NVML numbers them."""
    here = _namespace_of("self")
    unmatched = {
        (process.pid_namespace, process.pid): (tenant, process.memory - process.managed_memory)
        for tenant, usage in usages.items()
        for process in usage.processes
    }
    matched: dict[str, set[int]] = {tenant: set() for tenant in usages}
    foreign = []
    for process in listed:
        numbers = _own_numbers(process.pid)
        if not numbers:
            foreign.append(process)
            continue
        # Another user's namespace cannot be looked at, but one PID alone says that it is ours.
        namespace = here if len(numbers) == 1 else _namespace_of(process.pid)
        if entry := unmatched.pop((namespace or 0, numbers[-1]), None):
            matched[entry[0]].add(process.pid)
    # Where NVML gives the host's PIDs to a container, memory is all that there is to go by.
    pairs = sorted(
        (abs((process.memory or 0) - memory), process.pid, key)
        for process in foreign
        for key, (_, memory) in unmatched.items()
        if memory
    )
    taken = set()
    for _, pid, key in pairs:
        if pid not in taken and key in unmatched:
            taken.add(pid)
            matched[unmatched.pop(key)[0]].add(pid)
    return matched
