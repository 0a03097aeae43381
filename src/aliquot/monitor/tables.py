"""The tables of `aliquot ps` and `aliquot usage`, as lines of text that are safe to print."""

import shlex
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len, set_cell_size

from aliquot.core.printable import printable
from aliquot.core.quantities import GIB, MIB, format_duration
from aliquot.core.shares import Priority
from aliquot.monitor.listing import HeldShare, ListedTenant, ListedWaiter, Listing, RoomLeft

_WIDEST_CELL = 24
_NARROWEST_LAST = 20
_PIDS_SHOWN = 2


def _cut(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, width - 3) + "..."


def table(rows: Iterable[Sequence[str]], width: int | None, encoding: str) -> Iterator[str]:
    """With a `width`, long cells are cut, and the last column gets the room that is left."""
    cells = [[printable(cell, encoding) for cell in row] for row in rows]
    if width:
        cells = [[*(_cut(cell, _WIDEST_CELL) for cell in row[:-1]), row[-1]] for row in cells]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for *first, last in cells:
        start = "".join(set_cell_size(cell, room + 2) for cell, room in zip(first, widths, strict=False))
        yield (
            start + (_cut(last, max(width - cell_len(start), _NARROWEST_LAST)) if width else last)
        ).rstrip()


def size(count: int) -> str:
    return f"{count / GIB:.1f}".removesuffix(".0") + "Gi" if count >= GIB else f"{count // MIB}Mi"


def rounded(seconds: float | None) -> str:
    return "?" if seconds is None else format_duration(int(seconds), most_units=2)


def command_line(of: ListedTenant) -> str:
    return of.device or shlex.join(of.command)


def _memory(booked: int, limit: int | None) -> list[str]:
    return [size(booked)] * bool(booked) + ([f"up to {size(limit)}"] if limit and limit > booked else [])


def request_of(waiter: ListedWaiter) -> str:
    parts = _memory(waiter.memory, waiter.memory_limit) + [f"{waiter.compute}%"] * bool(waiter.compute)
    return f"{waiter.gpus} x " * (waiter.gpus > 1) + (" ".join(parts) or "any size")


def left_on(room: RoomLeft) -> str:
    """Memory is rounded down, so that it can be asked for."""
    return f"{room.free_memory // MIB}Mi and {room.free_compute}% compute left to book"


def _share(held: HeldShare) -> str:
    parts = _memory(held.memory, held.memory_limit)
    parts += [f"{held.compute}%{'+' * held.burst}"] if held.compute else []
    parts += [str(held.priority)] if held.priority is not Priority.NORMAL else []
    return " ".join(parts + ["mps"] * held.mps) or "-"


def _tenant_row(tenant: ListedTenant) -> list[str]:
    more = len(tenant.pids) - _PIDS_SHOWN
    swapped = sum(held.swapped_memory for held in tenant.shares)
    return [
        tenant.id,
        tenant.owner or "?",
        tenant.name,
        ",".join(str(held.gpu) for held in tenant.shares),
        "; ".join(dict.fromkeys(map(_share, tenant.shares))),
        size(sum(held.used_memory for held in tenant.shares)) + f" +{size(swapped)} on host" * bool(swapped),
        rounded(tenant.gpu_seconds),
        rounded(tenant.age_seconds),
        rounded(tenant.idle_seconds),
        ",".join(map(str, tenant.pids[:_PIDS_SHOWN])) + f"+{more}" * (more > 0) or "-",
        command_line(tenant),
    ]


def listing_lines(listing: Listing, width: int | None, encoding: str) -> Iterator[str]:
    heading = ["ID", "OWNER", "NAME", "GPU", "SHARE", "MEMORY", "TIME", "AGE", "IDLE", "PIDS", "COMMAND"]
    yield from table([heading, *map(_tenant_row, listing.tenants)], width, encoding)
    if listing.waiters:
        rows = [
            [
                each.id,
                each.owner,
                each.name,
                request_of(each),
                rounded(each.waited_seconds),
                shlex.join(each.command),
            ]
            for each in listing.waiters
        ]
        yield ""
        yield from table(
            [["WAITING", "OWNER", "NAME", "ASKS FOR", "SINCE", "COMMAND"], *rows], width, encoding
        )
    yield ""
    for room in listing.gpus:
        yield printable(f"GPU {room.gpu} ({room.name}) has {left_on(room)}.", encoding)
