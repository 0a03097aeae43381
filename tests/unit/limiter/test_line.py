"""Tickets and leases, with the time passed in."""

import math
import os
import signal
import time

import pytest

from aliquot.limiter import lookout, records, sleeper
from aliquot.limiter.line import Line, Ticket, parse_ticket
from aliquot.limiter.state import StateDirectory
from tests.unit.limiter.lab import ANN, waiter

STORED = (
    b'{"version":1,"wish":{"count":1,"shares":{"GPU-0000":{"memory_request":4294967296,"compute":0,'
    b'"burst":false,"priority":"normal","whole":false,"swappable":0}},"isolation":2,"group":""},'
    b'"since":999990.0,"pid":7,"name":"am9i","program":"c2g=","arguments":2}'
)


@pytest.fixture
def state(tmp_path):
    handlers = {number: signal.getsignal(number) for number in sleeper.ENDING_SIGNALS}
    yield StateDirectory(tmp_path / "state")
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_the_watch_passes_on_when_its_holder_is_stopped_or_gone(tmp_path):
    first, second = (os.open(tmp_path, os.O_RDONLY) for _ in range(2))
    assert sleeper.take_watch(first, 99, 15)
    assert sleeper.take_watch(first, 100, 5)
    assert not sleeper.take_watch(second, 104, 5)
    assert sleeper.take_watch(second, 106, 5)
    assert not sleeper.take_watch(first, 107, 5)
    os.close(second)
    assert sleeper.take_watch(first, 108, 5)
    os.close(first)


def test_a_ticket_keeps_any_text_and_cannot_choose_its_owner_or_an_earlier_place(state):
    before = time.time() - 1
    text = {"name": "a\n\x1b[2J\udcff", "program": "$(id) é"}
    ticket = Ticket.take(state, waiter("run-1", ANN, 4, waited=10**6, **text))
    os.utime(ticket.path, (0, 0))
    (listed,) = Line(state).waiters
    assert (listed.name, listed.program, listed.owner) == (*text.values(), os.geteuid())
    assert listed.counted_from > before
    ticket.give_up()
    assert list(state.path.iterdir()) == []


def test_a_lookout_rings_only_the_heir_of_the_tenant_that_has_ended(state, tmp_path, monkeypatch):
    monkeypatch.setattr(lookout, "_HEAD_START_SECONDS", 0)
    own, *others = tickets = [Ticket.take(state, waiter(f"run-{n}", ANN, 4)) for n in range(3)]
    leases, heirs = [], {}
    for other in others:
        (record := tmp_path / other.tenant).touch()
        leases.append(records.hold_open(record))
        heirs[str(record)] = [(other.path + sleeper.BELL_SUFFIX, os.geteuid())]
    signs = {"files": [], "leases": [*heirs], "seen": lookout.glance([], [*heirs]), "present": {}}
    os.close(leases.pop())
    watch = os.open(state.path, os.O_RDONLY)
    lookout.keep_watch(own.fd, own.bell, watch, until=math.inf, state=str(state.path), heirs=heirs, **signs)
    assert [sleeper.rings(ticket.bell) for ticket in tickets] == [[], [], [sleeper.GO]]
    for ticket in tickets:
        ticket.give_up()
    for fd in (watch, *leases):
        os.close(fd)


def test_a_roll_call_misses_a_waiter_that_is_stopped_or_dead(state, monkeypatch):
    present, dead = (Ticket.take(state, waiter(f"run-{n}", ANN, 4)) for n in range(2))
    monkeypatch.setattr(sleeper, "WAKING_SECONDS", -1)
    stopped = Ticket.take(state, waiter("run-2", ANN, 4))
    assert lookout.roll_call(str(state.path)).keys() == {present.path, dead.path}
    os.close(dead.fd)
    os.close(dead.bell)
    assert lookout.roll_call(str(state.path)).keys() == {present.path}
    present.give_up()
    stopped.give_up()


def test_version_1_is_read():
    written = parse_ticket(STORED)
    assert (written.wish, written.program) == (waiter("", ANN, 4, among=[0]).wish, b"sh")


def test_a_silent_waiter_counts_as_stopped_and_a_dead_one_not_at_all(state, monkeypatch):
    monkeypatch.setattr(sleeper, "WAKING_SECONDS", -1)
    ticket = Ticket.take(state, waiter("run-1", ANN, 4))
    assert [each.stopped for each in Line(state).waiters] == [True]
    os.close(ticket.fd)
    os.close(ticket.bell)
    line = Line(state)
    assert line.waiters == []
    line.tidy()
    assert list(state.path.iterdir()) == []


def test_a_start_sends_only_its_owners_later_jobs_to_the_back(state):
    tickets = [Ticket.take(state, waiter(f"run-{n}", ANN, 4, waited=9 - n)) for n in range(3)]
    for ticket in tickets:
        os.utime(ticket.path, (0, 0))
    Line(state).count_as_served("run-1")
    assert [os.fstat(ticket.fd).st_mtime > 0 for ticket in tickets] == [False, False, True]
    for ticket in tickets:
        ticket.give_up()
