"""The line of `aliquot run --wait`, on simulated GPUs. As root: `python -m bench.waiting [CASE...]`.

sweep   200 jobs of 4 users on 4 GPUs, while waiters and tenants are killed and stopped
start   the time from the end of one job to the start of the next, on one GPU
idle    what 200 waiters cost while nothing changes

The figures are those of the host's processor. None depends on a GPU's speed. SEED chooses the jobs.
"""

import os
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
from tests.integration.limiter.tenants import ALIQUOT, Machine

SEED = int(os.environ.get("SEED", "1"))


@contextmanager
def lined_up(gpus, **kinds):
    (root := Path(tempfile.mkdtemp())).chmod(0o755)
    machine = Machine(SimulatedNode.create(root, gpus))
    machine.node.run([*ALIQUOT, "setup"], check=True)
    jobs = sweeps.jobs_for(root, seed=SEED, **kinds)
    try:
        yield machine, jobs, sweeps.line_up(machine, jobs)
    finally:
        sweeps.end_all(jobs)
        for actor in machine.actors:
            actor.process.kill()
        shutil.rmtree(root, ignore_errors=True)


def sweep():
    with lined_up("4xT4", each=50, seconds=(3, 7)) as (machine, jobs, blocker):
        blocker.kill()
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
    with lined_up("1xT4", each=8, seconds=(1, 2), sizes=(((100, 1),),) * 4) as (_, jobs, blocker):
        blocker.kill()
        for job in jobs:
            job.process.wait()
        gaps = [after[0] - before[1] for before, after in pairwise(sorted(job.span for job in jobs))]
        print(f"from one job's end to the next one's start, over {len(gaps)} starts:", end=" ")
        print(f"median {statistics.median(gaps):.2f} s, longest {max(gaps):.2f} s")


def cpu_seconds(pid):
    """From the process's own clock, since /proc counts in ticks that are longer than a waiter's wakings."""
    return time.clock_gettime(~pid << 3 | 2)


def pss_mib(pid):
    return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1024


def idle(seconds=30):
    with lined_up("4xT4", each=50, seconds=(1, 1)) as (_, jobs, _):
        pids = [job.process.pid for job in jobs]
        time.sleep(8)
        before = sum(map(cpu_seconds, pids))
        time.sleep(seconds)
        print(f"{len(pids)} waiters: {100 * (sum(map(cpu_seconds, pids)) - before) / seconds:.1f}% of a core")
        *sleepers, watcher = sorted(map(pss_mib, pids))
        print(f"PSS: {watcher:.1f} MiB for the watcher, at most {sleepers[-1]:.1f} MiB for each other")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (sweep, start, idle)}
    if set(sys.argv[1:]) - set(cases):
        sys.exit(__doc__)
    for name in sys.argv[1:] or cases:
        cases[name]()
        print(f"load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
