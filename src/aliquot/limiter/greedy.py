"""The demo's tenant: a program that knows nothing of Aliquot and takes all that it can get.

It says when it is ready, starts on a line of input, reports one line of JSON and ends with its input.
"""

import json
import sys
import time

from aliquot.core.quantities import MIB
from aliquot.gpu.cuda import CUDA, OUT_OF_MEMORY, CUDAError
from aliquot.gpu.kernels import PTX

_KERNEL_SECONDS = 0.002
_WARM_UP_SECONDS = 1.0


def _take_all_memory(cuda: CUDA) -> None:
    for piece in (256 * MIB, 16 * MIB, 2 * MIB):
        try:
            while True:
                cuda.allocate(piece)
        except CUDAError as error:
            if error.status != OUT_OF_MEMORY:
                raise


def _percent_busy(cuda: CUDA, spin: int, seconds: float) -> float:
    began, kernels = time.monotonic(), 0
    while time.monotonic() < began + seconds:
        for _ in range(10):
            cuda.launch(spin, int(_KERNEL_SECONDS * 1e9))
        cuda.synchronize()
        kernels += 10
    return 100 * kernels * _KERNEL_SECONDS / (time.monotonic() - began)


def main() -> None:
    cuda = CUDA()
    cuda.open_context()
    spin = cuda.function(cuda.load_module(PTX), "spin")
    cuda.launch(spin, 0)
    _take_all_memory(cuda)
    print("{}", flush=True)
    seconds = float(sys.stdin.readline())
    _percent_busy(cuda, spin, _WARM_UP_SECONDS)
    free, total = cuda.memory_info()
    print(json.dumps({"memory": total - free, "compute": _percent_busy(cuda, spin, seconds)}), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
