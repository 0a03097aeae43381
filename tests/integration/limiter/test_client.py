"""The Python API."""

import subprocess

import pytest

from aliquot import client
from aliquot.cli.run import command as run_command
from aliquot.core.quantities import GIB

NOTEBOOK = """
from aliquot import client
import subprocess
job = client.start(['cat'], memory='10Gi', compute=60, name='-trial 1', stdin=subprocess.PIPE)
[(each.id == job.id, each.name, each.shares[0].memory) for each in client.ps().tenants]
"""


@pytest.fixture
def here(machine, monkeypatch):
    for name, value in machine.node.environment().items():
        monkeypatch.setenv(name, value)


def test_a_refusal_is_an_exception_and_the_jobs_own_status_is_not(here, capfd):
    done = client.run(["sh", "-c", "echo ran; exit 75"], memory="1Gi", gpu=[0], stdout=subprocess.PIPE)
    assert (done.returncode, done.stdout) == (75, b"ran\n")
    with client.start(["cat"], memory="100%", stdin=subprocess.PIPE).process:
        with pytest.raises(client.NoRoomError, match=r"(?s)gave up waiting.*or wait longer"):
            client.start(["true"], memory="1Gi", wait_timeout=0.01)
        with pytest.raises(client.InputError, match="has no unit"):
            client.start(["true"], memory="4096")
    assert capfd.readouterr().err == ""


def test_a_caller_from_which_the_gpus_are_hidden_starts_a_job(here, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert client.run(["printenv", "CUDA_VISIBLE_DEVICES"], stdout=subprocess.PIPE).stdout == b"0\n"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    with pytest.raises(client.InputError) as refusal:
        client.run(["true"])
    cause, gpu = refusal.value.lines
    assert "'7' names no GPU" in cause and gpu.startswith("  0  GPU-")


def test_a_notebook_that_is_a_tenant_starts_a_job_on_a_larger_share(machine):
    notebook = machine.run("--memory 2Gi --name notebook").started()
    listed = notebook("; ".join(NOTEBOOK.strip().splitlines()))
    assert listed == [[False, "notebook", 2 * GIB], [True, "-trial 1", 10 * GIB]]
    assert notebook("job.process.communicate(); cuda.memory_info()[1]") == 2 * GIB


def test_every_flag_of_run_is_an_option():
    flags = {
        flag[2:].replace("-", "_") for each in run_command.params for flag in each.opts if flag[0] == "-"
    }
    assert flags - {"report_fd"} <= set(client.Options.__annotations__)
