"""Cases in which tenants compete."""

import signal
import time
from contextlib import ExitStack, contextmanager

from bench.limiter.alone import time_calls, window
from bench.limiter.systems import Aliquot, Bursting, Peer, Share, Worker, new_card

PERCENTS = (10, 30, 60)
MIXES = {
    "trainers": ("training",) * 3,
    "unlike work": ("long kernels", "tiny kernels", "memory-bound graphs"),
    "unlike work, one host-bound": ("long kernels", "host-bound kernels", "memory-bound graphs"),
    # On a slow host the middle one above cannot use its 30%, and so costs the others nothing.
    "unlike work, one paced": ("long kernels", "paced kernels", "memory-bound graphs"),
}
SPENDING_CREDIT = 5
"""Seconds. A capped tenant that others keep just above its cap takes so long to spend what it has saved."""
LONG_BACKGROUNDS = ("100 ms kernels", "100 ms graphs")


@contextmanager
def tenants(systems, shares, card=None):
    """For each system, one worker per share. All import together, and none touches the GPU until asked."""
    with ExitStack() as stack:
        groups = []
        for system in systems:
            shared = card or new_card()
            groups.append([stack.enter_context(Worker(system, share, card=shared)) for share in shares])
        for worker in (worker for group in groups for worker in group):
            worker.ask()
        yield groups


@contextmanager
def in_turn(system, group):
    with system.running(), ExitStack() as stack:
        yield [stack.enter_context(worker) for worker in group]


def load(workers, names):
    for worker, name in zip(workers, names, strict=True):
        worker.send(load=name)
    for worker in workers:
        worker.receive()


def race(workers, names, warm_up, seconds):
    times = window(warm_up, seconds)
    for worker, name in zip(workers, names, strict=True):
        worker.send(run=name, times=times)
    return [worker.receive() for worker in workers]


def _alone(card, worker, name):
    """Steps for each second of GPU time, and the percent of the GPU that its host can keep busy."""
    times = window(0.4, 1)
    worker.send(run=name, times=times)
    busy = card.busy_percent(*times[1:])
    return {"steps per GPU second": worker.receive()["rate"] * 100 / busy, "% of GPU time": busy}


def shares(card, systems, options):
    """Percent of GPU time: steps done, times the GPU time that a step takes alone on the bare card."""
    results, alone, systems = {mix: {} for mix in MIXES}, {}, [*systems, Bursting()]
    with tenants(systems, [Share(compute=percent) for percent in PERCENTS]) as groups:
        for system, group in zip(systems, groups, strict=True):
            with in_turn(system, group) as workers:
                for mix, names in MIXES.items():
                    load(workers, names)
                    for worker, name in zip(workers, names, strict=True):
                        alone[name] = alone.get(name) or _alone(card, worker, name)
                    warm_up = SPENDING_CREDIT if type(system) in (Aliquot, Peer) else 1
                    runs = race(workers, names, warm_up, options.seconds)
                    results[mix][system.name] = [
                        100 * run["rate"] / alone[name]["steps per GPU second"]
                        for run, name in zip(runs, names, strict=True)
                    ]
    return results | {"alone": alone}


def _serve_beside(server, background, name, seconds):
    times = window(0.5, seconds)
    if background:
        background.send(run=name, times=times)
    answer = server.ask(run="graph replay", serve=True, times=times)
    return answer | (background.receive() if background else {})


def tail(card, systems, options):
    results, alone = {}, {}
    with tenants(systems, [Share(high=True), Share()]) as groups:
        for system, group in zip(systems, groups, strict=True):
            with in_turn(system, group) as (server, background):
                load([server, background], ["graph replay", "training"])
                if system is systems[0]:
                    results["alone"] = _serve_beside(server, None, None, options.seconds * 4)
                for name in ("training", *(LONG_BACKGROUNDS if system in systems[:2] else ())):
                    if name != "training":
                        background.ask(load=name)
                    if name not in alone:
                        alone[name] = race([background], [name], 0.5, options.seconds / 2)[0]["rate"]
                    answer = _serve_beside(
                        server, background, name, options.seconds * (6 if name == "training" else 1)
                    )
                    answer["background"] = 100 * answer.pop("rate") / alone[name]
                    results.setdefault(name, {})[system.name] = answer
                if system is systems[0]:
                    results |= background.ask(profile="training")
    return results


def sixteen(card, systems, options):
    results, names = {}, ["small matmuls"] * 16
    for system in systems:
        with tenants([system], [Share(2048)] * 16) as groups, in_turn(system, groups[0]) as workers:
            load(workers, names)
            results[system.name] = race(workers, names, 1, options.seconds * 1.5)
    return results


def contended_launch(card, systems, options):
    """The time per launch beside a neighbour that is idle, and beside one that trains flat out."""
    results, shared = {}, new_card()
    with tenants(systems[:2], [Share()], shared) as groups:
        for system, group in zip(systems, groups, strict=False):
            with in_turn(system, group) as (trainer,):
                trainer.ask(load="training")
                idle = [time_calls(system, Share(4096), "calls", shared)["launch"] for _ in range(3)]
                trainer.send(run="training", times=window(0, 30))
                results[system.name] = {
                    "idle": idle,
                    "busy": time_calls(system, Share(4096), "calls", shared)["launch"],
                }
    return results


def faults(card, systems, options):
    """The survivor's longest wait for a step, in ms, after a high-priority neighbour has failed at work."""
    results = {}
    for fault in (signal.SIGSTOP, signal.SIGKILL):
        with tenants(systems[:2], [Share(), Share(high=True)]) as groups:
            for system, group in zip(systems, groups, strict=False):
                with in_turn(system, group) as (survivor, victim):
                    load([survivor, victim], ["small matmuls"] * 2)
                    victim.send(run="small matmuls", times=window(0, 30))
                    times = window(0.5, 1)
                    survivor.send(run="small matmuls", times=times)
                    time.sleep(times[1] - time.monotonic())
                    victim.process.send_signal(fault)
                    results.setdefault(fault.name, {})[system.name] = survivor.receive()["longest_ms"]
    return results
