"""Measure serving on a shared GPU, beside no limiter and MPS.

Needs PyTorch and matplotlib; Transformers for `llama` and `transformers`; JAX, Flax and Optax for `jax`;
and gguf and a CUDA build of llama-server for `llama.cpp`.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack
from pathlib import Path

from bench.limiter.card import Card
from bench.limiter.systems import MPS, SCRATCH, Aliquot, Bare
from bench.serving import llama_cpp, overlap, report
from bench.serving.cases import (
    BOOKED,
    LLAMA_CPP,
    SERVERS,
    TRAINERS,
    Instantiation,
    Priority,
    SmallServers,
    TrainerCost,
)

SYSTEMS = {"none": Bare(), "aliquot": Aliquot(), "mps": MPS()}
PAIRS = [f"{server}:{trainer}{share}" for server in SERVERS for share in ("", BOOKED) for trainer in TRAINERS]
CASES = [*PAIRS, "cost", "small", "instantiation", *overlap.CASES]
USUAL = [
    *(f"chat:{trainer}" for trainer in ("graph", "llama", "jax", f"graph{BOOKED}", f"llama{BOOKED}")),
    *("transformers:graph", "cost", "small", "instantiation"),
    *overlap.CASES,
]


def start(names, systems, arguments):
    """Each case with its name. Those with no limiter always run, as far as others are compared with them."""
    compared = [system for system in systems if system != "none"]
    for server in SERVERS:
        if trainers := [name.split(":")[1] for name in names if name.startswith(f"{server}:")]:
            plain = dict.fromkeys(name.removesuffix(BOOKED) for name in trainers)
            own = arguments.get(server)
            yield server, Priority(SYSTEMS["none"], server, own, plain, only_alone="none" not in systems)
            yield from ((server, Priority(SYSTEMS[system], server, own, trainers)) for system in compared)
    if "cost" in names:
        yield "cost", TrainerCost(SYSTEMS["aliquot"])
    if "small" in names:
        yield from (("small", SmallServers(SYSTEMS[system])) for system in ("none", *compared))
    if "instantiation" in names:
        yield from (("instantiation", Instantiation(SYSTEMS[system])) for system in ("none", "aliquot"))
    for name in (name for name in names if name in overlap.CASES):
        yield from ((name, overlap.CASES[name](SYSTEMS[system])) for system in systems)


def run(case, seconds):
    with case.system.running(), ExitStack() as stack:
        for tenant in case.tenants:
            stack.enter_context(tenant)
        return case.run(seconds)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.serving", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default {' '.join(USUAL)}")
    parser.add_argument("--systems", default=",".join(SYSTEMS), help="by default %(default)s")
    parser.add_argument(
        "--seconds",
        type=float,
        default=5,
        help="of a server beside a trainer, and three times that for Aliquot",
    )
    parser.add_argument("--output", type=Path, default=Path("build/serving.json"))
    parser.add_argument("--llama-server", metavar="PATH", help=f"adds {LLAMA_CPP}:graph to the default cases")
    options = parser.parse_args()
    usual = [*USUAL, f"{LLAMA_CPP}:graph"] if options.llama_server else USUAL
    names, systems = options.cases or usual, options.systems.split(",")
    for given, known in ((names, CASES), (systems, SYSTEMS)):
        if unknown := set(given) - set(known):
            parser.error(f"There is no {', '.join(sorted(unknown))}. Choose from {', '.join(known)}.")
    with_llama_cpp = any(name.startswith(f"{LLAMA_CPP}:") for name in names)
    if with_llama_cpp and not shutil.which(options.llama_server or ""):
        parser.error(f"{LLAMA_CPP} needs its server. Give --llama-server the path of that program.")

    card, failed, arguments = Card(), False, {}
    results = {"gpu": card.name, "driver": card.driver}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    SCRATCH.mkdir()
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, SCRATCH)
        if with_llama_cpp:
            model = f"{stack.enter_context(tempfile.TemporaryDirectory())}/model.gguf"
            llama_cpp.write_model(model)
            arguments[LLAMA_CPP] = {"program": options.llama_server, "model": model}
        cases = list(start(names, systems, arguments))
        # No case runs while others import, which would take its cores.
        for tenant in [stack.enter_context(tenant) for _, case in cases for tenant in case.tenants]:
            tenant.receive(300)
        for name, case in cases:
            began = time.monotonic()
            try:
                results.setdefault(name, {})[case.system.name] = run(case, options.seconds)
            except Exception:
                traceback.print_exc()
                failed = True
            options.output.write_text(json.dumps(results))
            print(f"{name}, {case.system.name}: {time.monotonic() - began:.0f} s", file=sys.stderr)
    return not report.show(results, options.output.with_suffix(".png")) or failed


sys.exit(main())
