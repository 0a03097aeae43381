from dataclasses import replace

import pytest

from aliquot.api.dialects.command_line import read_request
from aliquot.core.errors import AliquotError, InputError
from aliquot.core.quantities import GIB, parse_duration
from aliquot.core.shares import Priority
from aliquot.explain.check import check_file
from aliquot.limiter import rules
from aliquot.limiter.rules import Ceiling
from tests.unit.limiter.lab import ANN, BOB, GPUS, waiter

RULES = """\
kind: MachineRules
pool: [2, GPU-0001, 40]
default: {memory: 25%, compute: 10, burst: true}
everyone: {gpus: 1.5, priority: low}
users:
  root: {priority: high}
  1001: {gpus: 4, memory: 40Gi, priority: normal}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("ALIQUOT_HOST_ROOT", str(tmp_path))

    def load(text, mode=0o644):
        rules.path().parent.mkdir(parents=True, exist_ok=True)
        rules.path().write_text(text)
        rules.path().chmod(mode)
        return rules.load()

    return load


def request(memory=None, compute=None, priority=Priority.NORMAL, burst=False):
    return read_request(memory, compute, burst, priority)


def test_a_person_has_everyones_ceiling_but_for_their_own_entry(load):
    read = load(RULES)
    assert [gpu.index for gpu in read.pool(GPUS)] == [1, 2]
    assert [read.ceiling_of(uid) for uid in (0, ANN, BOB)] == [
        Ceiling(1.5, None, Priority.HIGH),
        Ceiling(4, 40 * GIB, Priority.NORMAL),
        Ceiling(1.5, None, Priority.LOW),
    ]


def test_the_default_fills_in_only_what_a_job_leaves_out(load):
    read = load(RULES)
    assert read.apply_to(request(), ANN) == request("25%", "10", burst=True)
    assert read.apply_to(request("1Gi", "50"), ANN) == request("1Gi", "50")
    assert read.apply_to(request("1Gi", "50"), BOB) == request("1Gi", "50", Priority.LOW)


def test_what_a_person_may_never_have_is_refused_at_once(load):
    read = load(RULES)
    with pytest.raises(InputError, match="priority normal at most"):
        read.apply_to(request(priority=Priority.HIGH), ANN)
    with pytest.raises(InputError, match="say what you need with --memory"):
        replace(read, default=rules.Rules().default).apply_to(request(), ANN)
    read.refuse_oversized(waiter("", BOB, 12, count=2).wish, GPUS[:4], BOB)
    for uid, gib, count in ((BOB, 13, 2), (ANN, 16, 3)):
        with pytest.raises(InputError, match="over your ceiling"):
            read.refuse_oversized(waiter("", uid, gib, count=count).wish, GPUS[:4], uid)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("everyon: {gpus: 1}", "did you mean 'everyone'"),
        ("everyone: {compute: 50}", "compute"),
        ("limits: {gpus: 1}", "limits: unknown key: remove it"),
        ("everyone: {gpus: -1}", "not negative"),
        ("everyone: {memory: 50%}", "such as 40Gi"),
        ("default: {memory: 4096}", "has no unit"),
        ("pool: []", "empty pool"),
        ("pool: [first]", "not a GPU"),
        ("users: {root: {}, 0: {}}", "has an entry already"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_lifts_no_ceiling(load, line, said):
    with pytest.raises(AliquotError, match=f"rules.yaml:2: .*{said}"):
        load(f"kind: MachineRules\n{line}\n")
    assert said in check_file(str(rules.path()))[0].error


def test_rules_that_others_could_change_are_refused(load):
    with pytest.raises(AliquotError, match="only root"):
        load(RULES, 0o666)


def test_check_explains_the_rules_and_warns_of_an_unknown_user(load):
    load(RULES + "  no-such-user: {}\n")
    (checked,) = check_file(str(rules.path()))
    assert (
        "User 1001 may hold 4 GPUs' worth and 40 GiB of memory, with priority normal at most."
        in checked.summary
    )
    assert "no such user" in checked.warnings[0]


def test_durations():
    assert [parse_duration(text) for text in ("90s", "1h30m", "1.5H", "7d")] == [90, 5400, 5400, 604_800]
    for text in ("", "90", "0s", "-1h", "1y", "infs"):
        with pytest.raises(InputError):
            parse_duration(text)
