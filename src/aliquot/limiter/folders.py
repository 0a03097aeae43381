"""Where tenants' files lie. Whoever owns a shared folder can remove or replace anything in it."""

import errno
import fcntl
import os
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path

RUN_FOLDER = "/run/aliquot"
"""On the host's tmpfs: it outlives the agent, and is empty after a reboot."""
PODS_FOLDER = f"{RUN_FOLDER}/pods"
STATE_FOLDER = f"{PODS_FOLDER}/state"

# Inside a user namespace, this is how the host's root appears.
_UNMAPPED_USER = 65534


def make_shared(folder: Path) -> None:
    """Sticky and open to all, like /tmp: any user can add to it, and only its owner can remove that."""
    with suppress(FileExistsError):
        folder.mkdir()
        # The owner of the folder above could have put a link in its place by now.
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            os.fchmod(fd, 0o1777)
        finally:
            os.close(fd)
    if folder.is_symlink() and folder.lstat().st_uid not in (0, os.geteuid()):
        raise OSError(errno.EPERM, f"{folder} is a link that another user made")


def is_safe(folder: Path, *, of_the_system: bool = False) -> bool:
    """Whether nobody but root and this user can remove or replace what this user puts in it."""
    status = folder.stat()
    owners = (0, os.geteuid(), _UNMAPPED_USER) if of_the_system else (0, os.geteuid())
    closed = status.st_mode & stat.S_ISVTX or not status.st_mode & stat.S_IWOTH
    return status.st_uid in owners and bool(closed)


def write_whole(path: Path, content: bytes, mode: int) -> None:
    """Readers never see a part. It does not wait for a disk, since a tenant's files end with the boot."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as scratch:
        try:
            scratch.write(content)
            scratch.flush()
            os.fchmod(scratch.fileno(), mode)
            Path(scratch.name).replace(path)
        except OSError:
            Path(scratch.name).unlink()
            raise


def open_own(path: Path | str, flags: int, mode: int = 0o600) -> int:
    """Makes the file if need be, and refuses one that another user has put there."""
    fd = os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, mode)
    status = os.fstat(fd)
    if (status.st_uid, status.st_nlink) != (os.geteuid(), 1):
        os.close(fd)
        raise PermissionError(f"{path} is another user's")
    return fd


def lock_if_possible(fd: int, seconds: float) -> None:
    """Anyone who can read the file can hold its lock and be stopped, so after that long we go on without."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(0.005)
