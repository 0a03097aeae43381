"""A run that dies at any point leaves whole files, and the next one finishes the job."""

import itertools
import os
import shutil
import signal

import pytest

from aliquot.host.machine import HostError, Machine
from aliquot.nodesetup.journal import JOURNAL, exclusive
from aliquot.nodesetup.runtime import service, steps
from aliquot.nodesetup.setup import Setup
from tests.node_config import CRI, default_runtime, item, lay_out, runtimecfg, snapshot

CONFIG = "/etc/containerd/config.toml"
FILES = {CONFIG: "version = 2 # ours\n", "/etc/default/grub": b'# caf\xe9\nGRUB_CMDLINE_LINUX="ro"\n'}
ITEM = item(
    kernelarguments=[{"param": "iommu", "value": "pt"}],
    kernelmodules=[{"name": "nouveau", "blacklist": True}],
    runtimecfg=default_runtime(),
)


def killed_at(call_number, function):
    """Runs `function` in a child that gets SIGKILL at one change to the disk. False if it ends first."""
    if (pid := os.fork()) == 0:
        calls = itertools.count()

        def deadly(real):
            def call(*arguments, **options):
                if next(calls) == call_number:
                    os.kill(os.getpid(), signal.SIGKILL)
                return real(*arguments, **options)

            return call

        try:
            for name in ("fchmod", "replace", "unlink"):
                setattr(os, name, deadly(getattr(os, name)))
            function()
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(pid, 0)[1])


def settings(root):
    return {name: content for name, (content, _) in snapshot(root / "etc").items() if content is not None}


@pytest.mark.parametrize("verb", ["apply", "revert"])
def test_killed_at_every_write(tree, tmp_path, verb):
    def act(machine):
        return (
            Setup(machine).apply([ITEM], turn_cdi_on=True)
            if verb == "apply"
            else Setup(machine).revert(["gpu"])
        )

    lay_out(tree.root, FILES)
    original = settings(tree.root)
    if verb == "revert":
        Setup(tree).apply([ITEM], turn_cdi_on=True)

    def copy(name):
        return Machine(shutil.copytree(tree.root, tmp_path / name), False, tree.sysfs)

    # Every text that an undisturbed run ever writes.
    whole, finished = set(settings(tree.root).values()), copy("finished")
    with pytest.MonkeyPatch.context() as patch:
        write = Machine.write

        def noting(self, name, text, mode=0o644):
            whole.add((text or "").encode(errors="surrogateescape"))
            write(self, name, text, mode)

        patch.setattr(Machine, "write", noting)
        act(finished)

    for number in itertools.count():
        machine = copy(str(number))
        if not killed_at(number, lambda machine=machine: act(machine)):
            break
        assert set(settings(machine.root).values()) <= whole
        act(machine)
        assert settings(machine.root) == settings(finished.root)
        Setup(machine).revert(["gpu"])
        assert settings(machine.root) == original
    assert number > 20


class PretendRuntime:
    """Reads the config when it restarts, and cannot start a sandbox if that says `broken`."""

    def __init__(self, machine, patch):
        self.machine, self.restarts, self.config, self.dies = machine, 0, machine.read(CONFIG), False
        patch.setattr(steps, "listener", lambda *_: 1)
        patch.setattr(service, "wait_until_serving", lambda *_: None)
        patch.setattr(service, "restart", self.restart)
        patch.setattr(service, "sandbox_problem", lambda *_: "no shim" if "broken" in self.config else None)

    def restart(self, *_):
        self.restarts += 1
        self.config = self.machine.read(CONFIG)
        if self.dies:
            self.dies = False
            raise KeyboardInterrupt


@pytest.fixture
def runtime(running, monkeypatch):
    lay_out(running.root, FILES)
    return PretendRuntime(running, monkeypatch)


def with_snapshotter(name):
    return [item(runtimecfg=runtimecfg({f"{CRI}.containerd": {"snapshotter": name}}))]


def test_a_trial_that_was_cut_short_is_judged_by_the_next_run_even_without_its_item(running, runtime):
    runtime.dies = True
    with pytest.raises(KeyboardInterrupt):
        Setup(running).apply(with_snapshotter("broken"), turn_cdi_on=False)
    assert "broken" in runtime.config
    Setup(running).apply([], turn_cdi_on=False)
    assert runtime.config == running.read(CONFIG) == FILES[CONFIG]


def test_the_agent_does_not_restart_the_runtime_again_for_a_config_that_failed(running, runtime):
    setup = Setup(running, unattended=True)
    for _ in range(3):
        (report,) = setup.apply(with_snapshotter("broken"), turn_cdi_on=False)
        assert report.state == "Failed" and "the old one is back: no shim" in report.message
    assert (runtime.restarts, runtime.config) == (2, FILES[CONFIG])
    for _ in range(3):
        assert setup.apply(with_snapshotter("zfs"), turn_cdi_on=False)[0].state == "Applied"
    assert runtime.restarts == 3 and "zfs" in runtime.config


def test_the_agent_edits_no_config_that_it_cannot_try(running, monkeypatch):
    lay_out(running.root, FILES)
    monkeypatch.setattr(service, "_SECONDS_TO_LISTEN", 0)
    (report,) = Setup(running, unattended=True).apply(with_snapshotter("zfs"), turn_cdi_on=False)
    assert report.state == "Failed" and "not running" in report.message
    assert running.read(CONFIG) == FILES[CONFIG]


@pytest.mark.parametrize(("text", "message"), [('{"version": 2}', "newer Aliquot"), ('{"versi', "damaged")])
def test_a_journal_that_we_cannot_read_stops_everything(tree, text, message):
    lay_out(tree.root, FILES | {JOURNAL: text})
    before = snapshot(tree.root)
    with pytest.raises(HostError, match=message):
        Setup(tree).apply([ITEM], turn_cdi_on=True)
    assert snapshot(tree.root) == before


def test_one_run_at_a_time(tree):
    with exclusive(tree), pytest.raises(HostError, match="another run"):
        Setup(tree).apply([ITEM], turn_cdi_on=True)
