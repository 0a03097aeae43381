"""The process that stays beside a tenant of one machine, to write its history and to end it when it is due.

It is no part of the tenant and not on its path: if it dies, the tenant runs on with its share.
"""

import os
import select
import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from aliquot.core.allocations import Allocation
from aliquot.core.errors import AliquotError
from aliquot.core.printable import printable
from aliquot.core.quantities import format_duration
from aliquot.core.samples import Sample
from aliquot.limiter import nesting, records, stopping
from aliquot.limiter.background import Lifeline, detach
from aliquot.limiter.details import Details
from aliquot.limiter.history import SAVE_SECONDS, Ledger, Use
from aliquot.limiter.members import Census
from aliquot.limiter.records import Usage
from aliquot.limiter.rules import this_host
from aliquot.limiter.state import StateDirectory, Tenant, is_run_tenant, marked_tenants
from aliquot.monitor.processes import match_processes

if TYPE_CHECKING:
    from aliquot.monitor.load import LoadSampler

_STDERR = 2
_LOOK_SECONDS = 1.0
# The limiter notes work a little after the gate has.
_NOTING_DELAY = 1.0


def reason_to_end(details: Details, age: float, idle: float) -> str | None:
    if details.time_limit and age >= details.time_limit:
        return f"it has run for its --time of {format_duration(details.time_limit)}"
    if details.idle_timeout and idle >= details.idle_timeout:
        return f"it has not used the GPU for its --idle-timeout of {format_duration(details.idle_timeout)}"
    return None


def is_timed(usage: Usage) -> bool:
    """Whether its last work passed the gate, which is off for a lone tenant without a cap."""
    gated, any_work = usage.seconds_since_launch, usage.seconds_since_work
    return gated is not None and (any_work is None or gated <= any_work + _NOTING_DELAY)


def part_of(sample: Sample, pids: set[int]) -> float:
    """The part of the time in which the GPU worked for these processes."""
    listed = {process.pid for process in sample.processes} - sample.mps_servers
    if listed and listed <= pids:
        return sample.busy or 0
    weights = sample.activity or {}
    own = sum(weight for pid, weight in weights.items() if pid in pids)
    return (sample.busy or 0) * own / sum(weights.values()) if own else 0


@dataclass
class _Card:
    """What the last look found on one of the tenant's GPUs."""

    record: int | None
    """Kept open, since the next `aliquot run` may remove an ended tenant's files before the last look."""
    timed: float = 0
    sampled: float = 0
    busy: bool = False


class _Watcher:
    def __init__(self, allocation: Allocation, state: StateDirectory, details: Details) -> None:
        self._allocation, self._state, self._details = allocation, state, details
        self._ledger, self._program = Ledger(this_host()), Lifeline()
        self._program_runs = is_run_tenant(allocation.tenant)
        self._cards: dict[str, _Card] = {}
        self._sampler: LoadSampler | None = None
        self._sampled_at = 0.0
        self._stderr: list[int] = []
        self._started = self._looked_at = self._saved_at = self._worked_at = time.monotonic()
        self._unsaved = Use(tenants=1)

    def start(self) -> None:
        if self._program_runs and self._details.has_limits:
            with suppress(OSError):
                self._stderr.append(os.dup(_STDERR))
        keep = [*self._ledger.fds, *self._program.fds, *self._stderr]
        detach(f"aliquot: watching {self._allocation.tenant}", self._watch, keep=keep, prepare=self._prepare)

    def _prepare(self) -> None:
        nesting.leave_tenant()
        os.chdir("/")
        for uuid in self._allocation.shares:
            self._cards[uuid] = card = _Card(None)
            with suppress(OSError):
                card.record = os.open(self._state.record_path(self._allocation.tenant, uuid), os.O_RDONLY)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())

    def _watch(self) -> None:
        try:
            while True:
                self._wait()
                if not self._is_alive():
                    return
                self._look()
                if reason := self._due():
                    self._end(reason)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            self._look(last=True)

    def _wait(self) -> None:
        if not self._program_runs:
            time.sleep(_LOOK_SECONDS)
        elif self._program.ends_within(_LOOK_SECONDS):
            self._program_runs = False
            self._let_go_of_stderr()

    def _let_go_of_stderr(self) -> None:
        """Whoever reads it may be waiting for its end."""
        while self._stderr:
            os.close(self._stderr.pop())

    def _is_alive(self) -> bool:
        tenant = self._allocation.tenant
        if not is_run_tenant(tenant):
            return self._state.grant_of(tenant) is not None
        return self._state.is_held(self._allocation) or tenant in marked_tenants()

    def _usage(self) -> dict[str, Usage]:
        found = self._state.usage_of(self._allocation)
        for uuid, card in self._cards.items():
            if uuid not in found and card.record is not None and (usage := records.read_open(card.record)):
                found[uuid] = usage
        return found

    def _look(self, *, last: bool = False) -> None:
        now, usages = time.monotonic(), self._usage()
        seconds, self._looked_at = now - self._looked_at, now
        shares = (self._state.grant_of(self._allocation.tenant) or self._allocation).shares
        for uuid, card in self._cards.items():
            share, usage = shares.get(uuid, self._allocation.shares[uuid]), usages.get(uuid)
            self._unsaved += Use(
                held_seconds=seconds,
                booked_gpu_seconds=seconds * share.compute / 100,
                used_gpu_seconds=self._time_used(uuid, card, usage, seconds) if usage else 0,
                booked_byte_seconds=seconds * share.memory_request,
                used_byte_seconds=seconds * usage.memory if usage else 0,
            )
        if self._sampler and now - self._sampled_at > SAVE_SECONDS:
            self._sampler.close()
            self._sampler = None
        if last or now - self._saved_at >= SAVE_SECONDS or self._unsaved.tenants:
            self._ledger.add(time.time(), self._unsaved)
            self._unsaved, self._saved_at = Use(), now

    def _time_used(self, uuid: str, card: _Card, usage: Usage, seconds: float) -> float:
        timed, card.timed = max(usage.gpu_seconds - card.timed, 0), usage.gpu_seconds
        quiet = usage.seconds_idle
        if quiet is not None:
            self._worked_at = max(self._worked_at, time.monotonic() - quiet)
        # A kernel can run on long after its launch.
        may_work = card.busy or (quiet is not None and quiet < seconds + _NOTING_DELAY)
        untimed = may_work and not timed and not is_timed(usage)
        sampled = self._sample(uuid, usage, seconds) * seconds if untimed else 0
        card.busy = sampled > 0
        if card.busy:
            card.sampled += sampled
            records.supply_time(self._state.record_path(self._allocation.tenant, uuid), card.sampled)
        return timed + sampled

    def _sample(self, uuid: str, usage: Usage, seconds: float) -> float:
        if not usage.processes:
            return 0
        try:
            # Most tenants need no sample, and starting one should not wait for these imports.
            from aliquot.monitor.load import LoadSampler
        except ImportError:  # Aliquot has been removed meanwhile.
            return 0
        self._sampler, self._sampled_at = self._sampler or LoadSampler(), time.monotonic()
        sample = self._sampler.sample(uuid, seconds)
        pids = {process.pid for process in sample.processes} - sample.mps_servers
        if len(pids) > len(usage.processes):
            tenant = self._allocation.tenant
            pids = match_processes(sample.processes, {tenant: usage})[tenant].pids
            pids |= Census().contained_in(tenant) if self._details.container else set()
        if part := part_of(sample, pids):
            self._worked_at = time.monotonic()
        return part

    def _due(self) -> str | None:
        def reason() -> str | None:
            now = time.monotonic()
            return reason_to_end(self._details, now - self._started, now - self._worked_at)

        if reason():  # The record does not show a long kernel that has passed the gate.
            for uuid, usage in self._usage().items():
                self._sample(uuid, usage, _LOOK_SECONDS)
        return reason()

    def _end(self, reason: str) -> None:
        line = f"aliquot: stopping {self._allocation.tenant} ({printable(self._allocation.name)}): {reason}\n"
        with suppress(OSError):
            for fd in select.select([], self._stderr, [], 0)[1]:  # A full pipe must not hold it up.
                os.write(fd, line.encode())
        self._let_go_of_stderr()
        with suppress(AliquotError):
            stopping.stop(self._state, Tenant(self._allocation, {}, os.geteuid()), self._details)


def start_watcher(allocation: Allocation, state: StateDirectory, details: Details) -> None:
    """Call it once the tenant is booked. From then on the watcher makes no new file."""
    try:
        _Watcher(allocation, state, details).start()
    except OSError as error:
        if details.has_limits:
            raise AliquotError(f"cannot keep the tenant's time limit: {error}") from error
