"""Giving a running tenant other shares, unless it holds more than they allow."""

import time
from collections.abc import Iterator

from aliquot.core.allocations import Allocation
from aliquot.core.errors import AliquotError
from aliquot.core.quantities import format_memory, up_to_mib
from aliquot.core.shares import Share
from aliquot.limiter.records import Usage, read_usage
from aliquot.limiter.state import StateDirectory

_NOTICE_SECONDS = 0.7
"""A running process reads its grant again well within this."""
_SIBLING_SECONDS = 0.1
"""The record shows when one process has. The others, which look every 50 ms, follow within this."""


def check_holdings(usage: Usage, share: Share) -> None:
    """Raises AliquotError, with the figure, if the tenant could not be held to `share`."""
    held, fixed = usage.memory + usage.swapping.on_host, usage.memory - usage.swapping.movable
    if share.memory_limit and held > share.memory_limit:
        raise AliquotError(
            f"it holds {_rounded_up(held)}, which is more than {format_memory(share.memory_limit)}: "
            "ask for at least that much, or have the program free some"
        )
    if share.swappable and fixed > share.memory_request:
        raise AliquotError(
            f"{_rounded_up(fixed)} of its memory cannot leave the card, which is more than "
            f"{format_memory(share.memory_request)}: book at least that much"
        )


def _rounded_up(size: int) -> str:
    return format_memory(up_to_mib(size))


def _shrinks(old: Share, new: Share) -> bool:
    if not (new.memory_limit and old.memory_limit):
        return bool(new.memory_limit)
    return new.memory_limit < old.memory_limit or new.memory_request < old.memory_request


def apply(state: StateDirectory, old: Allocation, new: Allocation) -> None:
    """Returns once the new shares hold. If it raises AliquotError, the old ones still do."""
    smaller = {uuid: share for uuid, share in new.shares.items() if _shrinks(old.shares[uuid], share)}
    larger = {uuid: share for uuid, share in new.shares.items() if _shrinks(share, old.shares[uuid])}

    def usages(shares: dict[str, Share]) -> Iterator[tuple[Usage, Share]]:
        for uuid, share in shares.items():
            if (usage := read_usage(state.record_path(new.tenant, uuid))) and usage.processes:
                yield usage, share

    def unnoticed() -> bool:
        """So long, it can still take what it has lost, and is refused what it has gained."""
        has_more = any(_shrinks(usage.share, share) for usage, share in usages(smaller))
        return has_more or any(_shrinks(share, usage.share) for usage, share in usages(larger))

    for usage, share in usages(smaller):
        check_holdings(usage, share)
    state.replace_grant(new)
    deadline = time.monotonic() + _NOTICE_SECONDS
    while unnoticed() and time.monotonic() < deadline:
        time.sleep(0.01)
    if any(len(usage.processes) > 1 for usage, _ in usages(smaller | larger)):
        time.sleep(_SIBLING_SECONDS)
    try:
        for usage, share in usages(smaller):
            check_holdings(usage, share)
    except AliquotError:
        state.replace_grant(old)
        raise
