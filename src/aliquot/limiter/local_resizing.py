"""Resizing a tenant of one machine, through the same rules, line and room as a new one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from aliquot.core.allocations import Allocation
from aliquot.core.errors import AliquotError, InputError
from aliquot.core.quantities import format_memory
from aliquot.core.resizing import Change, covering, resized
from aliquot.core.shares import Priority
from aliquot.gpu.nvml import NVML
from aliquot.host import cgroups
from aliquot.limiter import launch, marks, resizing, room, rules
from aliquot.limiter.admission import Admission, applicant
from aliquot.limiter.line import Waiter
from aliquot.limiter.members import Census
from aliquot.limiter.people import name_of
from aliquot.limiter.state import StateDirectory, Tenant, run_tenant


def resize(nvml: NVML, state: StateDirectory, tenant: Tenant, change: Change) -> Allocation:
    """Returns once the new shares hold. Raises NoRoomError if they could later, and changes nothing then."""
    name, owner = tenant.allocation.tenant, tenant.owner
    if owner is None or os.geteuid() not in (0, owner):
        raise AliquotError(f"{name} belongs to {name_of(owner)}: only its owner or root can resize it")
    with launch.booking_lock(state):
        if (old := state.grant_of(name)) is None:
            raise InputError(f"{name} has no grant file to change: start it again with `aliquot run`")
        shares = {uuid: resized(share, change, mps=old.mps) for uuid, share in old.shares.items()}
        new = replace(old, shares=shares)
        admission = Admission(nvml, state)
        highest = admission.rules.ceiling_of(owner).priority
        if change.priority and list(Priority).index(change.priority) > list(Priority).index(highest):
            raise InputError(f"{rules.path()} gives {name_of(owner)} priority {highest} at most")
        asker = replace(
            applicant(
                name, old.name, (), room.Wish(len(new.shares), dict(new.shares), new.isolation, new.group)
            ),
            owner=owner,
        )
        grows = any(
            covering(share, new.shares[uuid]).amount != share.amount for uuid, share in old.shares.items()
        )
        # A tenant that only books less takes no more of its cards, but may swap more to the host.
        swaps_more = _on_host(new) > _on_host(old)
        if grows:
            _check(admission, asker)
        if swaps_more:
            _check_host(admission, asker)
            _check_cgroups(tenant, _on_host(new))
        with _acting_as(owner):
            resizing.apply(state, old, new)
        lost = grows and not admission.still_allows(asker, new)
        if lost or (swaps_more and _left_on_host(admission, asker) < _on_host(new)):
            with _acting_as(owner):
                state.replace_grant(old)
            raise room.NoRoomError("another tenant took the room meanwhile: try again")
        gpus = [gpu.uuid for gpu in admission.gpus]
        for pid, mark in marks.marked_processes():
            if run_tenant(mark.tenant) == name:
                marks.resize_mark(pid, state.mark_for(new, gpus))
    return new


def _on_host(asked: Allocation | room.Wish) -> int:
    return sum(share.swappable for share in asked.shares.values())


def _left_on_host(admission: Admission, asker: Waiter) -> int:
    """For swapping, beside all other tenants."""
    return min((each.device.free_swap_space for each in admission.look(asker).rooms), default=0)


def _check_host(admission: Admission, asker: Waiter) -> None:
    admission.rules.refuse_oversized_swap(asker.wish)
    if (left := _left_on_host(admission, asker)) < (needed := _on_host(asker.wish)):
        raise room.NoRoomError(
            f"it could swap {format_memory(needed)} to the host, where other tenants leave only "
            f"{format_memory(left)} for that: book more, lower --memory-limit, or try again later"
        )


def _check_cgroups(tenant: Tenant, needed: int) -> None:
    """The limiter makes this check only when a process starts."""
    for pid in Census().members_of(tenant, container=True).all:
        if (allowed := cgroups.memory_limit_of(pid, rules.this_host())) and allowed <= needed:
            raise AliquotError(
                f"it could swap {format_memory(needed)} to the host, and its cgroup allows "
                f"{format_memory(allowed)} in all: raise that limit, book more, or lower --memory-limit"
            )


def _check(admission: Admission, asker: Waiter) -> None:
    wish = asker.wish
    gpus = [gpu for gpu in admission.gpus if gpu.uuid in wish.shares]
    room.refuse_impossible(wish, gpus)
    admission.rules.refuse_oversized(wish, gpus, asker.owner)
    outlook = admission.look(asker)
    if asker.id in outlook.plan.starts:
        return
    if asker.id in outlook.plan.over_ceiling:
        ceiling = admission.rules.ceiling_of(asker.owner).describe()
        raise room.NoRoomError(f"{name_of(asker.owner)} would hold more than their ceiling of {ceiling}")
    cards = [each for each in outlook.rooms if each.gpu.uuid in wish.shares]
    if len(cards) < wish.count:
        raise InputError(f"it is on a GPU that {rules.path()} keeps out of the pool, so it cannot grow")
    if all(each.fits(wish) for each in cards):
        raise room.NoRoomError("the room is kept for jobs that wait in line, which `aliquot ps` lists")
    raise room.NoRoomError(
        f"a share of {wish.describe()} does not fit. Without this tenant:",
        *(each.describe(wish) for each in cards),
        "Ask for less, or try again later.",
    )


@contextmanager
def _acting_as(owner: int) -> Iterator[None]:
    """Root must not follow a link that the owner has put among the tenant's files."""
    before = os.geteuid()
    os.seteuid(owner)
    try:
        yield
    finally:
        os.seteuid(before)
