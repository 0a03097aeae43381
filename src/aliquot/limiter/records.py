"""Usage records, in the layout of native/limiter/record.h. Tenants write them, so none is trusted."""

import fcntl
import os
import stat
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from aliquot.api.versions import NewerFormat
from aliquot.core.shares import Priority, Share
from aliquot.host import linux

VERSION = 1
SIZE = 102_400
SUFFIX = ".usage"

_MAGIC = b"ALQUSAGE"
_PRIORITIES = {1: Priority.LOW, 2: Priority.NORMAL, 3: Priority.HIGH}
_SHARE = struct.Struct("=8sI4xIH42xqI")  # magic, version, percent, priority, memory limit, cap
_TOTALS = struct.Struct("=I16x6q16x2q")
_CORRECTION = struct.Struct("=2q")
_CORRECTION_OFFSET = 128
_CORRECTION_LIFE = 30 * 10**9
_SLOT = struct.Struct("=2q24xQII8x")
_MEMBERSHIP = struct.Struct("=8x2q")  # apart until, spell
_MEMBERSHIP_OFFSET = 176
_LIGHT_OFFSET, _BRIEF_OFFSET = 22, 152
_SWAP = struct.Struct("=q8xq16x5q16x")  # booked, waiting since, stuck until, time waited, out, in, swaps
_SWAP_OFFSET = 1024
_MEMBER = struct.Struct("=3q4xH2x")  # on the host, movable, alive until, state
_MEMBERS = 64
_ACTIVITY = struct.Struct("=2q")  # sampled time, worked at
_ACTIVITY_OFFSET = 4080
_SLOTS_OFFSET = 4096
_SLOTS = 1024
_LOCK = struct.Struct("@hhqqi4x")


@dataclass(frozen=True)
class ProcessUsage:
    """What one living process of a tenant says that it holds on one GPU."""

    pid: int
    """As the process itself sees it."""
    pid_namespace: int
    """The inode of its `/proc/PID/ns/pid`."""
    memory: int
    managed_memory: int
    """The part of `memory` that NVML's figure leaves out."""
    settled: bool = False
    """Whether it has found itself in NVML, so that `memory` is measured and not estimated."""


@dataclass(frozen=True)
class Swapping:
    """What a tenant with a memory limit above its booking has moved. It is all zero for any other."""

    on_host: int = 0
    movable: int = 0
    """The part of the memory on the card that could leave it."""
    seconds_waited: float = 0
    """For room and for its memory to come back."""
    bytes_out: int = 0
    bytes_in: int = 0
    swaps: int = 0
    """How often it has come back."""
    waiting: bool = False
    stuck: bool = False
    """It cannot give memory back now: a process is stopped, or its work does not end."""


@dataclass(frozen=True)
class Usage:
    """One tenant on one GPU."""

    share: Share
    """What the limiter holds it to, which variables may have made less than its grant."""
    processes: tuple[ProcessUsage, ...]
    memory: int
    """On the card."""
    gpu_seconds: float
    """Counted only while the tenant is capped or has a neighbour."""
    gate_seconds: float
    refusals: int
    seconds_since_launch: float | None
    graph_seconds_with_doors: float = 0
    graph_seconds_without_doors: float = 0
    """Both count only below a higher priority. A graph without doors cannot stop for that."""
    swapping: Swapping = Swapping()
    sampled_seconds: float = 0
    """The GPU time beyond `gpu_seconds` that its watcher has seen, on one machine."""
    seconds_since_work: float | None = None
    """Unlike `seconds_since_launch`, this is known also for work that passed no gate."""
    small_work: bool = False
    """Whether its steps are short, or launched too slowly to fill a turn. It is judged beside neighbours."""
    apart: bool = False
    """Whether it takes turns with the rest of its overlap group, beside which it fell short of its part."""

    @property
    def seconds_idle(self) -> float | None:
        """None if it has shown no work yet. A tenant whose work waits for room on the card is not idle."""
        if self.swapping.waiting and not self.swapping.stuck:
            return 0
        signs = (self.seconds_since_work, self.seconds_since_launch)
        return min((seconds for seconds in signs if seconds is not None), default=None)

    @property
    def device_memory(self) -> int:
        """What the ledgers expect NVML to show for the tenant's processes together."""
        return sum(process.memory - process.managed_memory for process in self.processes)


@contextmanager
def open_untrusted(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    """Open a file that its owner may have swapped for a link or a pipe."""
    fd = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise OSError(f"{path} is not a regular file")
        yield fd
    finally:
        os.close(fd)


def _is_locked(fd: int, start: int, length: int, against: int) -> bool:
    answer = fcntl.fcntl(fd, linux.F_OFD_GETLK, _LOCK.pack(against, os.SEEK_SET, start, length, 0))
    return bool(_LOCK.unpack(answer)[0] != fcntl.F_UNLCK)


def blank_record(share: Share) -> bytes:
    priority = next(number for number, known in _PRIORITIES.items() if known == share.priority)
    percent = share.enforced.compute
    cap = 0 if share.burst or percent == 100 else percent
    head = _SHARE.pack(_MAGIC, VERSION, percent, priority, share.memory_limit or 0, cap)
    booked = struct.pack("=q", share.memory_request if share.swappable else 0)
    return (head.ljust(_SWAP_OFFSET, b"\0") + booked).ljust(SIZE, b"\0")


def hold_open(path: Path) -> int:
    """A descriptor that marks the record as in use for as long as any process has it."""
    fd = os.open(path, os.O_RDONLY)
    fcntl.fcntl(fd, linux.F_OFD_SETLK, _LOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 0, 1, 0))
    return fd


def is_in_use(path: Path) -> bool:
    try:
        with open_untrusted(path) as fd:
            return _is_locked(fd, 0, 1 + _SLOTS, fcntl.F_WRLCK)
    except OSError:
        return False


def _read_swapping(fd: int, living: Iterable[int], now: int) -> tuple[int, Swapping]:
    """The booking, or 0 if it is the limit, and the rest. `living` are the numbers of slots."""
    size = _SWAP.size + _MEMBERS * _MEMBER.size
    content = os.pread(fd, size, _SWAP_OFFSET).ljust(size, b"\0")
    booked, waiting_since, stuck_until, waited, *moved = (max(each, 0) for each in _SWAP.unpack_from(content))
    every = list(_MEMBER.iter_unpack(content[_SWAP.size :]))
    present = [every[index] for index in living if index < _MEMBERS]
    on_host, movable = (sum(max(each[column], 0) for each in present) for column in (0, 1))
    members = [each for each in present if each[3]]  # whose movers have started
    stuck = bool(members) and (now < stuck_until or any(member[2] < now for member in members))
    bytes_out, bytes_in, swaps = moved
    waiting = bool(members and waiting_since)
    return booked, Swapping(on_host, movable, waited / 1e9, bytes_out, bytes_in, swaps, waiting, stuck)


def read_open(fd: int) -> Usage | None:
    head = os.pread(fd, _SHARE.size + _TOTALS.size, 0)
    if len(head) < _SHARE.size + _TOTALS.size:
        return None
    magic, version, percent, priority, limit, cap = _SHARE.unpack_from(head)
    if magic != _MAGIC or version != VERSION or priority not in _PRIORITIES or max(percent, cap) > 100:
        return None
    slots_used, gpu_time, gate_time, refusals, launched_at, correction, correction_until, *in_graphs = (
        _TOTALS.unpack_from(head, _SHARE.size)
    )
    slots = os.pread(fd, min(slots_used, _SLOTS) * _SLOT.size, _SLOTS_OFFSET)
    whole_slots = _SLOT.iter_unpack(slots[: len(slots) - len(slots) % _SLOT.size])
    living = {
        index: ProcessUsage(pid, namespace, max(held, 0), max(min(managed, held), 0), bool(settled))
        for index, (held, managed, namespace, pid, settled) in enumerate(whole_slots)
        if pid and _is_locked(fd, 1 + index, 1, fcntl.F_RDLCK)
    }
    processes, now = tuple(living.values()), time.monotonic_ns()
    booked, swapping = _read_swapping(fd, living, now)
    sampled, worked_at = _ACTIVITY.unpack(
        os.pread(fd, _ACTIVITY.size, _ACTIVITY_OFFSET).ljust(_ACTIVITY.size, b"\0")
    )
    swappable = max(limit - booked, 0) if booked else 0
    burst = 0 < percent < 100 and not cap
    memory = sum(process.memory for process in processes)
    membership = os.pread(fd, _MEMBERSHIP.size, _MEMBERSHIP_OFFSET).ljust(_MEMBERSHIP.size, b"\0")
    apart_until, spell = _MEMBERSHIP.unpack(membership)
    return Usage(
        small_work=1 in (head[_LIGHT_OFFSET], head[_BRIEF_OFFSET]),
        apart=spell > 0 and now < apart_until,
        share=Share(
            max(limit, 0) - swappable, cap or percent, burst, _PRIORITIES[priority], False, swappable
        ),
        processes=processes,
        memory=max(memory + correction, 0) if memory and now < correction_until else memory,
        gpu_seconds=max(gpu_time, 0) / 1e9,
        gate_seconds=max(gate_time, 0) / 1e9,
        refusals=max(refusals, 0),
        seconds_since_launch=max(now - launched_at, 0) / 1e9 if launched_at > 0 else None,
        graph_seconds_with_doors=max(in_graphs[0], 0) / 1e9,
        graph_seconds_without_doors=max(in_graphs[1], 0) / 1e9,
        swapping=swapping,
        sampled_seconds=max(sampled, 0) / 1e9,
        seconds_since_work=max(now - worked_at, 0) / 1e9 if worked_at > 0 else None,
    )


def read_usage(path: Path) -> Usage | None:
    """None for a record that is missing, damaged or of another version."""
    try:
        with open_untrusted(path) as fd:
            return read_open(fd)
    except OSError:
        return None


def check_version(path: Path) -> None:
    with open_untrusted(path) as fd:
        magic, version, *_ = _SHARE.unpack(os.pread(fd, _SHARE.size, 0).ljust(_SHARE.size, b"\0"))
    if magic == _MAGIC and version > VERSION:
        raise NewerFormat("its usage record", version, VERSION)


def trim(path: Path) -> bool:
    """Cuts off what lies past a record's end. Returns whether there was any."""
    try:
        status = path.lstat()
        # Room can be set aside past the end without changing the size. Pages can be as large as 64 KiB.
        if status.st_size <= SIZE and status.st_blocks * 512 < SIZE + (64 << 10):
            return False
        with open_untrusted(path, os.O_WRONLY) as fd:
            os.ftruncate(fd, SIZE)
    except OSError:
        return False
    return True


def supply_time(path: Path, sampled_seconds: float) -> None:
    """Note that a tenant works now, and how much GPU time it has had that the limiter did not time."""
    with suppress(OSError), open_untrusted(path, os.O_WRONLY) as fd:
        os.pwrite(fd, _ACTIVITY.pack(int(sampled_seconds * 1e9), time.monotonic_ns()), _ACTIVITY_OFFSET)


def supply_figure(path: Path, before: Usage, measured: int) -> bool:
    """Tell a tenant that cannot find itself in NVML what NVML shows for all its processes together.

    `before` was read just before NVML was asked. If the tenant has allocated, freed or swapped since, the
    two cannot be compared, and the result is False. The figure lapses after 30 seconds.
    """
    try:
        with open_untrusted(path, os.O_RDWR) as fd:
            after = read_open(fd)
            if after is None or after.processes != before.processes:
                return False
            if after.swapping != before.swapping or after.swapping.waiting:
                return False
            if all(process.settled for process in after.processes):
                return True
            correction = _CORRECTION.pack(
                measured - before.device_memory, time.monotonic_ns() + _CORRECTION_LIFE
            )
            os.pwrite(fd, correction, _CORRECTION_OFFSET)
    except OSError:
        return False
    return True
