"""Sweeps by several users under `aliquot run --wait`, judged by what the jobs themselves write down."""

import os
import random
import signal
import subprocess
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from aliquot.limiter import lookout, sleeper
from aliquot.limiter.line import Line
from tests.integration.limiter.tenants import ALIQUOT, eventually
from tests.integration.limiter.test_users import as_user

USERS = (61001, 61002, 61003, 61004)
# Percent of each GPU, and how many GPUs.
MIXED = ((25, 1), (50, 1), (100, 1), (25, 1), (50, 2))
JOB = 'echo $(date +%s.%N) $(nvidia-smi --query-gpu=uuid --format=csv,noheader); sleep "$0"; date +%s.%N'


@dataclass
class Job:
    user: int
    percent: int
    count: int
    seconds: float
    log: Path
    process: subprocess.Popen | None = None
    killed_at: float | None = None

    def submit(self, node):
        share = ["--wait", "--memory", f"{self.percent}%", "--gpus", str(self.count)]
        command = as_user(self.user, *ALIQUOT, "run", *share, "--", "sh", "-c", JOB, str(self.seconds))
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(command, env=node.environment(), stdout=log, process_group=0)

    def signal(self, number):
        if self.process.poll() is None:
            if number in (signal.SIGKILL, signal.SIGTERM):
                self.killed_at = self.killed_at or time.time()
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)

    @property
    def lines(self):
        return [line.split() for line in self.log.read_text().splitlines()]

    @property
    def span(self):
        """It lies within the job's booking. None if the job never ran."""
        if not (lines := [line for line in self.lines if line]):
            return None
        start = float(lines[0][0])
        return start, max(start, self.killed_at or float(lines[1][0]))


def jobs_for(folder, each, seed, seconds, sizes=(MIXED,) * 4):
    """Each user has as many of each of their sizes, in an order and with lengths of their own."""
    chance, jobs = random.Random(seed), []
    for number, (user, own) in enumerate(zip(USERS, sizes, strict=True)):
        kinds = [own[(number * each + index) % len(own)] for index in range(each)]
        for kind in chance.sample(kinds, each):
            jobs.append(Job(user, *kind, round(chance.uniform(*seconds), 2), folder / f"job-{len(jobs)}"))
    return jobs


def submit_all(machine, jobs, at_once=4):
    before = len(Line(machine.state).waiters)
    for start in range(0, len(jobs), at_once):
        for job in jobs[start : start + at_once]:
            job.submit(machine.node)
        submitted = before + min(start + at_once, len(jobs))
        eventually(lambda submitted=submitted: len(Line(machine.state).waiters) == submitted, 120)


def line_up(machine, jobs):
    """One user after another, behind a tenant that has every GPU. Returns that tenant."""
    blocker = machine.run(f"--memory 100% --gpus {len(machine.node.cards())}").ready()
    submit_all(machine, jobs)
    return blocker


def is_lookout(pid):
    """Whether the waiter watches the machine in its sleep."""
    return os.fsencode(lookout.__file__) in Path(f"/proc/{pid}/cmdline").read_bytes()


def is_sleeper(pid):
    return os.fsencode(sleeper.__file__) in Path(f"/proc/{pid}/cmdline").read_bytes()


def run_with_mishaps(jobs, seed, mishaps, interval, longest_stop):
    """Kills or stops a waiter or a tenant now and then, and returns once all jobs have ended."""
    chance, resume, began = random.Random(seed), [], time.monotonic()
    numbers = [
        (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM, signal.SIGSTOP)[n % 4] for n in range(mishaps)
    ]
    while living := [job for job in jobs if job.process.poll() is None]:
        now = time.monotonic()
        assert now < began + 120 + 5 * len(jobs), "the line has stalled"
        if numbers and now > began + (mishaps - len(numbers)) * interval:
            tenants = [job for job in living if job.log.stat().st_size]
            victim = chance.choice(tenants if tenants and chance.random() < 0.5 else living)
            victim.signal(number := numbers.pop())
            resume.append((now + chance.uniform(0, longest_stop) * (number == signal.SIGSTOP), victim))
        for entry in [entry for entry in resume if entry[0] <= now]:
            resume.remove(entry)
            entry[1].signal(signal.SIGCONT)
        time.sleep(0.05)


def end_all(jobs):
    for job in jobs:
        if job.process:
            job.signal(signal.SIGKILL)
            job.process.wait()


def not_run_once(jobs):
    spared = [job for job in jobs if job.killed_at is None]
    return [
        job for job in spared if (job.process.returncode, [*map(len, job.lines)]) != (0, [1 + job.count, 1])
    ]


def most_booked(jobs):
    """The highest percent of any card that jobs held at one time."""
    steps = [
        (moment, sign * job.percent, uuid)
        for job in jobs
        if job.span
        for moment, sign in zip(job.span, (1, -1), strict=True)
        for uuid in job.lines[0][1:]
    ]
    booked, most = Counter(), 0
    for _, percent, uuid in sorted(steps):
        booked[uuid] += percent
        most = max(most, booked[uuid])
    return most


def mean_holdings(jobs):
    """By user, the GPUs held on average until the first user had no job left in the line."""
    ran = [job for job in jobs if job.span]
    begin = min(job.span[0] for job in ran)
    end = min(max(job.span[0] for job in ran if job.user == user) for user in USERS)
    held = Counter()
    for job in ran:
        held[job.user] += max(min(job.span[1], end) - job.span[0], 0) * job.count * job.percent / 100
    return {user: held[user] / (end - begin) for user in USERS}
