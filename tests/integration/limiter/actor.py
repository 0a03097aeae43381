"""A tenant's process under a test's control: it evaluates one line of JSON-quoted Python at a time."""

import ast
import ctypes
import json
import os
import sys
import threading
import time
from ctypes import byref, c_uint, c_uint64

from aliquot.gpu.cuda import CUDA, CUDAError, kernel_parameters
from aliquot.gpu.kernels import PTX
from bench.limiter import images, ways
from tests.integration.conformance import api

MIB = 1 << 20
MS = 1_000_000
filling = threading.Lock()
cuda = None


def start(device=0):
    global cuda, module, spin
    cuda = CUDA()
    cuda.open_context(device)
    module = cuda.load_module(PTX)
    spin = cuda.function(module, "spin")


def status_of(action, *arguments):
    try:
        action(*arguments)
    except CUDAError as error:
        return error.status
    return 0


def fill(piece=8 * MIB):
    """Allocates until refused. Returns the addresses."""
    taken = []
    while status_of(lambda: taken.append(cuda.allocate(piece))) == 0:
        pass
    return taken


def in_thread(action):
    results = []
    thread = threading.Thread(target=lambda: results.append(action()))
    thread.start()
    thread.join()
    return results[0]


def in_background(action):
    context = cuda.get("cuCtxGetCurrent")
    threading.Thread(target=lambda: (cuda.call("cuCtxSetCurrent", context), action()), daemon=True).start()


def create_physical(size, location=api.ON_DEVICE, device=0):
    properties = api.AllocationProperties(api.PINNED, 0, api.Location(location, device))
    return cuda.get("cuMemCreate", size, byref(properties), 0)


def map_physical(handle, size, address=None):
    address = address or cuda.get("cuMemAddressReserve", size, 0, 0, 0)
    cuda.call("cuMemMap", address, size, 0, handle, 0)
    return address


def create_pool():
    properties = api.PoolProperties(api.PINNED, 0, api.Location(api.ON_DEVICE, 0))
    return cuda.get("cuMemPoolCreate", byref(properties))


def capture(stream, body):
    graph = c_uint64()
    cuda.call("cuStreamBeginCapture_v2", stream, api.GLOBAL)
    body()
    cuda.call("cuStreamEndCapture", stream, byref(graph))
    return cuda.get("cuGraphInstantiateWithFlags", graph, 0)


def launcher(kind, nanoseconds, steps=4):
    """A function that launches one kernel of that length in the given way, or a graph of `steps` kernels."""
    values, stream = kernel_parameters([nanoseconds]), cuda.create_stream()
    grid = (spin, 1, 1, 1, 1, 1, 1, 0)
    if kind == "graph":
        graph = capture(
            stream, lambda: [cuda.launch(spin, nanoseconds // steps, stream=stream) for _ in range(steps)]
        )
        return lambda: cuda.call("cuGraphLaunch", graph, stream)
    if kind == "before CUDA 4":
        cuda.call("cuFuncSetBlockShape", spin, 1, 1, 1)
        cuda.call("cuParamSetv", spin, 0, byref(c_uint64(nanoseconds)), 8)
        cuda.call("cuParamSetSize", spin, 8)
        return lambda: cuda.call("cuLaunchGridAsync", spin, 1, 1, stream)
    config = api.LaunchConfig((1, 1, 1), (1, 1, 1), 0, stream)
    name, *arguments = {
        "plain": ("cuLaunchKernel", *grid, 0, values, None),
        "stream": ("cuLaunchKernel", *grid, stream, values, None),
        "per-thread": ("cuLaunchKernel_ptsz", *grid, 0, values, None),
        "cooperative": ("cuLaunchCooperativeKernel", *grid, stream, values),
        "ex": ("cuLaunchKernelEx", byref(config), spin, values, None),
    }[kind]
    return lambda: cuda.call(name, *arguments)


def keep_busy(kind="plain", nanoseconds=2 * MS, gap=0, steps=4):
    """Launches for ever, from a thread of its own and without ever waiting for the GPU."""
    launch = launcher(kind, nanoseconds, steps)

    def loop():
        while True:
            launch()
            if gap:
                time.sleep(gap / 1e9)

    in_background(loop)


def keep_serving(nanoseconds):
    """Launches for ever and waits for each launch, as a small model's server does."""

    def loop():
        while True:
            cuda.launch(spin, nanoseconds)
            cuda.synchronize()

    in_background(loop)


def new_flag():
    """A word of host memory, as the host and the GPU address it."""
    address = cuda.get("cuMemHostAlloc", 4, 2)
    flag = c_uint.from_address(address)
    flag.value = 0
    return flag, cuda.get("cuMemHostGetDevicePointer_v2", address, 0)


def from_pool(count, stream):
    """The addresses of that many small stream-ordered buffers."""
    return {cuda.get("cuMemAllocAsync", 512, stream) for _ in range(count)}


class FullStream:
    """A thread that comes to stand in a call on a full stream, and stays there until `flag` is set."""

    def __init__(self):
        self.flag, self.address = new_flag()
        self.stream, self.calls = cuda.create_stream(), []
        self.thread = threading.Thread(target=self.fill, args=[cuda.get("cuCtxGetCurrent"), new_flag()[1]])
        self.thread.start()
        while len(self.calls) < 1000 or time.monotonic() - self.calls[-1] < 0.1:
            time.sleep(0.01)

    def fill(self, context, scratch):
        cuda.call("cuCtxSetCurrent", context)
        cuda.launch(cuda.function(module, "wait_for"), self.address, stream=self.stream)
        for _ in range(1100):
            cuda.call("cuStreamWriteValue32_v2", self.stream, scratch, 0, 0)
            self.calls.append(time.monotonic())

    def stands(self):
        return len(self.calls) < 1100

    def release(self):
        self.flag.value = 1
        self.thread.join()


def block_in_copy():
    """Leaves a thread in a copy to the host that never ends."""
    stream, card, host = cuda.create_stream(), cuda.allocate(MIB), ctypes.create_string_buffer(MIB)
    cuda.call("cuStreamWaitValue32_v2", stream, new_flag()[1], 1, 0)
    in_background(lambda: cuda.call("cuMemcpyDtoHAsync_v2", host, card, MIB, stream))
    time.sleep(0.1)


def keep_full(seconds):
    """Leaves a thread at a full stream that makes room for one call in that many seconds.

    It begins no call while another holds `filling`, or that one might never get to make an event.
    """
    stream, calls = cuda.create_stream(), []
    nap = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: time.sleep(seconds))

    def fill_up():
        while True:
            cuda.call("cuLaunchHostFunc", stream, nap, None)
            with filling:
                calls.append(None)

    in_background(fill_up)
    while len(calls) < 1026:
        time.sleep(0.01)


def evaluate(source):
    *statements, last = ast.parse(source).body
    if not isinstance(last, ast.Expr):
        statements, last = [*statements, last], ast.parse("None").body[0]
    scope = globals()
    exec(compile(ast.Module(statements, []), "<test>", "exec"), scope)
    return eval(compile(ast.Expression(last.value), "<test>", "eval"), scope)


__all__ = ["ctypes", "images", "ways"]  # for the tests to use

if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(evaluate(json.loads(line)), default=repr), flush=True)
    os._exit(0)
