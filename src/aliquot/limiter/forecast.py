"""What a plan says of the time after it: how long it holds, and who starts when a tenant ends."""

import math
from dataclasses import replace

from aliquot.limiter import history
from aliquot.limiter.admission import RECENT_SECONDS, Outlook
from aliquot.limiter.holdings import held_by_person
from aliquot.limiter.line import Waiter
from aliquot.limiter.room import Room
from aliquot.limiter.state import Tenant

_SECONDS_OF_THE_SAME_ORDER = 60
"""What people have had lately drifts, and with it who is first, and so which room is kept."""
_HORIZONS = (math.inf, 3600, 300, 30)


def _as_booked(card: Room) -> Room:
    """The room if every program, inside a tenant or not, freed all its memory."""
    tenants = tuple(replace(tenant, usage={}) for tenant in card.tenants)
    return replace(card, tenants=tenants, outside=0, in_servers=0)


def holds_until(outlook: Outlook, now: float) -> float:
    """Until when no job can start unless the bookings, the rules or the line change. It may be infinite.

    That is `now` if memory in use keeps a job out, since only the driver tells when that is freed.
    """
    booked = [*map(_as_booked, outlook.rooms)]
    if outlook.plan.starts or outlook.plan_for(booked, outlook.recent).starts:
        return now
    until = math.inf
    for wish in (waiter.wish for waiter in outlook.plan.order if not waiter.stopped):
        fitting = [card.fits(wish) for card in booked]
        if sum(fitting) >= wish.count:
            if fitting != [card.fits(wish) for card in outlook.rooms]:
                return now
            until = min(now + _SECONDS_OF_THE_SAME_ORDER, outlook.plan.keeps_until)
    return until


def shortfalls(outlook: Outlook) -> dict[str, int]:
    """By UUID, where memory in use keeps a job out: the least that must be freed to let one in."""
    wishes = [waiter.wish for waiter in outlook.plan.order if not waiter.stopped]
    found: dict[str, int] = {}
    for card in outlook.rooms:
        uuid, booked = card.gpu.uuid, _as_booked(card)
        if booked.device == card.device:
            continue
        for wish in (each for each in wishes if booked.fits(each) and not card.fits(each)):
            device = card.device_for(wish)
            short = max(device.memory_needed_for(wish.shares[uuid].amount) - device.free_memory, 1)
            found[uuid] = min(found.get(uuid, short), short)
    return found


def _starting(outlook: Outlook, ended: list[Tenant], after: float) -> list[Waiter]:
    """Who starts if these end `after` so many seconds, for which everybody goes on holding what they do."""
    held = held_by_person(outlook.rooms)
    recent = {owner: outlook.recent.get(owner, 0) + after * held[owner].gpus for owner in outlook.owners}
    left = [card.with_tenants(each for each in card.tenants if each not in ended) for card in outlook.rooms]
    plan = outlook.plan_for(left, recent)
    return [waiter for waiter in plan.order if waiter.id in plan.starts]


def heirs(outlook: Outlook, tenant: Tenant, after: float = 0) -> list[Waiter]:
    """Who starts if only this tenant ends, `after` so many seconds.

    If nobody does, others may end with it, so this is the first to start once its GPUs, or all, are empty.
    """
    if alone := _starting(outlook, [tenant], after):
        return alone
    neighbours = [each for card in outlook.rooms if tenant in card.tenants for each in card.tenants]
    everyone = [each for card in outlook.rooms for each in card.tenants]
    return (_starting(outlook, neighbours, after) or _starting(outlook, everyone, after))[:1]


def heirs_last(outlook: Outlook, tenant: Tenant, soonest: list[Waiter]) -> float:
    """For how many seconds `soonest` stay its heirs, while the people who hold something add to their use."""
    if len(outlook.owners) < 2:
        return math.inf
    for seconds in _HORIZONS:
        later = heirs(outlook, tenant, min(seconds, RECENT_SECONDS) + history.SAVE_SECONDS)
        if {waiter.id for waiter in later} == {waiter.id for waiter in soonest}:
            return seconds
    return 0
