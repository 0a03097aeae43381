"""The memory that code takes: variables, stacks and the heap are refused before the card holds them."""

import struct
import subprocess
from pathlib import Path

import pytest

from aliquot.core.libraries import SIMULATED_DRIVER
from aliquot.core.quantities import GIB, MIB
from bench.limiter import images
from tests.integration.conformance.api import OUT_OF_MEMORY

KERNEL = "cuda.get('cuLibraryGetKernel', library, b'touch')"
USES = {
    "variable": "cuda.get('cuLibraryGetGlobal', None, library, b'data')",
    "module": "cuda.get('cuLibraryGetModule', library)",
    "function": f"cuda.get('cuKernelGetFunction', {KERNEL})",
    "launch": f"ways.run(cuda, {KERNEL}, 0)",
    "graph node": f"ways.run_in_graph(cuda, {KERNEL}, 0)",
    "capture": f"launch_in_capture({KERNEL})",
}
LAUNCHES = ("launch", "graph node", "capture")
HELPERS = """
def launch_in_capture(kernel):
    stream, statuses = cuda.create_stream(), []
    graph = capture(stream, lambda: statuses.append(status_of(lambda: cuda.launch(kernel, 0, stream=stream))))
    if statuses[0]:
        raise CUDAError('cuLaunchKernel', statuses[0], '')
    cuda.call('cuGraphLaunch', graph, stream)
"""


def start(machine, **variables):
    tenant = machine.run("--memory 1Gi", **variables).started()
    tenant(HELPERS)
    return tenant


def free_of(actor):
    return actor("cuda.memory_info()")[0]


def check_refused_until_there_is_room(machine, tenant, action, at_least):
    """For an action that takes over 400 MiB, and fits an empty share."""
    tenant("ballast = cuda.allocate(600 * MIB)")
    before = machine.held()
    assert tenant(f"status_of(lambda: {action})") == OUT_OF_MEMORY
    assert machine.held() == before
    tenant("cuda.free(ballast); cuda.launch(spin, 0); cuda.synchronize()")
    assert tenant(f"status_of(lambda: {action})") == 0
    assert machine.held() >= before - 600 * MIB + at_least
    assert free_of(tenant) == GIB - machine.held()


@pytest.mark.parametrize("use", USES)
def test_a_lazy_library_is_refused_at_its_first_use(machine, use):
    tenant = start(machine)
    before = free_of(tenant)
    tenant("library = ways.load_library(cuda, images.with_variable(512 * MIB))")
    assert free_of(tenant) == before
    check_refused_until_there_is_room(machine, tenant, USES[use], 512 * MIB)
    tenant("cuda.call('cuLibraryUnload', library)")
    assert free_of(tenant) == before


def test_an_image_that_the_program_keeps_is_read_at_its_first_use(machine):
    tenant = start(machine)
    tenant(
        "image = ctypes.create_string_buffer(images.with_variable(512 * MIB).encode())\n"
        "is_preserved = byref(c_uint(1)), byref(c_uint64(1)), 1\n"
        "library = cuda.get('cuLibraryLoadData', image, None, None, 0, *is_preserved)"
    )
    check_refused_until_there_is_room(machine, tenant, USES["launch"], 512 * MIB)


@pytest.mark.parametrize("host_pids", [False, True])
@pytest.mark.parametrize(
    "load",
    [
        "cuda.load_module(open(path).read())",
        "cuda.get('cuModuleLoad', path)",
        "ways.load_library(cuda, open(path).read())",
        "cuda.get('cuLibraryLoadFromFile', path, None, None, 0, None, None, 0)",
    ],
)
def test_what_loads_at_once_is_refused_at_once_even_without_nvml(machine, tmp_path, load, host_pids):
    if host_pids:
        machine.node.show_host_pids()
    (path := tmp_path / "image.ptx").write_text(images.with_variable(512 * MIB))
    tenant = start(machine, CUDA_MODULE_LOADING="EAGER")
    tenant(f"path = {bytes(path)!r}")
    check_refused_until_there_is_room(machine, tenant, load, 512 * MIB)


def test_a_context_is_refused_if_the_eager_libraries_would_not_fit_in_it(machine):
    tenant = start(machine, CUDA_MODULE_LOADING="EAGER")
    tenant("library = ways.load_library(cuda, images.with_variable(512 * MIB))")
    assert tenant("status_of(cuda.get, 'cuCtxCreate_v2', 0, 0)") == OUT_OF_MEMORY
    tenant("cuda.call('cuLibraryUnload', library)")
    assert tenant("status_of(cuda.get, 'cuCtxCreate_v2', 0, 0)") == 0


def test_a_kernel_that_has_run_is_judged_again_in_another_context_and_after_a_reset(machine):
    tenant = start(machine)
    tenant("kernel = ways.library_kernel(cuda, images.with_variable(512 * MIB)); cuda.launch(kernel, 0)")
    tenant("other = cuda.get('cuCtxCreate_v2', 0, 0)")
    assert tenant("status_of(cuda.launch, kernel, 0)") == OUT_OF_MEMORY
    tenant("cuda.call('cuCtxDestroy_v2', other); cuda.launch(kernel, 0)")
    tenant("cuda.call('cuDevicePrimaryCtxReset_v2', 0); start()")
    check_refused_until_there_is_room(machine, tenant, "cuda.launch(kernel, 0)", 512 * MIB)


def test_managed_variables_are_charged_though_nvml_leaves_them_out(machine):
    tenant = start(machine)
    tenant("library = ways.load_library(cuda, images.with_variable(512 * MIB, managed=True))")
    use = "cuda.get('cuLibraryGetManaged', None, library, b'data')"
    check_refused_until_there_is_room(machine, tenant, use, 512 * MIB)


@pytest.mark.parametrize("use", LAUNCHES)
def test_a_large_frame_is_refused_at_its_first_launch(machine, use):
    tenant = start(machine)
    tenant("library = ways.load_library(cuda, images.with_frame(13 * 1024))")
    check_refused_until_there_is_room(machine, tenant, USES[use], 480 * MIB)


def test_a_frame_is_judged_again_once_the_stacks_have_been_cut(machine):
    tenant = start(machine)
    tenant("kernel = cuda.function(cuda.load_module(images.with_frame(13 * 1024)), 'touch')")
    tenant("cuda.launch(kernel, 0); cuda.call('cuCtxSetLimit', api.STACK_SIZE, 1024)")
    check_refused_until_there_is_room(machine, tenant, "cuda.launch(kernel, 0)", 480 * MIB)


def test_a_handle_that_is_given_out_again_is_a_new_kernel(machine):
    tenant = start(machine)
    load = "module = cuda.load_module(images.with_frame({})); kernel = cuda.function(module, 'touch'); kernel"
    handle = tenant(load.format(16))
    tenant("cuda.launch(kernel, 0); cuda.call('cuModuleUnload', module)")
    assert tenant(load.format(64 * 1024)) == handle
    assert tenant("status_of(cuda.launch, kernel, 0)") == OUT_OF_MEMORY


def test_a_heap_costs_nothing_until_code_calls_malloc(machine):
    tenant = start(machine)
    before = free_of(tenant)
    assert tenant("status_of(cuda.call, 'cuCtxSetLimit', api.HEAP_SIZE, 2048 * MIB)") == OUT_OF_MEMORY
    tenant("cuda.call('cuCtxSetLimit', api.HEAP_SIZE, 512 * MIB)")
    tenant("cuda.launch(ways.library_kernel(cuda, images.with_frame(16)), 0)")
    assert free_of(tenant) == before
    tenant("library = ways.load_library(cuda, images.WITH_MALLOC)")
    check_refused_until_there_is_room(machine, tenant, USES["launch"], 512 * MIB)


def test_code_that_calls_malloc_needs_room_for_the_allocator(machine):
    tenant = start(machine)
    tenant("library = ways.load_library(cuda, images.WITH_MALLOC)")
    tenant("ballast = cuda.allocate(cuda.memory_info()[0] - 16 * MIB)")
    before = machine.held()
    assert tenant(f"status_of(lambda: {USES['launch']})") == OUT_OF_MEMORY
    assert machine.held() == before
    tenant(f"cuda.free(ballast); {USES['launch']}")
    assert free_of(tenant) == GIB - machine.held()


def test_a_heap_keeps_its_room_between_the_load_and_the_launch(machine):
    tenant = start(machine)
    tenant("kernel = cuda.function(cuda.load_module(images.WITH_MALLOC), 'touch')")
    tenant(
        "cuda.call('cuCtxSetLimit', api.HEAP_SIZE, 512 * MIB)\ncuda.allocate(cuda.memory_info()[0] - 8 * MIB)"
    )
    tenant("cuda.launch(kernel, 0)")
    assert machine.held() == GIB


def test_a_heap_that_the_driver_has_already_made_is_not_charged_twice(machine):
    table = subprocess.check_output(["nm", "-D", SIMULATED_DRIVER / "libcuda.so.1"], text=True)
    offsets = {words[2]: int(words[0], 16) for words in map(str.split, table.splitlines()) if len(words) == 3}
    tenant = start(machine)
    tenant("cuda.call('cuCtxSetLimit', api.HEAP_SIZE, 600 * MIB)")
    tenant(  # code that comes by a way of the driver's own
        "unhooked = ctypes.cast(ctypes.CDLL('libcuda.so.1').cuCtxGetLimit, ctypes.c_void_p).value\n"
        f"address = unhooked + {offsets['cuModuleLoadData'] - offsets['cuCtxGetLimit']}\n"
        "load = ctypes.CFUNCTYPE(c_uint, ctypes.c_void_p, ctypes.c_char_p)(address)\n"
        "unseen = c_uint64(); load(byref(unseen), images.WITH_MALLOC.encode())\n"
        "cuda.launch(cuda.function(unseen.value, 'touch'), 0)"
    )
    assert machine.held() > 600 * MIB
    assert tenant("status_of(cuda.load_module, images.WITH_MALLOC)") == 0
    assert free_of(tenant) == GIB - machine.held()


@pytest.mark.parametrize("sizes", [(256, 512), (768, 512)], ids=["raised", "lowered"])
def test_a_heap_that_was_set_twice_and_is_the_size_of_a_variable(machine, sizes):
    tenant = start(machine)
    for size in sizes:
        tenant(f"cuda.call('cuCtxSetLimit', api.HEAP_SIZE, {size} * MIB)")
    tenant("other = cuda.load_module(images.with_variable(512 * MIB))")
    assert free_of(tenant) == GIB - machine.held()
    tenant("cuda.call('cuModuleUnload', other); library = ways.load_library(cuda, images.WITH_MALLOC)")
    check_refused_until_there_is_room(machine, tenant, USES["launch"], 512 * MIB)


@pytest.mark.parametrize("packing", [0x2000, 0x8000], ids=["lz4", "zstd"])
def test_a_compressed_image_is_read_while_another_thread_is_in_the_loader(machine, tmp_path, packing):
    """The runtime loads an image under a lock that the constructors of CUDA libraries take too."""
    source, plugin = Path(__file__).parent / "native/constructor.c", tmp_path / "plugin.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-pthread", source, "-o", plugin], check=True)
    entry = struct.pack("<HHIQI8xI8xQ8xQ", 2, 0x101, 64, 8, 8, 75, packing, 100) + bytes(8)
    image = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entry)) + entry
    tenant = start(machine)
    tenant(
        "status_of(cuda.get, 'cuModuleLoadData', b'no image')"
    )  # Python looks its functions up on first use
    tenant(
        "answers = []\n"
        f"load = lambda _: answers.append(status_of(cuda.get, 'cuModuleLoadData', {image!r}))\n"
        "load = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(load)\n"
        "os.environ['FUNCTION'] = str(ctypes.cast(load, ctypes.c_void_p).value)\n"
        f"ctypes.CDLL(None).dlopen({bytes(plugin)!r}, os.RTLD_NOW)"
    )
    assert tenant("len(answers)") == 1
