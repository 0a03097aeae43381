"""Overlap groups on one machine. native/groups.c has the exact rules for their turns."""

import os

import pytest

from aliquot.core.mps import PIPE_VARIABLE
from tests.integration.limiter.tenants import eventually

ILLEGAL_ADDRESS = 700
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
