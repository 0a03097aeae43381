"""What a tenant runs. Each kind has `reset`, `step` and `digest`, and a step changes what the next reads."""

import hashlib
import importlib
import os
import time
from ctypes import Structure, byref, c_byte, c_uint32, c_uint64
from functools import partial

from aliquot.core.quantities import GIB, MIB
from aliquot.gpu.cuda import CUDA
from aliquot.gpu.kernels import PTX
from bench.steps import keep_stepping, waitable

WIDTH, LAYERS = 2048, 4


class IpcHandle(Structure):
    _fields_ = (("bytes", c_byte * 64),)


def _digest(arrays):
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array if isinstance(array, bytes) else array.tobytes())
    return digest.hexdigest()[:16]


class Driver:
    """Memory in the sizes that PyTorch asks for: mostly large, a quarter in 20 MiB and some in 2 MiB."""

    WORDS = 256

    def __init__(self, mib=256):
        self.cuda = CUDA()
        self.cuda.open_context()
        module = self.cuda.load_module(PTX)
        self.spin, self.add = (self.cuda.function(module, name) for name in ("spin", "add"))
        sizes = [2] * 16 + [20] * (mib // 80)
        sizes += [256] * ((mib - sum(sizes)) // 256)
        self.sizes = [size * MIB for size in (*sizes, (mib - sum(sizes)) // 2 * 2) if size > 0]
        self.take()

    def take(self):
        self.buffers = [self.cuda.allocate(size) for size in self.sizes]
        pairs = zip(self.buffers, self.sizes, strict=True)
        self.spots = [base + offset for base, size in pairs for offset in range(0, size, 32 * MIB)]
        self.reset()

    def drop(self):
        for buffer in self.buffers:
            self.cuda.free(buffer)

    def reset(self):
        for index, spot in enumerate(self.spots):
            self.cuda.call("cuMemsetD32_v2", spot, 0x3F800000 + index, self.WORDS)
        self.cuda.synchronize()

    def step(self):
        first, last = self.spots[0], self.spots[-1]
        self.cuda.launch(self.add, first, last, last, c_uint32(self.WORDS), threads=self.WORDS)
        self.cuda.synchronize()

    def digest(self):
        return _digest(self.cuda.read(spot, 4 * self.WORDS) for spot in self.spots)

    def work_until(self, until):
        """When each step ended."""
        ends = []
        while time.monotonic() < until:
            for _ in range(5):
                self.cuda.launch(self.spin, 2_000_000)
            self.cuda.synchronize()
            ends.append(time.monotonic())
        return ends

    def fill(self):
        """Takes all that can be had, down to the last 2 MiB."""
        for size in (2**power * MIB for power in range(12, 0, -1)):
            while not self.cuda.status("cuMemAlloc_v2", byref(c_uint64()), size):
                pass

    def copy_rates(self, size=256 * MIB, repeats=8):
        """Milliseconds per GiB of pinned memory, at the best of three tries."""
        cuda = self.cuda
        hosts, cards = (
            [cuda.get("cuMemHostAlloc", size, 0) for _ in "io"],
            [cuda.allocate(size) for _ in "io"],
        )
        inward = partial(cuda.call, "cuMemcpyHtoDAsync_v2", cards[0], hosts[0], size, cuda.create_stream())
        outward = partial(cuda.call, "cuMemcpyDtoHAsync_v2", hosts[1], cards[1], size, cuda.create_stream())
        rates = {}
        for name, copies in [("both", (inward, outward)), ("in", (inward,))] * 3:
            began = time.monotonic()
            for copy in copies * repeats:
                copy()
            cuda.synchronize()
            rates.setdefault(name, []).append((time.monotonic() - began) * 1000 * GIB / size / repeats)
        return {name: min(tries) for name, tries in rates.items()}

    def export(self):
        handle = IpcHandle()
        self.cuda.call("cuIpcGetMemHandle", byref(handle), self.buffers[0])
        return bytes(handle).hex()

    def write_through(self, text):
        opened = self.cuda.get("cuIpcOpenMemHandle_v2", IpcHandle.from_buffer_copy(bytes.fromhex(text)), 1)
        self.cuda.write(opened + MIB, b"shared")
        self.cuda.synchronize()
        self.cuda.call("cuIpcCloseMemHandle", opened)

    def read_shared(self):
        return self.cuda.read(self.buffers[0] + MIB, 6).hex()


class Torch:
    def __init__(self, graph=False, compiled=False):
        import torch

        self.torch = torch
        torch.manual_seed(0)
        with torch.device("cuda"):
            parts = [part for _ in range(LAYERS) for part in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())]
            self.model, self.batch = torch.nn.Sequential(*parts), torch.randn(256, WIDTH)
        self.first = [weight.detach().clone() for weight in self.model.parameters()]
        self.optimiser = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.loss = torch.compile(self._loss) if compiled else self._loss
        self.train = self._train
        if graph:
            from bench.limiter.workloads import captured

            self.train = captured(self._train)

    def _loss(self):
        return (self.model(self.batch) - self.batch).square().mean()

    def _train(self):
        self.optimiser.zero_grad()
        self.loss().backward()
        self.optimiser.step()

    def reset(self):
        with self.torch.no_grad():
            for weight, first in zip(self.model.parameters(), self.first, strict=True):
                weight.copy_(first)

    def step(self):
        """It does not wait, so a swap finds work in flight."""
        self.train()

    def digest(self):
        return _digest(weight.detach().cpu().numpy() for weight in self.model.parameters())


class Trainer:
    """An encoder that PyTorch trains eagerly. It is only timed."""

    def __init__(self):
        import torch

        from bench.limiter.workloads import training

        self.start = waitable(training(), torch.cuda.Event)
        for _ in range(3):
            self.start()
        torch.cuda.synchronize()

    def work_until(self, until):
        """When each step ended."""
        return keep_stepping(self.start, until)[1:]


class Jax:
    def __init__(self):
        import jax

        def loss(weights, batch):
            state = batch
            for weight in weights:
                state = jax.numpy.tanh(state @ weight)
            return ((state - batch) ** 2).mean()

        def train(weights, batch):
            return [
                weight - slope for weight, slope in zip(weights, jax.grad(loss)(weights, batch), strict=True)
            ]

        self.first, batch = _random_model()
        self.jax, self.batch, self.train = jax, jax.device_put(batch), jax.jit(train, donate_argnums=0)

    def reset(self):
        self.weights = [self.jax.device_put(weight) for weight in self.first]

    def step(self):
        self.weights = self.jax.block_until_ready(self.train(self.weights, self.batch))

    def digest(self):
        return _digest(self.jax.device_get(self.weights))


class CuPy:
    def __init__(self):
        import cupy

        self.first, batch = _random_model()
        self.cupy, self.batch = cupy, cupy.asarray(batch)

    def reset(self):
        self.weights = [self.cupy.asarray(weight) for weight in self.first]

    def step(self):
        state = self.batch
        for weight in self.weights:
            state = self.cupy.tanh(state @ weight)
            weight += state[0] * self.cupy.float32(1e-4)

    def digest(self):
        return _digest(weight.get() for weight in self.weights)


class OnnxRuntime:
    """The weights stay in the session, on the card, and each step's output is the next one's input."""

    def __init__(self, provider="CUDAExecutionProvider"):
        import onnxruntime
        from onnx import TensorProto, helper, numpy_helper

        weights, self.first = _random_model()
        nodes = []
        for layer in range(LAYERS):
            nodes.append(helper.make_node("MatMul", [f"state{layer}", f"weight{layer}"], [f"sum{layer}"]))
            nodes.append(helper.make_node("Sin", [f"sum{layer}"], [f"state{layer + 1}"]))
        ends = [
            [helper.make_tensor_value_info(f"state{layer}", TensorProto.FLOAT, self.first.shape)]
            for layer in (0, LAYERS)
        ]
        stored = [numpy_helper.from_array(weight, f"weight{layer}") for layer, weight in enumerate(weights)]
        graph = helper.make_graph(nodes, "model", *ends, stored)
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
        self.session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[provider])
        if provider not in self.session.get_providers():
            raise RuntimeError(f"ONNX Runtime has no {provider}: install onnxruntime-gpu")
        self.session.disable_fallback()

    def reset(self):
        self.state = self.first

    def step(self):
        (self.state,) = self.session.run(None, {"state0": self.state})

    def digest(self):
        return _digest([self.state])


def _random_model():
    import numpy

    draw = partial(numpy.random.default_rng(0).standard_normal, dtype=numpy.float32)
    return [draw((WIDTH, WIDTH)) / 50 for _ in range(LAYERS)], draw((256, WIDTH))


KINDS = {
    "driver": (Driver, {}),
    "torch": (Torch, {}),
    "torch-graph": (partial(Torch, graph=True), {}),
    "torch-expandable": (Torch, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
    "torch-async": (Torch, {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}),
    "torch-compile": (partial(Torch, compiled=True), {"TORCHINDUCTOR_COMPILE_THREADS": "1"}),
    "jax": (Jax, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_FLAGS": "--xla_gpu_autotune_level=0"}),
    "cupy": (CuPy, {}),
    "onnx": (OnnxRuntime, {}),
}
"""Those whose results are compared, each with its environment."""
TRAINERS = {"torch-trainer": (Trainer, {})}
IMPORTS = {
    "torch": ("torch", "torch._dynamo"),
    "torch-compile": ("torch._inductor.compile_fx", "triton"),
    "jax": ("jax",),
    "cupy": ("cupy",),
    "onnx": ("onnx", "onnxruntime"),
}
"""By the start of a kind's name."""


def prepare(kind):
    """Does what is slow and leaves the GPU alone."""
    make, variables = (KINDS | TRAINERS)[kind]
    os.environ.update(variables)
    for start, modules in IMPORTS.items():
        for module in modules if kind.startswith(start) else ():
            importlib.import_module(module)
    return make


def load(kind, **sizes):
    return prepare(kind)(**sizes)
