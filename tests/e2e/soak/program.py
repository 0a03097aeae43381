"""Runs in the soak's pods. Again and again it computes, takes memory until it is refused, and says so."""

import itertools
import json
import signal
import sys
import time

from aliquot.gpu.cuda import CUDA, OUT_OF_MEMORY, CUDAError
from aliquot.gpu.kernels import PTX

PIECE_MIB = 128


def take_all(cuda):
    taken = []
    try:
        while True:
            taken.append(cuda.allocate(PIECE_MIB << 20))
    except CUDAError as error:
        if error.status != OUT_OF_MEMORY:
            raise
    for address in taken:
        cuda.free(address)
    return len(taken) * PIECE_MIB


signal.signal(signal.SIGTERM, lambda *_: sys.exit())
cuda = CUDA()
cuda.open_context()
spin = cuda.function(cuda.load_module(PTX), "spin")
for number in itertools.count():
    cuda.launch(spin, 1_000_000)
    cuda.synchronize()
    gpus = [cuda.device_uuid(index) for index in range(cuda.device_count())]
    report = {"number": number, "gpus": gpus, "total": cuda.memory_info()[1] >> 20, "taken": take_all(cuda)}
    print(json.dumps(report), flush=True)
    time.sleep(1)
