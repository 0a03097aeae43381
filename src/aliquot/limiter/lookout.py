"""What the watching waiter is while the machine is quiet: a sleeper that keeps the watch, and cannot plan.

It glances at files. When one changes, it rings those who were foreseen to start on that change, who look
before they book. Then it becomes its `aliquot run` again.
"""

import marshal
import os
import select
import sys
import time

if __name__ == "__main__":  # It is started by its path, without site-packages.
    sys.path.append(__file__.rsplit("/", 3)[0])

from aliquot.host.identity import identity
from aliquot.limiter import sleeper

GLANCE_SECONDS = 0.05
_ROLL_CALL_SECONDS = 2.0
_HEAD_START_SECONDS = 0.5
"""How long at most it leaves the processors to those whom it has rung. Their booking ends that sooner."""

Signs = dict[str, object]
"""By path, something that changes with a file or with its lease."""


def _is_leased(path: str, at: float = 0, length: int = 0) -> bool:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            return sleeper.is_leased(fd, at, length)
        finally:
            os.close(fd)
    except OSError:
        return False


def glance(files: list[str], leases: list[str]) -> Signs:
    return {path: identity(path) for path in files} | {path: _is_leased(path) for path in leases}


def roll_call(state: str) -> Signs:
    """The waiters that are neither stopped nor dead. This costs too much for every glance."""
    now = time.monotonic()
    return {path: identity(path) for _, path in sleeper.tickets(state) if _is_leased(path, now, 1)}


def keep_watch(
    ticket: int,
    bell: int,
    watch: int,
    *,
    until: float,
    state: str,
    files: list[str],
    leases: list[str],
    seen: Signs,
    present: Signs,
    heirs: dict[str, list[tuple[str, int]]],
) -> None:
    """`seen` and `present` are from before the last plan. `heirs` has, by sign, whose bells to ring."""
    listener, called_at, has_rung = select.poll(), time.monotonic(), False
    listener.register(bell, select.POLLIN)
    while (now := time.monotonic()) < until and sleeper.take_watch(watch, now, sleeper.LEASE_SECONDS):
        if (signs := glance(files, leases)) != seen:
            bells = {each for path in heirs if signs[path] != seen[path] for each in heirs[path]}
            for each in bells:
                sleeper.ring(*each, sleeper.GO)
            if has_rung or not bells:
                return
            seen, until, has_rung = signs, min(until, now + _HEAD_START_SECONDS), True
        sleeper.lease(ticket, now + sleeper.LEASE_SECONDS)
        if now > called_at + _ROLL_CALL_SECONDS:
            if roll_call(state) != present or not os.fstat(bell).st_nlink:
                return
            called_at = now
        if listener.poll(GLANCE_SECONDS * 1000) and sleeper.rings(bell):
            return


def _main(orders: str, *command: str) -> None:
    with os.fdopen(int(orders), "rb") as file:
        path, ticket, bell, watch, deadline, about = marshal.load(file)
    sleeper.leave_on_signals(path)
    keep_watch(ticket, bell, watch, **about)
    sleeper.take_watch(watch, time.monotonic(), sleeper.WAKING_SECONDS)
    sleeper.wake(list(command), path, ticket, bell, watch, deadline)


if __name__ == "__main__":
    _main(*sys.argv[1:])
