"""The GPU under test. What a test takes through it is given back when the test ends."""

import json
import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_float, c_uint32, c_void_p

from aliquot.core.quantities import MIB
from aliquot.gpu.cuda import CUDA
from aliquot.gpu.kernels import PTX
from aliquot.gpu.nvml import NVML

PREAMBLE = """
import os, sys, time
from aliquot.gpu.cuda import CUDA
from aliquot.gpu.kernels import PTX
"""


class Flag:
    """A word of host memory that the GPU sees at `address`."""

    def __init__(self, host, address):
        self.word = c_uint32.from_address(host)
        self.word.value = 0
        self.address = address

    def set(self):
        self.word.value = 1


class Card:
    def __init__(self, cuda, nvml, context, module):
        self.cuda, self.nvml, self.context = cuda, nvml, context
        self.uuid = cuda.device_uuid()
        self.kernels = {name: cuda.function(module, name) for name in ("spin", "add", "wait_for", "set_flag")}
        self.cleanup = ExitStack()

    def later(self, name, *arguments):
        self.cleanup.callback(self.cuda.status, name, *arguments)

    def held(self, pid=None):
        """The MiB that NVML lists for a process, by default this one."""
        listed = {process.pid: process.memory for process in self.nvml.processes(self.uuid)}
        return listed.get(pid or os.getpid(), 0) / MIB

    def meter(self):
        """A function that gives the MiB taken since now."""
        before = self.held()
        return lambda: self.held() - before

    def allocate(self, size):
        address = self.cuda.allocate(size)
        self.later("cuMemFree_v2", address)
        return address

    def stream(self, blocking=False):
        stream = self.cuda.create_stream(blocking=blocking)
        self.later("cuStreamDestroy_v2", stream)
        return stream

    def event(self, stream=None, flags=0):
        """Recorded, if a stream is given."""
        event = self.cuda.get("cuEventCreate", flags)
        self.later("cuEventDestroy_v2", event)
        if stream is not None:
            self.cuda.call("cuEventRecord", event, stream)
        return event

    def milliseconds(self, start, end):
        self.cuda.call("cuEventSynchronize", start)
        self.cuda.call("cuEventSynchronize", end)
        elapsed = c_float()
        self.cuda.call("cuEventElapsedTime", byref(elapsed), start, end)
        return elapsed.value

    def flag(self):
        """It sets itself after a while, so that no test can leave the GPU waiting."""
        host = self.cuda.get("cuMemHostAlloc", 4, 2)
        self.later("cuMemFreeHost", host)
        flag = Flag(host, self.cuda.get("cuMemHostGetDevicePointer_v2", host, 0))
        timer = threading.Timer(5 if os.environ["ALIQUOT_TEST_DRIVER"] == "real" else 60, flag.set)
        timer.start()
        for step in (flag.set, timer.join, timer.cancel):
            self.cleanup.callback(step)
        return flag

    def spin(self, milliseconds, stream=0):
        self.cuda.launch(self.kernels["spin"], int(milliseconds * 1e6), stream=stream)

    def block(self, stream):
        """Hold the stream up until the returned flag is set."""
        flag = self.flag()
        self.cuda.launch(self.kernels["wait_for"], flag.address, stream=stream)
        return flag

    @contextmanager
    def capture(self, stream, mode=0):
        """Gives a Capture, which has its `status` and `graph` afterwards."""
        capture = Capture()
        self.cuda.call("cuStreamBeginCapture_v2", stream, mode)
        try:
            yield capture
        finally:
            graph = c_void_p()
            capture.status = self.cuda.status("cuStreamEndCapture", stream, byref(graph))
            capture.graph = graph.value
            if graph.value:
                self.later("cuGraphDestroy", graph.value)

    def instantiate(self, graph):
        executable = self.cuda.get("cuGraphInstantiateWithFlags", graph, 0)
        self.later("cuGraphExecDestroy", executable)
        return executable

    def start(self, program, **environment):
        """Another process, with pipes to its input and output."""
        process = subprocess.Popen(
            [sys.executable, "-c", PREAMBLE + textwrap.dedent(program)],
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.cleanup.enter_context(process)
        self.cleanup.callback(process.kill)
        return process

    def apart(self, function):
        """What `function(card, cuda)` returns in another process, which ends without giving anything back."""
        child = self.start(f"""
            import json
            from {function.__module__} import {function.__name__}
            from {__name__} import open_card
            with open_card() as card:
                print(json.dumps({function.__name__}(card, card.cuda)), flush=True)
                os._exit(0)
        """)
        found = child.stdout.read()
        assert child.wait() == 0
        return json.loads(found)


@contextmanager
def open_card():
    cuda = CUDA()
    context = cuda.open_context()
    with NVML() as nvml:
        card = Card(cuda, nvml, context, cuda.load_module(PTX))
        # What the driver sets up on first use must not show in a test's figures.
        card.spin(0)
        cuda.synchronize()
        yield card


class Capture:
    status = graph = None


def on_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()
