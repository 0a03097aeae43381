"""Cases with one tenant: what the limits hold, and what they cost."""

import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from tempfile import mkdtemp

from bench.limiter.programs.frameworks import PROGRAMS
from bench.limiter.systems import Aliquot, Bare, Share, Worker, new_card
from bench.limiter.ways import WAYS

HERE = Path(__file__).parent
LIMIT = Share(4096)
CAPS = (10, 25, 50, 75)
CAPPED_WORKLOADS = ("large matmuls", "graph replay", "memory-bound", "training", "paced kernels")


@cache
def compiled(source, *flags):
    program = Path(mkdtemp(), "program")
    subprocess.run(["nvcc", "-O2", "-arch=native", *flags, HERE / source, "-o", program], check=True)
    return program


def window(warm_up, seconds):
    start = time.monotonic() + 0.02
    return start, start + warm_up, start + warm_up + seconds


def memory(card, systems, options):
    results = {}
    for system in systems[1:]:
        with ExitStack() as stack:
            workers = {way: stack.enter_context(Worker(system, LIMIT, "bench.limiter.ways")) for way in WAYS}
            for worker in workers.values():
                worker.ask()
            empty = card.used_mib()
            for way, worker in workers.items():
                with worker:
                    try:
                        answer, peak = card.peak_during(
                            lambda w=worker, way=way: w.ask(way=way, most=6 << 30)
                        )
                        answer |= {"held_mib": card.used_mib() - empty, "peak_mib": peak - empty}
                    except (RuntimeError, TimeoutError) as error:
                        answer = {"error": str(error)}
                results.setdefault(system.name, {})[way] = answer
    return results


def caps(card, systems, options):
    """Each workload starts after the one before it, and is measured from its third second on."""
    results = {}
    with ExitStack() as stack:
        plan = [(system, cap) for system in systems for cap in (CAPS if system is not systems[0] else [0])]
        workers = [stack.enter_context(Worker(system, Share(compute=cap))) for system, cap in plan]
        for worker in workers:
            worker.ask()
        for (system, cap), worker in zip(plan, workers, strict=True):
            with worker:
                for name in CAPPED_WORKLOADS:
                    worker.ask(load=name)
                    times = window(2 if cap else 0.5, options.seconds if cap else options.seconds / 2)
                    worker.send(run=name, times=times)
                    answer = {"busy": card.busy_percent(*times[1:])} | worker.receive()
                    results.setdefault(system.name, {}).setdefault(name, {})[cap] = answer
    return results


def throughput(card, systems, options):
    """Shares that should cost nothing. The systems take turns, so that drift in the card hits all alike."""
    cases = {
        "half idle, cap 75": ("half idle", Share(compute=75)),
        "training, memory limit only": ("training", Share()),
        "training, bursting from 25": ("training", Share(compute=25, burst=True)),
    }
    results = {case: {system.name: [] for system in systems} for case in cases}
    with ExitStack() as stack:
        workers = {
            (case, system.name): stack.enter_context(Worker(system, share))
            for case, (_, share) in cases.items()
            for system in systems
        }
        for (case, _), worker in workers.items():
            worker.send(load=cases[case][0])
        for worker in workers.values():
            worker.receive()
        for case, (name, _) in cases.items():
            for system in [*systems, *reversed(systems)]:
                answer = workers[case, system.name].ask(run=name, times=window(0.3, options.seconds / 2))
                results[case][system.name].append(answer["rate"])
    return results


def time_calls(system, share, mode, card=None, together_at=None):
    """Alone on four cores, or with others from a time of day on, so that a slow prefix staggers nothing."""
    wrapper = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[-4:]))]
    if together_at:
        wait = f"import os, sys, time; time.sleep(max({together_at} - time.time(), 0))"
        wrapper = [sys.executable, "-Sc", f"{wait}; os.execv(sys.argv[1], sys.argv[1:])"]
    command = [*system.prefix(share, card or new_card()), *wrapper, compiled("calls.cu"), mode]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=60).stdout)


def calls(card, systems, options):
    variants = [(system, system.name, LIMIT) for system in systems]
    variants += [(system, f"{system.name}, cap 75", Share(4096, 75)) for system in systems[1:]]
    results = {name: {} for _, name, _ in variants}
    for repeat in range(options.repeats):
        for system, name, share in variants:
            # A peer may need seconds to make 20,000 buffers, so that part is not repeated as often.
            crowded = not share.compute and (repeat == 0 or type(system) in (Bare, Aliquot))
            for figure, value in time_calls(system, share, "all" if crowded else "calls").items():
                results[name].setdefault(figure, []).append(value)
    for system in systems * max(options.repeats // 3, 1):
        with ThreadPoolExecutor(8) as pool:
            shared, start = new_card(), time.time() + 2.5
            starts = [pool.submit(time_calls, system, LIMIT, "context", shared, start) for _ in range(8)]
            slowest = max(start.result()["context"] for start in starts)
        results[system.name].setdefault("context_of_8", []).append(slowest)
    return results


def start_up(card, systems, options):
    def seconds(command):
        began = time.monotonic()
        subprocess.run(command, check=True)
        return time.monotonic() - began

    driver = "import pynvml, time; t = time.monotonic(); pynvml.nvmlInit(); pynvml.nvmlShutdown(); "
    driver += "print(time.monotonic() - t)"
    return {
        "run": statistics.median(seconds([*Aliquot().prefix(LIMIT, "start"), "true"]) for _ in range(5)),
        "driver": statistics.median(
            float(subprocess.check_output([sys.executable, "-c", driver])) for _ in range(3)
        ),
    }


def programs(card, systems, options):
    """Under a memory limit and a cap, so that both the ledger and the gate are in play."""

    def output(system, command):
        prefix = system.prefix(Share(4096, 75), new_card())
        try:
            done = subprocess.run(
                [*prefix, *command()], capture_output=True, text=True, timeout=75, check=False
            )
        except subprocess.TimeoutExpired:
            return "failed: no end"
        return (
            done.stdout.strip().splitlines()[-1] if done.returncode == 0 else f"failed: {done.stderr[-900:]}"
        )

    commands = {
        name: lambda name=name: [sys.executable, HERE / "programs/frameworks.py", name] for name in PROGRAMS
    }
    commands["static nvcc program, VMM pool"] = lambda: [compiled("programs/native.cu")]
    commands["the same, per-thread streams"] = lambda: [
        compiled("programs/native.cu", "-default-stream=per-thread")
    ]
    commands["nvidia-smi"] = lambda: ["nvidia-smi", "--query-gpu=name,uuid", "--format=csv"]
    bare, aliquot = systems[:2]
    with ThreadPoolExecutor(32) as pool:
        outputs = {
            (name, system.name): pool.submit(output, system, command)
            for name, command in commands.items()
            for system in (bare, aliquot)
            if (name, system) != ("JAX", bare)  # takes three quarters of the card, so it goes last
        }
    results = {name: {} for name in commands}
    results["JAX"][bare.name] = output(bare, commands["JAX"])
    for (name, system), future in outputs.items():
        results[name][system] = future.result()
    results["memory shown by nvidia-smi"] = output(
        aliquot, lambda: ["sh", "-c", "nvidia-smi | grep -o '[0-9]*MiB /.*MiB'"]
    )
    return results
