"""A checkpointed process is credited, and charged again when it is restored."""

import json
import os
import signal
from pathlib import Path

import pytest

from aliquot.core.gpus import GPUProcess
from aliquot.core.quantities import GIB, MIB
from aliquot.limiter.absences import usage_on_card
from aliquot.limiter.records import read_usage
from tests.integration.conformance.api import OUT_OF_MEMORY
from tests.integration.limiter.tenants import ACTOR, ALIQUOT, eventually

NO_SUCH_PID = 1 << 23


def take(actor, target, *steps):
    """Without cuInit, which the driver does not ask of the caller."""
    call = f"CUDA(initialise=False).status('cuCheckpointProcess' + step, {target.worker}, None)"
    return actor(f"[{call} for step in {steps}]")


def holder(machine, flags=""):
    target = machine.run(f"--memory 1Gi {flags}").started()
    target("address = cuda.allocate(600 * MIB); cuda.write(address, b'kept'); cuda.memory_info()")
    target.worker = target("os.getpid()")
    return target


def held(target):
    return read_usage(target.path).memory


@pytest.mark.parametrize("host_pids", [False, True])
def test_a_sibling_uses_the_room_and_the_restore_waits_for_it(machine, host_pids):
    if host_pids:
        machine.node.show_host_pids()
    target = holder(machine)
    sibling, tool = target.sibling().started(), target.sibling()
    assert take(tool, target, "Lock", "Checkpoint") == [0, 0]
    assert sibling("cuda.memory_info()")[0] == GIB - machine.held() > 800 * MIB
    sibling("address = cuda.allocate(600 * MIB)")
    assert take(tool, target, "Restore") == [OUT_OF_MEMORY]
    assert sibling("cuda.memory_info()")[0] == GIB - machine.held()
    sibling("cuda.free(address)")
    assert take(tool, target, "Restore", "Unlock") == [0, 0]
    assert sibling("status_of(cuda.allocate, 600 * MIB)") == OUT_OF_MEMORY
    assert target("cuda.read(address, 4).decode(), cuda.memory_info()[0]") == ["kept", GIB - machine.held()]


def test_a_process_can_checkpoint_itself(machine):
    target = holder(machine, "--compute 50")
    target("cuda.get('cuMemAllocAsync', MIB, 0); cuda.launch(spin, MS); cuda.memory_info()")
    target.path = target.record
    before = held(target)
    assert (take(target, target, "Lock"), held(target)) == ([0], before)
    assert (take(target, target, "Checkpoint"), held(target)) == ([0], 0)
    assert (take(target, target, "Restore"), held(target)) == ([0], before)
    assert take(target, target, "Unlock") == [0]
    assert target("cuda.launch(spin, MS); cuda.synchronize(); cuda.read(address, 4).decode()") == "kept"


def test_a_checkpointed_process_can_exit(machine):
    target = holder(machine, "--compute 50")
    target("cuda.launch(spin, MS)")
    take(target, target, "Lock", "Checkpoint")
    target.tell("ctypes.CDLL(None).exit(7)")
    assert target.process.wait(20) == 7


def test_an_idle_sibling_follows_a_busy_process_through_a_checkpoint_from_outside(machine):
    target, outsider = holder(machine, "--compute 50"), machine.bare()
    target.path = target.record
    own = held(target)
    target.sibling().started()("cuda.memory_info()")
    target("keep_busy()")
    before = held(target)
    assert take(outsider, target, "Lock", "Checkpoint") == [0, 0]
    eventually(lambda: held(target) == before - own)
    assert take(outsider, target, "Restore", "Unlock") == [0, 0]
    eventually(lambda: held(target) == before)
    worked = machine.node.gpu_time_of(target.worker)
    eventually(lambda: machine.node.gpu_time_of(target.worker) > worked + 0.05)


def test_a_sibling_follows_a_checkpoint_from_outside_while_the_process_is_frozen(machine):
    target, outsider = holder(machine), machine.bare()
    sibling = target.sibling().started()
    os.kill(target.worker, signal.SIGSTOP)
    try:
        take(outsider, target, "Lock", "Checkpoint")
        assert sibling("status_of(lambda: cuda.free(cuda.allocate(600 * MIB)))") == 0
        take(outsider, target, "Restore", "Unlock")
        assert sibling("status_of(cuda.allocate, 600 * MIB)") == OUT_OF_MEMORY
    finally:
        os.kill(target.worker, signal.SIGCONT)


def shown(machine):
    """The memory of the one tenant, by `ps` and by `top`."""
    ps, top = (
        json.loads(machine.node.run([*ALIQUOT, *command.split(), "--json"]).stdout)
        for command in ("ps", "top --interval 0.2")
    )
    return ps["tenants"][0]["shares"][0]["used_memory"], top["gpus"][0]["tenants"][0]["memory"]


def lone_holder(machine):
    target = machine.run().started()
    target("cuda.allocate(8192 * MIB); cuda.memory_info()")
    target.worker = target.pid
    return target


def test_a_lone_process_that_is_checkpointed_from_outside_leaves_room_to_book(machine):
    target, outsider = lone_holder(machine), machine.bare()
    own = machine.held()
    assert take(outsider, target, "Lock", "Checkpoint") == [0, 0]
    assert (shown(machine), machine.fits("--memory 10Gi")) == ((0, 0), True)
    assert take(outsider, target, "Restore") == [0]
    assert (shown(machine), machine.fits("--memory 10Gi")) == ((own, own), False)


def test_it_is_credited_in_a_pid_namespace_of_its_own(machine):
    inside = ["unshare", "--pid", "--fork", "--kill-child"]
    if machine.node.run([*inside, "true"]).returncode:
        pytest.skip("needs the right to make a PID namespace")
    target = machine.run(actor=(*inside, *ACTOR)).started()
    target("cuda.allocate(600 * MIB); cuda.memory_info()")
    own, record = machine.held(), target.record
    (pid,) = map(int, Path(f"/proc/{target.pid}/task/{target.pid}/children").read_text().split())
    usage = read_usage(record)
    assert usage_on_card(usage, [GPUProcess(pid, own)]).memory == own
    assert usage_on_card(usage, [GPUProcess(os.getpid(), own)]).memory == 0
    assert usage_on_card(usage, [GPUProcess(NO_SUCH_PID, own)]).memory == own


def test_it_leaves_room_for_a_running_neighbour_that_has_booked_nothing(machine):
    unbooked = machine.capacity() - 4 * GIB
    target, outsider, neighbour = lone_holder(machine), machine.bare(), machine.run().started()
    machine.run("--memory 4Gi").ready()

    def has_the_rest():
        return 0 <= unbooked - machine.held() - neighbour("cuda.memory_info()[0]") < 8 * MIB

    assert take(outsider, target, "Lock", "Checkpoint") == [0, 0]
    eventually(has_the_rest)
    neighbour("cuda.free(cuda.allocate(8192 * MIB))")
    assert take(outsider, target, "Restore") == [0]
    assert neighbour("status_of(cuda.allocate, 4096 * MIB)") == OUT_OF_MEMORY
    assert has_the_rest()


def test_a_process_that_nvml_numbers_otherwise_does_not_pass_for_checkpointed(machine):
    machine.node.show_host_pids()
    lone_holder(machine)
    assert min(shown(machine)) > 8 * GIB


def test_a_restore_onto_another_gpu_is_refused(machine):
    target, not_supported = holder(machine), 801
    take(target, target, "Lock", "Checkpoint")
    assert not_supported == target(
        "pair = ctypes.create_string_buffer(b'a' * 16 + b'b' * 16)\n"
        "cuda.status('cuCheckpointProcessRestore', os.getpid(), (c_uint64 * 8)(ctypes.addressof(pair), 1))"
    )
