"""Tenants that compete, and tenants that fail while they do. The exact rules are in native/turns.c."""

import os
import random
import re
import signal
import time
from pathlib import Path

import pytest

from aliquot.core.libraries import LIMITER
from aliquot.limiter.records import read_usage
from tests.integration.conformance.api import NOT_READY
from tests.integration.limiter.tenants import eventually
from tests.integration.limiter.test_bookings import clean

OLDER_LIMITER = os.environ.get("ALIQUOT_TEST_OLDER_LIMITER")
FUTEX_WORD = slice(12, 16)


def neighbours(machine, *flag_sets):
    """Tenants that have noticed one another."""
    actors = [machine.run(flags) for flags in flag_sets]
    for actor in actors:
        actor.started()
    for actor in actors if len(machine.actors) > 1 else ():
        await_gate(actor, actor.record)
    return actors


def await_gate(actor, record):
    def is_gated():
        actor("cuda.call('cuMemsetD8Async', word, 0, 4, 0)")
        return read_usage(record).seconds_since_launch is not None

    actor("word = cuda.allocate(4)")
    eventually(is_gated)


def busy(machine, *flag_sets, work="keep_busy()"):
    actors = neighbours(machine, *flag_sets)
    for actor in actors:
        actor(work)
    return actors


def await_queue_from_before(actor):
    """What it launched while it was alone has passed no gate."""
    record = actor.record
    eventually(lambda: read_usage(record).gpu_seconds > 0.05, seconds=40)


def divide_as(machine, actors, parts, within=4):
    time.sleep(0.5)  # for costs to be learned
    used = machine.usual_percent(*actors)
    assert [100 * own / sum(used) for own in used] == pytest.approx(parts, abs=within)


@pytest.mark.parametrize(
    ("flags", "parts"),
    [
        (["--compute 10", "--compute 30", "--compute 60"], [10, 30, 60]),
        (["--compute 10 --burst", "--compute 30 --burst"], [25, 75]),
        (["--compute 60 --burst", "", ""], [60, 20, 20]),
    ],
)
def test_busy_tenants_divide_the_gpu_by_their_percent(machine, flags, parts):
    divide_as(machine, busy(machine, *flags), parts)


@pytest.mark.skipif(
    not OLDER_LIMITER and not os.environ.get("CI"),
    reason="set ALIQUOT_TEST_OLDER_LIMITER to an older libaliquot.so",
)
@pytest.mark.parametrize("older_percent", [25, 75])
def test_an_older_limiter_takes_turns_with_this_one(machine, older_percent):
    assert OLDER_LIMITER, "CI must build the released limiter and set ALIQUOT_TEST_OLDER_LIMITER"
    assert Path(OLDER_LIMITER).read_bytes() != LIMITER.read_bytes()
    percents = [older_percent, 100 - older_percent]
    actors = [
        machine.bare(
            LD_PRELOAD=library, CUDA_DEVICE_SM_LIMIT=str(percent), CUDA_DEVICE_MEMORY_SHARED_CACHE=library
        ).started()
        for library, percent in zip((OLDER_LIMITER, str(LIMITER)), percents, strict=True)
    ]
    time.sleep(0.5)  # for each to notice the other
    for actor in actors:
        actor("keep_busy()")
    divide_as(machine, actors, percents)
    # Neither is capped, so only the turns can have divided the card.
    records = machine.state.path.glob("gpus/*/*.usage")
    assert [read_usage(each).share.burst for each in records] == [True, True]


def test_a_tenant_without_a_percent_never_starves(machine):
    _, small = busy(machine, "--compute 100", "")
    assert 0.5 < machine.usual_percent(small, seconds=0.8)[0] < 10


@pytest.mark.parametrize("order", [("--compute 100", ""), ("", "--compute 100")])
def test_nor_does_it_when_the_first_to_come_has_a_long_queue(machine, order):
    actors = {flags: busy(machine, flags, work="keep_busy('plain', MS // 2)")[0] for flags in order}
    await_queue_from_before(actors[order[0]])
    assert 0.5 < machine.usual_percent(actors[""], seconds=1.2)[0] < 10


def test_work_that_is_launched_slowly_runs_beside_a_busy_tenant_without_taking_turns(machine):
    heavy, light = neighbours(machine, "", "")
    heavy("keep_busy()")
    waited = [0]
    for _ in range(8):
        light("for _ in range(200): cuda.launch(spin, 20_000); time.sleep(0.0003)")
        waited.append(read_usage(light.record).gate_seconds)
    assert waited[-1] == waited[-4]  # it takes turns until it is known


def slow_launcher_beside_a_busy_tenant(machine):
    """`launch` would use a quarter of the GPU, and returns how long each of its launches took."""
    heavy, light = neighbours(machine, "--compute 90 --burst", "--compute 10 --burst")
    heavy("keep_busy()")
    light(
        "def timed(): began = time.monotonic(); cuda.launch(spin, 100_000); return time.monotonic() - began"
    )
    light("def launch(times): return [(timed(), time.sleep(0.0003))[0] for _ in range(times)]")
    light("launch(1000)")
    return light


def test_a_slow_launcher_that_is_over_its_part_leaves_whole_time_slices_alone(machine):
    light = slow_launcher_beside_a_busy_tenant(machine)
    before = read_usage(light.record).gate_seconds
    long_pauses = sum(seconds for seconds in light("launch(1000)") if seconds > 0.006)
    assert long_pauses > 0.9 * (read_usage(light.record).gate_seconds - before) > 0


def test_a_slow_launcher_saves_up_little_of_a_busy_tenants_time(machine):
    light = slow_launcher_beside_a_busy_tenant(machine)
    time.sleep(0.6)
    before = read_usage(light.record).gate_seconds
    light("launch(350)")  # 35 ms, which half a second's credit would cover
    assert read_usage(light.record).gate_seconds > before


def test_a_slow_launcher_pays_for_its_switches_of_context_however_little_its_work(machine):
    heavy, light = neighbours(machine, "--compute 97 --burst", "--compute 3 --burst")
    heavy("keep_busy()")
    light("def tick(times): [(cuda.launch(spin, 2_000), time.sleep(0.0005)) for _ in range(times)]")
    light("tick(500)")
    before = read_usage(light.record).gate_seconds
    light("tick(500)")
    assert read_usage(light.record).gate_seconds - before > 0.1


def test_a_long_kernel_after_slow_launches_costs_only_its_own_time(machine):
    heavy, light = neighbours(machine, "", "")
    heavy("keep_busy()")
    light("for _ in range(500): cuda.launch(spin, 2_000); time.sleep(0.0005)")
    before = read_usage(light.record).gate_seconds
    light("for _ in range(4): cuda.launch(spin, 50 * MS); cuda.synchronize()")
    assert read_usage(light.record).gate_seconds - before < 2  # at half of the GPU it is 0.2


def test_slowly_launched_kernels_that_were_once_shorter_are_charged_in_full(machine):
    """They never run alone, but one that is over so soon cannot have waited for the neighbour."""
    heavy, light = neighbours(machine, "", "")
    heavy("keep_busy()")
    light("def launch(ns, times): [(cuda.launch(spin, ns), time.sleep(0.0003)) for _ in range(times)]")
    light("launch(5_000, 1000); launch(50_000, 3000); cuda.synchronize()")
    charged, used = read_usage(light.record).gpu_seconds, machine.node.gpu_time_of(light.pid)
    light("launch(50_000, 1000); cuda.synchronize()")
    used = machine.node.gpu_time_of(light.pid) - used
    assert read_usage(light.record).gpu_seconds - charged > used / 2


def test_equal_small_servers_are_left_to_the_drivers_time_slices(machine):
    records = [actor.record for actor in busy(machine, "", "", "", work="keep_serving(MS)")]
    eventually(lambda: all(read_usage(each).gpu_seconds > 0.1 for each in records))
    before = sum(read_usage(each).gate_seconds for each in records)
    eventually(lambda: all(read_usage(each).gpu_seconds > 0.5 for each in records))
    assert sum(read_usage(each).gate_seconds for each in records) - before < 0.6  # by turns it is 2.4


def test_small_servers_do_not_wait_for_two_whose_steps_were_once_shorter(machine):
    """Those two never run alone unless they check their costs."""
    servers = neighbours(machine, "", "", "", "")
    records = [server.record for server in servers]
    for server, nanoseconds in zip(servers, (400_000, 400_000, 100_000, 100_000), strict=True):
        server(f"for _ in range(20): cuda.launch(spin, {nanoseconds}); cuda.synchronize()")
    for server in servers:
        server("keep_serving(400_000)")
    eventually(lambda: all(read_usage(each).gpu_seconds > 0.1 for each in records))
    divide_as(machine, servers, [25] * 4)


def test_borrowed_time_is_handed_back(machine):
    (borrower,) = busy(machine, "--compute 20 --burst", work="keep_busy('plain', MS // 2)")
    assert machine.usual_percent(borrower, seconds=0.1)[0] > 70
    (owner,) = busy(machine, "--compute 80")
    await_queue_from_before(borrower)
    divide_as(machine, [borrower, owner], [20, 80])


def test_lower_priorities_yield_and_resume(machine):
    low, high = busy(machine, "--priority low", "--priority high")
    divide_as(machine, [low, high], [0, 100])
    high.kill()
    assert machine.usual_percent(low, seconds=0.15)[0] > 70


@pytest.mark.parametrize("flags", ["--compute 30 --burst", "--compute 30 --priority low"])
def test_a_booked_percent_is_a_floor_under_a_busy_higher_priority(machine, flags):
    low, high = busy(machine, flags, "--priority high")
    time.sleep(2.5)  # for which a higher priority may keep it all
    divide_as(machine, [low, high], [30, 70])


def test_a_capped_graph_that_never_runs_whole_does_not_pay_for_its_time_at_the_door(machine):
    low, high = neighbours(machine, "--compute 30", "--priority high")
    high("keep_busy()")
    low("keep_busy('graph', 24 * MS, steps=96)")
    time.sleep(2.5)
    divide_as(machine, [low, high], [30, 70], within=8)


def test_a_floor_holds_under_several_high_tenants(machine):
    actors = busy(machine, "--compute 50 --burst", "--priority high", "--priority high")
    time.sleep(2.5)
    divide_as(machine, actors, [50, 25, 25], within=8)


def test_a_floor_takes_no_more_beside_an_equal_that_stands_at_the_door(machine):
    booked, equal, high = neighbours(machine, "--compute 50 --burst", "", "--priority high")
    equal(
        "flag, address = new_flag()\n"
        "for _ in range(30): cuda.launch(spin, 5 * MS); cuda.synchronize()\n"
        "cuda.call('cuStreamWaitValue32_v2', 0, address, 1, 0); cuda.launch(spin, 5 * MS)"
    )
    high("keep_busy()")
    booked("keep_busy()")
    equal("time.sleep(0.5); flag.value = 1")
    time.sleep(2)
    divide_as(machine, [booked, high], [50, 50], within=15)


def test_a_floor_holds_for_work_that_comes_to_the_door_late(machine):
    low, high = neighbours(machine, "--compute 30 --burst", "--priority high")
    low(
        "flag, address = new_flag()\n"
        "for _ in range(20): cuda.launch(spin, 200_000); cuda.synchronize()\n"
        "cuda.call('cuStreamWaitValue32_v2', 0, address, 1, 0); cuda.launch(spin, 200_000)"
    )
    high("keep_busy()")
    assert low("time.sleep(0.5); flag.value = 1; cuda.status('cuCtxSynchronize')") == 0


def test_a_high_tenant_is_held_to_its_cap(machine):
    divide_as(machine, busy(machine, "--priority high --compute 30", ""), [30, 70])


def test_work_that_is_already_queued_stops_for_a_higher_priority(machine):
    """The higher one's kernel is long, and counts as hung only at its first launch."""
    low, high = neighbours(machine, "", "--priority high")
    low("stream = cuda.create_stream(); flag, address = new_flag()")
    long_kernel = "cuda.launch(spin, 400 * MS, blocks=2)"
    high(f"{long_kernel}; cuda.synchronize()")

    def is_stopped():
        low(
            "for _ in range(3): cuda.launch(spin, 2 * MS, stream=stream); cuda.synchronize()\n"
            "flag.value = 0; cuda.call('cuStreamWaitValue32_v2', stream, address, 1, 0)\n"
            "cuda.launch(spin, 2 * MS, stream=stream)"
        )
        high(long_kernel)
        low("time.sleep(0.1); flag.value = 1")
        # In many sleeps, since a pause of the host could fill a single one and leave the work no time to run.
        status = low("for _ in range(20): time.sleep(0.005)\ncuda.status('cuStreamQuery', stream)")
        high("cuda.synchronize()")
        assert low("cuda.status('cuStreamSynchronize', stream)") == 0
        return status == NOT_READY

    # A host that pauses the high tenant for longer than its lease rightly opens the door.
    assert sum(is_stopped() for _ in range(5)) >= 3


def test_a_higher_priority_wakes_those_who_watch_it_when_its_work_begins(machine):
    _, high = neighbours(machine, "", "--priority high")
    high("cuda.synchronize(); time.sleep(0.2)")
    before = high.record.read_bytes()[FUTEX_WORD]
    high("cuda.launch(spin, 60 * MS)")
    assert high.record.read_bytes()[FUTEX_WORD] != before


def test_the_doorman_sleeps_between_a_servers_requests(machine):
    low, high = neighbours(machine, "", "--priority high")
    low("keep_busy()")
    high("keep_busy('plain', MS, gap=100 * MS)")

    def naps():
        threads = [each.read_text() for each in Path(f"/proc/{low.pid}/task").glob("*/status")]
        doorman = re.search(
            r"aliquot-door\n.*?\nvoluntary_ctxt_switches:\s(\d+)", "".join(threads), re.DOTALL
        )
        return int(doorman[1]) if doorman else 0

    eventually(naps)
    before, began = naps(), time.monotonic()
    time.sleep(1)
    assert (naps() - before) / (time.monotonic() - began) < 1000  # polling makes it 5,000


def overwrite_head(actor):
    with actor.record.open("r+b") as record:
        record.write(random.Random(1).randbytes(144))


FAULTS = {
    "killed": lambda actor: actor.kill(),
    "stopped": lambda actor: os.kill(actor.pid, signal.SIGSTOP),
    "record truncated": lambda actor: os.truncate(actor.record, 0),
    "record overwritten": lambda actor: (overwrite_head(actor), os.kill(actor.pid, signal.SIGSTOP)),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("priority", ["normal", "high"])
def test_a_tenant_that_fails_while_it_holds_the_turn_blocks_nobody(machine, fault, priority):
    survivor, victim = busy(machine, "--compute 5 --burst", f"--compute 95 --burst --priority {priority}")
    assert machine.usual_percent(victim, seconds=0.1)[0] > 60
    FAULTS[fault](victim)
    assert machine.usual_percent(survivor, seconds=0.15)[0] > 60


@pytest.mark.parametrize("priority", ["normal", "high"])
def test_a_hung_kernel_leaves_the_others_their_time_slices(machine, priority):
    survivor, hung = neighbours(machine, "", f"--priority {priority}")
    survivor("keep_busy()")
    hung("flag, address = new_flag(); cuda.launch(cuda.function(module, 'wait_for'), address)")
    time.sleep(0.2)
    assert machine.usual_percent(survivor, seconds=0.15)[0] > 30
    assert hung("cuda.status('cuStreamQuery', 0)") == NOT_READY


def test_a_waiting_tenant_sleeps(machine):
    waiting, _ = busy(machine, "", "--priority high", work="keep_busy('plain', 5 * MS)")
    record = waiting.record
    eventually(lambda: read_usage(record).gate_seconds > 0.1)
    assert waiting("began = time.process_time(); time.sleep(1); time.process_time() - began") < 0.25


def test_a_tenant_whose_host_is_slower_than_the_gpu_still_gets_a_large_share(machine):
    """It would fill only 70% of a turn, if it could not launch between its turns."""
    tenants = neighbours(machine, "--compute 60 --burst", "--compute 40 --burst")
    tenants[0]("keep_busy('plain', 700_000, gap=850_000)")
    tenants[1]("keep_busy()")
    time.sleep(0.5)  # for costs to be learned
    assert machine.usual_percent(tenants[0])[0] > 54


def test_a_context_can_end_while_its_work_waits_for_a_turn(machine):
    tenant, rival = neighbours(machine, *(f"--compute {percent} --burst" for percent in (1, 99)))
    rival("keep_busy()")
    tenant("cuda.launch(spin, 20 * MS); cuda.synchronize(); cuda.launch(spin, MS)")
    assert tenant("cuda.status('cuDevicePrimaryCtxReset_v2', 0)") == 0


DEPENDENT_WORK = {
    "a kernel waits for one on another stream": """
        cuda.launch(wait_for, address, stream=first); cuda.launch(set_flag, address, stream=second)""",
    "a kernel waits for the host, which first launches much more": """
        cuda.launch(wait_for, address, stream=first)
        for _ in range(660): cuda.launch(spin, 1000, stream=first)
        flag.value = 1""",
    "streams wait for each other's events": """
        for source, waiter in [(first, second), (second, first)] * 10:
            event = cuda.get('cuEventCreate', 2); cuda.launch(spin, MS, stream=source)
            cuda.call('cuEventRecord', event, source); cuda.call('cuStreamWaitEvent', waiter, event, 0)""",
    "a kernel waits for a host callback": """
        cuda.launch(wait_for, address, stream=first); cuda.launch(spin, MS, stream=second)
        cuda.call('cuLaunchHostFunc', second, release, None)""",
}


@pytest.mark.parametrize("work", DEPENDENT_WORK)
def test_dependent_work_finishes(machine, work):
    *others, tenant = neighbours(machine, "--compute 30 --priority high", "", "--compute 30")
    for other in others:
        other("keep_busy()")
    tenant(
        "first, second = cuda.create_stream(), cuda.create_stream(); flag, address = new_flag()\n"
        "wait_for, set_flag = cuda.function(module, 'wait_for'), cuda.function(module, 'set_flag')\n"
        "release = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: setattr(flag, 'value', 1))"
    )
    rounds = f"for _ in range(2):\n        flag.value = 0{DEPENDENT_WORK[work]}\n        cuda.synchronize()\n"
    assert tenant(rounds + "cuda.status('cuCtxSynchronize')") == 0


@pytest.mark.parametrize("flags", [("", ""), ("--compute 10 --burst", "--compute 90 --burst")])
@pytest.mark.parametrize("by_sibling", [False, True])
def test_a_tenant_with_stalled_work_still_gets_turns(machine, flags, by_sibling):
    tenant, rival = neighbours(machine, *flags)
    other = tenant.sibling().started() if by_sibling else tenant
    rival("keep_busy()")
    other("second = cuda.create_stream()")
    tenant(
        "flag, address = new_flag(); first = cuda.create_stream()\n"
        "cuda.launch(cuda.function(module, 'wait_for'), address, stream=first); time.sleep(0.5)"
    )
    steps = (
        "for _ in range(20): cuda.launch(spin, MS, stream=second); cuda.call('cuStreamSynchronize', second)"
    )
    other(steps)
    assert tenant("cuda.status('cuStreamQuery', first)") == NOT_READY


def test_processes_of_one_tenant_may_wait_for_each_other(machine):
    rival, tenant = neighbours(machine, "", "--compute 30")
    rival("keep_busy()")
    sibling = tenant.sibling().started()
    tenant("flag, address = new_flag(); cuda.launch(cuda.function(module, 'wait_for'), address)")
    assert sibling("[cuda.launch(spin, MS) for _ in range(20)]; cuda.status('cuCtxSynchronize')") == 0
    assert tenant("flag.value = 1; cuda.status('cuCtxSynchronize')") == 0


def test_tenants_on_two_gpus_that_each_hold_one_turn_both_finish(machine_with):
    machine = machine_with("2xT4")
    limits = {"LD_PRELOAD": str(LIMITER), "CUDA_DEVICE_SM_LIMIT": "50"}
    tenants = [machine.bare(**limits, CUDA_DEVICE_MEMORY_SHARED_CACHE=name) for name in "ab"]
    for own, tenant in enumerate(tenants):
        tenant(f"start({1 - own}); set_flag = cuda.function(module, 'set_flag'); start({own})")
    time.sleep(0.2)  # for each to find the other
    for tenant in tenants:
        tenant("flag, address = new_flag(); cuda.launch(cuda.function(module, 'wait_for'), address)")
    for own, tenant in enumerate(tenants):
        tenant(f"cuda.open_context({1 - own}); cuda.launch(set_flag, address); cuda.open_context({own})")
    assert [tenant("cuda.status('cuCtxSynchronize')") for tenant in tenants] == [0, 0]


def test_tenants_from_before_and_after_the_cleaning_take_turns(machine):
    before = machine.run("--compute 75 --burst").started()
    before("keep_busy()")
    clean(machine)
    after = machine.run("--compute 25 --burst").started()
    after("keep_busy()")
    eventually(lambda: all(read_usage(each.record).gate_seconds > 0.1 for each in (before, after)))
    larger, smaller = machine.gpu_percent(before, after)
    assert larger > 1.8 * smaller > 0
