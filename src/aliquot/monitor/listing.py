"""Who holds what on one machine, and who waits. This is also the format of `aliquot ps --json`."""

import msgspec

from aliquot.core.shares import Priority

VERSION = 1


class HeldShare(msgspec.Struct, kw_only=True):
    """A tenant on one of its GPUs. Sizes are bytes."""

    gpu: int
    uuid: str
    memory: int
    """What it has booked. Like `compute`, it is 0 for nothing."""
    compute: int
    burst: bool
    priority: Priority
    mps: bool
    used_memory: int
    memory_limit: int | None = None
    """What it may allocate, which is above `memory` for a tenant that swaps."""
    swapped_memory: int = 0
    """What it has on the host now, beside `used_memory` on the card."""


class ListedTenant(msgspec.Struct, kw_only=True):
    """One tenant. A figure that is unknown is None."""

    id: str
    name: str
    owner: str | None
    uid: int | None
    command: list[str]
    device: str | None = None
    """The CDI name of a named share."""
    pids: list[int]
    """All its living processes, whether or not they use a GPU."""
    shares: list[HeldShare]
    age_seconds: float | None
    idle_seconds: float | None
    """Since it last put work on a GPU, or else since it started."""
    gpu_seconds: float
    time_limit_seconds: float | None = None
    idle_timeout_seconds: float | None = None


class ListedWaiter(msgspec.Struct, kw_only=True):
    """A command in the line. Its ID stays the same when it starts."""

    id: str
    name: str
    owner: str
    uid: int
    command: list[str]
    pid: int
    gpus: int
    memory: int
    compute: int
    """Both are for each GPU."""
    waited_seconds: float
    memory_limit: int | None = None


class RoomLeft(msgspec.Struct, kw_only=True):
    """What can still be booked on one GPU."""

    gpu: int
    uuid: str
    name: str
    free_memory: int
    free_compute: int


class Listing(msgspec.Struct, kw_only=True):
    """Tenants are oldest first, and waiters in the order of the line."""

    version: int = VERSION
    tenants: list[ListedTenant] = []
    waiters: list[ListedWaiter] = []
    gpus: list[RoomLeft] = []
