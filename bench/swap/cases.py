"""The cases. Each starts its processes, awaits its turn on the GPU, and notes its figures as it gets them.

Sizes are in MiB.
"""

import itertools
import json
import random
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from aliquot.core.allocations import Allocation
from aliquot.core.libraries import LIMITER
from aliquot.core.quantities import GIB, MIB
from aliquot.core.shares import Share
from aliquot.gpu.nvml import NVML
from aliquot.limiter import rules, survey
from aliquot.limiter.state import StateDirectory
from bench.limiter.systems import Bare, Worker

BOOKED = 768
"""Enough for a context."""
OWN_WORKER, SERVING_WORKER = "bench.swap.worker", "bench.serving.worker"


class Prefix(Bare):
    def __init__(self, *words):
        self.words = words

    def prefix(self, share, card):
        return self.words


def _sizes(booked, limit):
    return "--memory", f"{booked}Mi", "--memory-limit", f"{limit}Mi"


class Bench:
    """One case's tenants, which have a state directory to themselves."""

    def __init__(self, folder, stack, options):
        self.folder, self.stack, self.mib, self.swaps = folder, stack, int(options.gib * 1024), options.swaps
        self.trainer = (
            {"load": "driver", "mib": self.mib // 3} if options.no_torch else {"load": "torch-trainer"}
        )
        self.state, self.results = StateDirectory(folder / "state"), {}
        self.nvml = stack.enter_context(NVML())
        self.gpu = self.nvml.gpus()[0]

    def note(self, **figures):
        self.results |= {
            name: round(each, 3) if isinstance(each, float) else each for name, each in figures.items()
        }
        (self.folder / "result").write_text(json.dumps(self.results))

    def await_turn(self):
        (self.folder / "ready").touch()
        if not sys.stdin.readline():
            sys.exit("the benchmark has ended")

    def aliquot(self, *words):
        return ["env", f"ALIQUOT_STATE_DIR={self.state.path}", sys.executable, "-m", "aliquot", *words]

    def start(self, *prefix, module=OWN_WORKER):
        return self.stack.enter_context(Worker(Prefix(*prefix), None, module))

    def run(self, name, booked, limit=0, *flags, module=OWN_WORKER):
        command = self.aliquot("run", "--name", name, *_sizes(booked, limit or booked))
        return self.start(*command, "--gpu", "0", *flags, "--", module=module)

    def resize(self, name, booked, limit):
        subprocess.run(
            self.aliquot("resize", name, *_sizes(booked, limit)), check=True, stdout=subprocess.DEVNULL
        )

    def models(self, mib, *flags):
        """A tenant for each of `flags`, once all have booked."""
        workers = [self.run(f"model-{index}", BOOKED, BOOKED + mib, *own) for index, own in enumerate(flags)]
        for worker in workers:
            worker.ask()
        return workers

    def shrink(self, beyond_headroom=0):
        """Gives a ballast tenant, which books what is left of the card."""
        (room,) = survey.rooms(self.nvml, [self.gpu], self.state, rules.load())
        ballast = self.run("ballast", room.device.free_memory // MIB - beyond_headroom - 16)
        ballast.ask()
        return ballast

    def grant(self, name, booked, limit):
        share = Share(booked * MIB, swappable=(limit - booked) * MIB)
        self.state.create_tenant(Allocation(name, name, {self.gpu.uuid: share}))

    def granted(self, name, booked, limit):
        """As in a pod, with no check of room."""
        self.grant(name, booked, limit)
        (library := self.state.tenant_folder(name) / LIMITER.name).symlink_to(LIMITER)
        return self.start("env", f"LD_PRELOAD={library}")

    def usage(self, name):
        return next(
            each.usage[self.gpu.uuid] for each in self.state.tenants() if each.allocation.name == name
        )

    def moved(self, figure):
        """One figure of `Swapping`, for all tenants together."""
        usages = (usage for tenant in self.state.tenants() for usage in tenant.usage.values())
        return sum(getattr(usage.swapping, figure) for usage in usages)

    def note_swaps(self, before=0):
        if not (swaps := self.moved("swaps") - before):
            raise RuntimeError("nothing was swapped: raise --gib")
        self.note(swaps=swaps)


def describe_tenants(folder):
    return {
        tenant.allocation.name: f"{usage.memory // MIB} MiB on the card, {usage.swapping}"
        for tenant in StateDirectory(folder / "state").tenants()
        for usage in tenant.usage.values()
    }


def ask_all(workers, **request):
    for worker in workers:
        worker.send(**request)
    return [worker.receive(600)["result"] for worker in workers]


def _until(condition):
    while not condition():
        time.sleep(0.01)


def _step(bench, worker, name):
    """Milliseconds for each GiB that had to come back."""
    before = bench.usage(name).swapping.bytes_in
    seconds = worker.ask(call="step")["seconds"]
    if not (moved := bench.usage(name).swapping.bytes_in - before):
        raise RuntimeError(f"{name} was never swapped out")
    return 1000 * seconds * GIB / moved


def switch(bench):
    bare, models = bench.start(), bench.models(bench.mib, (), ())
    bench.await_turn()
    bare.ask(load="driver", mib=32)
    rates = bare.ask(call="copy_rates")["result"]
    bench.note(bare_in_ms_per_gib=rates["in"], bare_both_ms_per_gib=rates["both"])
    bare.__exit__()
    ballast = bench.shrink()
    loads = [models[0].ask(load="driver", mib=bench.mib)]
    for call in (*["step"] * 6, "digest"):
        expected = models[0].ask(call=call)["result"]
    models[0].ask(call="reset")
    loads.append(models[1].ask(load="driver", mib=bench.mib))
    bench.note(load_seconds=[round(each["seconds"], 2) for each in loads])
    rounds = [_step(bench, models[index % 2], f"model-{index % 2}") for index in range(12)]
    usual = statistics.mean(rounds[2:])  # each pins its host memory when it first leaves
    bench.note(
        switch_ms_per_gib=usual,
        switch_ratio=usual / rates["both"],
        switches=[round(each, 1) for each in rounds],
    )
    bench.note(same=all(each.ask(call="digest")["result"] == expected for each in models))
    wakes, takes = [], []
    for _ in range(3):
        models[1].ask(call="drop")
        wakes.append(_step(bench, models[0], "model-0"))
        takes.append(1000 * models[1].ask(call="take")["seconds"] * 1024 / bench.mib)
    bench.note(
        wake_ms_per_gib=statistics.mean(wakes),
        wake_ratio=statistics.mean(wakes) / rates["in"],
        wakes=[round(each, 1) for each in wakes],
        allocate_a_neighbours_room_ms_per_gib=statistics.mean(takes),
    )
    ballast.ask(load="driver", mib=32)
    ballast.ask(call="fill")
    full = bench.usage("ballast")
    bench.note(
        mib_that_the_ballast_could_not_have=(short := (full.share.memory_request - full.memory) // MIB)
    )
    bench.note(switch_on_a_full_card_ms_per_gib=_step(bench, models[0], "model-0"))
    if short >= 2:
        raise RuntimeError(f"the ballast was refused {short} MiB that it had booked")


def five(bench):
    mib, calls = bench.mib // 3, random.Random(0).sample(list(range(5)) * 8, 40)
    bare, models = bench.start(), bench.models(mib, *[()] * 5)
    bench.await_turn()
    bare.ask(load="driver", mib=mib)
    for _ in range(8):
        bare.ask(call="step")
    expected = bare.ask(call="digest")["result"]
    bare.__exit__()
    ask_all(models, load="driver", mib=mib)
    needed, least = sum(bench.usage(f"model-{index}").memory for index in range(5)) // MIB, 5 * BOOKED + mib
    card = max(needed * 2 // 3, least)
    if card >= needed:
        raise RuntimeError("all five would fit: raise --gib")
    bench.shrink(beyond_headroom=card - least)
    bench.note(needed_mib=needed, card_mib=card)
    _until(lambda: bench.moved("on_host"))
    seconds = sorted(models[index].ask(call="step")["seconds"] for index in calls)
    bench.note_swaps()
    bench.note(answered=len(seconds), median_ms=1000 * seconds[20], slowest_ms=1000 * seconds[-1])
    bench.note(same=ask_all(models, call="digest") == [expected] * 5)


def _steps_a_second(worker, seconds):
    ends = worker.ask(call="work_until", until=time.monotonic() + seconds)["result"][1:]
    return (len(ends) - 1) / (ends[-1] - ends[0])


def trainers(bench, seconds=12):
    """Work is the steps made, at a bare trainer's pace, in whole rounds that begin when the 30 returns."""
    names, bare = ("30", "70"), bench.start()
    pair = [
        bench.run(f"at-{name}", 2 * BOOKED, 2 * (BOOKED + bench.mib), "--compute", name) for name in names
    ]
    ask_all([bare, *pair], prepare=bench.trainer["load"])
    bench.await_turn()
    ask_all([bare, *pair], **bench.trainer)
    pace = _steps_a_second(bare, 1)
    bare.__exit__()
    held = max(bench.usage(f"at-{name}").memory for name in names) // MIB
    for name in names:
        bench.resize(f"at-{name}", held // 2, held + 128)
    bench.shrink()
    bench.note(bare_steps=pace, held_mib=held, booked_mib=held // 2)
    small, large = ask_all(pair, call="work_until", until=time.monotonic() + seconds)
    bench.note_swaps()
    ends = sorted([(end, 30) for end in small] + [(end, 70) for end in large])
    turns = [(who, [end for end, _ in steps]) for who, steps in itertools.groupby(ends, lambda each: each[1])]
    bench.note(turns=" ".join(f"{who}:{len(steps)}@{steps[0] - ends[0][0]:.2f}" for who, steps in turns[:24]))
    # The first turn is left out, since it began before the other waited.
    returns = [steps[0] for who, steps in turns[1:] if who == 30]
    if len(returns) < 2:
        raise RuntimeError(f"there was no whole round of turns in {seconds} s")
    first, last = returns[0], returns[-1]
    worked = [sum(first <= end < last for end in steps) / pace for steps in (small, large)]
    bench.note(
        rounds=len(returns) - 1,
        percent_of_the_30=100 * worked[0] / sum(worked),
        percent_at_work=100 * sum(worked) / (last - first),
    )


def speed(bench):
    """A trainer on the card and a bare one, by turns. Start-up is from the command to the third step."""
    bench.await_turn()
    began = time.monotonic()
    pair = {"swappable": bench.run("trainer", 2 * BOOKED, 2 * (BOOKED + bench.mib)), "bare": bench.start()}

    def prepare(worker):
        worker.ask(prepare=bench.trainer["load"])
        return time.monotonic() - began

    starts = dict(zip(pair, ThreadPoolExecutor().map(prepare, pair.values()), strict=True))
    for name, worker in pair.items():  # the first to load pays for the files that both read
        starts[name] += worker.ask(**bench.trainer)["seconds"]
    bench.note(
        bare_start_seconds=starts["bare"],
        swappable_start_seconds=starts["swappable"],
        start_seconds_beyond_a_tenth=starts["swappable"] - 1.1 * starts["bare"],
    )
    for worker in pair.values():  # a card is faster in its first second under load
        _steps_a_second(worker, 0.8)
    rates = {name: [] for name in pair}
    for window in range(16):  # ABBA BAAB and so on, in which a slow drift favours neither
        name = ("swappable", "bare")[window.bit_count() % 2]
        rates[name].append(round(_steps_a_second(pair[name], 0.8), 2))
    swappable, bare = (statistics.median(rates[name]) for name in ("swappable", "bare"))
    bench.note(steps=rates, percent_of_bare=100 * swappable / bare)


def server(bench, seconds=3.5):
    """The neighbours are called by turns without a rest, so one swap follows another."""
    chat = bench.run("chat", 10240, 0, "--priority", "high", module=SERVING_WORKER)
    chat.send(prepare="chat")
    mib = bench.mib // 3
    models = bench.models(mib, (), ())
    chat.receive(600)
    bench.shrink()
    bench.await_turn()
    chat.ask(load="chat")

    def switch_twice():
        for model in models:
            model.ask(call="step")

    def token_p99(name, meanwhile):
        now = time.monotonic()
        chat.send(serve=[now, now + 0.2, until := now + 0.2 + seconds], rest=0.02, seed=0)
        while meanwhile and time.monotonic() < until:
            meanwhile()
        requests = chat.receive()["requests"]
        firsts = sorted(request[0] for request in requests)
        times = sorted(each for request in requests for each in request[1:])
        figures = {
            "tokens": len(times),
            "p50_ms": statistics.median(times),
            "p99_ms": times[len(times) * 99 // 100],
        }
        figures |= {"first_p50_ms": statistics.median(firsts), "first_max_ms": firsts[-1]}
        bench.note(**{f"{name}_{figure}": value for figure, value in figures.items()})
        return figures["p99_ms"]

    alone = token_p99("alone", None)
    ask_all(models, load="driver", mib=mib)
    switch_twice()
    swaps, bytes_in = bench.moved("swaps"), bench.moved("bytes_in")
    bench.note(p99_ratio=token_p99("beside", switch_twice) / alone)
    bench.note(mib_in=(bench.moved("bytes_in") - bytes_in) // MIB)
    bench.note_swaps(before=swaps)


def _rivals(bench):
    """With all of the card booked, only one can borrow at a time, whatever else runs there."""
    bench.grant("ballast", *[bench.gpu.usable_memory // MIB] * 2)
    return bench.granted("tenant", 2048, 8192), bench.granted("rival", BOOKED, 8192)


def _squeeze(bench, name):
    """Leaves it a booking for little more than what cannot move, so that nearly all of the rest does."""
    usage = bench.usage(name)
    bench.grant(name, booked := (usage.memory - usage.swapping.movable) // MIB + 24, 8192)
    _until(lambda: bench.usage(name).share.memory_request == booked * MIB)
    return {f"{name}_booked_mib": booked, f"{name}_held_mib": usage.memory // MIB}


def ipc(bench):
    owner, rival = _rivals(bench)
    bench.await_turn()
    owner.ask(load="driver", mib=2048)
    handle = owner.ask(call="export")["result"]
    rival.ask(load="driver", mib=BOOKED)
    rival.ask(call="write_through", text=handle)
    bench.note(owner_mib_on_host=(away := bench.usage("tenant").swapping.on_host // MIB))
    bench.note(same=owner.ask(call="read_shared")["result"] == b"shared".hex())
    if not away:
        raise RuntimeError("the owner was not swapped out")


def results(bench, kind):
    """The same steps without the limiter, in the tenant without swaps, and there with a swap before each."""
    (tenant, rival), bare = _rivals(bench), bench.start()
    ask_all([tenant, bare], prepare=kind)
    bench.await_turn()
    ask_all([tenant, bare], load=kind)
    ask_all([tenant, bare], call="reset")
    digests, stages = [], (bench.swaps // 10, bench.swaps - bench.swaps // 10)
    for steps in stages:
        for _ in range(steps):
            ask_all([tenant, bare], call="step")
        digests.append(ask_all([tenant, bare], call="digest"))
    bare.__exit__()
    tenant.ask(call="reset")
    bench.note(same_as_bare_without_swaps=all(own == expected for own, expected in digests))
    rival.ask(load="driver", mib=128)
    bench.note(**_squeeze(bench, "tenant"), **_squeeze(bench, "rival"))
    _until(lambda: bench.moved("on_host"))
    same = True
    for steps, (_, expected) in zip(stages, digests, strict=True):
        for _ in range(steps):
            rival.ask(call="step")
            if not bench.usage("tenant").swapping.on_host:
                raise RuntimeError("the tenant was not swapped out")
            tenant.ask(call="step")
        same &= tenant.ask(call="digest")["result"] == expected
        moved = bench.usage("tenant").swapping
        bench.note(same=same, swaps=moved.swaps, mib_in=moved.bytes_in // MIB)


def run(name, bench):
    own = {case.__name__: case for case in (switch, five, trainers, speed, server, ipc)}
    return own[name](bench) if name in own else results(bench, name)
