"""The host memory that a process's cgroup allows it. native/limiter/swap/cgroup.c reads the same files."""

from pathlib import PurePosixPath

from aliquot.host.root import Root

_LIMIT_FILES = {"": ("", "memory.max"), "memory": ("/memory", "memory.limit_in_bytes")}
"""By the controller that /proc names, which is none in version 2."""


def memory_limit_of(pid: int, host: Root) -> int | None:
    """The least limit of its cgroup and those above it, or None if there is none."""
    texts = []
    for line in host.text(f"proc/{pid}/cgroup").splitlines():
        controller, _, path = line.partition(":")[2].partition(":")
        if controller in _LIMIT_FILES:
            (mount, name), group = _LIMIT_FILES[controller], PurePosixPath(path)
            texts += [host.text(f"sys/fs/cgroup{mount}/{each}/{name}") for each in (group, *group.parents)]
    return min((int(text) for text in texts if text.strip().isdecimal()), default=None)
