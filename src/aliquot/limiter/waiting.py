"""`aliquot run --wait`: joining the line, watching the machine for it, and leaving it."""

import marshal
import os
import select
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from types import TracebackType
from typing import Self

from aliquot.limiter import forecast, history, lookout, rules, sleeper
from aliquot.limiter.admission import Admission, Outlook
from aliquot.limiter.line import Ticket, Waiter
from aliquot.limiter.lookout import GLANCE_SECONDS
from aliquot.limiter.room import Room
from aliquot.limiter.state import StateDirectory, is_run_tenant

_ANY_PLACE = 20
# Some changes show in no file, such as the end of a tenant that has lost its files.
_LONGEST_BETWEEN_LOOKS = 2.0
_QUIET_SECONDS = 0.75


class _Signs:
    """The files that change when a tenant or a waiter comes or goes, as they were when this was made."""

    def __init__(self, state: StateDirectory, rooms: list[Room]) -> None:
        self.tenants = {each.allocation.tenant: each for card in rooms for each in card.tenants}
        self.grant_of = {name: str(state.grant_path(name)) for name in self.tenants}
        self.leases_of = {
            name: [str(state.record_path(name, uuid)) for uuid in tenant.allocation.shares]
            for name, tenant in self.tenants.items()
        }
        self.files = [*map(str, (state.path, state.path / "tenants", rules.path())), *self.grant_of.values()]
        self.leases = [path for paths in self.leases_of.values() for path in paths]
        self.seen = lookout.glance(self.files, self.leases)

    @property
    def have_changed(self) -> bool:
        return lookout.glance(self.files, self.leases) != self.seen

    @property
    def show_every_end(self) -> bool:
        """A run that has lost its files or closed its leases shows only in /proc."""
        runs = filter(is_run_tenant, self.tenants)
        return all(any(self.seen[path] for path in self.leases_of[name]) for name in runs)


def _freeing(admission: Admission, outlook: Outlook, in_use: dict[str, int]) -> Callable[[], bool]:
    """Tells whether a GPU has freed enough for a job since `in_use`, which must be older than the outlook."""
    most = {
        uuid: in_use[uuid] - short for uuid, short in forecast.shortfalls(outlook).items() if uuid in in_use
    }
    return lambda: any(used <= most[uuid] for uuid, used in admission.memory_in_use(most).items())


class Wait:
    """This process's time in the line. Leaving the block leaves the line.

    Between looks the process may become a sleeper, and later start its command line again. `Wait` then goes
    on from where it was.
    """

    def __init__(self, state: StateDirectory, seconds: float) -> None:
        self._state, self.deadline = state, time.monotonic() + seconds
        self.ticket: Ticket | None = None
        self._watch: int | None = None
        self._awake_until = 0.0
        # From before the rules are read, so that a sleeper misses no change.
        self._rules = rules.path(), sleeper.changed_at(str(rules.path()))
        self._handlers = {number: signal.getsignal(number) for number in sleeper.ENDING_SIGNALS}
        if handed := os.environ.pop(sleeper.HANDED_ON, None):
            ticket, bell, watch, deadline, path = handed.split(" ", 4)
            self.ticket, self.deadline = Ticket(path, int(ticket), int(bell)), float(deadline)
            self._watch = None if watch == "-1" else int(watch)
            sleeper.leave_on_signals(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._drop_watch()
        if self.ticket:
            self.ticket.give_up()
            sleeper.show("")
            for number, handler in self._handlers.items():
                signal.signal(number, handler)

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self.deadline

    def _drop_watch(self) -> None:
        if self._watch is not None:
            os.close(self._watch)
            self._watch = None

    def _keep_watch(self) -> bool:
        try:
            if self._watch is not None and not os.fstat(self._watch).st_nlink:
                self._drop_watch()
            if self._watch is None:
                self._watch = os.open(self._state.make_shared(), os.O_RDONLY)
        except OSError as error:
            raise self._state.unusable(error) from error
        return sleeper.take_watch(self._watch, time.monotonic(), sleeper.LEASE_SECONDS)

    def stand(self, waiter: Waiter) -> Ticket:
        """Joins the line, or mends a ticket that was cleaned away or that new rules have outdated."""
        if self.ticket:
            wish, since = self.ticket.read()
            if wish == waiter.wish and self.ticket.is_listed:
                return self.ticket
            old, self.ticket, waiter = self.ticket, None, replace(waiter, since=since)
            old.give_up()
        self.ticket = Ticket.take(self._state, waiter)
        return self.ticket

    def until_its_turn(self, waiter: Waiter, admission: Admission) -> None:
        """Returns once the waiter may start, its time is up or the rules have changed.

        The process becomes a sleeper instead if another watches the machine, or a lookout if that is quiet.
        """
        told: dict[str, int] = {}
        pause, signs = GLANCE_SECONDS, _Signs(self._state, [])
        while not self.is_over and not admission.is_outdated:
            ticket = self.stand(waiter)
            sleeper.lease(ticket.fd, time.monotonic() + sleeper.LEASE_SECONDS)
            # Only a lookout needs the roll call, which has to be older than its plan.
            may_sleep = 2 * pause > _QUIET_SECONDS
            present = lookout.roll_call(str(self._state.path)) if may_sleep else {}
            in_use = admission.memory_in_use(gpu.uuid for gpu in admission.pool if not gpu.mig_enabled)
            outlook = admission.look(waiter)
            plan, watching = outlook.plan, self._keep_watch()
            places = {each.id: place for place, each in enumerate(plan.order, 1)}
            # Whoever is awake rings those who may start, since a lookout may have rung the wrong one.
            for other in (each for each in plan.order if each.id != waiter.id):
                if other.id in plan.starts:
                    outlook.line.ring(other, sleeper.GO)
                elif watching and told.get(other.id) != places[other.id]:
                    outlook.line.ring(other, places[other.id])
            if watching:
                outlook.line.tidy()
                told = places
            if waiter.id in plan.starts:
                return
            wanted = waiter.wish.describe() + " under your ceiling" * (waiter.id in plan.over_ceiling)
            sleeper.show_place(places[waiter.id], wanted)
            if not watching:
                self._sleep(ticket, places[waiter.id], wanted)
            # A tenant's processes and memory are gone a little after its lease, so we look again soon.
            before, signs = signs, _Signs(self._state, outlook.rooms)
            pause = min(2 * pause, _LONGEST_BETWEEN_LOOKS)
            if signs.seen != before.seen:
                pause, self._awake_until = GLANCE_SECONDS, 0
            if pause > _QUIET_SECONDS and signs.show_every_end and not admission.is_outdated:
                self._become_lookout(ticket, outlook, signs, present)
            if self._sees_a_change(ticket, signs, pause, _freeing(admission, outlook, in_use)):
                pause = GLANCE_SECONDS / 2

    def pause(self, ticket: Ticket, reason: str) -> None:
        """Keeps the place for a moment in which no job can start."""
        sleeper.lease(ticket.fd, time.monotonic() + sleeper.LEASE_SECONDS)
        sleeper.show(f"aliquot: waiting for {reason}")
        if not self._keep_watch() and ticket.is_listed:
            self._sleep(ticket, _ANY_PLACE, ticket.read()[0].describe())
        self._sees_a_change(ticket, _Signs(self._state, []), _LONGEST_BETWEEN_LOOKS)

    def _sees_a_change(
        self, ticket: Ticket, signs: _Signs, seconds: float, has_freed: Callable[[], bool] = lambda: False
    ) -> bool:
        """Freed memory ends the pause but is no change, since a program may free some at every step."""
        end = min(time.monotonic() + seconds, self.deadline)
        listener = select.poll()
        listener.register(ticket.bell, select.POLLIN)
        while time.monotonic() < end and not has_freed():
            if signs.have_changed or (listener.poll(GLANCE_SECONDS * 1000) and sleeper.rings(ticket.bell)):
                return True
        return False

    def _sleep(self, ticket: Ticket, place: int, wanted: str) -> None:
        self._drop_watch()
        sleeper.rings(ticket.bell)  # what it said is older than our last look
        about = (self._state.path, ticket.path, ticket.fd, ticket.bell, self.deadline, place, wanted)
        _become(sleeper.__file__, (*about, *self._rules), [ticket.fd, ticket.bell])

    def _become_lookout(
        self, ticket: Ticket, outlook: Outlook, signs: _Signs, present: lookout.Signs
    ) -> None:
        """Returns if a lookout could miss the moment at which a job may start, or if the quiet has ended."""
        now, began = time.time(), time.monotonic()
        if began < self._awake_until:
            return
        if (seconds := forecast.holds_until(outlook, now) - now) < _LONGEST_BETWEEN_LOOKS:
            return
        heirs: dict[str, list[tuple[str, int]]] = {}
        for name, tenant in signs.tenants.items():
            # Each of these takes whole plans, and we are still on watch.
            sleeper.lease(ticket.fd, time.monotonic() + sleeper.LEASE_SECONDS)
            if signs.have_changed or not self._keep_watch():
                return
            next_up = forecast.heirs(outlook, tenant)
            if not (seconds := min(seconds, forecast.heirs_last(outlook, tenant, next_up))):
                # Whose turn it is hangs in the balance, and only more history can change that.
                self._awake_until = began + history.SAVE_SECONDS
                return
            for path in (signs.grant_of[name], *signs.leases_of[name]):
                heirs[path] = outlook.line.bells(next_up)
        until = min(began + seconds, self.deadline)
        about = {"until": until, "state": str(self._state.path), "present": present, "heirs": heirs}
        about |= {"files": signs.files, "leases": signs.leases, "seen": signs.seen}
        held = [fd for fd in (ticket.fd, ticket.bell, self._watch) if fd is not None]
        try:
            orders = tempfile.TemporaryFile()  # noqa: SIM115
            marshal.dump((ticket.path, *held, self.deadline, about), orders)
            orders.seek(0)
        except OSError:  # With no room for the file, we stay awake.
            return
        _become(lookout.__file__, (orders.fileno(),), [orders.fileno(), *held])


def _become(program: str, arguments: tuple[object, ...], keeping: list[int]) -> None:
    """The program gets this process's command line last, to start it again."""
    command = [sys.executable, "-I", "-S", program, *map(str, arguments)]
    sleeper.become([*command, sys.executable, *sys.orig_argv[1:]], keeping, dict(os.environ))
