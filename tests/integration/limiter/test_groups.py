"""Overlap groups on one machine. native/groups.c has the exact rules for their turns."""

import json
import os
import signal
from pathlib import Path

import pytest

from aliquot.core.mps import PIPE_VARIABLE
from aliquot.gpu.mps_drain import MEMBER_SOCKETS
from aliquot.limiter import mps_keeper
from tests.integration.limiter.tenants import eventually

ILLEGAL_ADDRESS, CLIENT_TERMINATED = 700, 810
LONG_KERNEL = "cuda.launch(spin, 600_000 * MS)"
WORKS = "status_of(lambda: (cuda.launch(spin, MS), cuda.synchronize()))"


@pytest.fixture
def machine(machine_with):
    return machine_with("1xT4")


def pipes_of(actor):
    return actor(f"os.environ['{PIPE_VARIABLE}']")


def control(machine, pipes, command):
    done = machine.node.run(["nvidia-cuda-mps-control"], input=f"{command}\n", env={PIPE_VARIABLE: pipes})
    return done.stdout.split()


def clients(machine, pipes):
    servers = control(machine, pipes, "get_server_list")
    words = [word for server in servers for word in control(machine, pipes, f"get_client_list {server}")]
    return [int(word) for word in words if word.isdecimal()]


def test_two_groups_and_another_tenant_share_a_card_and_members_overlap(machine):
    flags = ["--mps --compute 20", "--mps --compute 20", "--overlap other --compute 20", "--compute 40"]
    actors = [machine.run(f"{each} --burst") for each in flags]
    for actor in actors:
        actor.started()("keep_busy()")
    assert pipes_of(actors[0]) == pipes_of(actors[1]) != pipes_of(actors[2])
    groups = sorted(tenant.allocation.group for tenant in machine.state.tenants())
    assert groups == ["", *(f"{os.geteuid()}/{name}" for name in ("default", "default", "other"))]

    def all_have_waited_for_turns():
        usages = [usage for tenant in machine.state.tenants() for usage in tenant.usage.values()]
        return all(usage.gate_seconds > 0.1 and usage.gpu_seconds > 0.1 for usage in usages)

    eventually(all_have_waited_for_turns)


def members(machine, *groups):
    """The limiter knows of a member's work once it has seen the others."""
    actors = [machine.run(f"--overlap {group}") for group in groups]
    for actor in actors:
        actor.started()
    for actor in actors:
        eventually(lambda actor=actor: actor(WORKS) == 0 and gpu_seconds(machine, actor) > 0)
    return actors


def prepare_kill(machine, actor):
    mps_keeper.stop_work(machine.state, actor.tenant, [actor.pid], machine.node.environment())


def tell(actor, source):
    """For what gives no answer."""
    actor.process.stdin.write(json.dumps(source).encode() + b"\n")


def stop_without_grace(machine, actor):
    tenant = actor.tenant
    actor.process.terminate()
    mps_keeper.stop_work(machine.state, tenant, [actor.pid], machine.node.environment())
    actor.process.kill()


ENDINGS = {
    "a signal": (lambda _, actor: actor.process.terminate(), [-signal.SIGTERM]),
    "a signal of its own": (lambda _, actor: tell(actor, "os.kill(os.getpid(), 1); sys.exit(0)"), [-1]),
    "a kill": (
        lambda machine, actor: (prepare_kill(machine, actor), actor.process.kill()),
        [-signal.SIGKILL],
    ),
    "no grace": (stop_without_grace, [-signal.SIGTERM, -signal.SIGKILL]),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_member_that_is_ended_while_it_keeps_launching_ends_no_other(machine, ending):
    survivor, victim = members(machine, "a", "a")
    pipes, (end, statuses) = pipes_of(survivor), ENDINGS[ending]
    victim("keep_busy('stream', 300 * MS); keep_busy('plain', MS // 10); time.sleep(0.1)")
    end(machine, victim)
    assert victim.process.wait() in statuses
    eventually(lambda: clients(machine, pipes) == [survivor.pid])
    assert survivor(WORKS) == 0


def test_a_member_that_exits_in_the_middle_of_a_kernel_ends_no_other_and_leaves_no_socket(machine):
    survivor, leaving = members(machine, "a", "a")
    pipes = pipes_of(survivor)
    tell(leaving, "cuda.launch(spin, 500 * MS); sys.exit(0)")
    assert leaving.process.wait() == 0
    eventually(lambda: clients(machine, pipes) == [survivor.pid])
    assert (survivor(WORKS), len(list(Path(pipes).glob(MEMBER_SOCKETS)))) == (0, 1)


def test_members_whose_kernels_never_finish_still_end(machine):
    signalled, leaving, killed = members(machine, "a", "b", "c")
    for actor in (signalled, leaving, killed):
        actor(LONG_KERNEL)
    tell(leaving, "sys.exit(0)")
    signalled.process.terminate()
    prepare_kill(machine, killed)
    assert killed("status_of(cuda.synchronize)") == CLIENT_TERMINATED
    assert (signalled.process.wait(), leaving.process.wait()) == (-signal.SIGTERM, 0)


def gpu_seconds(machine, actor):
    (tenant,) = (each for each in machine.state.tenants() if each.allocation.tenant == actor.tenant)
    return sum(usage.gpu_seconds for usage in tenant.usage.values())


def test_a_fault_ends_nobody_outside_its_group_which_recovers_although_a_member_lingers(machine):
    faulty, lingering, other, outside = (machine.run(each) for each in ("--mps", "--mps", "--overlap b", ""))
    for actor in (faulty, lingering, other, outside):
        actor.started()
    pipes = pipes_of(lingering)
    faulty(LONG_KERNEL)
    faulty.kill()
    eventually(lambda: lingering(WORKS) == ILLEGAL_ADDRESS)
    assert (other(WORKS), outside(WORKS)) == (0, 0)

    eventually(
        lambda: (
            not clients(machine, pipes) and control(machine, pipes, "get_default_active_thread_percentage")
        )
    )
    newcomer = machine.run("--mps").started()
    assert (newcomer(WORKS), clients(machine, pipes)) == (0, [newcomer.pid])
