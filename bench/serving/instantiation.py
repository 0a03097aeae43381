"""What instantiating many graphs takes, with no framework in the way."""

import time
from ctypes import addressof, byref, c_uint64

from aliquot.gpu.cuda import CUDA, kernel_parameters
from aliquot.gpu.kernels import PTX
from bench.limiter.ways import KernelNode

GRAPHS = 500


def instantiation(sizes=(30, 300)):
    """The milliseconds that it takes to instantiate and then destroy 500 graphs, by their kind and size."""
    cuda, results = CUDA(), {}
    cuda.open_context()
    spin, stream = cuda.function(cuda.load_module(PTX), "spin"), cuda.create_stream()
    one, values = (1, 1, 1), kernel_parameters([0])
    launch = spin, *one, *one, 0, stream, values, None
    node = KernelNode(spin, one, one, 0, addressof(values))

    def capture(size):
        cuda.call("cuStreamBeginCapture_v2", stream, 0)
        for _ in range(size):
            cuda.call("cuLaunchKernel", *launch)
        cuda.call("cuStreamEndCapture", stream, byref(graph := c_uint64()))
        return graph.value

    def build(size):
        graph, last = cuda.get("cuGraphCreate", 0), c_uint64()
        for index in range(size):
            last.value = cuda.get("cuGraphAddKernelNode_v2", graph, byref(last), min(index, 1), byref(node))
        return graph

    def instantiate(graph):
        began = time.monotonic()
        cuda.get("cuGraphInstantiateWithFlags", graph, 0)
        cuda.call("cuGraphDestroy", graph)
        return 1000 * (time.monotonic() - began)

    instantiate(capture(1))
    for size in sizes:
        for kind, make in (("captured", capture), ("built", build)):
            results[f"{size} kernels, {kind}"] = sum(instantiate(make(size)) for _ in range(GRAPHS))
    return results
