"""Changing a running tenant's share. Pure."""

import msgspec

from aliquot.core.errors import InputError
from aliquot.core.quantities import format_memory
from aliquot.core.shares import Priority, Share

_RANKS = list(Priority)


class Change(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """New values for a share on each of its GPUs. What is None stays as it is."""

    memory: int | None = None
    memory_limit: int | None = None
    compute: int | None = None
    priority: Priority | None = None


def resized(share: Share, change: Change, *, mps: bool = False) -> Share:
    """The limit of a tenant that can swap stays where it is, and any other's follows its booking."""
    if share.whole:
        raise InputError("it has its GPU whole and runs without the limiter: start it again with a share")
    if min(change.memory or 1, change.memory_limit or 1) < 0 or not 0 <= (change.compute or 0) <= 100:
        raise InputError("sizes must be positive, and compute a percent from 1 to 100")
    memory = change.memory or share.memory_request
    if mps and 0 < share.memory_request < memory:
        raise InputError(
            "it is in an overlap group, and MPS holds its processes to the memory that they started with: "
            "start it again with more"
        )
    limit = change.memory_limit or max(share.most_memory if share.swappable else 0, memory)
    if limit < memory:
        raise InputError(
            f"a limit of {format_memory(limit)} is less than the {format_memory(memory)} that it books: "
            "lower --memory too"
        )
    if limit > memory and not share.swappable:
        raise InputError(
            "it has no memory limit above its booking, so its memory cannot be swapped: "
            "change --memory, or start it again with a memory limit"
        )
    return msgspec.structs.replace(
        share,
        memory_request=memory,
        swappable=limit - memory,
        compute=change.compute or share.compute,
        priority=change.priority or share.priority,
    )


def covering(old: Share, new: Share) -> Share:
    """What has to be booked while it is not known which of the two will hold."""
    memory = max(old.memory_request, new.memory_request)
    return msgspec.structs.replace(
        new,
        memory_request=memory,
        swappable=max(each.most_memory for each in (old, new)) - memory,
        compute=max(old.compute, new.compute),
        priority=max(old.priority, new.priority, key=_RANKS.index),
    )


def describe_share(share: Share) -> str:
    parts = [format_memory(share.memory_request) if share.memory_request else "no booked memory"]
    parts += [f"a limit of {format_memory(share.most_memory)}"] * bool(share.swappable)
    parts += [f"{share.compute}% compute"] * bool(share.compute)
    return f"{', '.join(parts)} and {share.priority} priority"
