"""What Linux offers and Python may not, because Python has only what the C headers of its build had.

Conda's and uv's builds are made against an old glibc. The numbers are Linux's own, alike on x86-64 and arm64.
Every sleeping waiter imports this, so ctypes is imported only for a call.
"""

import os

F_OFD_GETLK, F_OFD_SETLK = 36, 37
O_PATH = 0o10000000
O_TMPFILE = 0o20000000 | os.O_DIRECTORY

_SYS_PIDFD_OPEN = 434


def _call(function: str, *arguments: object) -> int:
    import ctypes

    result = int(getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def pidfd_open(pid: int) -> int:
    """A descriptor that is readable once the process has ended. Raises OSError before Linux 5.3."""
    return _call("syscall", _SYS_PIDFD_OPEN, pid, 0)


def prlimit(pid: int, kind: int, limits: tuple[int, int] | None = None) -> tuple[int, int]:
    """A process's soft and hard limit, as they were before `limits` were set. No limit is -1."""
    import ctypes

    pair = ctypes.c_int64 * 2
    before = pair()
    _call("prlimit", pid, kind, None if limits is None else pair(*limits), before)
    return before[0], before[1]
