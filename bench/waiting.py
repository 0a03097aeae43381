"""The line of `aliquot run --wait`, on simulated GPUs. As root: `python -m bench.waiting [CASE...]`.

sweep   200 jobs of 4 users on 4 GPUs, while waiters and tenants are killed and stopped
start   the time from the end of one job to the start of the next, on one GPU
quiet   the same after some quiet seconds, by how the room comes free and where the job stands in the line
idle    what 200 waiters cost while nothing changes, behind tenants that have booked every GPU
kept    the same while small jobs would fit, but the room is kept for a large one
outside the same while a program outside any tenant fills one GPU

The figures are those of the host's processor. None depends on a GPU's speed. SEED chooses the jobs.
"""

import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from aliquot.limiter.line import Line
from aliquot.sim.node import SimulatedNode
from tests.integration.limiter import sweeps
from tests.integration.limiter.tenants import ALIQUOT, Actor, Machine, eventually
from tests.integration.limiter.test_users import as_user

SEED = int(os.environ.get("SEED", "1"))
FILL = "cuda.allocate(cuda.memory_info()[0] - 100 * MIB)"


@contextmanager
def machine_with(gpus):
    (root := Path(tempfile.mkdtemp())).chmod(0o755)
    machine = Machine(SimulatedNode.create(root, gpus))
    machine.node.run([*ALIQUOT, "setup"], check=True)
    try:
        yield machine
    finally:
        for actor in machine.actors:
            actor.process.kill()
        shutil.rmtree(root, ignore_errors=True)


@contextmanager
def jobs_on(gpus, **kinds):
    with machine_with(gpus) as machine:
        jobs = sweeps.jobs_for(machine.node.root, seed=SEED, **kinds)
        try:
            yield machine, jobs
        finally:
            sweeps.end_all(jobs)


def sweep():
    with jobs_on("4xT4", each=50, seconds=(3, 7)) as (machine, jobs):
        sweeps.line_up(machine, jobs).kill()
        sweeps.run_with_mishaps(jobs, SEED, mishaps=40, interval=3, longest_stop=8)
        killed = sum(job.killed_at is not None for job in jobs)
        held = sweeps.mean_holdings(jobs)
        print(
            f"{len(jobs)} jobs, {killed} killed, {len(sweeps.not_run_once(jobs))} others not run exactly once"
        )
        print(f"most of a card booked at once: {sweeps.most_booked(jobs)}%")
        print("GPUs held on average, by user:", *(f"{each:.2f}" for each in held.values()))
        print(f"the least is {100 * (1 - min(held.values()) / max(held.values())):.1f}% below the most")
        print(f"waiters left: {len(Line(machine.state).waiters)}")


def start():
    with jobs_on("1xT4", each=8, seconds=(1, 2), sizes=(((100, 1),),) * 4) as (machine, jobs):
        sweeps.line_up(machine, jobs).kill()
        for job in jobs:
            job.process.wait()
        gaps = [after[0] - before[1] for before, after in pairwise(sorted(job.span for job in jobs))]
        print(f"from one job's end to the next one's start, {summary(gaps)}")


def summary(gaps):
    return f"over {len(gaps)} starts: median {statistics.median(gaps):.2f} s, longest {max(gaps):.2f} s"


def submit(machine, user, gpu, *program):
    command = as_user(user, *ALIQUOT, "run", "--wait", "--gpu", gpu, "--memory", "100%", *program)
    return Actor(machine, command, machine.node.environment())


def tenants_end(machine, count):
    tenants = [machine.run(f"--gpu 0 --memory {100 // count}%").ready() for _ in range(count)]
    return lambda: [tenant.process.kill() for tenant in tenants]


def outsider_ends(machine):
    (outsider := machine.bare().started())(FILL)
    return outsider.process.kill


def quiet(rounds=8):
    """Four jobs wait for GPU 1, and one of them watches. The job that is timed waits for GPU 0."""
    holder, other, chance = *sweeps.USERS[:2], random.Random(SEED)
    for name, theirs, own, occupy in (
        ("first in line, a tenant ends", holder, other, lambda machine: tenants_end(machine, 1)),
        ("last in line, a tenant ends", other, holder, lambda machine: tenants_end(machine, 1)),
        ("last in line, two tenants end", other, holder, lambda machine: tenants_end(machine, 2)),
        ("last in line, a program outside any tenant ends", other, holder, outsider_ends),
    ):
        with machine_with("2xT4") as machine:
            submit(machine, holder, "1", "cat").ready()
            waiters = [submit(machine, theirs, "1", "cat") for _ in range(4)]
            gaps, asleep = [], 0
            for _ in range(rounds):
                free, job = occupy(machine), submit(machine, own, "0", "date", "+%s.%N")
                eventually(lambda: len(Line(machine.state).waiters) == 5, 60)
                time.sleep(chance.uniform(2, 4))
                asleep += any(sweeps.is_lookout(waiter.pid) for waiter in waiters)
                freed = time.time()
                free()
                gaps.append(float(job.process.communicate()[0]) - freed)
            print(f"{name}, {summary(gaps)}. The watcher was asleep for {asleep}")


def cpu_seconds(pid):
    """From the process's own clock, since /proc counts in ticks that are longer than a waiter's wakings."""
    return time.clock_gettime(~pid << 3 | 2)


def pss_mib(pid):
    return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1024


def cost_of(jobs, seconds=75):
    """The window is longer than the watcher's longest timed sleep, and each waking outlasts a sample."""
    pids = [job.process.pid for job in jobs]
    time.sleep(8)
    began, before, samples = time.monotonic(), sum(map(cpu_seconds, pids)), []
    while (passed := time.monotonic() - began) < seconds:
        samples.append([*map(pss_mib, pids)])
        time.sleep(0.2)
    print(f"{len(pids)} waiters: {100 * (sum(map(cpu_seconds, pids)) - before) / passed:.1f}% of a core")
    *others, largest = sorted(zip(*samples, strict=True), key=max)
    print(
        f"PSS in {len(samples)} samples: the largest has {statistics.mean(largest):.1f} MiB on average",
        f"and at most {max(largest):.1f} MiB, each other at most {max(others[-1]):.1f} MiB",
    )


def idle():
    with jobs_on("4xT4", each=50, seconds=(1, 1)) as (machine, jobs):
        sweeps.line_up(machine, jobs)
        cost_of(jobs)


def kept():
    with jobs_on("4xT4", each=50, seconds=(1, 1)) as (machine, jobs):
        machine.run("--gpus 4 --memory 50%").ready()
        jobs[0].percent, jobs[0].count = 100, 4
        sweeps.submit_all(machine, jobs[:1])
        sweeps.submit_all(machine, jobs[1:])
        cost_of(jobs)


def outside():
    with jobs_on("4xT4", each=50, seconds=(1, 1)) as (machine, jobs):
        machine.bare().started()(FILL)
        machine.run("--gpu 1,2,3 --memory 100%").ready()
        sweeps.submit_all(machine, jobs)
        cost_of(jobs)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (sweep, start, quiet, idle, kept, outside)}
    if set(sys.argv[1:]) - set(cases):
        sys.exit(__doc__)
    for name in sys.argv[1:] or cases:
        cases[name]()
        print(f"load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
