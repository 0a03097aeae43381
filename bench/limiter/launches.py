"""A worker for timed cases that needs only the driver. It takes the same requests as workloads.py."""

import json
import sys
import time

from aliquot.gpu.cuda import CUDA
from aliquot.gpu.kernels import PTX

# Nanoseconds for each kernel, and kernels in a step.
WORKLOADS = {"1 ms kernels": (1_000_000, 4), "empty kernels": (0, 500)}


def run(step, start, measure_from, until):
    time.sleep(max(start - time.monotonic(), 0))
    while (began := time.monotonic()) < measure_from:
        step()
    steps = 0
    while not steps or time.monotonic() < until:
        step()
        steps += 1
    return {"rate": steps / (time.monotonic() - began)}


def load(nanoseconds, count):
    cuda = CUDA()
    cuda.open_context()
    spin = cuda.function(cuda.load_module(PTX), "spin")

    def step():
        for _ in range(count):
            cuda.launch(spin, nanoseconds)
        cuda.synchronize()

    return step


def main():
    steps = {}
    for line in sys.stdin:
        request, answer = json.loads(line), {}
        if name := request.get("load"):
            steps[name] = load(*WORKLOADS[name])
        elif name := request.get("run"):
            answer = run(steps[name], *request["times"])
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
