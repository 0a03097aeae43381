"""The cases. Making one starts its processes, which import and then idle. `run` gives its figures."""

from contextlib import contextmanager
from statistics import fmean

import numpy

from aliquot.limiter.records import read_usage
from bench.limiter.alone import window
from bench.limiter.systems import SCRATCH, Aliquot, Bare, Share, Worker, new_card

LLAMA_CPP = "llama.cpp"
SERVERS = {"chat": "chat", "transformers": "transformers_server", LLAMA_CPP: "llama_cpp_server"}
TRAINERS = {"graph": "graph_trainer", "llama": "llama_trainer", "jax": "jax_trainer"}
BOOKED = "-30"
"""After a trainer's name: it has booked 30%, with burst. Only Aliquot has such a share."""
REST = 0.060
COMPILING = 400
ROUNDS = 4
MORE_ROUNDS = 12
"""Of the same length, for Aliquot. Its ratios are near 1, where a host's noise can hide them."""


class Tenant(Worker):
    def __init__(self, system, workload, card=None, arguments=None, **share):
        super().__init__(system, Share(memory_mib=0, **share), "bench.serving.worker", card)
        self.workload, self.card, self.arguments = workload, card, arguments or {}
        self.send(prepare=workload)

    def serve(self, times, rest=REST, seed=1):
        self.send(serve=times, rest=rest, seed=seed)

    def usage(self):
        """None without the limiter."""
        records = (read_usage(path) for path in (SCRATCH / self.card).glob("gpus/*/*.usage"))
        lower = [each for each in records if each and each.processes and each.share.priority != "high"]
        return lower[0] if lower else None

    @contextmanager
    def watching_doors(self):
        """Gives a dict, which afterwards has the percent of its GPU time in graphs with doors and without."""
        before, parts = self.usage(), {}
        yield parts
        if before and (after := self.usage()) and (total := after.gpu_seconds - before.gpu_seconds):
            for name in ("with_doors", "without_doors"):
                spent = getattr(after, f"graph_seconds_{name}") - getattr(before, f"graph_seconds_{name}")
                parts[name] = 100 * spent / total


def load(*tenants):
    for tenant in tenants:
        tenant.send(load=tenant.workload, **tenant.arguments)
    for tenant in tenants:
        tenant.receive(COMPILING)


def _latencies(*windows):
    requests = [request for served in windows for request in served["requests"]]
    first = [request[0] for request in requests]
    tokens = [token for request in requests for token in request[1:]]
    figures = {
        f"{name}_p{rank}": numpy.percentile(values, rank)
        for name, values in (("first", first), ("token", tokens))
        for rank in (50, 99)
    }
    return figures | {"busy": fmean(served["busy"] for served in windows), "first": first, "tokens": tokens}


class Priority:
    """A high-priority server beside each trainer in turn. A trainer leaves the card before the next comes.

    A prefill takes as long as its host does, which can drift by half within a minute. So each window beside
    a trainer follows one of a bare server alone.
    """

    def __init__(self, system, server, arguments, trainers, only_alone=False):
        self.system, self.only_alone, card = system, only_alone, new_card()
        self.server, self.trainers = Tenant(system, SERVERS[server], card, arguments, high=True), {}
        for name in trainers:
            share = {"compute": 30, "burst": True} if name.endswith(BOOKED) else {}
            if not share or isinstance(system, Aliquot):
                self.trainers[name] = Tenant(system, TRAINERS[name.removesuffix(BOOKED)], card, **share)
        self.reference = Tenant(Bare(), SERVERS[server], arguments=arguments)
        self.tenants = [self.server, self.reference, *self.trainers.values()]

    def _beside(self, trainer, seconds):
        alone, beside, rates = [], [], []
        with trainer.watching_doors() as doors:
            for seed in range(MORE_ROUNDS if isinstance(self.system, Aliquot) else ROUNDS):
                self.reference.serve(window(0.1, seconds / ROUNDS), seed=seed)
                alone.append(self.reference.receive())
                trainer.send(train=(times := window(0.4, seconds / ROUNDS)))
                self.server.serve(times, seed=seed)
                beside.append(self.server.receive())
                rates.append(trainer.receive()["rate"])
        return _latencies(*beside) | {"rate": fmean(rates), "server alone": _latencies(*alone)} | doors

    def _digest(self, trainer):
        """Under Aliquot, the server stops that graph again and again."""
        if isinstance(self.system, Aliquot):
            self.server.serve(window(0, 1.5), rest=REST / 2)
        with trainer.watching_doors() as doors:
            digest = trainer.ask(call="digest")["result"]
        if isinstance(self.system, Aliquot):
            self.server.receive()
        return {"digest": digest, "digest_with_doors": doors.get("with_doors")}

    def run(self, seconds):
        results, is_bare, is_ours = {}, type(self.system) is Bare, isinstance(self.system, Aliquot)
        for index, (name, trainer) in enumerate(self.trainers.items()):
            with trainer:
                figures = results[name] = {}
                # The first trainer makes its graphs before the server comes.
                load(trainer)
                if not index:
                    load(self.server, self.reference)
                if is_bare:
                    figures["alone"] = trainer.ask(train=window(0.4, seconds / 2.5))["rate"]
                if not self.only_alone:
                    figures |= self._beside(trainer, seconds)
                if name == "graph" and (is_bare or is_ours):
                    figures |= self._digest(trainer)
        return results


class TrainerCost:
    """A graph trainer's steps a second. The three take turns, so that drift in the card hits all alike."""

    def __init__(self, system):
        card, trainer = new_card(), TRAINERS["graph"]
        self.system = system
        self.trainers = {
            Bare.name: Tenant(Bare(), trainer),
            "alone": Tenant(system, trainer),
            "beside an idle higher tenant": Tenant(system, trainer, card),
        }
        self.tenants = [*self.trainers.values(), Tenant(system, "small_server", card, high=True)]

    def run(self, seconds):
        load(*self.tenants)
        rates = {name: [] for name in self.trainers}
        for trainer in self.trainers.values():
            trainer.ask(train=window(0, 0.5))
        for name in [*rates, *reversed(rates)] * 2:
            rates[name].append(self.trainers[name].ask(train=window(0.1, seconds / 5))["rate"])
        return rates


class SmallServers:
    """Four equal servers and then eight: flat out, and with rests of 4 ms."""

    def __init__(self, system):
        card = new_card()
        self.system, self.tenants = system, [Tenant(system, "small_server", card) for _ in range(8)]

    def run(self, seconds):
        results = {}
        for count in (4, 8):
            servers = self.tenants[:count]
            load(*servers[-4:])
            for name, rest in (("flat out", 0), ("with rests", 0.004)):
                times = window(0.5, seconds / 2.5)
                for seed, server in enumerate(servers):
                    server.serve(times, rest, seed)
                served = [server.receive() for server in servers]
                results[f"{count} {name}"] = {
                    "rate": sum(each["rate"] for each in served),
                    "p99": [numpy.percentile(each["requests"], 99) for each in served],
                }
        return results


class Instantiation:
    """The quicker of two processes, one after the other."""

    def __init__(self, system):
        self.system, self.tenants = system, [Tenant(system, "instantiation") for _ in range(2)]

    def run(self, _seconds):
        runs = []
        for tenant in self.tenants:
            with tenant:
                runs.append(tenant.ask(call="instantiation")["result"])
        return {kind: min(run[kind] for run in runs) for kind in runs[0]}
