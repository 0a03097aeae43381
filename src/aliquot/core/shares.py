"""What a workload asks of a GPU, what it gets, and how those add up. Memory is always in bytes."""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from fractions import Fraction
from itertools import zip_longest

import msgspec

from aliquot.core.quantities import MIB

UNLIMITED = 1 << 160
"""Stands for "no bound". It exceeds any sum of Kubernetes quantities, and keeps the arithmetic exact."""


class Priority(StrEnum):
    """A tenant yields the GPU whenever one of a higher priority has work."""

    LOW = "low"
    NORMAL = "normal"
    HIGH = "high"


def _merged(sizes: Iterable[int], more: Iterable[int]) -> tuple[int, ...]:
    """Largest first. A size and its negative cancel."""
    merged = list(sizes)
    for size in more:
        if -size in merged:
            merged.remove(-size)
        else:
            merged.append(size)
    return tuple(sorted(merged, reverse=True))


class Amount(msgspec.Struct, frozen=True, order=True, gc=False):
    """A sum of shares: what is booked on a device, charged to a quota or allowed by one."""

    memory: int = 0
    compute: int = 0
    """In percent of one device's time."""
    tenants: int = 0
    swappable: tuple[int, ...] = ()
    """That of each share which has any, largest first. A negative one stands for a share to take away."""

    @property
    def headroom(self) -> int:
        """What the card keeps free beyond `memory`, so that any one of the tenants can be whole."""
        return max(self.swappable[0], 0) if self.swappable else 0

    @property
    def host_memory(self) -> int:
        """What the host keeps free, so that all of the tenants can be swapped out at once."""
        return sum(self.swappable)

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(
            self.memory + other.memory,
            self.compute + other.compute,
            self.tenants + other.tenants,
            _merged(self.swappable, other.swappable) if other.swappable else self.swappable,
        )

    def __sub__(self, other: "Amount") -> "Amount":
        return self + other * -1

    def __mul__(self, times: int) -> "Amount":
        sizes = self.swappable and _merged((), [s if times > 0 else -s for s in self.swappable] * abs(times))
        return Amount(self.memory * times, self.compute * times, self.tenants * times, sizes)

    def peak(self, other: "Amount") -> "Amount":
        """What is enough for either of two amounts that are never held at the same time."""
        return Amount(
            max(self.memory, other.memory),
            max(self.compute, other.compute),
            max(self.tenants, other.tenants),
            tuple(map(max, zip_longest(self.swappable, other.swappable, fillvalue=0))),
        )

    def within(self, limit: "Amount") -> bool:
        """Whether a quota covers its memory and compute. Asking for none is fine where none is left."""
        return self.memory <= max(limit.memory, 0) and self.compute <= max(limit.compute, 0)


class Share(msgspec.Struct, frozen=True, gc=False):
    """What one tenant has of one GPU or MIG device, by any route."""

    memory_request: int = 0
    """The memory that is booked for it. With 0 it books none, and may use what others have not booked."""
    compute: int = 0
    """Percent of the device's time. With 0 it has a part of what is left."""
    burst: bool = False
    """Whether `compute` is a guarantee that may be exceeded while the GPU is idle, and not a cap."""
    priority: Priority = Priority.NORMAL
    whole: bool = False
    """Whether the tenant has the device to itself, so that everything is booked and nothing is limited."""
    swappable: int = 0
    """How far its memory limit lies above `memory_request`. That much may move to the host."""

    @property
    def most_memory(self) -> int:
        """What it books, and what it may swap beyond that."""
        return self.memory_request + self.swappable

    @property
    def memory_limit(self) -> int | None:
        """The memory that the tenant is held to, or None if it has no limit."""
        return None if self.whole else self.most_memory or None

    @property
    def enforced(self) -> "Share":
        """The share as the limiter is told of it."""
        return Share(priority=self.priority) if self.whole else self

    @property
    def amount(self) -> Amount:
        return Amount(self.memory_request, self.compute, 1, (self.swappable,) if self.swappable else ())


class Request(msgspec.Struct, frozen=True, gc=False):
    """What one container or program asks of each of its GPUs, before those are chosen."""

    gpus: int = 1
    memory: int = 0
    memory_percent: int | Fraction = 100
    """A part of whichever device it lands on, rounded down to MiB. It counts only where `memory` is 0."""
    compute: int = 0
    burst: bool = True
    priority: Priority = Priority.NORMAL
    memory_limit: int = 0
    """What it may allocate, where that is more than it books."""
    memory_limit_percent: int | Fraction = 0
    """The same as a part of the device. It counts only where `memory_limit` is 0."""
    server_memory: int = 0
    """What its overlap group's server takes of the device. `memory_percent` is a part of the rest."""

    @property
    def whole(self) -> bool:
        return self.compute == 100 and self.all_memory

    @property
    def all_memory(self) -> bool:
        return not self.memory and self.memory_percent == 100

    def memory_on(self, capacity: int) -> int:
        return self.memory or max(capacity - self.server_memory, 0) * self.memory_percent // (100 * MIB) * MIB

    def memory_limit_on(self, capacity: int) -> int:
        """0 if it names none."""
        return self.memory_limit or capacity * self.memory_limit_percent // (100 * MIB) * MIB

    def amount_on(self, capacity: int) -> Amount:
        if self.memory_limit or self.memory_limit_percent:
            return self.on(capacity).amount
        return Amount(self.memory_on(capacity), self.compute, 1)

    def on(self, capacity: int) -> Share:
        """The share that this comes to on a device that has `capacity` bytes."""
        memory = self.memory_on(capacity)
        whole = self.compute == 100 and memory == capacity
        swappable = max(self.memory_limit_on(capacity) - memory, 0) if memory and not whole else 0
        return Share(memory, self.compute, self.burst, self.priority, whole, swappable)


PodShares = Mapping[str, Mapping[str, Share]]
"""By container name, and then by UUID in the order in which the container sees its GPUs."""


def peak_amounts(shares: PodShares, stages: Iterable[Iterable[str]]) -> dict[str, Amount]:
    """By UUID, the most that a pod holds at one time. Each stage names containers that run together."""
    peak: dict[str, Amount] = {}
    for stage in stages:
        now: dict[str, Amount] = {}
        for name in stage:
            for uuid, share in shares.get(name, {}).items():
                now[uuid] = now[uuid] + share.amount if uuid in now else share.amount
        for uuid, amount in now.items():
            peak[uuid] = amount.peak(peak[uuid]) if uuid in peak else amount
    return peak
