"""Starting a tenant on one machine, with no daemon and no root."""

import fcntl
import os
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from aliquot.core.allocations import Allocation, Isolation, LocalRun
from aliquot.core.errors import AliquotError, InputError
from aliquot.core.libraries import LIMITER
from aliquot.core.mps import DEFAULT_GROUP
from aliquot.core.shares import Request, Share
from aliquot.gpu.nvml import NVML, NVMLError
from aliquot.limiter import folders, marks, mps_keeper, nesting, records, room, survey
from aliquot.limiter.admission import Admission, applicant
from aliquot.limiter.environment import place_limiter
from aliquot.limiter.line import Line
from aliquot.limiter.rules import UnusableRulesError
from aliquot.limiter.state import StateDirectory, is_run_tenant, marked_tenants, run_tenant
from aliquot.limiter.waiting import Wait

_LOCK_TIMEOUT_SECONDS = 2.0
# Whoever is ahead may be starting the daemon that this tenant should use too.
_MPS_LOCK_TIMEOUT_SECONDS = 10.0
_LONGEST_BACK_OFF = 0.2
_ATTEMPTS = 20
# Shells reuse low descriptors for redirections, which would end the booking.
_LOWEST_BOOKING_FD = 200


@dataclass(frozen=True)
class Run:
    """What one `aliquot run` asks for."""

    name: str
    request: Request
    gpus: tuple[str, ...] = ()
    """Indexes or starts of UUIDs to choose from. With none, the choice is among all visible GPUs."""
    mps: bool = False
    command: tuple[str, ...] = ()
    overlap: str = DEFAULT_GROUP
    """With `mps`, which of the user's groups it joins."""

    wait: float = 0
    """The seconds for which it waits in line if there is no room. It may be infinite."""

    @property
    def isolation(self) -> Isolation:
        return Isolation.MPS if self.mps else Isolation.LIMITER


class _Booking:
    """One run's attempts to get its share."""

    def __init__(self, run: Run, nvml: NVML, state: StateDirectory, tenant: str = "") -> None:
        self.state, self.admission = state, Admission(nvml, state)
        self.tenant, self.gpus = tenant or run_tenant(int.from_bytes(os.urandom(6))), self.admission.gpus
        self.run = run = replace(run, request=self.admission.rules.apply_to(run.request, os.geteuid()))
        candidates = self.admission.candidates(run.gpus)
        candidates = survey.served_by_mps(candidates) if run.mps else candidates
        group = mps_keeper.group_for(run.overlap) if run.mps else ""
        self.wish = room.wish_for(run.request, candidates, run.isolation, group)
        self.admission.rules.refuse_oversized(self.wish, candidates, os.geteuid())
        self.waiter = applicant(self.tenant, run.name, run.command, self.wish)

    def choose(self, patience: str) -> dict[str, Share]:
        outlook = self.admission.look(self.waiter)
        outlook.line.tidy()
        return self.admission.shares_for(self.waiter, outlook, patience)

    def still_fits(self, allocation: Allocation) -> bool:
        return self.admission.still_allows(self.waiter, allocation)

    def _try_once(self, patience: str) -> Allocation | None:
        """None if someone else took the room meanwhile.

        A booking is published first and checked afterwards. The limiter does the same for memory that a
        tenant has not booked. So if two want the same room, at least one sees the other, however long either
        is delayed.
        """
        run, state = self.run, self.state
        allocation = Allocation(
            self.tenant, run.name, self.choose(patience), run.isolation, LocalRun(), self.wish.group
        )
        pipes = mps_keeper.find_or_start(state, allocation) if run.mps else None
        marks.mark_this_process(state.mark_for(allocation, (gpu.uuid for gpu in self.gpus)))
        leases = _publish(allocation, state, pipes)
        if self.still_fits(allocation) and state.grant_of(self.tenant) and state.is_held(allocation):
            for lease in leases:
                _pass_to_children(lease)
            return allocation
        marks.unmark_this_process()
        for lease in leases:
            os.close(lease)
        state.remove_tenant(self.tenant)
        return None

    def book_now(self) -> Allocation:
        patience = "wait longer" if self.run.wait else "add --wait"
        with booking_lock(self.state, _MPS_LOCK_TIMEOUT_SECONDS if self.run.mps else _LOCK_TIMEOUT_SECONDS):
            _remove_ended_tenants(self.state)
            for _ in range(_ATTEMPTS):
                if allocation := self._try_once(patience):
                    Line(self.state).count_as_served(self.tenant)
                    return allocation
                time.sleep(random.uniform(0, _LONGEST_BACK_OFF))
        raise room.NoRoomError(f"other tenants took the room each time that it was free: {patience}")


@contextmanager
def booking_lock(state: StateDirectory, timeout: float = _LOCK_TIMEOUT_SECONDS) -> Iterator[None]:
    """The lock only spares bookings from starting over. They are correct without it."""
    try:
        fd = os.open(state.make_shared("tenants"), os.O_RDONLY)
    except OSError as error:
        raise state.unusable(error) from error
    try:
        folders.lock_if_possible(fd, timeout)
        yield
    finally:
        os.close(fd)


def _environments() -> Iterator[bytes]:
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            yield path.read_bytes()


def _remove_ended_tenants(state: StateDirectory) -> None:
    """A process that has lost its mark may still turn to the GPU, so its tenant's files must stay."""
    environments: bytes | None = None
    # In this order, since a tenant has its mark before it has files.
    tenants, marked = state.tenant_ids(), marked_tenants()
    for tenant in tenants:
        with suppress(OSError, InputError):
            folder = state.tenant_folder(tenant)
            if not is_run_tenant(tenant) or folder.lstat().st_uid != os.geteuid():
                continue
            if tenant in marked or ((allocation := state.grant_of(tenant)) and state.is_held(allocation)):
                continue
            environments = b"".join(_environments()) if environments is None else environments
            if os.fsencode(folder) not in environments:
                state.remove_tenant(tenant)


def _publish(allocation: Allocation, state: StateDirectory, pipes: Path | None) -> list[int]:
    """Writes the tenant's files, and returns descriptors that hold the booking while they are open."""
    state.create_tenant(allocation)
    folder = state.tenant_folder(allocation.tenant)
    try:
        if pipes:
            (folder / mps_keeper.LINK).symlink_to(pipes)
        place_limiter(folder)
        return [records.hold_open(state.record_path(allocation.tenant, uuid)) for uuid in allocation.shares]
    except OSError as error:
        raise state.unusable(error) from error


def _pass_to_children(lease: int) -> None:
    os.set_inheritable(lease, True)
    with suppress(OSError):
        fcntl.fcntl(lease, fcntl.F_DUPFD, _LOWEST_BOOKING_FD)
        os.close(lease)


def _book_in_turn(run: Run, nvml: NVML, state: StateDirectory) -> Allocation:
    with Wait(state, run.wait) as wait:
        while True:
            try:
                booking = _Booking(run, nvml, state, wait.ticket.tenant if wait.ticket else "")
            except UnusableRulesError:
                # A slip in the administrator's editor must not empty the line.
                if not wait.ticket or wait.is_over:
                    raise
                wait.pause(wait.ticket, "root to mend the machine's rules")
                continue
            try:
                return booking.book_now()
            except room.NoRoomError as error:
                if wait.is_over:
                    cause, *rest = error.lines
                    raise room.NoRoomError(f"gave up waiting, because {cause}", *rest) from error
            # If a GPU is lost meanwhile, the next round does without it.
            with suppress(NVMLError):
                wait.until_its_turn(booking.waiter, booking.admission)


def book(run: Run, state: StateDirectory) -> Allocation:
    """Place the share. It stays booked while this process, or any that descends from it, lives.

    A run that waits may start this process's command line again, any number of times, before this returns.
    """
    if not LIMITER.is_file():
        raise AliquotError(f"the limiter is missing from {LIMITER}: install Aliquot again")
    nesting.refuse_inside_a_tenant()
    if any(separator in str(state.path) for separator in ": "):
        raise InputError(
            f"the loader cannot preload from {state.path}: give ALIQUOT_STATE_DIR no space or colon"
        )
    with survey.open_driver() as nvml:
        return _book_in_turn(run, nvml, state) if run.wait else _Booking(run, nvml, state).book_now()


def book_until_removed(run: Run, state: StateDirectory, tenant: str) -> Allocation:
    """Books a share that no process holds. If this raises, the caller removes the tenant."""
    with survey.open_driver() as nvml:
        booking = _Booking(run, nvml, state, tenant)
        allocation = Allocation(tenant, run.name, booking.choose("try later"))
        state.create_tenant(allocation)
        if not booking.still_fits(allocation):
            raise room.NoRoomError("another tenant took the room meanwhile: try again")
    return allocation
