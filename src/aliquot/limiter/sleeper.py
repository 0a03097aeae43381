"""What a waiter is for most of its wait: a few MiB that wake now and then. It imports next to nothing.

One waiter watches the machine for all, and rings the bell of whoever may start. A sleeper that is rung, or
finds new rules or nobody watching, becomes its `aliquot run` again, with the same PID and open files.
The one that watches sleeps too when it can: see `lookout`.

Watching and being present are leases: a lock on the bytes up to the millisecond at which it ends. So a
lease is gone when its holder dies, and lapses when its holder is stopped.
"""

import fcntl
import os
import select
import signal
import stat
import struct
import sys
import time

if __name__ == "__main__":  # It is started by its path, without site-packages.
    sys.path.append(__file__.rsplit("/", 3)[0])

from aliquot.host import linux

LEASE_SECONDS = 5
WAKING_SECONDS = 15
"""The lease of a waiter that is starting Python again, perhaps on a busy machine."""
GO = 0
"""What the bell says to a waiter that should look for itself. Any other number is its place in the line."""
RING = struct.Struct("=I")
TICKET_INFIX, BELL_SUFFIX = ".wait-", ".bell"
HANDED_ON = "ALIQUOT_WAITER"
"""The variable in which a sleeper gives back its ticket."""
ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)

_LOCK = struct.Struct("@hhqqi4x")
_NAP_PER_PLACE, _LONGEST_NAP = 0.1, 4.0
_TURN_TO_READ_RULES = 0.25
"""Sleepers take up new rules in the order of the line, so many seconds apart, and not all at once."""


def _lock(fd: int, command: int, kind: int, start: int, length: int) -> int:
    return int(_LOCK.unpack(fcntl.fcntl(fd, command, _LOCK.pack(kind, os.SEEK_SET, start, length, 0)))[0])


def lease(fd: int, until: float) -> None:
    _lock(fd, linux.F_OFD_SETLK, fcntl.F_RDLCK, 0, int(until * 1000))


def is_leased(fd: int, at: float, length: int = 1) -> bool:
    """Whether another has a lease that lasts until `at`. With 0, whether one who had a lease still lives.

    With a `length` of 0, a lock on any later byte counts too.
    """
    return _lock(fd, linux.F_OFD_GETLK, fcntl.F_WRLCK, int(at * 1000), length) != fcntl.F_UNLCK


def take_watch(fd: int, now: float, seconds: float) -> bool:
    """Takes or renews the watch. Of two who try at once, at most one succeeds."""
    if not is_leased(fd, now):
        lease(fd, now + seconds)
        if not is_leased(fd, now):
            _lock(fd, linux.F_OFD_SETLK, fcntl.F_UNLCK, int((now + seconds) * 1000), 0)  # of a longer lease
            return True
    _lock(fd, linux.F_OFD_SETLK, fcntl.F_UNLCK, 0, 0)
    return False


def tickets(state: str) -> list[tuple[str, str]]:
    """The tenant's ID and the path of every ticket, in or beside the state directory."""
    parent, name = os.path.split(state)
    prefix, found = name + TICKET_INFIX, []
    for home in (state, parent):
        try:
            names = os.listdir(home)  # noqa: PTH208
        except OSError:
            continue
        ours = (each for each in names if each.startswith(prefix) and not each.endswith(BELL_SUFFIX))
        found += [(each.removeprefix(prefix), f"{home}/{each}") for each in ours]
    return found


def changed_at(rules: str) -> int:
    """A new owner or mode counts too, since that can mend the rules."""
    try:
        return os.stat(rules).st_ctime_ns  # noqa: PTH116
    except OSError:
        return 0


def ring(bell: str, owner: int, number: int) -> None:
    try:
        fd = os.open(bell, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY)
        try:
            if stat.S_ISFIFO((status := os.fstat(fd)).st_mode) and status.st_uid == owner:
                os.write(fd, RING.pack(number))
        finally:
            os.close(fd)
    except OSError:
        pass


def rings(bell: int) -> list[int]:
    try:
        said = os.read(bell, 1 << 16)
    except BlockingIOError:
        return []
    return [number for (number,) in RING.iter_unpack(said[: len(said) - len(said) % RING.size])]


def show(text: str) -> None:
    """Rewrites the last line of the terminal, if we have one and are in its foreground."""
    try:
        if os.tcgetpgrp(2) == os.getpgrp():
            os.write(2, b"\r\x1b[K" + os.fsencode(text[: (os.get_terminal_size(2).columns or 200) - 1]))
    except OSError:
        pass


def show_place(place: int, wanted: str) -> None:
    show(f"aliquot: number {place} in line, waiting for {wanted}")


def remove(ticket: str) -> None:
    for path in (ticket + BELL_SUFFIX, ticket):
        try:  # noqa: SIM105
            os.unlink(path)  # noqa: PTH108
        except OSError:
            pass


def leave_on_signals(ticket: str) -> None:
    """The waiter still dies of the signal, as its job would. One that is ignored, as by nohup, stays so."""

    def leave(number: int, _: object) -> None:
        remove(ticket)
        show("")
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    for number in ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, leave)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, ENDING_SIGNALS)


def become(command: list[str], keeping: list[int], environment: dict[str, str]) -> None:
    """Signals are held back until the next program can remove the ticket."""
    signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)
    for fd in keeping:
        os.set_inheritable(fd, True)
    os.execve(command[0], command, environment)


def wake(command: list[str], path: str, ticket: int, bell: int, watch: int | None, deadline: float) -> None:
    """Becomes the waiter's `aliquot run` again."""
    lease(ticket, time.monotonic() + WAKING_SECONDS)
    handed = f"{ticket} {bell} {-1 if watch is None else watch} {deadline} {path}"
    try:
        become(command, [] if watch is None else [watch], {**os.environ, HANDED_ON: handed})
    except OSError as error:
        remove(path)
        sys.exit(f"aliquot: cannot leave the line, since {command[0]} no longer starts: {error.strerror}")


def _sleep(
    state: str, ticket: int, bell: int, deadline: float, place: int, wanted: str, rules: str, seen: int
) -> int | None:
    """Returns when there is something to do, with the watch if that is it."""
    listener = select.poll()
    listener.register(bell, select.POLLIN)
    while (now := time.monotonic()) < deadline and os.fstat(ticket).st_nlink and os.fstat(bell).st_nlink:
        try:
            watch = os.open(state, os.O_RDONLY)
        except OSError:
            return None
        if take_watch(watch, now, WAKING_SECONDS):
            return watch
        os.close(watch)
        if changed_at(rules) != seen:
            deadline = min(deadline, now + (place - 1) * _TURN_TO_READ_RULES)
        # Those at the front look most often, so one of them is the next to watch.
        nap = min(place * _NAP_PER_PLACE, _LONGEST_NAP, deadline - now)
        lease(ticket, now + nap + LEASE_SECONDS)
        if listener.poll(nap * 1000) and (said := rings(bell)):
            if GO in said:
                return None
            show_place(place := said[-1], wanted)
    return None


def _main(*arguments: str) -> None:
    state, path, ticket, bell, deadline, place, wanted, rules, seen, *command = arguments
    leave_on_signals(path)
    watch = _sleep(state, int(ticket), int(bell), float(deadline), int(place), wanted, rules, int(seen))
    wake(command, path, int(ticket), int(bell), watch, float(deadline))


if __name__ == "__main__":
    _main(*sys.argv[1:])
