"""Overlap groups. Each case starts its processes when it is made, as those in cases.py do."""

import itertools
import os
import signal
import sys
import time
from contextlib import contextmanager
from functools import partial

from aliquot.limiter import mps_keeper
from aliquot.limiter.state import StateDirectory
from bench.limiter.alone import window
from bench.limiter.report import _table
from bench.limiter.systems import MPS, SCRATCH, Aliquot, Bare, new_card
from bench.serving.cases import Tenant, load

SMALL, LARGE, TRAINER = "small_server", "large_matmuls", "graph_trainer"
LONGEST_SECONDS = 25
ENDINGS_EACH = 5
WARM_UP = 0.9
"""Members time each kernel by itself at first."""
QUARTER = "with 25% of the threads each"


class Grouped(Bare):
    """A system's tenants as members of one group. Plain MPS has only one, and no limiter has none."""

    def __init__(self, system, name="a", threads=None):
        self.system, self.group, self.threads = system, name, threads

    def prefix(self, share, card):
        command = self.system.prefix(share, card)
        if isinstance(self.system, Aliquot):
            command = ["env", "-u", "CUDA_MPS_PIPE_DIRECTORY", *command[:-1], "--overlap", self.group, "--"]
        return command + (
            ["env", f"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE={self.threads}"] if self.threads else []
        )


def _tenants(system, card, workload, *percents):
    return [Tenant(system, workload, card, compute=percent, burst=True) for percent in percents]


def _start(tenants, times):
    for tenant in tenants:
        if tenant.workload == SMALL:
            tenant.serve(times, rest=0)
        else:
            tenant.send(train=times)


def _rates(tenants, seconds, warm_up=WARM_UP):
    _start(tenants, window(warm_up, seconds))
    return [tenant.receive()["rate"] for tenant in tenants]


def _alone(tenants, warm_up=WARM_UP):
    return sum(_rates(tenants, 0.6, warm_up))


@contextmanager
def _time_limit():
    def expire(*_):
        raise TimeoutError(f"the case took more than {LONGEST_SECONDS} s")

    signal.signal(signal.SIGALRM, expire)
    signal.alarm(LONGEST_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)


class _Case:
    def __init__(self, system):
        self.system, self.card, self.ours = system, new_card(), isinstance(system, Aliquot)
        self.tenants = self.start()

    def _records(self):
        """What each tenant has been charged and has waited, in seconds, and whether it stands apart."""
        return sorted(
            (
                tenant.allocation.group,
                usage.share.compute,
                round(usage.gpu_seconds, 2),
                round(usage.gate_seconds, 2),
                usage.apart,
            )
            for tenant in StateDirectory(SCRATCH / self.card).tenants()
            for usage in tenant.usage.values()
        )

    def run(self, seconds):
        with _time_limit():
            load(*self.tenants)
            figures = self.measure(0.3 * seconds)
        print(f"{type(self).__name__}, {self.system.name}: {figures} {self._records()}", file=sys.stderr)
        return figures


class Four(_Case):
    """Four small servers at 25 each. Under MPS, four more have a quarter of the threads each."""

    def start(self):
        tenants = _tenants(Grouped(self.system), self.card, SMALL, *[25] * 4)
        if self.ours or isinstance(self.system, MPS):
            tenants += _tenants(Grouped(self.system, threads=25), new_card(), SMALL, *[25] * 4)
        return tenants

    def measure(self, seconds):
        sets = {"requests/s": self.tenants[:4], QUARTER: self.tenants[4:]}
        return {name: sum(_rates(tenants, seconds)) for name, tenants in sets.items() if tenants}


class BesideTrainer(_Case):
    """A group of four at 50 in all, beside a trainer at 50. Under Aliquot, the same also runs by turns."""

    def start(self):
        outside = Bare() if isinstance(self.system, MPS) else self.system
        ways = [(Grouped(self.system), self.card), *([(self.system, new_card())] if self.ours else [])]
        return [
            tenant
            for way, card in ways
            for tenant in _tenants(outside, card, TRAINER, 50) + _tenants(way, card, SMALL, 12, 13, 12, 13)
        ]

    def measure(self, seconds):
        group, trainer = _alone(self.tenants[1:5]), _alone(self.tenants[:1], warm_up=0.2)
        rates = _rates(self.tenants[:5], seconds, warm_up=WARM_UP / 2)
        figures = {
            "trainer, % of alone": 100 * rates[0] / trainer,
            "requests/s": sum(rates[1:]),
            "group, % of alone": 100 * sum(rates[1:]) / group,
        }
        if self.ours:
            figures["requests/s by turns"] = sum(_rates(self.tenants[5:], seconds, warm_up=WARM_UP / 2)[1:])
        return figures


class BesideLarge(_Case):
    """A small server at 25 beside large matmuls at 75: in one group, and under Aliquot also by turns."""

    def start(self):
        ways = [(Grouped(self.system), self.card), *([(self.system, new_card())] if self.ours else [])]
        return [
            tenant
            for way, card in ways
            for work, percent in ((SMALL, 25), (LARGE, 75))
            for tenant in _tenants(way, card, work, percent)
        ]

    def measure(self, seconds):
        names = ("requests/s", "matmul steps/s", "requests/s by turns", "matmul steps/s by turns")
        rates = _rates(self.tenants[:2], seconds, warm_up=2 * WARM_UP)
        rates += _rates(self.tenants[2:], seconds, warm_up=WARM_UP / 2) if self.ours else []
        return dict(zip(names, rates, strict=False))


class TwoGroups(_Case):
    """Two groups of four small servers, at 30 and 70."""

    def start(self):
        first = _tenants(Grouped(self.system, "a"), self.card, SMALL, 7, 8, 7, 8)
        return first + _tenants(Grouped(self.system, "b"), self.card, SMALL, 17, 18, 17, 18)

    def measure(self, seconds):
        parts = {30: slice(4), 70: slice(4, 8)}
        alone = {percent: _alone(self.tenants[part]) for percent, part in parts.items()}
        rates = _rates(self.tenants, seconds, warm_up=WARM_UP / 2)
        return {
            f"at {percent}, % of alone": 100 * sum(rates[part]) / alone[percent]
            for percent, part in parts.items()
        }


def end_amid_work(end, victim, servers, seconds=0.8):
    """Ends a busy victim while the servers serve for that long. Gives how long it took, and if they lived."""
    _start([victim], window(0, LONGEST_SECONDS))
    _start(servers, window(0, seconds))
    time.sleep(0.5)
    began = time.monotonic()
    end()
    victim.process.wait()
    took = time.monotonic() - began
    try:
        for server in servers:
            server.receive()
        return took, all(_rates(servers, 0.1, warm_up=0))
    except (RuntimeError, BrokenPipeError):
        return took, False


class Stopping(_Case):
    """Members are ended one by one amid large matmuls, while two others serve.

    It takes several, since one that happens to be waiting for its turn does no harm.
    """

    def start(self):
        members = Grouped(self.system)
        servers = _tenants(members, self.card, SMALL, 10, 10)
        return servers + _tenants(members, self.card, LARGE, *[8] * 2 * ENDINGS_EACH)

    def _kill(self, tenant):
        """As `aliquot stop` does once its grace is over."""
        state = StateDirectory(SCRATCH / self.card)
        for member in state.tenants()[:1] if self.ours else ():
            mps_keeper.stop_work(state, member.allocation.tenant, [tenant.process.pid], os.environ)
        tenant.process.kill()

    def measure(self, _seconds):
        servers, victims = self.tenants[:2], self.tenants[2:]
        ways = {"SIGTERM": lambda tenant: tenant.process.terminate(), "SIGKILL": self._kill}
        figures = {f"harmless ends by {name}": 0 for name in ways} | {"longest end, s": 0}
        for victim, name in zip(victims, itertools.cycle(ways), strict=False):
            took, harmless = end_amid_work(partial(ways[name], victim), victim, servers)
            figures["longest end, s"] = max(figures["longest end, s"], took)
            if not harmless:
                break
            figures[f"harmless ends by {name}"] += 1
        return figures


CASES = {
    "overlap-four": Four,
    "overlap-trainer": BesideTrainer,
    "overlap-large": BesideLarge,
    "overlap-two": TwoGroups,
    "overlap-stop": Stopping,
}


def _targets(name, ours, plain):
    match name:
        case "overlap-four" if plain:
            yield "0.98x of plain MPS", ours["requests/s"] >= 0.98 * plain["requests/s"]
            yield f"0.98x of plain MPS {QUARTER}", ours["requests/s"] >= 0.98 * plain[QUARTER]
            yield f"0.98x of plain MPS, both {QUARTER}", ours[QUARTER] >= 0.98 * plain[QUARTER]
        case "overlap-trainer":
            yield "the trainer gets 50 ± 3%", abs(ours["trainer, % of alone"] - 50) <= 3
            yield "the group gets 2x what turns give", ours["requests/s"] >= 2 * ours["requests/s by turns"]
        case "overlap-large":
            yield "at least what turns give", ours["requests/s"] >= ours["requests/s by turns"]
        case "overlap-two":
            for percent in (30, 70):
                yield f"within 3 points of {percent}", abs(ours[f"at {percent}, % of alone"] - percent) <= 3
        case "overlap-stop":
            for end in ("SIGTERM", "SIGKILL"):
                yield f"{end} ends no other member", ours[f"harmless ends by {end}"] == ENDINGS_EACH


def report(results):
    """Prints the tables and yields the targets."""
    for name in filter(results.get, CASES):
        by_system = results[name]
        _table(
            name,
            {
                system: {key: f"{value:.5g}" for key, value in seen.items()}
                for system, seen in by_system.items()
            },
        )
        if ours := by_system.get(Aliquot.name):
            yield from (
                (f"{name}: {text}", met) for text, met in _targets(name, ours, by_system.get(MPS.name))
            )
