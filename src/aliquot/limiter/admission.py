"""Whether one job may start now, and where: the rules, the line and the room, put together."""

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, partial

from aliquot.core.allocations import Allocation
from aliquot.core.errors import InputError
from aliquot.core.gpus import GPU
from aliquot.core.shares import Share
from aliquot.gpu.nvml import NVML
from aliquot.host.identity import identity
from aliquot.limiter import history, holdings, order, room, rules, survey
from aliquot.limiter.line import Line, Waiter
from aliquot.limiter.state import StateDirectory

RECENT_SECONDS = 24 * history.HOUR


@dataclass(frozen=True)
class Outlook:
    """The machine and its line at one moment, and what follows from them."""

    rooms: list[room.Room]
    line: Line
    plan: order.Plan
    recent: dict[int, float]
    """What each person has had lately, in seconds of a whole GPU."""
    plan_for: Callable[[list[room.Room], dict[int, float]], order.Plan]
    """What would follow for the same line from other rooms and another `recent`."""

    @property
    def owners(self) -> set[int]:
        return {waiter.owner for waiter in self.plan.order}


def _recent_use(rooms: list[room.Room], now: float) -> dict[int, float]:
    """In seconds of a whole GPU, by memory or by time, whichever is more."""
    memory = max(each.device.memory for each in rooms)
    sums, _ = history.sum_by_user(rules.this_host(), now - RECENT_SECONDS, now)
    return {
        uid: max(use.booked_byte_seconds / memory, use.used_byte_seconds / memory, use.booked_gpu_seconds)
        for uid, use in sums.items()
    }


class Admission:
    """One machine, with the rules and the GPUs that it had when this was made."""

    def __init__(self, nvml: NVML, state: StateDirectory) -> None:
        self._nvml, self._state = nvml, state
        self._rules_file = identity(rules.path())
        self.rules, self.gpus = rules.load(), nvml.gpus()
        self.pool = self.rules.pool(self.gpus)
        self._links = cache(partial(nvml.links, self.pool))

    @property
    def is_outdated(self) -> bool:
        return identity(rules.path()) != self._rules_file

    def candidates(self, named: tuple[str, ...]) -> list[GPU]:
        gpus = survey.candidates(self.gpus, named)
        if not self.pool:
            raise rules.UnusableRulesError(
                f"the pool in {rules.path()} names no GPU of this machine, which root must mend"
            )
        outside = [gpu for gpu in gpus if gpu not in self.pool]
        if outside == gpus or (named and outside):
            pool = ", ".join(str(gpu.index) for gpu in self.pool)
            raise InputError(f"GPU {outside[0].index} is not in the pool, which by {rules.path()} is: {pool}")
        return [gpu for gpu in gpus if gpu in self.pool]

    def memory_in_use(self, uuids: Iterable[str]) -> dict[str, int]:
        """This costs far less than a look."""
        return {uuid: card.used for uuid in uuids if (card := self._nvml.memory(uuid))}

    def _rooms(self, without: str) -> list[room.Room]:
        return survey.rooms(self._nvml, self.pool, self._state, self.rules, without)

    def look(self, own: Waiter | None = None) -> Outlook:
        """`own` counts as having joined the line just now, unless it is in it."""
        # In this order, since a waiter becomes a tenant before it leaves the line.
        line, rooms = Line(self._state), self._rooms(own.id if own else "")
        started = {tenant.allocation.tenant for each in rooms for tenant in each.tenants}
        waiters = {waiter.id: waiter for waiter in line.waiters if waiter.id not in started}
        now = time.time()
        if own:
            listed = waiters.get(own.id)
            since, counted_from = (listed.since, listed.counted_from) if listed else (now, now)
            waiters[own.id] = replace(own, since=since, counted_from=counted_from)
        rivals = len({waiter.owner for waiter in waiters.values()}) > 1
        recent = _recent_use(rooms, now) if rivals and rooms else {}

        def plan_for(rooms: list[room.Room], recent: dict[int, float]) -> order.Plan:
            return order.plan(waiters.values(), rooms, self.rules, self._links, now, recent)

        return Outlook(rooms, line, plan_for(rooms, recent), recent, plan_for)

    def shares_for(self, own: Waiter, outlook: Outlook, patience: str) -> dict[str, Share]:
        """Raises NoRoomError unless it may start, with the reason and with `patience` as the last advice."""
        if shares := outlook.plan.starts.get(own.id):
            for uuid in shares:
                self._state.refuse_newer_tenants(uuid)
            return shares
        if own.id in outlook.plan.over_ceiling:
            raise room.NoRoomError(
                f"with a share of {own.wish.describe()} you would hold more than your ceiling of "
                f"{self.rules.ceiling_of(own.owner).describe()}. End one of your jobs, or {patience}."
            )
        if sum(each.fits(own.wish) for each in outlook.rooms) >= own.wish.count:
            raise room.NoRoomError(
                f"the room for a share of {own.wish.describe()} is kept for jobs that are ahead in the line, "
                f"which `aliquot ps` lists. Ask for less, or {patience}."
            )
        raise room.refusal(outlook.rooms, own.wish, patience)

    def still_allows(self, own: Waiter, allocation: Allocation) -> bool:
        """For a booking that has just been published: whether none that raced with it is in its way."""
        rooms = self._rooms(without=own.id)
        cards = [each for each in rooms if each.gpu.uuid in allocation.shares]
        held = holdings.held_by_person(rooms)[own.owner] + holdings.least_size(own.wish, cards)
        return all(each.fits(own.wish) for each in cards) and self.rules.ceiling_of(own.owner).allows(held)


def applicant(tenant: str, name: str, command: tuple[str, ...], wish: room.Wish) -> Waiter:
    """This process, as it would stand in the line."""
    now, (program, *arguments) = time.time(), command or ("",)
    return Waiter(tenant, os.geteuid(), wish, now, now, os.getpid(), name, program, len(arguments))


def waiting(nvml: NVML, state: StateDirectory) -> list[Waiter]:
    """In the order of the line."""
    return Admission(nvml, state).look().plan.order if Line(state).waiters else []
