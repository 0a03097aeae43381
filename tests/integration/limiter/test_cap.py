"""The compute cap, against the simulated driver's own count of GPU time."""

import time

import pytest

from aliquot.core.libraries import LIMITER
from aliquot.limiter.records import read_usage
from tests.integration.limiter.tenants import eventually


def holds_at(machine, cap, *actors):
    time.sleep(0.5)  # the longest that credit can last
    assert sum(machine.usual_percent(*actors, seconds=0.4)) == pytest.approx(cap, abs=3)


@pytest.mark.parametrize("kind", ["plain", "per-thread", "cooperative", "ex", "graph", "before CUDA 4"])
def test_every_kind_of_launch_is_capped(machine, kind):
    tenant = machine.run("--compute 25").started()
    tenant(f"keep_busy({kind!r})")
    holds_at(machine, 25, tenant)


def test_short_kernels_are_capped(machine):
    tenant = machine.run("--compute 10").started()
    tenant("keep_busy('plain', 100_000)")
    holds_at(machine, 10, tenant)


@pytest.mark.parametrize("wait", ["cuda.synchronize()", "cuda.synchronize(0)", "cuda.read(address, 4)"])
def test_a_kernel_that_is_only_sometimes_long_is_charged_in_full(machine, wait):
    tenant = machine.run("--compute 50").started()
    tenant(
        "address = cuda.allocate(4)\n"
        "for _ in range(15):\n"
        f"    [cuda.launch(spin, 5000) for _ in range(200)]; cuda.launch(spin, 30 * MS); {wait}"
    )
    record, truth = tenant.record, machine.node.gpu_time_of(tenant.pid)
    eventually(lambda: read_usage(record).gpu_seconds > 0.7 * truth)


def test_overlapping_streams_and_threads_use_the_gpu_once(machine):
    tenant = machine.run("--compute 40").started()
    tenant("[keep_busy(kind) for kind in ('stream', 'stream', 'per-thread')]")
    holds_at(machine, 40, tenant)


@pytest.mark.parametrize("other", ["block_in_copy()", "keep_full(0.15)"])
def test_work_is_charged_while_another_thread_waits_in_the_driver(machine, other):
    tenant = machine.run("--compute 90").started()
    tenant(f"stream = cuda.create_stream(); {other}")
    record = tenant.record

    def is_charged():
        tenant("with filling: cuda.launch(spin, 20 * MS, stream=stream); cuda.synchronize(stream)")
        return read_usage(record).gpu_seconds > 0.01

    eventually(is_charged)


def test_processes_share_one_cap(machine):
    tenant = machine.run("--compute 30").started()
    sibling = tenant.sibling().started()
    for actor in (tenant, sibling):
        actor("keep_busy()")
    holds_at(machine, 30, tenant, sibling)


def test_an_overrun_is_paid_back(machine):
    tenant = machine.run("--compute 20").started()
    # With another grid, since a kernel that is usually short can be taken for a rank's wait until the next
    # stall. native/rhythms.c shows that such work is paid for too.
    seconds = tenant(
        "cuda.launch(spin, 0, blocks=2); began = time.monotonic()\n"
        "for _ in range(3): cuda.launch(spin, 100 * MS); cuda.synchronize()\n"
        "time.monotonic() - began"
    )
    assert seconds >= 0.7  # the third starts once two have been earned, less what credit there was


def test_gaps_host_callbacks_and_capture_are_not_charged(machine):
    tenant = machine.run("--compute 75").started()
    tenant(
        "stream = cuda.create_stream()\n"
        "nap = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: time.sleep(0.02))\n"
        "capture(stream, lambda: [cuda.launch(spin, 100 * MS, stream=stream) for _ in range(50)])\n"
        "for _ in range(20):\n"
        "    cuda.launch(spin, 3 * MS, stream=stream); cuda.call('cuLaunchHostFunc', stream, nap, None)\n"
        "    cuda.launch(spin, 3 * MS, stream=stream); cuda.synchronize(); time.sleep(0.01)"
    )
    record, truth = tenant.record, machine.node.gpu_time_of(tenant.pid)
    eventually(lambda: read_usage(record).gpu_seconds > 0.5 * truth)
    assert read_usage(record).gpu_seconds < 1.5 * truth  # the waits are five times the work


def test_the_gate_does_not_spoil_another_threads_capture(machine):
    machine.run().started()("keep_busy()")
    tenant = machine.run("--compute 50").started()
    assert (
        tenant(
            "keep_busy('stream'); stream = cuda.create_stream()\n"
            "def body(): [(cuda.launch(spin, MS, stream=stream), time.sleep(0.2)) for _ in range(2)]\n"
            "cuda.status('cuGraphLaunch', capture(stream, body), stream)"
        )
        == 0
    )


def test_the_cap_survives_a_device_reset(machine):
    tenant = machine.run("--compute 25").started()
    tenant("[cuda.launch(spin, MS) for _ in range(20)]; cuda.call('cuDevicePrimaryCtxReset_v2', 0); start()")
    tenant("keep_busy()")
    holds_at(machine, 25, tenant)


def test_the_default_stream_follows_the_current_context(machine_with):
    machine = machine_with("2xT4")
    limits = {"CUDA_DEVICE_SM_LIMIT": "75", "GPU_CORE_UTILIZATION_POLICY": "force"}
    tenant = machine.bare(LD_PRELOAD=str(LIMITER), **limits)
    tenant(
        "cards = [(start(gpu), cuda.get('cuCtxGetCurrent'), cuda.allocate(4))[1:] for gpu in (0, 1)]\n"
        "def clear(gpu, times):\n"
        "    cuda.call('cuCtxSetCurrent', cards[gpu][0])\n"
        "    for _ in range(times): cuda.call('cuMemsetD8Async', cards[gpu][1], 0, 4, 0)\n"
        "clear(0, 2000); clear(1, 2000)"
    )
    records = list(machine.state.path.glob("gpus/*/*.usage"))
    assert len(records) == 2
    for _ in range(3):
        time.sleep(0.1)
        began = time.monotonic()
        tenant("clear(0, 20); clear(1, 1)")
        assert max(read_usage(each).seconds_since_launch for each in records) < time.monotonic() - began


def test_an_uncapped_tenant_alone_is_not_gated(machine):
    tenant = machine.run("--memory 1Gi --compute 25 --burst").started()
    tenant("[cuda.launch(spin, MS) for _ in range(200)]; cuda.synchronize()")
    usage = read_usage(tenant.record)
    assert (usage.gate_seconds, usage.seconds_since_launch) == (0, None)
