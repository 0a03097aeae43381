"""Measure elastic memory on an idle GPU. Each case runs in a process of its own, under a time-out.

`trainers`, `speed`, `server` and the `torch` cases need PyTorch, `jax` and `cupy` their own packages, and
`onnx` needs onnx and onnxruntime-gpu. A figure that misses its target is listed under `missed`.
"""

import argparse
import faulthandler
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from bench.swap import cases, workloads

TIMED = {"switch": 25, "trainers": 35, "server": 25, "speed": 40, "five": 20}
"""With their time-outs in seconds. They need the GPU to themselves."""
UNTIMED = dict.fromkeys(("ipc", *workloads.KINDS), 45)
"""These only compare results, so they run side by side."""
IMPORT_SECONDS = 90
TARGETS = {
    "switch_ratio": (0, 1.3),
    "wake_ratio": (0, 1.25),
    "percent_of_bare": (99, math.inf),
    "start_seconds_beyond_a_tenth": (-math.inf, 1),
    "p99_ratio": (0, 1.15),
    "percent_of_the_30": (25, 35),
    "percent_at_work": (85, math.inf),
}


class Case:
    """It starts at once, and leaves the GPU alone until it is run."""

    def __init__(self, name, options):
        self.name, self.timeout = name, (TIMED | UNTIMED)[name] * options.patience
        self.folder = Path(tempfile.mkdtemp(prefix=f"aliquot-bench-{name}-", dir="/dev/shm"))
        flags = [f"--gib={options.gib}", f"--swaps={options.swaps}", *["--no-torch"] * options.no_torch]
        command = [sys.executable, "-m", "bench.swap", name, *flags, "--inside", self.folder]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)

    def is_preparing(self):
        return self.process.poll() is None and not (self.folder / "ready").exists()

    def run(self):
        """What it has found, also if it then failed."""
        began = time.monotonic()
        with suppress(subprocess.TimeoutExpired):
            self.process.communicate(b"\n", self.timeout)
        result = json.loads(path.read_text()) if (path := self.folder / "result").exists() else {}
        if (status := self.process.returncode) != 0:
            result["failed"] = "timed out" if status is None else f"status {status}"
            result["tenants"] = cases.describe_tenants(self.folder)
        if status is None:
            self.send(signal.SIGUSR1)  # each process prints where it stands
            time.sleep(0.3)
        self.end()
        if missed := [
            name for name, (low, high) in TARGETS.items() if not low <= result.get(name, low) <= high
        ]:
            result["missed"] = missed
        result["seconds"] = round(time.monotonic() - began, 1)
        print(f"{self.name}: {json.dumps(result)}", flush=True)
        return result

    def send(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def end(self):
        if self.folder.exists():
            self.send(signal.SIGKILL)
            self.process.wait()
            shutil.rmtree(self.folder, ignore_errors=True)


def run_all(names, options):
    with ThreadPoolExecutor(len(UNTIMED)) as pool, ExitStack() as stack:
        started = {}
        for name in dict.fromkeys(names):
            started[name] = Case(name, options)
            stack.callback(started[name].end)
        # Nothing is timed while another case imports its framework.
        give_up = time.monotonic() + IMPORT_SECONDS * options.patience
        while any(case.is_preparing() for case in started.values()) and time.monotonic() < give_up:
            time.sleep(0.05)
        results = {name: case.run() for name, case in started.items() if name in TIMED}
        untimed = {name: case for name, case in started.items() if name in UNTIMED}
        return results | dict(zip(untimed, pool.map(Case.run, untimed.values()), strict=True))


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.swap", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default {' '.join(TIMED | UNTIMED)}")
    parser.add_argument("--gib", type=float, default=6, help="the size of the largest models")
    parser.add_argument("--swaps", type=int, default=100, help="for the cases that compare results")
    parser.add_argument("--no-torch", action="store_true", help="`trainers` and `speed` run plain kernels")
    parser.add_argument("--patience", type=float, default=1, help="multiplies every time-out")
    parser.add_argument("--output", type=Path, default=Path("build/swap.json"))
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = options.cases or [*TIMED, *UNTIMED]
    if unknown := set(names) - set(TIMED | UNTIMED):
        parser.error(f"There is no {', '.join(sorted(unknown))}. Choose from {', '.join(TIMED | UNTIMED)}.")
    if options.inside:
        faulthandler.register(signal.SIGUSR1)
        with ExitStack() as stack:
            return cases.run(names[0], cases.Bench(options.inside, stack, options))

    results = run_all(names, options)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps(results))
    return any(
        "failed" in result or False in (result.get("same"), result.get("same_as_bare_without_swaps"))
        for result in results.values()
    )


sys.exit(main())
