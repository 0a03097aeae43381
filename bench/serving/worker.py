"""One tenant's process. It answers each line of JSON with one, and leaves the GPU alone until it loads."""

import gc
import importlib
import json
import random
import sys
import time

from bench.steps import keep_stepping

MODULES = {"jax_trainer": "jax_models", "instantiation": "instantiation", "llama_cpp_server": "llama_cpp"}


def _find(name):
    return getattr(importlib.import_module(f"bench.serving.{MODULES.get(name, 'torch_models')}"), name)


def _import_for(name):
    _find(name)
    if name in ("llama_trainer", "transformers_server"):
        importlib.import_module("transformers.models.llama.modeling_llama")
    if name in ("llama_trainer", "graph_trainer"):
        importlib.import_module("torch._dynamo")  # which the first optimiser would


def train(step, start, measure_from, until):
    """Steps a second in the window."""
    import numpy

    time.sleep(max(start - time.monotonic(), 0))
    finished = keep_stepping(step, until)
    first, last = numpy.interp([measure_from, until], finished, range(len(finished)))
    return {"rate": (last - first) / (until - measure_from)}


def serve(answer, rest, seed, start, measure_from, until):
    """Rests for `rest` seconds on average, at random so that no request falls into step with a neighbour."""
    draws, requests, busy = random.Random(seed), [], 0
    time.sleep(max(start - time.monotonic(), 0))
    while (began := time.monotonic()) < until:
        seconds = answer()
        busy += max(min(time.monotonic(), until) - max(began, measure_from), 0)
        if began >= measure_from:
            requests.append([1000 * each for each in seconds])
        if rest:
            time.sleep(rest * draws.uniform(0.5, 1.5))
    length = until - measure_from
    return {"requests": requests, "rate": len(requests) / length, "busy": busy / length}


def main():
    for line in sys.stdin:
        match json.loads(line):
            case {"prepare": name}:
                result = _import_for(name)
            case {"load": name, **arguments}:
                work, result = _find(name)(**arguments), None
                for _ in range(3):
                    if callable(wait := work()):
                        wait()
                # A full collection takes longer than many tokens.
                gc.freeze()
            case {"call": name}:
                result = {"result": _find(name)()}
            case {"train": times}:
                result = train(work, *times)
            case {"serve": times, "rest": rest, "seed": seed}:
                result = serve(work, rest, seed, *times)
        print(json.dumps(result or {}), flush=True)


if __name__ == "__main__":
    main()
