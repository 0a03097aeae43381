"""Programs that must notice nothing of the gate but their share."""

import statistics
import time

import pytest

from aliquot.limiter.records import read_usage
from tests.integration.conformance.api import NOT_READY
from tests.integration.limiter.tenants import eventually
from tests.integration.limiter.test_competing import await_queue_from_before, neighbours

TIMED = """
stream = cuda.create_stream()
def timed(nanoseconds):
    start, end = cuda.get('cuEventCreate', 0), cuda.get('cuEventCreate', 0)
    cuda.call('cuEventRecord', start, stream); cuda.launch(spin, nanoseconds, stream=stream)
    cuda.call('cuEventRecord', end, stream)
    return start, end
def reading(start, end):
    cuda.call('cuEventSynchronize', end)
    cuda.call('cuEventElapsedTime_v2', byref(milliseconds := ctypes.c_float()), start, end)
    return milliseconds.value
"""


@pytest.mark.parametrize(
    "readings",
    [
        "[reading(*timed(8 * MS)) for _ in range(15)]",
        "[reading(*pair) for pair in [timed(8 * MS) for _ in range(15)]]",
    ],
    ids=["one by one", "all queued first"],
)
def test_a_programs_own_events_leave_out_the_caps_pauses(machine, readings):
    tenant = machine.run("--compute 10").started()
    tenant(TIMED)
    began, found = time.monotonic(), tenant(readings)
    assert time.monotonic() - began > 0.5  # ten times the work, less the credit and the last few
    assert min(found) >= 7.9
    assert statistics.median(found) < 16  # with its pause, each would read 80


def test_a_pause_on_one_stream_is_not_taken_out_of_anothers_time(machine):
    tenant = machine.run("--compute 20").started()
    found = tenant(
        f"{TIMED}other, event = cuda.create_stream(), cuda.get('cuEventCreate', 0)\n"
        "cuda.call('cuEventRecord', event, other)\n"
        "for _ in range(3): cuda.launch(spin, 20 * MS, stream=other); cuda.synchronize()\n"
        "pair = timed(150 * MS)\n"
        "for _ in range(3): cuda.launch(spin, 20 * MS, stream=other)\n"
        "reading(*pair)"
    )
    assert found >= 149


@pytest.mark.parametrize("flags", ["--compute 90", "--priority low"])
def test_with_one_hardware_queue_a_kernel_can_wait_for_one_on_another_stream(machine, flags):
    if "priority" in flags:
        machine.run().started()
    tenant = machine.run(flags, CUDA_DEVICE_MAX_CONNECTIONS="1").started()
    tenant(
        "first, second = cuda.create_stream(), cuda.create_stream(); flag, address = new_flag()\n"
        "wait_for, set_flag = cuda.function(module, 'wait_for'), cuda.function(module, 'set_flag')"
    )
    for _ in range(3):
        tenant("flag.value = 0; cuda.launch(wait_for, address, stream=first)")
        tenant("cuda.launch(set_flag, address, stream=second)")
        eventually(lambda: tenant("cuda.status('cuStreamQuery', first)") == 0)


@pytest.mark.parametrize(
    "work", ["cuda.launch(spin, 5 * MS)", "cuda.launch(spin, 5 * MS); cuda.synchronize(); time.sleep(0.002)"]
)
def test_with_one_hardware_queue_work_is_still_paid_for(machine, work):
    tenant = machine.run("--compute 25", CUDA_DEVICE_MAX_CONNECTIONS="1").started()
    # A busy host can miss the end of the first. The rest would then run at once, and be paid for afterwards.
    tenant("for _ in range(4): cuda.launch(spin, 5 * MS); cuda.synchronize()")
    began = time.monotonic()
    tenant(f"for _ in range(80): {work}\ncuda.synchronize()")
    assert time.monotonic() - began > 0.85  # 0.4 s of work, less up to half a second of credit
    record = tenant.record
    eventually(lambda: read_usage(record).gpu_seconds > 0.34)


@pytest.mark.parametrize("writes", [17, 18, 19])  # so that a different call finds the queue full
def test_a_thread_that_fills_its_stream_blocks_no_other(machine, writes):
    tenant = machine.run("--compute 90").started()
    tenant(
        "first, second = cuda.create_stream(), cuda.create_stream(); flag, address = new_flag()\n"
        "context, (_, scratch), rounds = cuda.get('cuCtxGetCurrent'), new_flag(), []\n"
        "def fill_queue():\n"
        "    cuda.call('cuCtxSetCurrent', context)\n"
        "    cuda.launch(cuda.function(module, 'wait_for'), address, stream=first)\n"
        "    for _ in range(100):\n"
        "        cuda.launch(spin, 0, stream=first); cuda.status('cuStreamQuery', first)\n"
        f"        for n in range({writes}): cuda.call('cuStreamWriteValue32_v2', first, scratch, n, 0)\n"
        "        rounds.append(time.monotonic())\n"
        "for _ in range(50): cuda.launch(spin, 0, stream=first); cuda.synchronize()\n"
        "(filler := threading.Thread(target=fill_queue)).start()"
    )
    eventually(lambda: tenant("len(rounds) > 40 and time.monotonic() - rounds[-1] > 0.3"))
    assert tenant("len(rounds)") < 100
    tenant("cuda.launch(cuda.function(module, 'set_flag'), address, stream=second); filler.join()")
    assert tenant("len(rounds)") == 100


def test_a_stream_that_was_full_before_a_neighbour_came_blocks_no_other(machine):
    tenant = machine.run().started()
    tenant("other = cuda.create_stream(); full = FullStream()")
    machine.run("--priority high").started()
    record = tenant.record

    def passes_gate():
        assert tenant("cuda.launch(spin, 0, stream=other); cuda.synchronize(other); full.stands()")
        return read_usage(record).seconds_since_launch is not None

    eventually(passes_gate)
    tenant("full.release(); cuda.launch(spin, 20 * MS, stream=other); cuda.synchronize()")
    eventually(lambda: read_usage(record).gpu_seconds > 0.01)


COPIES = """
size, stream = 64 * MIB, cuda.create_stream()
card, other, host = cuda.allocate(size), cuda.allocate(size), cuda.get('cuMemAllocHost_v2', size)
one = lambda value: (c_uint64 * 1)(value)
order = api.CopyAttributes(1)
box = lambda to, source: api.CopyBox(api.CopySide(1, source), api.CopySide(1, to), (size, 1, 1), 1)
batch = lambda to, source: (one(to), one(source), one(size), 1, byref(order), one(0), 1)
"""
WAYS_TO_COPY = {
    "cuMemcpyAsync": "to, source, size",
    "cuMemcpyBatchAsync": "*batch(to, source), one(0)",
    "cuMemcpyBatchAsync_v2": "*batch(to, source)",
    "cuMemcpy3DBatchAsync": "1, byref(box(to, source)), one(0), 0",
    "cuMemcpy3DBatchAsync_v2": "1, byref(box(to, source)), 0",
}


def test_a_copy_is_work_only_if_it_stays_on_the_card(machine):
    tenant = machine.run("--compute 90").started()
    tenant(COPIES)
    record = tenant.record

    def passes_gate(call, arguments, ends):
        began = time.monotonic()
        tenant(f"to, source = {ends}; cuda.call({call!r}, {arguments}, stream); cuda.synchronize()")
        since = read_usage(record).seconds_since_launch
        return since is not None and since < time.monotonic() - began

    for call, arguments in WAYS_TO_COPY.items():
        found = [passes_gate(call, arguments, ends) for ends in ("card, host", "host, card", "card, other")]
        assert found == [False, False, True], call
    assert not passes_gate("cuMemcpyHtoDAsync_v2", "to, source, size", "card, host")


def test_an_upload_does_not_wait_for_a_turn(machine):
    machine.run("--priority high").started()("keep_busy()")
    tenant = machine.run().started()
    tenant(f"{COPIES}cuda.call('cuMemcpyHtoDAsync_v2', card, host, size, stream); cuda.synchronize()")
    assert read_usage(tenant.record).gate_seconds == 0


@pytest.mark.parametrize("main", ["stream", "cuda.create_stream()"])
def test_a_higher_priority_does_not_hold_the_gpu_while_it_uploads_its_next_batch(machine, main):
    high, tenant = neighbours(machine, "--priority high", "")
    tenant("keep_busy('plain', 100_000)")
    high(
        f"{COPIES}main, copied = {main}, cuda.get('cuEventCreate', 2)\n"
        "def loop():\n"
        "    while True:\n"
        "        for _ in range(2): cuda.call('cuMemcpyHtoDAsync_v2', card, host, size, stream)\n"
        "        cuda.call('cuEventRecord', copied, stream)\n"
        "        cuda.call('cuStreamWaitEvent', main, copied, 0)\n"
        "        cuda.launch(spin, 500_000, stream=main); cuda.synchronize(); time.sleep(0.001)\n"
        "in_background(loop)"
    )
    await_queue_from_before(tenant)
    assert machine.usual_percent(tenant)[0] > 70  # a hold of 2 ms in each step leaves 61


def test_a_higher_priority_takes_no_turn_until_its_upload_on_another_stream_has_ended(machine):
    high, tenant = neighbours(machine, "--priority high", "")
    tenant("keep_busy('plain', 100_000)")
    high(
        f"{COPIES}main, copied = cuda.create_stream(), cuda.get('cuEventCreate', 2)\n"
        "def launches_after_copy():\n"
        "    cuda.call('cuMemcpyHtoDAsync_v2', card, host, size, stream)\n"
        "    cuda.call('cuEventRecord', copied, stream); cuda.call('cuStreamWaitEvent', main, copied, 0)\n"
        "    cuda.launch(spin, 500_000, stream=main)\n"
        "    status = cuda.status('cuEventQuery', copied)\n"
        "    cuda.synchronize()\n"
        "    return status == 0"
    )
    await_queue_from_before(tenant)
    # It is about half if the last kernel is taken to be running until the keeper has seen its end.
    assert high("sum(launches_after_copy() for _ in range(200))") > 150


def test_a_wait_among_memory_operations_is_not_charged(machine):
    tenant = machine.run("--compute 50").started()
    tenant(
        "stream, (flag, address) = cuda.create_stream(), new_flag()\n"
        "def step(value):\n"
        "    for _ in range(3): cuda.launch(spin, 0, stream=stream)\n"
        "    cuda.call('cuStreamBatchMemOp_v2', stream, 1, (c_uint64 * 6)(1, address, value), 0)\n"
        "    cuda.launch(spin, 0, stream=stream); status = cuda.status('cuStreamQuery', stream)\n"
        "    time.sleep(0.02); flag.value = value; cuda.synchronize()\n"
        "    return status"
    )
    assert tenant("[step(value) for value in range(1, 31)]") == [NOT_READY] * 30
    assert read_usage(tenant.record).gpu_seconds < 0.1  # of 0.6 s that it waited


RANK = """
import mmap
shared = mmap.mmap(os.open({path!r}, os.O_RDWR), MIB)
words = ctypes.addressof(ctypes.c_char.from_buffer(shared))
cuda.call('cuMemHostRegister_v2', words, MIB, 2)
words = cuda.get('cuMemHostGetDevicePointer_v2', words, 0)
wait_for, set_flag = cuda.function(module, 'wait_for'), cuda.function(module, 'set_flag')
cuda.launch(set_flag, words); cuda.launch(wait_for, words); cuda.synchronize()
steps = []
def meet(context=cuda.get('cuCtxGetCurrent')):
    cuda.call('cuCtxSetCurrent', context)
    for step in range(1, 121):
        cuda.launch(spin, 4 * MS); cuda.launch(set_flag, words + 8 * step + 4 * {rank})
        cuda.launch(wait_for, words + 8 * step + 4 * (1 - {rank})); cuda.synchronize()
        steps.append(step)
"""


def test_capped_ranks_that_meet_inside_a_kernel_do_not_drive_each_other_into_debt(machine_with, tmp_path):
    """Charged for their waits, each would owe three times the other's last pause."""
    machine = machine_with("2xT4")
    (path := tmp_path / "flags").write_bytes(bytes(1 << 20))
    ranks = [machine.run(f"--gpu {gpu} --compute 25").started() for gpu in (0, 1)]
    for rank, actor in enumerate(ranks):
        actor(RANK.format(path=str(path), rank=rank))
    for actor in ranks:
        actor("threading.Thread(target=meet, daemon=True).start()")
    eventually(lambda: all(actor("len(steps)") == 120 for actor in ranks), seconds=30)
    assert sum(read_usage(actor.record).gate_seconds for actor in ranks) > 0.7
