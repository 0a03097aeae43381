"""How a member of an overlap group ends without failing the others."""

import signal
import time
from pathlib import Path

import pytest

from aliquot.gpu.mps_drain import MEMBER_SOCKETS
from aliquot.limiter import mps_keeper
from aliquot.limiter.records import read_usage
from tests.integration.limiter.programs import compile_program
from tests.integration.limiter.tenants import eventually
from tests.integration.limiter.test_groups import LONG_KERNEL, WORKS, clients, pipes_of

MS, CLIENT_TERMINATED = 1_000_000, 810


@pytest.fixture
def machine(machine_with):
    return machine_with("1xT4")


def gated(actor):
    record = actor.record
    before = read_usage(record).gpu_seconds
    eventually(lambda: actor(WORKS) == 0 and read_usage(record).gpu_seconds > before)
    return actor


def members(machine, *groups, flags=""):
    actors = [machine.run(f"--overlap {group} {flags}") for group in groups]
    return [gated(actor.started()) for actor in actors]


def keep_launching(actor, *lengths):
    """Each length has a thread and a grid of its own, or the gate would take long kernels for short ones."""
    actor(
        "def launch_for_ever(nanoseconds, blocks, stream):\n"
        "    while True: cuda.launch(spin, nanoseconds, blocks=blocks, stream=stream)\n"
        f"for blocks, length in enumerate({lengths}, 2):\n"
        "    in_background(lambda own=(length, blocks, cuda.create_stream()): launch_for_ever(*own))\n"
        "time.sleep(0.2)"
    )


def assert_unharmed(machine, survivor):
    pipes = pipes_of(survivor)
    eventually(lambda: clients(machine, pipes) == [survivor.pid])
    assert survivor(WORKS) == 0


def prepare_kill(machine, actor):
    mps_keeper.stop_work(machine.state, actor.tenant, [actor.pid], machine.node.environment())


def stop_without_grace(machine, actor):
    tenant = actor.tenant
    actor.process.terminate()
    mps_keeper.stop_work(machine.state, tenant, [actor.pid], machine.node.environment())
    actor.process.kill()


ENDINGS = {
    "a signal": (lambda _, actor: actor.process.terminate(), [-signal.SIGTERM]),
    "a signal of its own": (lambda _, actor: actor.tell("os.kill(os.getpid(), 1); sys.exit(0)"), [-1]),
    "a kill": (
        lambda machine, actor: (prepare_kill(machine, actor), actor.process.kill()),
        [-signal.SIGKILL],
    ),
    "no grace": (stop_without_grace, [-signal.SIGTERM, -signal.SIGKILL]),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_member_that_is_ended_while_it_keeps_launching_ends_no_other(machine, ending):
    survivor, victim = members(machine, "a", "a")
    end, statuses = ENDINGS[ending]
    keep_launching(victim, 100 * MS, MS // 10)
    end(machine, victim)
    assert victim.process.wait() in statuses
    assert_unharmed(machine, survivor)


@pytest.mark.parametrize(
    "program",
    [
        "libc.sleep(100); os._exit(0)",
        "cuda.synchronize(); os._exit(0)",
        "libc.sleep(100); libc.exit(0)",
        "cuda.call('cuStreamBeginCapture_v2', cuda.create_stream(), api.GLOBAL); libc.sleep(100)",
    ],
)
def test_a_signal_ends_a_member_whatever_it_does_while_its_kernel_finishes(machine, program):
    survivor, victim = members(machine, "a", "a")
    keep_launching(victim, 20 * MS)
    victim("libc = ctypes.CDLL(None); cuda.launch(spin, 1500 * MS, stream=cuda.create_stream())")
    victim.tell(program)
    time.sleep(0.1)
    victim.process.terminate()
    assert victim.process.wait() == -signal.SIGTERM
    assert_unharmed(machine, survivor)


STOPS_ITSELF = "signal.signal(15, lambda *_: (signal.signal(15, signal.SIG_DFL), signal.raise_signal(15)))"
ONE_SHOT = "libc['__sysv_signal'](15, libc['raise'])"
"""What `signal` becomes in strict ISO C. Its handlers are reset as they run, like those of Node.js."""


@pytest.mark.parametrize(
    ("program", "sent", "status"),
    [
        ("signal.signal(2, signal.default_int_handler)", signal.SIGINT, -signal.SIGINT),
        (STOPS_ITSELF, signal.SIGTERM, -signal.SIGTERM),
        ("signal.signal(15, signal.signal(15, print))", signal.SIGTERM, -signal.SIGTERM),
        ("libc.signal(15, None)", signal.SIGTERM, -signal.SIGTERM),
        (ONE_SHOT, signal.SIGTERM, -signal.SIGTERM),
        ("libc['__sysv_signal'](15, libc['__sysv_signal'](15, 1))", signal.SIGTERM, -signal.SIGTERM),
        ("pass", signal.SIGUSR1, -signal.SIGUSR1),
        ("signal.signal(15, lambda *_: os._exit(3))", signal.SIGTERM, 3),
        ("libc.signal(15, libc._Exit)", signal.SIGTERM, signal.SIGTERM),
        ("signal.signal(15, lambda *_: libc.quick_exit(3))", signal.SIGTERM, 3),
    ],
)
def test_a_member_that_ends_without_its_exit_handlers_ends_no_other(machine, program, sent, status):
    survivor, victim = members(machine, "a", "a")
    victim(f"import signal; libc = ctypes.CDLL(None); {program}; cuda.launch(spin, 1000 * MS)")
    victim.process.send_signal(sent)
    assert victim.process.wait() == status
    assert_unharmed(machine, survivor)


def test_a_one_shot_handler_from_before_cuda_started_ends_no_other(machine):
    (survivor,), victim = members(machine, "a"), machine.run("--overlap a")
    victim(f"libc, action = ctypes.CDLL(None), (ctypes.c_void_p * 32)(); {ONE_SHOT}")
    gated(victim.started())("libc.sigaction(15, None, action)")
    assert victim("action[0] == ctypes.cast(libc['raise'], ctypes.c_void_p).value")
    victim("cuda.launch(spin, 1000 * MS)")
    victim.process.terminate()
    assert victim.process.wait() == -signal.SIGTERM
    assert_unharmed(machine, survivor)


def test_a_handler_that_ends_a_member_inside_the_gate_ends_no_other(machine, tmp_path):
    preload = compile_program("interruption.c", tmp_path / "interruption.so", "-shared", "-fPIC")
    (survivor,) = members(machine, "a")
    victim = gated(machine.run("--overlap a", LD_PRELOAD=str(preload)).started())
    victim("libc = ctypes.CDLL(None); libc.signal(15, libc._exit); cuda.launch(spin, 3000 * MS)")
    victim.tell("libc.interrupt_with(15); cuda.launch(spin, MS)")
    assert victim.process.wait() == signal.SIGTERM
    assert_unharmed(machine, survivor)


def test_a_signal_that_comes_while_a_member_drains_in_its_exit_leaves_the_status(machine):
    (member,) = members(machine, "a")
    member("import signal; in_background(lambda: time.sleep(100)); cuda.launch(spin, 1000 * MS)")
    member.tell("signal.setitimer(signal.ITIMER_REAL, 0.3); os._exit(3)")
    assert member.process.wait() == 3


def test_a_member_finds_its_signals_as_it_left_them(machine):
    (member,) = members(machine, "a")
    member("libc, action = ctypes.CDLL(None), (ctypes.c_long * 32)(7)")
    assert member("libc.sigaction(15, None, action), action[0]") == [0, signal.SIG_DFL]
    handlers = [signal.SIG_DFL, signal.SIG_IGN, signal.SIG_DFL]
    assert member("[libc.signal(15, handler) for handler in (1, 0, 1)]") == handlers
    member.process.terminate()
    assert member(WORKS) == 0


def test_a_forked_child_ends_without_halting_the_member(machine):
    (member,) = members(machine, "a")
    for end, status in (("os._exit(3)", 3), ("os.kill(os.getpid(), 15)", -signal.SIGTERM)):
        assert member(f"os.waitstatus_to_exitcode(os.waitpid(os.fork() or {end}, 0)[1])") == status
    assert member(WORKS) == 0


def test_a_process_of_the_only_member_ends_none_of_its_others(machine):
    survivor = machine.run("--mps").started()
    victim = gated(survivor.sibling().started())
    keep_launching(victim, 50 * MS)
    victim.process.terminate()
    assert victim.process.wait() == -signal.SIGTERM
    assert_unharmed(machine, survivor)


def test_work_that_stands_at_the_door_of_a_busy_higher_priority_is_let_through(machine):
    high = machine.run("--priority high").started()
    survivor, victim = members(machine, "a", "a", flags="--priority low")
    keep_launching(victim, 5 * MS)
    high("keep_busy(); time.sleep(0.3)")
    prepare_kill(machine, victim)
    victim.kill()
    high.kill()
    assert_unharmed(machine, survivor)


def test_a_member_that_has_drained_starts_no_more_copies(machine):
    (victim,) = members(machine, "a")
    victim(
        "copies, device, host = [], cuda.allocate(MIB), cuda.get('cuMemHostAlloc', MIB, 0)\n"
        "def upload():\n"
        "    while True: copies.append(cuda.call('cuMemcpyHtoD_v2', device, host, MIB))\n"
        "in_background(upload); time.sleep(0.1)"
    )
    prepare_kill(machine, victim)
    before = victim("len(copies)")
    assert 0 < before <= victim("time.sleep(0.2); len(copies)") <= before + 1


def test_a_member_that_exits_in_the_middle_of_a_kernel_ends_no_other_and_leaves_no_socket(machine):
    survivor, leaving = members(machine, "a", "a")
    leaving.tell("cuda.launch(spin, 500 * MS); sys.exit(0)")
    assert leaving.process.wait() == 0
    assert_unharmed(machine, survivor)
    assert len(list(Path(pipes_of(survivor)).glob(MEMBER_SOCKETS))) == 1


def test_members_whose_kernels_never_finish_still_end(machine):
    signalled, leaving, hasty, killed = members(machine, "a", "b", "c", "d")
    for actor in (signalled, leaving, hasty, killed):
        actor(LONG_KERNEL)
    leaving.tell("sys.exit(0)")
    hasty.tell("os._exit(0)")
    signalled.process.terminate()
    prepare_kill(machine, killed)
    assert killed("status_of(cuda.synchronize)") == CLIENT_TERMINATED
    assert [actor.process.wait() for actor in (signalled, leaving, hasty)] == [-signal.SIGTERM, 0, 0]
