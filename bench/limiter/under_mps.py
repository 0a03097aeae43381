"""`aliquot run --mps` beside plain MPS. Each starts its own daemon, and neither sets a compute mode."""

import importlib.util
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean

from bench.limiter import launches
from bench.limiter.alone import window
from bench.limiter.systems import MPS, Aliquot, Bare, Share, Worker, new_card
from bench.limiter.together import load

LIMITS = (Share(4096), Share(8192))
OUT_OF_MEMORY = 2
# The pieces are of 32 MiB, and the agent's own check allows 64.
MARGIN_MIB = 64
TORCH_WORKLOADS = ("small matmuls", "tiny kernels", "training")


class PlainMPS(MPS):
    def __init__(self, uuid):
        self.folders = (*MPS.folders, f"CUDA_VISIBLE_DEVICES={uuid}")

    def prefix(self, share, card):
        return [*super().prefix(share, card), f"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0={share.memory_mib}M"]


class AliquotMPS(Aliquot):
    def __init__(self, uuid):
        self.flags = ("--mps", "--gpu", uuid)

    def prefix(self, share, card):
        return ["env", "-u", "CUDA_MPS_PIPE_DIRECTORY", *super().prefix(share, card)[:-1], *self.flags, "--"]


class Beside(Bare):
    """Another process of a worker's tenant."""

    def __init__(self, worker):
        worker.ask()
        self.variables = Path(f"/proc/{worker.process.pid}/environ").read_text().split("\0")[:-1]

    def prefix(self, share, card):
        return ["env", "-i", *self.variables]


@contextmanager
def _session(card, system):
    """Gives a function that starts workers. Afterwards they have gone, and so has their server."""
    empty, name = card.used_mib(), new_card()
    with system.running(), ExitStack() as stack:
        yield lambda share, module, way=system: stack.enter_context(Worker(way, share, module, name))
    deadline = time.monotonic() + 30
    while card.used_mib() > empty + 8:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{system.name} has not let go of the card")
        time.sleep(0.1)


def _fill(card, worker, most=10 << 30):
    """The MiB that the card holds more afterwards, and whether the worker was refused."""
    before = card.used_mib()
    answer = worker.ask(way="plain", most=most, under_mps=True)
    if not answer["mps"]:
        raise RuntimeError("a worker ran without MPS")
    return card.used_mib() - before, answer["status"] == OUT_OF_MEMORY


def _memory(card, system):
    module = "bench.limiter.ways"
    with _session(card, system) as start:
        # This one starts the server, whose memory is nobody's.
        _fill(card, start(Share(1024), module), most=0)
        held = {f"{share.memory_mib} MiB": _fill(card, start(share, module)) for share in LIMITS}
        first = start(LIMITS[0], module)
        second = start(LIMITS[0], module, Beside(first))
        (one, _), (other, refused) = _fill(card, first, most=2 << 30), _fill(card, second)
    return held | {"4096 MiB, two processes": (one + other, refused)}


def _rates(card, system, module, names, seconds):
    """Steps a second of both tenants together."""
    rates = {}
    with _session(card, system) as start:
        workers = [start(Share(16384), module) for _ in range(2)]
        for name in names:
            load(workers, [name] * 2)
            times = window(0.5, seconds)
            for worker in workers:
                worker.send(run=name, times=times)
            rates[name] = sum(worker.receive()["rate"] for worker in workers)
    return rates


def mps(card, _systems, options):
    mode, (plain, ours) = card.compute_mode(), (PlainMPS(card.uuid), AliquotMPS(card.uuid))
    memory, rates = {system.name: _memory(card, system) for system in (plain, ours)}, {}
    modules = {"bench.limiter.launches": launches.WORKLOADS}
    if importlib.util.find_spec("torch"):
        modules["bench.limiter.workloads"] = TORCH_WORKLOADS
    for module, names in modules.items():
        # In this order, drift in the card hits both alike.
        for system in (plain, ours, ours, plain):
            for name, rate in _rates(card, system, module, names, options.seconds).items():
                rates.setdefault(name, {}).setdefault(system.name, []).append(rate)

    targets = {
        f"refused at {case}": refused and abs(held - int(case.split()[0])) <= MARGIN_MIB
        for case, (held, refused) in memory[ours.name].items()
    }
    for name, row in rates.items():
        targets[f"within 2% of plain MPS: {name}"] = fmean(row[ours.name]) >= 0.98 * fmean(row[plain.name])
    targets["the compute mode is as it was"] = card.compute_mode() == mode
    return {"memory": memory, "rates": rates, "targets": targets}
