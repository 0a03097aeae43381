"""The line and the rules, with real processes of different users."""

import os
import pty
import select
import shutil
import signal
import stat
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from aliquot.host.root import Root, replace_file
from aliquot.limiter import rules, sleeper
from aliquot.limiter.history import Ledger, Use
from aliquot.limiter.line import Line
from aliquot.sim.node import SimulatedNode
from tests.integration.limiter import sweeps
from tests.integration.limiter.tenants import ALIQUOT, Actor, Machine, eventually
from tests.integration.limiter.test_users import CLEAN_UP, FIRST, SECOND, as_user

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


@pytest.fixture
def machine():
    (root := Path(tempfile.mkdtemp())).chmod(0o755)
    machine = Machine(SimulatedNode.create(root, "2xT4"))
    machine.state.path.parent.mkdir(exist_ok=True)
    machine.state.path.parent.chmod(0o1777)
    yield machine
    for process in (actor.process for actor in machine.actors):
        process.kill()
        process.communicate()
    shutil.rmtree(root, ignore_errors=True)


def job_of(machine, user, flags):
    """It echoes what it is sent, once it has started."""
    return Actor(machine, as_user(user, *ALIQUOT, "run", *flags.split(), "cat"), machine.node.environment())


def waiter_of(machine, user, flags):
    job = job_of(machine, user, f"--wait {flags}")
    eventually(lambda: job.pid in in_line(machine), 60)
    return job


def in_line(machine):
    return {waiter.pid: waiter for waiter in Line(machine.state).waiters}


def tickets(machine):
    return [*machine.state.path.parent.rglob("*.wait-*")]


def asleep_on_watch(*waiters):
    found = []
    eventually(lambda: found.extend(each for each in waiters if sweeps.is_lookout(each.pid)) or found, 60)
    return found[0]


def test_the_watch_passes_on_from_a_watcher_that_is_stopped_or_killed_in_its_sleep(machine):
    blocker = machine.run("--gpus 2 --memory 100%").ready()
    waiters = [waiter_of(machine, FIRST, "--memory 100%") for _ in range(2)]
    (watcher := asleep_on_watch(*waiters)).process.send_signal(signal.SIGSTOP)
    os.waitpid(watcher.pid, os.WUNTRACED)
    # We take the watch as another waiter would some seconds from now.
    watch = os.open(machine.state.path, os.O_RDONLY)
    assert sleeper.take_watch(watch, time.monotonic() + sleeper.WAKING_SECONDS + 1, 600)
    watcher.process.send_signal(signal.SIGCONT)
    eventually(lambda: not sweeps.is_lookout(watcher.pid), 60)
    os.close(watch)

    (watcher := asleep_on_watch(*waiters)).process.kill()
    blocker.kill()
    next(each for each in waiters if each is not watcher).ready()


def test_a_sleeping_watcher_notices_new_rules_and_a_smaller_share(machine):
    (machine.node.root / rules.PATH).parent.mkdir(parents=True, exist_ok=True)
    replace_file(machine.node.root / rules.PATH, b"kind: MachineRules\npool: [0]\n")
    blocker = machine.run("--memory 100%").ready()
    whole = asleep_on_watch(waiter_of(machine, FIRST, "--memory 100%"))
    replace_file(machine.node.root / rules.PATH, b"kind: MachineRules\n")
    whole.ready()
    half = asleep_on_watch(waiter_of(machine, FIRST, "--gpu 0 --memory 50%"))
    machine.node.run([*ALIQUOT, "resize", blocker.tenant, "--memory", "4Gi"], check=True)
    half.ready()


def test_waiters_that_sleep_behind_the_watcher_take_up_new_rules(machine):
    (file := machine.node.root / rules.PATH).parent.mkdir(parents=True, exist_ok=True)
    replace_file(file, b"kind: MachineRules\npool: [0]\n")
    machine.run("--memory 100%").ready()
    watcher = asleep_on_watch(waiter_of(machine, FIRST, "--gpu 0 --memory 10%"))
    anywhere, too_large = (waiter_of(machine, SECOND, f"--memory {size}") for size in ("50%", "100%"))
    eventually(lambda: all(sweeps.is_sleeper(each.pid) for each in (anywhere, too_large)), 60)
    replace_file(file, b"kind: MachineRules\neveryone: {gpus: 0.5}\n")
    anywhere.ready()
    assert too_large.process.wait(60) == 2
    eventually(lambda: list(in_line(machine)) == [watcher.pid], 60)


def test_a_sleeping_watcher_outlasts_the_state_folder(machine):
    blocker = machine.run("--gpus 2 --memory 100%").ready()
    waiter = asleep_on_watch(waiter_of(machine, 0, "--memory 100%"))
    machine.state.path.rename(machine.node.root / "cleaned")
    shutil.rmtree(machine.node.root / "cleaned")
    eventually(lambda: waiter.pid in in_line(machine), 60)
    blocker.kill()
    waiter.ready()


def test_a_job_starts_when_an_outsider_that_came_during_the_watchers_sleep_frees_its_memory(machine):
    blocker, outsider = machine.run("--gpu 0 --memory 100%").ready(), machine.bare().started()
    waiter = asleep_on_watch(waiter_of(machine, FIRST, "--gpu 0 --memory 50%"))
    address = outsider("cuda.allocate(10240 * MIB)")
    blocker.kill()
    time.sleep(2)  # in which a watcher that relied on files would fall asleep again
    assert waiter.pid in in_line(machine)
    outsider(f"cuda.free({address})")
    waiter.ready()


def test_who_holds_least_goes_next_whatever_the_owner_of_the_folders_does(machine):
    job_of(machine, FIRST, "--gpu 0 --memory 100%").ready()
    blocker = job_of(machine, FIRST, "--gpu 1 --memory 100%").ready()
    first, second = (waiter_of(machine, user, "--memory 100%") for user in (FIRST, SECOND))
    before = in_line(machine)[second.pid]
    machine.node.run(as_user(FIRST, "sh", "-c", CLEAN_UP, "-", machine.state.path.with_name("aliquot.wait-")))
    machine.node.run(as_user(FIRST, "find", machine.state.path, "-name", "*.wait-*", "-delete"))
    eventually(lambda: first.pid in in_line(machine), 60)
    after = in_line(machine)[second.pid]
    assert (after.owner, after.counted_from) == (SECOND, before.counted_from)

    blocker.kill()
    second.ready()
    assert before.id in [tenant.allocation.tenant for tenant in machine.state.tenants()]
    status = Path(f"/proc/{second.pid}/status").read_text()
    assert "SigBlk:\t0000000000000000" in status
    assert b"ALIQUOT_WAITER" not in Path(f"/proc/{second.pid}/environ").read_bytes()
    assert not [fd for fd in Path(f"/proc/{second.pid}/fd").iterdir() if ".wait-" in str(fd.readlink())]
    assert list(in_line(machine)) == [first.pid]
    first.process.terminate()
    assert (first.process.wait(), tickets(machine)) == (-signal.SIGTERM, [])


def test_of_two_who_hold_nothing_the_one_with_less_history_goes_first(machine):
    (machine.node.root / "var/tmp").mkdir(parents=True)
    (machine.node.root / "var/tmp").chmod(0o1777)
    (ledger := Ledger(Root(machine.node.root))).add(time.time() - 3600, Use(booked_gpu_seconds=3600))
    os.fchown(ledger.fds[0], FIRST, FIRST)
    os.close(ledger.fds[0])
    blocker = machine.run("--gpus 2 --memory 100%").ready()
    first, second = (waiter_of(machine, user, "--gpus 2 --memory 100%") for user in (FIRST, SECOND))
    blocker.kill()
    eventually(lambda: len(in_line(machine)) == 1, 60)
    assert list(in_line(machine)) == [first.pid]
    second.ready()


def test_a_terminal_shows_the_place_and_what_the_job_waits_for(machine):
    job_of(machine, FIRST, "--gpus 2 --memory 100%").ready()
    screen, terminal = pty.openpty()
    command = ["setsid", "--ctty", *ALIQUOT, "run", "--wait", "--memory", "4Gi", "true"]
    process = subprocess.Popen(command, env=machine.node.environment(), stdin=terminal, stderr=terminal)
    try:
        assert select.select([screen], [], [], 60)[0]
        assert b"number 1 in line, waiting for 4 GiB" in os.read(screen, 4096)
        process.terminate()
        assert (process.wait(60), tickets(machine)) == (-signal.SIGTERM, [])
    finally:
        process.kill()
        os.close(screen)
        os.close(terminal)


def test_after_setup_no_user_owns_a_shared_folder_and_the_rules_bind(machine):
    running = job_of(machine, FIRST, "--gpu 1 --memory 50%").ready()
    (card, _), victim = machine.node.cards(), machine.node.root / "private"
    victim.mkdir(0o700)
    machine.node.run(as_user(FIRST, "ln", "-s", victim, machine.state.path / "gpus" / card.uuid), check=True)
    machine.node.run([*ALIQUOT, "setup"], check=True, umask=0o077)
    assert stat.S_IMODE(victim.stat().st_mode) == 0o700
    at_boot = (machine.node.root / "etc/tmpfiles.d/aliquot.conf").read_text().splitlines()[1:]
    folders = [Path(line.split()[1]).lstat() for line in at_boot]
    assert [(each.st_uid, each.st_mode) for each in folders] == [(0, stat.S_IFDIR | 0o1777)] * 5

    with (machine.node.root / rules.PATH).open("a") as file:
        file.write("pool: [1]\ndefault: {memory: 25%}\neveryone: {gpus: 0.6}\n")
    refused = machine.node.run(as_user(FIRST, *ALIQUOT, "run", "true"))
    assert (refused.returncode, "ceiling of 0.6 GPUs" in refused.stderr) == (75, True)
    waiter = waiter_of(machine, FIRST, "")
    job_of(machine, SECOND, "").ready()
    shares = {tenant.owner: dict(tenant.allocation.shares) for tenant in machine.state.tenants()}
    assert shares[SECOND].keys() == shares[FIRST].keys() != {card.uuid}
    (quarter,), (half,) = shares[SECOND].values(), shares[FIRST].values()
    assert quarter.memory_request == pytest.approx(half.memory_request / 2, rel=0.001)

    replace_file(machine.node.root / rules.PATH, b"kind: MachineRules\neveryon: {}\n")
    refused = machine.node.run([*ALIQUOT, "run", "true"])
    assert (refused.returncode, "did you mean 'everyone'" in refused.stderr) == (1, True)
    listed = machine.node.run([*ALIQUOT, "ps"], check=True)
    assert "did you mean 'everyone'" in listed.stderr and in_line(machine)[waiter.pid].id in listed.stdout
    replace_file(machine.node.root / rules.PATH, b"kind: MachineRules\npool: [7]\n")
    refused = machine.node.run([*ALIQUOT, "run", "true"])
    assert (refused.returncode, "names no GPU of this machine" in refused.stderr) == (1, True)
    assert list(in_line(machine)) == [waiter.pid]
    replace_file(machine.node.root / rules.PATH, b"kind: MachineRules\n")
    waiter.ready()
    running.ready()


def test_a_small_sweep_with_mishaps_runs_every_spared_job_once_and_overbooks_nothing(machine):
    jobs = sweeps.jobs_for(machine.node.root, each=2, seed=3, seconds=(0.1, 0.3))
    try:
        sweeps.line_up(machine, jobs).kill()
        sweeps.run_with_mishaps(jobs, seed=3, mishaps=4, interval=0.2, longest_stop=0.5)
    finally:
        sweeps.end_all(jobs)
    assert sweeps.not_run_once(jobs) == []
    assert sweeps.most_booked(jobs) <= 100
    assert sum(job.killed_at is None for job in jobs) >= 6
    assert Line(machine.state).waiters == []
