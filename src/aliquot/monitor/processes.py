"""Matching the processes that NVML lists with those that usage records name."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from aliquot.core.gpus import GPUProcess
from aliquot.core.quantities import MIB
from aliquot.host.root import read_text
from aliquot.limiter.records import Usage

PROC = Path("/proc")
_ALIKE = 64 * MIB


class Match(NamedTuple):
    """A tenant's processes, as NVML numbers them."""

    pids: set[int]
    possible_pids: set[int]
    """Those that may be its own or somebody else's. They are credited to nobody."""


class _Record(NamedTuple):
    tenant: str
    memory: int


def process_name(pid: int) -> str:
    return read_text(PROC / f"{pid}/comm").removesuffix("\n")


def _namespace_of(pid: int | str) -> int | None:
    try:
        return (PROC / f"{pid}/ns/pid").stat().st_ino
    except OSError:
        return None


def _own_numbers(pid: int) -> list[int]:
    """The process's PID in our namespace and in each one below, down to its own. Empty if it is not here."""
    if not (lines := read_text(PROC / f"{pid}/status").splitlines()):
        return []
    return next(([*map(int, line.split()[1:])] for line in lines if line.startswith("NSpid:")), [pid])


def match_processes(listed: Sequence[GPUProcess], usages: Mapping[str, Usage]) -> dict[str, Match]:
    """Both the usages and the result are by tenant."""
    here = _namespace_of("self")
    unmatched = {
        (process.pid_namespace, process.pid): _Record(tenant, process.memory - process.managed_memory)
        for tenant, usage in usages.items()
        for process in usage.processes
    }
    matched = {tenant: Match(set(), set()) for tenant in usages}
    foreign = []
    for process in listed:
        numbers = _own_numbers(process.pid)
        if not numbers:
            foreign.append(process)
            continue
        # Another user's namespace cannot be looked at, but one PID alone says that it is ours.
        namespace = here if len(numbers) == 1 else _namespace_of(process.pid)
        if entry := unmatched.pop((namespace or 0, numbers[-1]), None):
            matched[entry.tenant].pids.add(process.pid)
    _match_by_memory(foreign, [record for record in unmatched.values() if record.memory], matched)
    return matched


def _match_by_memory(
    listed: Sequence[GPUProcess], records: Sequence[_Record], matched: Mapping[str, Match]
) -> None:
    """Where NVML gives the host's PIDs to a container, memory is all that there is to go by."""
    candidates: list[tuple[str, set[int]]] = []
    for tenant, memory in records:
        errors = {process.pid: abs((process.memory or 0) - memory) for process in listed}
        # The record may be an estimate, which is off by at least as much as the nearest process shows.
        bound = 2 * min(errors.values(), default=0) + _ALIKE
        candidates.append((tenant, {pid for pid, error in errors.items() if error <= bound}))
    for tenant, pids in candidates:
        rivals = [(other, theirs) for other, theirs in candidates if theirs & pids]
        ours_alone = all(other == tenant for other, _ in rivals)
        no_stranger = sum(theirs <= pids for _, theirs in rivals) >= len(pids)
        (matched[tenant].pids if ours_alone and no_stranger else matched[tenant].possible_pids).update(pids)
    for match in matched.values():
        match.possible_pids.difference_update(match.pids)
