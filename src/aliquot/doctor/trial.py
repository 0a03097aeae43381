"""A greedy program, to be run as a tenant. It prints what it got, and holds that until its input ends."""

import json
import sys
import time
from contextlib import suppress

from aliquot.core.quantities import MIB
from aliquot.gpu.cuda import CUDA, CUDAError
from aliquot.gpu.kernels import PTX

_BUFFER = 32 * MIB
_KERNEL_SECONDS = 0.005


def _busy_part(cuda: CUDA, spin: int, seconds: float) -> float:
    started, kernels = time.monotonic(), 0
    while (elapsed := time.monotonic() - started) < seconds:
        cuda.launch(spin, int(_KERNEL_SECONDS * 1e9))
        cuda.synchronize()
        kernels += 1
    return kernels * _KERNEL_SECONDS / elapsed


def main(limit: int) -> None:
    cuda, taken = CUDA(), 0
    cuda.open_context()
    spin = cuda.function(cuda.load_module(PTX), "spin")
    # A tenant starts with some time in hand, which the first stretch uses up.
    _busy_part(cuda, spin, 0.5)
    busy = _busy_part(cuda, spin, 1)
    with suppress(CUDAError):
        while taken <= limit:
            cuda.allocate(_BUFFER)
            taken += _BUFFER
    print(json.dumps({"busy": busy, "taken": taken}), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(int(sys.argv[1]))
