"""What each person has booked and used on this machine, by the hour. docs/formats.md describes the files.

Each person has one file, which only they write and which has a place for every hour of a year. So it never
grows, and a file's owner says whose use it holds.
"""

import fcntl
import math
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass
from operator import add
from pathlib import Path

from aliquot.api.versions import NewerFormat
from aliquot.host.root import Root
from aliquot.limiter import folders
from aliquot.limiter.records import open_untrusted

VERSION = 1
HOUR = 3600
HOURS_KEPT = 366 * 24
SAVE_SECONDS = 30.0
"""How far the files lag behind a running tenant."""
FOLDERS = ("/var/lib/aliquot/usage", "/var/tmp")
"""`aliquot setup` makes the first. The second is on every machine, which may clean it of old files."""

_PREFIX = "aliquot-usage-"
_MAGIC = b"ALQHOURS"
_HEAD = struct.Struct("<8sI52x")
_ENTRY = struct.Struct("<q6d8x")
_SIZE = _HEAD.size + HOURS_KEPT * _ENTRY.size
_NAMES_TO_TRY = 8
_LOCK_SECONDS = 2


@dataclass(frozen=True)
class Use:
    """Sums over time, in seconds and byte-seconds. A tenant with two GPUs counts on each."""

    tenants: float = 0
    """How many started."""
    held_seconds: float = 0
    """Time with a share of any size."""
    booked_gpu_seconds: float = 0
    used_gpu_seconds: float = 0
    booked_byte_seconds: float = 0
    used_byte_seconds: float = 0

    def __add__(self, other: "Use") -> "Use":
        return Use(*map(add, astuple(self), astuple(other)))


def _entry(content: bytes) -> tuple[int, Use]:
    hour, *sums = _ENTRY.unpack(content.ljust(_ENTRY.size, b"\0"))
    return (
        (hour, Use(*sums)) if all(math.isfinite(each) and 0 <= each < 1e30 for each in sums) else (0, Use())
    )


def _open_own(path: Path) -> int:
    fd = folders.open_own(path, os.O_RDWR, 0o644)
    try:
        head = _HEAD.pack(_MAGIC, VERSION)
        if os.pread(fd, len(head), 0) not in (b"", head):
            raise PermissionError(f"{path} is another release's")
        os.fchmod(fd, 0o644)
        os.pwrite(fd, head, 0)
    except OSError:
        os.close(fd)
        raise
    return fd


class Ledger:
    """This user's history, open for adding to. Where no file can be kept, nothing is recorded."""

    def __init__(self, host: Root) -> None:
        self.fds: list[int] = []
        with suppress(OSError):
            (host / FOLDERS[-1]).parent.mkdir(exist_ok=True)
            folders.make_shared(host / FOLDERS[-1])
        for folder in (host / each for each in FOLDERS):
            for number in range(_NAMES_TO_TRY):  # anybody can take a name in these folders
                with suppress(OSError):
                    if folders.is_safe(folder, of_the_system=True):
                        self.fds.append(_open_own(folder / f"{_PREFIX}{os.geteuid()}.{number}"))
                        return

    def add(self, when: float, use: Use) -> None:
        hour = int(when // HOUR)
        offset = _HEAD.size + hour % HOURS_KEPT * _ENTRY.size
        for fd in self.fds:
            with suppress(OSError):
                folders.lock_if_possible(fd, _LOCK_SECONDS)
                try:
                    found, before = _entry(os.pread(fd, _ENTRY.size, offset))
                    os.pwrite(fd, _ENTRY.pack(hour, *astuple(before + use if found == hour else use)), offset)
                finally:
                    fcntl.flock(fd, fcntl.LOCK_UN)


def parse_hours(
    content: bytes, what: str, places: Iterable[int] = range(HOURS_KEPT)
) -> Iterator[tuple[int, Use]]:
    """Each hour since 1970 that has an entry in these places. Damaged entries are left out."""
    magic, version = _HEAD.unpack(content[: _HEAD.size].ljust(_HEAD.size, b"\0"))
    if magic != _MAGIC:
        return
    if version > VERSION:
        raise NewerFormat(what, version, VERSION)
    for place in places:
        offset = _HEAD.size + place * _ENTRY.size
        if any(entry := content[offset : offset + _ENTRY.size]):
            hour, use = _entry(entry)
            if hour > 0 and hour % HOURS_KEPT == place:
                yield hour, use


def sum_by_user(host: Root, since: float, until: float) -> tuple[dict[int, Use], list[str]]:
    """The use in every hour that touches that time, and a line for each file that had to be left out."""
    sums: dict[int, Use] = {}
    seen, problems = set(), []
    hours = range(int(since // HOUR), int(until // HOUR) + 1)
    places = [hour % HOURS_KEPT for hour in hours[-HOURS_KEPT:]]
    for path in sorted(path for folder in FOLDERS for path in (host / folder).glob(f"{_PREFIX}*")):
        try:
            with open_untrusted(path) as fd:
                status, content = os.fstat(fd), os.pread(fd, _SIZE, 0)
            if (status.st_dev, status.st_ino) not in seen:
                seen.add((status.st_dev, status.st_ino))
                for hour, use in parse_hours(content, str(path), places):
                    if hour in hours:
                        sums[status.st_uid] = sums.get(status.st_uid, Use()) + use
        except NewerFormat as error:
            problems.append(str(error))
        except OSError as error:
            problems.append(f"cannot read {path}: {error.strerror or error}")
    return sums, problems
