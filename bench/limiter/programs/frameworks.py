"""Unmodified programs whose results must not change under a limit: `frameworks.py NAME` prints a digest."""

import contextlib
import hashlib
import os
import sys
import tempfile


def _train(batches=None, wrap=lambda model: model):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 512)
    ).cuda()
    optimiser, forward = torch.optim.SGD(model.parameters(), lr=0.1), wrap(model)
    for batch in batches or [torch.randn(256, 512) for _ in range(20)]:
        optimiser.zero_grad()
        forward(batch.cuda()).square().mean().backward()
        optimiser.step()
    return model[0].weight.detach().cpu().numpy()


def _with_allocator(setting):
    def program():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = setting
        import torch

        # Under a small limit it first runs out of memory, and has to carry on.
        if (total := torch.cuda.mem_get_info()[1]) < 8 << 30:
            with contextlib.suppress(torch.OutOfMemoryError):
                torch.empty(total, dtype=torch.uint8, device="cuda")
                raise AssertionError("more than the limit was given")
        for size in (9, 10, 11, 10):
            torch.ones(size << 28, dtype=torch.uint8, device="cuda")
        return _train()

    return program


def torch_graphs():
    import torch

    def graphed(model):
        return torch.cuda.make_graphed_callables(model, (torch.zeros(256, 512, device="cuda"),))

    return _train(wrap=graphed)


def torch_compile():
    import torch

    values = torch.arange(1 << 20, device="cuda", dtype=torch.float32)
    return torch.compile(lambda x: (x.sin() * 2).relu())(values).cpu().numpy()


def torch_data_loader():
    import torch

    torch.manual_seed(1)
    return _train(torch.utils.data.DataLoader(torch.randn(2048, 512), 256, num_workers=2, pin_memory=True))


def torch_nccl():
    import torch

    with tempfile.TemporaryDirectory() as folder:
        torch.distributed.init_process_group(
            "nccl", init_method=f"file://{folder}/store", rank=0, world_size=1
        )
        values = torch.arange(1 << 16, device="cuda")
        torch.distributed.all_reduce(values)
        result = values.cpu().numpy()
        torch.distributed.destroy_process_group()
    return result


def jax_preallocating():
    import jax
    import numpy

    return numpy.asarray(jax.jit(lambda x: jax.numpy.cumsum(x * 3))(jax.numpy.arange(1 << 12)))


def cupy():
    import cupy

    return cupy.sort(cupy.arange(1 << 20) * 7919 % 1009).get()


def triton():
    import torch
    import triton
    import triton.language

    globals()["tl"] = triton.language

    @triton.jit
    def square(values):
        places = values + tl.program_id(0) * 256 + tl.arange(0, 256)  # noqa: F821
        tl.store(places, tl.load(places) * tl.load(places))  # noqa: F821

    values = torch.arange(4096, device="cuda")
    square[(16,)](values)
    return values.cpu().numpy()


def numba():
    import numpy
    from numba import cuda

    @cuda.jit
    def triple(values):
        values[cuda.threadIdx.x] *= 3

    values = cuda.to_device(numpy.arange(256))
    triple[1, 256](values)
    return values.copy_to_host()


PROGRAMS = {
    "PyTorch": _with_allocator("backend:native"),
    "PyTorch, expandable segments": _with_allocator("expandable_segments:True"),
    "PyTorch, cudaMallocAsync": _with_allocator("backend:cudaMallocAsync"),
    "PyTorch, CUDA graphs": torch_graphs,
    "PyTorch, torch.compile": torch_compile,
    "PyTorch, DataLoader workers": torch_data_loader,
    "PyTorch, NCCL start-up": torch_nccl,
    "CuPy": cupy,
    "Triton": triton,
    "Numba": numba,
    "JAX": jax_preallocating,
}

if __name__ == "__main__":
    print(hashlib.sha256(PROGRAMS[sys.argv[1]]().tobytes()).hexdigest()[:16])
