"""The mark on a tenant's processes, which tells its booking where no file or descriptor does.

It is the value of RLIMIT_LOCKS and, for several GPUs, of RLIMIT_RSS. Linux has enforced neither since 2.4.
Children inherit them whatever they close, whichever program they start and with whatever environment, and
every user can read them in /proc. native/limiter/marks.c reads them too, and docs/formats.md describes them.
"""

import os
import re
import resource
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from operator import or_
from pathlib import Path

from aliquot.core.allocations import Isolation
from aliquot.core.quantities import MIB
from aliquot.core.shares import Share
from aliquot.host import linux

_RLIMIT_LOCKS = 10
_LIMITS = re.compile(rb"Max file locks +(\d+) +(\d+)")
_RESIDENT = re.compile(rb"Max resident set +(\d+)")
_MEMORY_BITS, _CARD_BITS, _TENANT_BITS, _COMPUTE_BITS = 24, 37, 48, 7
_SOFT_TAG_BIT, _HARD_TAG_BIT, _SET_TAG_BIT = 61, 62, 62
_SET_BITS, _SALT_BITS = 48, 14
_NESTING_SHIFT, _DEEPEST_NESTING = 56, 63


@dataclass(frozen=True)
class Mark:
    """A tenant's booking, as each of its processes carries it."""

    tenant: int
    """The number in the tenant's name."""
    card: int
    """The `card_number` of its GPU's folder or, if it has several GPUs, of the folder above."""
    share: Share
    """Only what is booked on each GPU: memory in whole MiB, and compute."""
    isolation: Isolation = Isolation.LIMITER
    card_set: int = 0
    """Which GPUs, if it has several: from `card_set`."""

    def covers(self, card: int, all_cards: int) -> bool:
        """Whether it books a GPU, given the `card_number` of that GPU's folder and of the folder above."""
        salt = _low_bits(self.card_set >> _SET_BITS, _SALT_BITS)
        return self.card == card or (self.card == all_cards and bool(self.card_set & _bit_of(card, salt)))


def _low_bits(value: int, count: int) -> int:
    return value & ((1 << count) - 1)


def _mix(value: int) -> int:
    value = _low_bits(value, 64)
    value = _low_bits((value ^ value >> 32) * 0x9E3779B97F4A7C15, 64)
    return value ^ value >> 29


def card_number(directory: Path) -> int:
    """Stands for one GPU in one state directory, given the folder of its records. It is `aq_hash_text`."""
    hashed = reduce(lambda value, byte: _mix(value + byte), os.fsencode(os.path.realpath(directory)), 1)
    return _low_bits(hashed, _CARD_BITS)


def _bit_of(card: int, salt: int) -> int:
    return 1 << _mix(card << _SALT_BITS | salt) % _SET_BITS


def card_set(chosen: Collection[int], others: Collection[int]) -> int:
    """A bit for each chosen card, with a salt under which no other card of the machine has the same."""
    for salt in range(1 << _SALT_BITS):
        bits = reduce(or_, (_bit_of(card, salt) for card in chosen))
        if not any(bits & _bit_of(card, salt) for card in others):
            break
    return salt << _SET_BITS | bits


def _set_limits(kind: int, soft: int, hard: int) -> None:
    # Where it is refused, the locks on the tenant's records still keep its booking.
    with suppress(OSError, ValueError):
        resource.setrlimit(kind, (soft, hard))


def _encode(mark: Mark, highest: int) -> tuple[int, int]:
    """The soft and the hard value, for a process whose hard value is `highest` now."""
    mib = min(-(-mark.share.memory_request // MIB), (1 << _MEMORY_BITS) - 1)
    compute = (mark.isolation is Isolation.MPS) << _COMPUTE_BITS | mark.share.compute
    hard = 1 << _HARD_TAG_BIT | _DEEPEST_NESTING << _NESTING_SHIFT | compute << _TENANT_BITS | mark.tenant
    # A hard limit cannot be raised, so a tenant that starts inside another counts down until it is no higher.
    while highest >> _HARD_TAG_BIT == 1 and hard > highest:
        hard -= 1 << _NESTING_SHIFT
    return 1 << _SOFT_TAG_BIT | mark.card << _MEMORY_BITS | mib, hard


def resize_mark(pid: int, mark: Mark) -> None:
    """For a process of the same tenant. Once the count is used up, the mark keeps its old percent."""
    with suppress(OSError, ValueError):
        _, highest = linux.prlimit(pid, _RLIMIT_LOCKS)
        soft, hard = _encode(mark, highest)
        linux.prlimit(pid, _RLIMIT_LOCKS, (soft, hard if hard >> _HARD_TAG_BIT else highest))


def mark_this_process(mark: Mark) -> None:
    _set_limits(_RLIMIT_LOCKS, *_encode(mark, resource.getrlimit(_RLIMIT_LOCKS)[1]))
    if mark.card_set:
        _, most_resident = resource.getrlimit(resource.RLIMIT_RSS)
        _set_limits(resource.RLIMIT_RSS, 1 << _SET_TAG_BIT | mark.card_set, most_resident)


def unmark_this_process() -> None:
    for kind, tag_bit in ((_RLIMIT_LOCKS, _SOFT_TAG_BIT), (resource.RLIMIT_RSS, _SET_TAG_BIT)):
        soft, hard = resource.getrlimit(kind)
        if soft >> tag_bit == 1:
            _set_limits(kind, hard, hard)


def _read_about(pid: str, name: str) -> bytes:
    # Without Python's file objects, which cost more than the reading when it is done for every process.
    fd = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
    try:
        return os.read(fd, 4096)
    finally:
        os.close(fd)


def _mark_of(pid: str) -> Mark | None:
    if not (limits := _LIMITS.search(text := _read_about(pid, "limits"))):
        return None
    soft, hard = map(int, limits.groups())
    if soft >> _SOFT_TAG_BIT != 1 or hard >> _HARD_TAG_BIT != 1:
        return None
    if _read_about(pid, "stat").rpartition(b")")[2].startswith((b" Z", b" X")):
        return None
    compute = min(_low_bits(hard >> _TENANT_BITS, _COMPUTE_BITS), 100)
    resident = int(found[1]) if (found := _RESIDENT.search(text)) else 0
    return Mark(
        _low_bits(hard, _TENANT_BITS),
        _low_bits(soft >> _MEMORY_BITS, _CARD_BITS),
        Share(_low_bits(soft, _MEMORY_BITS) * MIB, compute),
        Isolation.MPS if hard >> _TENANT_BITS + _COMPUTE_BITS & 1 else Isolation.LIMITER,
        _low_bits(resident, _SET_TAG_BIT) if resident >> _SET_TAG_BIT == 1 else 0,
    )


def marked_processes() -> Iterator[tuple[int, Mark]]:
    """The PID and the mark of each living process of a tenant that this one can see."""
    # The list is read as we go, so a child is found even if its parent ends before we come to it.
    with suppress(OSError), os.scandir("/proc") as entries:
        for entry in entries:
            with suppress(OSError):
                if entry.name.isdecimal() and (mark := _mark_of(entry.name)):
                    yield int(entry.name), mark


def find_marks() -> set[Mark]:
    return {mark for _, mark in marked_processes()}
