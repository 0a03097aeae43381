"""`aliquot resize` on one machine."""

import json
import shutil
import signal
import sys

import pytest

from aliquot.core.quantities import GIB, MIB
from aliquot.core.shares import Priority, Share
from aliquot.limiter import rules
from aliquot.limiter.records import read_usage
from tests.integration.conformance.api import OUT_OF_MEMORY
from tests.integration.limiter.tenants import ALIQUOT, SWAP_ACTOR, eventually


def resize(machine, *words):
    return machine.node.run([*ALIQUOT, "resize", *words])


def test_shrinking_frees_room_that_another_can_fill(machine):
    tenant = machine.run("--memory 12Gi --name big").started()
    tenant("cuda.allocate(2048 * MIB)")
    assert not machine.fits("--memory 10Gi")
    result = resize(machine, "big", "--memory", "4Gi")
    assert result.stdout == f"{tenant.tenant} now has 4 GiB and normal priority.\n"
    assert tenant("status_of(cuda.allocate, 3072 * MIB)") == OUT_OF_MEMORY
    other = machine.run("--memory 10Gi").started()
    for actor in (tenant, other):
        actor("len(fill(64 * MIB))")
    held = [read_usage(actor.record).memory for actor in (tenant, other)]
    assert held == pytest.approx([4 * GIB, 10 * GIB], abs=64 * MIB)


def test_a_refusal_gives_the_figure_and_changes_nothing(machine):
    tenant, _ = machine.run("--memory 4Gi --compute 20").started(), machine.run("--memory 8Gi").ready()
    tenant("cuda.allocate(3072 * MIB)")
    before, held = machine.state.grant_of(tenant.tenant), read_usage(tenant.record).memory
    for words, status, said in [
        ("--memory 2Gi --compute 50", 1, f"it holds {-(-held // MIB)} MiB"),
        ("--memory 7Gi", 75, "has 6720 MiB"),
        ("--memory 60Gi", 2, "even with no other tenant"),
        ("--memory-limit 6Gi", 2, "cannot be swapped"),
        ("--memory 50%", 2, "takes a size"),
        ("", 2, "say what to change"),
    ]:
        result = resize(machine, tenant.tenant, *words.split())
        assert (result.returncode, said in result.stderr) == (status, True), result.stderr
    assert machine.state.grant_of(tenant.tenant) == before


def test_a_member_of_an_overlap_group_stays_one_and_its_memory_cannot_grow(machine):
    tenant = machine.run("--overlap g --memory 4Gi").started()
    refused = resize(machine, tenant.tenant, "--memory=5Gi")
    assert (refused.returncode, "the memory that they started with" in refused.stderr) == (2, True)
    assert resize(machine, tenant.tenant, "--memory=2Gi", "--compute=30").returncode == 0
    grant = machine.state.grant_of(tenant.tenant)
    assert (grant.group.partition("/")[2], *grant.shares.values()) == ("g", Share(2 * GIB, 30))


def test_growth_counts_what_the_tenant_holds_once_and_outlasts_the_loss_of_its_files(machine):
    tenant = machine.run("--memory 8Gi --compute 20").started()
    tenant("cuda.allocate(7168 * MIB)")
    result = resize(machine, tenant.tenant, "--memory=12Gi", "--compute=60", "--priority=high", "--json")
    assert json.loads(result.stdout)["id"] == tenant.tenant
    record = tenant.record
    eventually(lambda: read_usage(record).share == Share(12 * GIB, 60, priority=Priority.HIGH))
    assert tenant("status_of(cuda.allocate, 4096 * MIB)") == 0
    tenant("cuda.call('cuDevicePrimaryCtxReset_v2', 0)")
    tenant.process.send_signal(signal.SIGSTOP)
    shutil.rmtree(machine.state.path)
    assert [machine.fits(flags) for flags in ("--memory 3Gi", "--compute 41", "--compute 40")] == [
        False,
        False,
        True,
    ]


def test_from_python(machine):
    tenant = machine.run("--memory 1Gi").started()
    program = f"from aliquot import client; client.resize({tenant.tenant!r}, memory='2Gi', compute=30)"
    assert machine.node.run([sys.executable, "-c", program]).returncode == 0
    assert [*machine.state.grant_of(tenant.tenant).shares.values()] == [Share(2 * GIB, 30)]


def test_shrinking_a_tenant_that_can_swap_moves_the_rest_once_the_room_is_filled(machine):
    """At first both borrow, and fill the card up to its margin of 64 MiB. A context takes 100 MiB."""
    first, second = (
        machine.run(f"--name {name} --memory {mib}Mi --memory-limit 384Mi", actor=SWAP_ACTOR).started()
        for name, mib in [("first", 328), ("second", 128)]
    )
    card = machine.capacity() // MIB
    machine.run(f"--memory {card - 328 - 128 - 256 - 64}Mi").ready()
    for actor in (first, second):
        actor("take(256)")
    assert [read_usage(actor.record).swapping.bytes_out for actor in (first, second)] == [0, 0]
    assert not machine.fits("--memory 264Mi")

    for words, said in [
        ("--memory 64Mi", "100 MiB of its memory cannot"),
        ("--memory-limit 300Mi", "356 MiB"),
    ]:
        result = resize(machine, "second", *words.split())
        assert (result.returncode, said in result.stderr) == (1, True), result.stderr
    assert resize(machine, "first", "--memory", "128Mi").returncode == 0
    newcomer = machine.run("--memory 264Mi").started()
    assert newcomer("len(fill(2 * MIB))") == 82
    assert sum(read_usage(actor.record).swapping.on_host for actor in (first, second)) >= 200 * MIB
    listed = json.loads(machine.node.run([*ALIQUOT, "ps", "--json"]).stdout)["tenants"]
    for (share,) in (each["shares"] for each in listed if each["name"] in ("first", "second")):
        held = share["used_memory"] + share["swapped_memory"]
        assert (share["memory"], share["memory_limit"], held) == (128 * MIB, 384 * MIB, 356 * MIB)
    assert machine.node.run([*ALIQUOT, "ps"]).stdout.count("128Mi up to 384Mi") == 2
    for actor in (first, second):
        assert actor("intact()")
        assert machine.held() <= (328 + 128 + 256 + 64) * MIB


def test_what_a_tenant_no_longer_books_must_fit_the_host_and_its_cgroup(machine):
    def write(path, text):
        (file := machine.node.root / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    write(rules.PATH, "kind: MachineRules\nswap: 4Gi\n")
    machine.run("--memory 1Gi --memory-limit 2Gi").ready()
    tenant = machine.run("--name shrinks --memory 7Gi --memory-limit 8Gi").ready()
    write(f"proc/{tenant.pid}/cgroup", "0::/lab/job\n")
    write("sys/fs/cgroup/lab/job/memory.max", "max\n")
    write("sys/fs/cgroup/lab/memory.max", f"{2560 * MIB}\n")
    for memory, status, said in [
        ("3Gi", 2, "may swap 5 GiB to the host, which has 4 GiB"),
        ("4608Mi", 75, "only 3 GiB"),
        ("5Gi", 1, "its cgroup allows 2560 MiB"),
        ("6Gi", 0, ""),
    ]:
        result = resize(machine, "shrinks", "--memory", memory)
        assert (result.returncode, said in result.stderr) == (status, True), result.stderr
