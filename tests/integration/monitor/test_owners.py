"""`ps`, `stop`, `usage` and time limits, with real tenants of real different users."""

import csv
import json
import os
import shutil
import signal
import subprocess
import tempfile
from base64 import b64encode
from pathlib import Path

import pytest

from aliquot.core.quantities import GIB, MIB
from aliquot.limiter import records
from aliquot.limiter.members import command_of, owner_of
from aliquot.sim.node import SimulatedNode
from tests.integration.limiter.tenants import ALIQUOT, eventually
from tests.integration.limiter.test_users import FIRST, SECOND, as_user
from tests.integration.monitor.test_commands import AWKWARD_NAME
from tests.integration.sim.programs import KEEP_BUSY, running

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


class Lab:
    def __init__(self, root):
        self.node, self.started = SimulatedNode.create(root, "1xT4"), []
        for shared in (self.node.state_folder.parent, root / "var/tmp"):
            shared.mkdir(parents=True, exist_ok=True)
            shared.chmod(0o1777)

    def aliquot(self, user, *words):
        return self.node.run(as_user(user, *ALIQUOT, *words))

    def report(self, user, *words):
        result = self.aliquot(user, *words, "--json")
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout)

    def start(self, user, *words):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = as_user(user, *ALIQUOT, "run", *words)
        self.started.append(subprocess.Popen(command, env=self.node.environment(), **pipes))
        return self.started[-1]


@pytest.fixture
def lab():
    """Outside pytest's folder, which is private."""
    (root := Path(tempfile.mkdtemp())).chmod(0o755)
    yield (lab := Lab(root))
    for process in lab.started:
        process.kill()
        process.communicate()
    shutil.rmtree(root)


def watchers_of(tenant):
    pids = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
    return [pid for pid in pids if command_of(pid) == (f"aliquot: watching {tenant}",)]


def test_a_leftover_child_and_a_waiter_are_listed_and_only_their_owners_stop_them(lab):
    # The child ignores SIGTERM, and has no descriptor, environment or parent that would give it away.
    script = "(trap '' TERM; exec env -i sleep 600 200<&- >&- 2>&-) & echo $!"
    command = ["bash", "-c", script, AWKWARD_NAME, os.fsdecode(b"\xff")]
    child = int(lab.start(FIRST, "--memory", "10Gi", "--name", AWKWARD_NAME, "--", *command).communicate()[0])
    try:
        waiter = lab.start(SECOND, "--wait", "--memory=8Gi", "--memory-limit=8.5Gi", "--", "echo", "started")
        eventually(lambda: list(lab.node.root.glob("run/**/*.wait-*.bell")), 60)
        listing = lab.report(SECOND, "ps")
        (tenant,), (waiting,), (gpu,) = listing["tenants"], listing["waiters"], listing["gpus"]
        assert (tenant["owner"], tenant["name"], tenant["pids"]) == (str(FIRST), AWKWARD_NAME, [child])
        # The shell has ended, and with it what /proc told others of its arguments.
        assert tenant["command"] == ["sleep", "600"]
        assert lab.report(FIRST, "ps")["tenants"][0]["command"] == [*command[:-1], "\\xff"]
        files = [path for path in lab.node.root.glob("run/**/*.json") if b"exec env" in path.read_bytes()]
        assert [path.stat().st_mode & 0o077 for path in files] == [0]
        assert tenant["idle_seconds"] == tenant["age_seconds"] > 0
        assert (waiting["uid"], waiting["pid"], waiting["memory"]) == (SECOND, waiter.pid, 8 * GIB)
        assert waiting["command"] == ["echo", "started"]
        (ticket,) = (path for path in lab.node.root.glob("run/**/*.wait-*") if path.is_file())
        assert b64encode(b"started") not in ticket.read_bytes()
        assert 4 * GIB < gpu["free_memory"] < 5 * GIB

        for words in (["ps"], ["top", "--interval", "0.2"]):
            page = lab.aliquot(SECOND, *words).stdout
            assert tenant["id"] in page and waiting["id"] in page and "left to book" in page
            assert "8Gi up to 8.5Gi" in page
            assert "\x1b" not in page and "\x9b" not in page and "\n[red]" not in page

        for user, other in ((SECOND, tenant), (FIRST, waiting)):
            refusal = lab.aliquot(user, "stop", other["id"])
            assert (refusal.returncode, f"belongs to {other['owner']}" in refusal.stderr) == (1, True)
        assert (owner_of(child), waiter.poll()) == (FIRST, None)

        assert lab.aliquot(SECOND, "stop", "echo").stdout == f"Stopped {waiting['id']}.\n"
        assert waiter.communicate()[0] == ""
        stopped = lab.report(FIRST, "stop", "--grace", "0.1s", tenant["id"].removeprefix("run-")[:8])
        assert stopped == {"stopped": [{"id": tenant["id"], "killed": True}]}
        assert owner_of(child) is None
    finally:
        if owner_of(child) == FIRST:
            os.kill(child, signal.SIGKILL)


def test_limits_end_a_tenant_with_sigterm_and_say_why(lab):
    started = {
        flag: lab.start(FIRST, flag, "0.5s", "--", "sleep", "600") for flag in ("--time", "--idle-timeout")
    }
    for flag, process in started.items():
        assert f"its {flag} of 0.5s" in process.communicate()[1]
        assert process.returncode == -signal.SIGTERM


def test_a_lone_uncapped_tenant_has_gpu_time_which_is_in_its_owners_history_after_a_reboot(lab):
    assert lab.aliquot(SECOND, "run", "--memory", "1Gi", "true").returncode == 0
    prefix = as_user(FIRST, *ALIQUOT, "run", "--memory", "2Gi", "--compute", "50", "--burst", "--")
    with running(lab.node, KEEP_BUSY, prefix) as busy:
        (record,) = [path for path in lab.node.state_folder.glob("gpus/*/*") if path.stat().st_uid == FIRST]
        eventually(lambda: records.read_usage(record).sampled_seconds > 0, 60)
        assert records.read_usage(record).gpu_seconds == 0
        metrics = lab.aliquot(SECOND, "metrics", "--interval", "0.2").stdout.splitlines()
        (series,) = [line for line in metrics if line.startswith("aliquot_tenant_gpu_seconds_total{")]
        assert f'owner="{FIRST}"' in series and float(series.split()[-1]) > 0
        (tenant,) = lab.report(SECOND, "ps")["tenants"]
        assert tenant["gpu_seconds"] > 0 and tenant["idle_seconds"] < tenant["age_seconds"]
        assert len(watchers_of(tenant["id"])) == 1
        assert lab.aliquot(0, "stop", tenant["id"]).returncode == 0
        assert busy.wait() == -signal.SIGTERM

    eventually(lambda: not watchers_of(tenant["id"]), 60)
    shutil.rmtree(lab.node.state_folder.parent)
    rows = {row["uid"]: row for row in lab.report(SECOND, "usage")["owners"]}
    assert [rows[user]["tenants"] for user in (FIRST, SECOND)] == [1, 1]
    own = rows[FIRST]
    assert own["held_gpu_hours"] >= own["used_gpu_hours"] > 0 == rows[SECOND]["used_gpu_hours"]
    assert own["booked_gpu_hours"] == pytest.approx(own["held_gpu_hours"] / 2, abs=2e-6)
    assert own["booked_gib_hours"] == pytest.approx(own["held_gpu_hours"] * 2, abs=2e-6)
    assert 0 < own["used_gib_hours"] < own["held_gpu_hours"] * 512 * MIB / GIB
    table = list(csv.DictReader(lab.aliquot(FIRST, "usage", "--csv", "--since", "1h").stdout.splitlines()))
    assert [row["owner"] for row in table] == [row["owner"] for row in rows.values()]
    for file in lab.node.root.glob("var/tmp/aliquot-usage-*"):
        assert file.stat().st_mode & 0o777 == 0o644 and f"-{file.stat().st_uid}." in file.name


def test_a_named_share_books_its_room_and_is_made_only_where_no_user_could_swap_its_files(lab):
    made = lab.report(0, "share", "--memory", "10Gi", "lab")
    (file,) = (lab.node.root / "run/cdi").iterdir()
    (device,) = json.loads(file.read_text())["devices"]
    edits = device["containerEdits"]
    assert (made["device"], device["name"]) == ("aliquot.dev/share=lab", "lab")
    assert "/dev/nvidia0" in [node["path"] for node in edits["deviceNodes"]]
    mounts = {mount["containerPath"]: Path(mount["hostPath"]) for mount in edits["mounts"]}
    assert mounts[mounts["/etc/ld.so.preload"].read_text().strip()].is_file()
    (record,) = [path for path in mounts.values() if path.suffix == ".usage"]
    assert lab.node.run(as_user(FIRST, "truncate", "-s", "0", record)).returncode == 1

    assert lab.aliquot(FIRST, "run", "--memory", "10Gi", "true").returncode == 75
    assert "try later" in lab.aliquot(0, "share", "--memory", "10Gi", "second").stderr
    assert "belongs to root" in lab.aliquot(FIRST, "resize", "lab", "--memory", "1Gi").stderr
    assert "belongs to root" in lab.aliquot(FIRST, "stop", "lab").stderr
    assert lab.aliquot(0, "stop", "lab").returncode == 0
    assert not file.exists() and not record.exists()

    os.chown(record.parent, FIRST, FIRST)
    assert "have root run `aliquot setup`" in lab.aliquot(0, "share", "lab").stderr
    assert not file.exists() and not list(record.parent.iterdir())
