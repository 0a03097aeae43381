"""Noticing that a file has been replaced. A sleeping waiter imports this, so it does without pathlib."""

import os


def identity(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    """A value that changes when the file is recreated, even if it gets its old inode back."""
    try:
        found = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns
