"""The line of jobs that wait for room. Each has a ticket and a bell, in or else beside the state directory.

    STATE.wait-TENANT         the ticket, which says what it waits for, and counts while its lease is held
    STATE.wait-TENANT.bell    a pipe, through which the watching waiter tells it its place, or to start

A ticket's owner and age are what the kernel says of the file, so neither can be forged.
"""

import os
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated

import msgspec

from aliquot.core.errors import InputError
from aliquot.limiter import grant_files, records, sleeper
from aliquot.limiter.room import Wish
from aliquot.limiter.state import StateDirectory

VERSION = 1
_LARGEST_TICKET = 1 << 16
_LONGEST_TEXT = 4000


@dataclass(frozen=True)
class Waiter:
    """A job in the line. `owner` and `counted_from` are certain, and the rest is what it says of itself."""

    id: str
    """The ID that it will have as a tenant."""
    owner: int
    wish: Wish
    since: float
    """When it joined, in seconds since the epoch. This orders only one person's own jobs."""
    counted_from: float
    """When it joined or, if that is later, when an earlier job of its owner last left the line to start."""
    pid: int = 0
    name: str = ""
    program: str = ""
    arguments: int = 0
    """How many. They may hold a token, so only its process has them, at the end of its command line."""
    stopped: bool = False
    """Whether it has not been heard of lately, as after Ctrl-Z. It keeps its place, and holds nobody up."""


class _Written(msgspec.Struct, frozen=True):
    version: int
    wish: Wish
    since: Annotated[float, msgspec.Meta(ge=0)]
    pid: int
    name: bytes
    program: bytes
    arguments: Annotated[int, msgspec.Meta(ge=0)]


@lru_cache(maxsize=4096)
def parse_ticket(content: bytes) -> _Written:
    try:
        written = msgspec.json.decode(content, type=_Written)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise InputError(f"this is not a ticket: {error}") from None
    shares = written.wish.shares.values()
    if written.version != VERSION or not 1 <= written.wish.count <= min(len(shares), grant_files.MOST_GPUS):
        raise InputError("this ticket is of another version, or asks for GPUs that it does not name")
    sizes = [size for share in shares for size in (share.memory_request, share.swappable)]
    if not all(0 <= size < 1 << 60 for size in sizes) or not all(0 <= each.compute <= 100 for each in shares):
        raise InputError("this ticket asks for a share that no GPU has")
    return written


class Line:
    """The waiters at one moment."""

    def __init__(self, state: StateDirectory) -> None:
        self.waiters: list[Waiter] = []
        self._paths: dict[str, str] = {}
        self._left_behind: list[str] = []
        for tenant, path in sleeper.tickets(str(state.path)):
            with suppress(OSError, InputError):
                self._read(grant_files.check_tenant_id(tenant), path)

    def _read(self, tenant: str, path: str) -> None:
        with records.open_untrusted(Path(path)) as fd:
            status, stopped = os.fstat(fd), not sleeper.is_leased(fd, time.monotonic())
            if stopped and not sleeper.is_leased(fd, 0):
                self._left_behind.append(path)
                return
            written = parse_ticket(os.read(fd, _LARGEST_TICKET))
        # Of two tickets with one ID, the second is a copy.
        if tenant not in self._paths:
            self._paths[tenant] = path
            job = written.pid, os.fsdecode(written.name), os.fsdecode(written.program), written.arguments
            since = min(written.since, status.st_ctime)
            self.waiters.append(
                Waiter(tenant, status.st_uid, written.wish, since, status.st_ctime, *job, stopped)
            )

    def tidy(self) -> None:
        """Removes the files of waiters that were killed outright, as far as this user may."""
        for path in self._left_behind:
            sleeper.remove(path)

    def bells(self, waiters: Iterable[Waiter]) -> list[tuple[str, int]]:
        """The path and the owner of each one's bell."""
        listed = (waiter for waiter in waiters if waiter.id in self._paths)
        return [(self._paths[waiter.id] + sleeper.BELL_SUFFIX, waiter.owner) for waiter in listed]

    def ring(self, waiter: Waiter, number: int) -> None:
        for bell in self.bells([waiter]):
            sleeper.ring(*bell, number)

    def count_as_served(self, tenant: str) -> None:
        """The wait of its owner's later jobs counts from now, so people who hold the same take turns."""
        for started in (waiter for waiter in self.waiters if waiter.id == tenant):
            for waiter in self.waiters:
                if waiter.owner == started.owner and waiter.since > started.since:
                    with suppress(OSError):
                        os.utime(self._paths[waiter.id], follow_symlinks=False)


class Ticket:
    """This process's place in the line."""

    def __init__(self, path: str, fd: int, bell: int) -> None:
        self.path, self.fd, self.bell = path, fd, bell

    @classmethod
    def take(cls, state: StateDirectory, waiter: Waiter) -> "Ticket":
        """Replaces any earlier ticket of this waiter."""
        name, program = (os.fsencode(text)[:_LONGEST_TEXT] for text in (waiter.name, waiter.program))
        content = msgspec.json.encode(
            _Written(VERSION, waiter.wish, waiter.since, waiter.pid, name, program, waiter.arguments)
        )
        try:
            state.make_shared()
            home = state.safe_home()
            path = f"{home}/{state.path.name}{sleeper.TICKET_INFIX}{waiter.id}"
            sleeper.leave_on_signals(path)
            sleeper.remove(path)
            # It gets its name only once it is whole and leased, or another might tidy it away.
            fd, scratch = tempfile.mkstemp(prefix=".", dir=home)
            os.fchmod(fd, 0o644)
            with os.fdopen(fd, "wb", closefd=False) as file:
                file.write(content)
            sleeper.lease(fd, time.monotonic() + sleeper.WAKING_SECONDS)
            Path(scratch).replace(path)
            os.mkfifo(path + sleeper.BELL_SUFFIX, 0o600)
            bell = os.open(path + sleeper.BELL_SUFFIX, os.O_RDWR | os.O_NONBLOCK)
            os.fchmod(bell, 0o622)
        except OSError as error:
            raise state.unusable(error) from error
        return cls(path, fd, bell)

    @property
    def tenant(self) -> str:
        return self.path.rpartition(sleeper.TICKET_INFIX)[2]

    def read(self) -> tuple[Wish, float]:
        """What it waits for, and since when. This works even if the file has been removed."""
        written = parse_ticket(os.pread(self.fd, _LARGEST_TICKET, 0))
        return written.wish, written.since

    @property
    def is_listed(self) -> bool:
        return bool(os.fstat(self.fd).st_nlink and os.fstat(self.bell).st_nlink)

    def give_up(self) -> None:
        sleeper.remove(self.path)
        os.close(self.fd)
        os.close(self.bell)
