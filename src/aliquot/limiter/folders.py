"""Where tenants' files lie. Whoever owns a shared folder can remove or replace anything in it."""

import errno
import os
import stat
import tempfile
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
