"""When modules, libraries and kernels take memory."""

import ctypes

import pytest

from aliquot.core.quantities import KIB, MIB
from bench.limiter import images, ways
from tests.integration.conformance import api
from tests.integration.conformance.test_contexts import new_context, resident_threads

LOCAL_SIZE = 3


def library_of(card, ptx):
    library = ways.load_library(card.cuda, ptx)
    card.later("cuLibraryUnload", library)
    return library


@pytest.mark.parametrize("use", ["variable", "module", "function", "launch", "graph node"])
def test_a_library_takes_its_variables_at_first_use_and_until_it_is_unloaded(card, cuda, use):
    out, taken = card.allocate(4), card.meter()
    library = ways.load_library(cuda, images.with_variable(256 * MIB))
    kernel = cuda.get("cuLibraryGetKernel", library, b"touch")
    unused = taken()
    {
        "variable": lambda: cuda.get("cuLibraryGetGlobal", None, library, b"data"),
        "module": lambda: ways.run(
            cuda, cuda.function(cuda.get("cuLibraryGetModule", library), "touch"), out
        ),
        "function": lambda: cuda.call("cuFuncLoad", cuda.get("cuKernelGetFunction", kernel)),
        "launch": lambda: ways.run(cuda, kernel, out),
        "graph node": lambda: ways.run_in_graph(cuda, kernel, out),
    }[use]()
    used = taken()
    cuda.call("cuLibraryUnload", library)
    assert (unused, used, taken()) == pytest.approx((0, 256, 0), abs=8)


def test_an_eager_library_goes_into_every_context_at_once(card):
    child = card.start(
        """
        from bench.limiter import images, ways
        def pause():
            print(flush=True)
            input()
        cuda = CUDA()
        cuda.open_context()
        print(cuda.get("cuModuleGetLoadingMode"), end="")
        pause()
        ways.load_library(cuda, images.with_variable(256 << 20))
        pause()
        cuda.get("cuCtxCreate_v2", 0, 0)
        pause()
        """,
        CUDA_MODULE_LOADING="EAGER",
    )
    assert child.stdout.readline() == "1\n"
    held = [card.held(child.pid)]
    for _ in range(2):
        print(file=child.stdin, flush=True)
        assert child.stdout.readline() == "\n"
        held.append(card.held(child.pid))
    assert held[1] - held[0] == pytest.approx(256, abs=8)
    assert held[2] == pytest.approx(2 * held[1], rel=0.1)


def test_nvml_leaves_out_managed_variables(card, cuda):
    taken = card.meter()
    library = library_of(card, images.with_variable(256 * MIB, managed=True))
    assert cuda.get("cuLibraryGetManaged", None, library, b"data")
    assert taken() == pytest.approx(0, abs=8)


@pytest.mark.parametrize("launch", [ways.run, ways.run_in_graph])
def test_a_frame_is_known_beforehand_and_raises_the_stack_limit_for_good(card, cuda, launch):
    new_context(card)
    kernel = cuda.get("cuLibraryGetKernel", library_of(card, images.with_frame(4 * KIB)), b"touch")
    out, taken = cuda.allocate(4), card.meter()
    assert cuda.get("cuFuncGetAttribute", LOCAL_SIZE, cuda.get("cuKernelGetFunction", kernel)) == 4 * KIB
    assert taken() == pytest.approx(0, abs=8)
    launch(cuda, kernel, out)
    assert taken() == pytest.approx(3 * KIB * resident_threads(cuda) / MIB, rel=0.05)
    assert cuda.get("cuCtxGetLimit", api.STACK_SIZE) == 4 * KIB


def test_a_librarys_kernel_does_not_pass_for_a_function(card, cuda):
    kernel = cuda.get("cuLibraryGetKernel", library_of(card, images.with_frame(16)), b"touch")
    assert (
        cuda.status("cuFuncGetAttribute", ctypes.byref(ctypes.c_int()), LOCAL_SIZE, kernel)
        == api.INVALID_HANDLE
    )


def test_a_kernel_can_be_loaded_and_asked_about_during_a_capture_by_a_relaxed_thread(card, cuda):
    kernel = cuda.get("cuLibraryGetKernel", library_of(card, images.with_frame(16)), b"touch")
    stream, mode = card.stream(), ctypes.c_uint(api.RELAXED)
    with card.capture(stream) as capture:
        cuda.call("cuStreamGetCtx", stream, ctypes.byref(ctypes.c_void_p()))
        cuda.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        try:
            cuda.get("cuFuncGetAttribute", LOCAL_SIZE, cuda.get("cuKernelGetFunction", kernel))
            cuda.get("cuCtxGetLimit", api.STACK_SIZE)
        finally:
            cuda.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    assert capture.status == api.SUCCESS


def test_the_heap_is_made_for_the_first_code_that_calls_malloc(card, cuda):
    new_context(card)
    out, taken = cuda.allocate(4), card.meter()
    assert cuda.get("cuCtxGetLimit", api.HEAP_SIZE) == 8 * MIB
    cuda.call("cuCtxSetLimit", api.HEAP_SIZE, 256 * MIB)
    ways.run(cuda, cuda.function(cuda.load_module(images.with_frame(16)), "touch"), out)
    without = taken()
    kernel, loaded = cuda.function(cuda.load_module(images.WITH_MALLOC), "touch"), taken()
    ways.run(cuda, kernel, out)
    allocator = resident_threads(cuda) * 512 / MIB
    assert (without, loaded, taken()) == pytest.approx((0, allocator, allocator + 256), abs=16)
