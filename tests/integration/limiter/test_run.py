"""`aliquot run` as a user meets it."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from aliquot.core.quantities import MIB
from aliquot.limiter import marks
from aliquot.limiter.state import run_tenant
from tests.integration.limiter.tenants import ACTOR, ALIQUOT, Actor, eventually


def run(machine, *arguments, **options):
    return machine.node.run([*ALIQUOT, "run", *arguments], **options)


def test_status_signals_and_arguments_are_the_commands_own(machine):
    assert run(machine, "--", "sh", "-c", "exit 7").returncode == 7
    assert run(machine, "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE
    assert run(machine, "--memory", "1g", "echo", "--memory", "$HOME").stdout == "--memory $HOME\n"


def test_a_missing_command_is_named_and_books_nothing(machine):
    result = run(machine, "--", "no-such-program")
    assert (result.returncode, "no-such-program" in result.stderr) == (127, True)
    assert machine.state.tenant_ids() == []


def test_a_missing_command_does_not_wait_in_line(machine):
    machine.run("--memory 100%").ready()
    for program, status in {"no-such-program": 127, "./true": 127, "true": 75, "/bin/true": 75}.items():
        assert run(machine, "--memory", "1Gi", "--wait-timeout", "0.01s", program).returncode == status


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--memory 4096", "4096Mi"),
        ("--compute 0", "1 to 100"),
        ("--gpu 3", "GPU-"),
        ("--gpus 2", "only 1 can be used"),
        ("--gpu 0 --gpu 0", "twice"),
        ("--memory 20Gi", "even with no other tenant"),
        ("--priority top", "high"),
    ],
)
def test_bad_input_gives_status_2_and_the_fix(machine, flags, advice):
    result = run(machine, *flags.split(), "--", "true")
    assert (result.returncode, advice in result.stderr) == (2, True)


def test_without_a_gpu_it_points_to_the_simulation(machine):
    machine.node.unload_driver()
    result = run(machine, "--", "true")
    assert (result.returncode, "aliquot sim" in result.stderr) == (1, True)


def test_a_share_that_does_not_fit_is_refused_with_what_is_free(machine):
    first = machine.run("--memory 75% --compute 70 --name big")
    free = first.started()("cuda.memory_info()[1]") // 3 // MIB
    for flags in (["--memory", "50%"], ["--compute", "31"]):
        result = run(machine, *flags, "--", "true")
        assert result.returncode == 75
        assert "MiB and 30% compute free, beside 'big'" in result.stderr
    assert run(machine, "--memory", f"{free}Mi", "--compute", "30", "--", "true").returncode == 0
    first.kill()
    assert run(machine, "--memory", "100%", "--compute", "100", "--", "true").returncode == 0


def test_memory_used_outside_any_tenant_is_not_granted(machine):
    machine.bare().started()("cuda.allocate(8192 * MIB)")
    assert run(machine, "--memory", "8Gi", "--", "true").returncode == 75


def test_it_picks_a_gpu_with_room_and_shows_only_that(machine_with):
    machine = machine_with("2xT4")
    both = machine.node.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]).stdout.split()
    assert machine.run("--memory 10Gi").started()("cuda.device_uuid()") == both[0]
    second = machine.run("--memory 10Gi").started()
    assert second("cuda.device_count(), cuda.device_uuid()") == [1, both[1]]
    assert (
        second("os.popen('nvidia-smi --query-gpu=index,uuid --format=csv,noheader').read()")
        == f"0, {both[1]}\n"
    )
    assert both[1] in run(machine, "--gpu", both[1][:12], "nvidia-smi", "-L").stdout
    assert both[1] in run(machine, "nvidia-smi", "-L", env={"CUDA_VISIBLE_DEVICES": "1"}).stdout
    assert second("os.environ['CUDA_VISIBLE_DEVICES']") == "0"


def test_a_tenant_without_a_memory_share_leaves_booked_memory_alone(machine):
    booked = machine.run("--memory 8Gi")
    assert booked.tenant
    machine.run("--compute 25").started()("fill(256 * MIB)")
    assert booked.started()("status_of(cuda.allocate, cuda.memory_info()[1] - 200 * MIB)") == 0


def test_tenants_that_start_together_never_overbook(machine):
    def admitted(_):
        command = [*ALIQUOT, "run", "--memory", "25%", "--", "sh", "-c", "echo in; read line"]
        process = subprocess.Popen(
            command, env=machine.node.environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        return process, process.stdout.readline()

    with ThreadPoolExecutor(7) as pool:
        started = list(pool.map(admitted, range(7)))
    for process, _ in started:
        process.communicate(b"")
    assert sum(bool(line) for _, line in started) == 4


def test_the_share_lasts_as_long_as_any_child(machine):
    child = int(run(machine, "--memory", "100%", "sh", "-c", "sleep 60 >/dev/null 2>&1 & echo $!").stdout)
    try:
        assert run(machine, "--memory", "1g", "true").returncode == 75
    finally:
        os.kill(child, signal.SIGKILL)
    eventually(lambda: run(machine, "--memory", "1g", "true").returncode == 0)
    assert len(machine.state.tenant_ids()) == 1  # each start removes the tenants that have ended


def test_a_name_is_only_ever_text(machine):
    name = "a b\ngpu=GPU-x memory=0 $(id) é"
    result = run(machine, "--name", name, "--memory", "1g", "printenv", "ALIQUOT_TENANT")
    grant = machine.state.grant_of(result.stdout.strip())
    assert (grant.name, len(grant.shares)) == (name, 1)


def test_a_job_that_a_tenant_starts_has_a_share_of_its_own_and_keeps_no_other_booked(machine):
    job = [*ALIQUOT, "run", "--memory", "10Gi", "--compute", "60", "--", *ACTOR]
    # Without root's right to raise a hard limit, the inner mark must still replace the outer.
    plain = ["setpriv", "--bounding-set=-sys_resource"] if os.geteuid() == 0 else []
    command = [*plain, *ALIQUOT, "run", "--memory", "4Gi", "--compute", "10", "--", *job]
    inner = Actor(machine, command, machine.node.environment()).started()
    assert inner("cuda.memory_info()[1]") == 10240 * MIB
    assert [tenant.allocation.tenant for tenant in machine.state.tenants()] == [inner.tenant]
    assert run_tenant(dict(marks.marked_processes())[inner.pid].tenant) == inner.tenant


def test_a_container_with_a_share_cannot_book_another(machine):
    result = run(machine, "true", env={"ALIQUOT_TENANT": "pod-1"})
    assert (result.returncode, "already part of tenant" in result.stderr) == (2, True)
