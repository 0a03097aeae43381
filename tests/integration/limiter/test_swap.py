"""Tenants with a memory limit above their booking, on cards that a ballast tenant has made small."""

import json
import os
import select
import signal
import struct
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from aliquot.core.allocations import Allocation
from aliquot.core.gpus import GPUProcess
from aliquot.core.libraries import LIMITER
from aliquot.core.quantities import MIB
from aliquot.core.shares import Priority, Share
from aliquot.gpu.cuda import OUT_OF_MEMORY
from aliquot.limiter import records, survey
from aliquot.limiter.rules import Rules
from tests.integration.conformance import api
from tests.integration.limiter.tenants import ALIQUOT, ROOT, SWAP_ACTOR, Actor, eventually
from tests.unit.limiter.lab import GPUS

CONTEXT = 100
"""In MiB, as all sizes here."""
MARGIN = 64
"""What is left free while several borrow."""


class Cards:
    """Each has `size` for tenants."""

    def __init__(self, machine, size):
        self.machine, self.state, self.size = machine, machine.state, size
        self.profile = machine.node.cards()[0].profile
        self.uuids = [card.uuid for card in machine.node.cards()]
        self.leave(size)

    def leave(self, size):
        self.grant("ballast", Share((self.profile.memory_mib - self.profile.reserved_mib) * MIB - size * MIB))
        for uuid in self.uuids:
            share = self.state.grant_of("ballast").shares[uuid]
            self.state.record_path("ballast", uuid).write_bytes(records.blank_record(share))

    def grant(self, name, share):
        self.state.create_tenant(Allocation(name, name, dict.fromkeys(self.uuids, share)))

    def tenant(self, name, booked, limit=None, **fields):
        self.grant(name, Share(booked * MIB, swappable=((limit or booked) - booked) * MIB, **fields))
        (self.state.tenant_folder(name) / LIMITER.name).symlink_to(LIMITER)
        return self.process(name)

    def process(self, name, **variables):
        variables["LD_PRELOAD"] = str(self.state.tenant_folder(name) / LIMITER.name)
        return Actor(self.machine, SWAP_ACTOR, self.machine.node.environment() | variables)

    def usage(self, name, gpu=0):
        return records.read_usage(self.state.record_path(name, self.uuids[gpu]))

    def swapping(self, name, gpu=0):
        return self.usage(name, gpu).swapping

    def busy_until(self, name):
        """Until when its neighbours take it to be at work, on the monotonic clock."""
        return (
            struct.unpack_from("=q", self.state.record_path(name, self.uuids[0]).read_bytes(), 1056)[0] / 1e9
        )

    def on_card(self, actor=None, gpu=0):
        return self.machine.node.memory_of(actor and actor.pid, gpu=gpu) // MIB


def has_answered(actor, seconds=0):
    return bool(select.select([actor.process.stdout], [], [], seconds)[0])


def answer(actor):
    assert has_answered(actor, 60)
    return json.loads(actor.process.stdout.readline())


def stop(actor):
    actor.process.send_signal(signal.SIGSTOP)
    os.waitpid(actor.pid, os.WUNTRACED)


@pytest.fixture
def pair(machine):
    """Two that fit only one at a time."""
    cards = Cards(machine, 2 * 170 + 130)
    actors = [cards.tenant(name, 170, 300) for name in "ab"]
    return cards, *(actor.started() for actor in actors)


def test_an_idle_tenant_makes_room_and_comes_back_intact(machine):
    cards = Cards(machine, 2 * CONTEXT + 128)
    actors = a, b = [cards.tenant(name, CONTEXT, CONTEXT + 128) for name in "ab"]
    for actor in actors:
        assert actor.started()("cuda.memory_info()") == [128 * MIB, 228 * MIB]
        assert actor("take(128); intact()")
    assert [cards.on_card(actor) for actor in actors] == [100, 228]
    assert a("cuda.memory_info()[0]") == 0, "what is on the host counts against the limit"
    assert (cards.swapping("a").on_host, cards.usage("a").memory) == (128 * MIB, 100 * MIB)

    assert a("intact()")
    assert [cards.on_card(actor) for actor in actors] == [228, 100]
    assert a("status_of(take, 2)") == OUT_OF_MEMORY
    eventually(lambda: cards.swapping("a").swaps == 1)
    assert (cards.swapping("a").bytes_in, cards.swapping("a").seconds_waited > 0) == (128 * MIB, True)

    b("buffers.pop().free()")
    assert (cards.swapping("b").on_host, cards.swapping("b").bytes_in) == (0, 0), (
        "freeing brings nothing back"
    )
    a("cuda.call('cuDevicePrimaryCtxReset_v2', 0)")
    assert (cards.on_card(a), cards.swapping("a").movable) == (0, 0)


def test_memory_looks_the_same_after_a_swap_and_what_is_shared_stays(pair):
    cards, a, b = pair
    assert a("status_of(cuda.get, 'cuMemAllocManaged', 72 * MIB, 1)") == OUT_OF_MEMORY, "it cannot move"
    shared, plain = a("take(1)"), a("take(80)")
    mapped = a("take(66, 'mapped')")
    a("buffers[-1].unmap(); unmapped = buffers.pop()")
    context, _, *ranges = described = a(f"describe({plain + 70 * MIB})")
    assert (context, ranges) == (a("cuda.get('cuCtxGetCurrent')"), [plain, 80 * MIB] * 2)
    assert a(f"status_of(cuda.get, 'cuMemRetainAllocationHandle', {plain})") == api.INVALID_VALUE
    assert a(f"status_of(cuda.get, 'cuMemRetainAllocationHandle', {mapped})") == api.INVALID_VALUE

    handle = a(f"export({shared})")
    assert a(f"status_of(export, {plain})") == OUT_OF_MEMORY, "it would not fit into the booking"
    opened = b(f"open_exported({handle!r})")
    assert b(f"[open_exported({handle!r}), describe({opened})[-1]]") == [opened, MIB]
    forged = handle[:32] + "0" * 32 + handle[64:]
    assert b(f"status_of(open_exported, {forged!r})") == api.INVALID_HANDLE

    b("take(200)")
    assert cards.swapping("a").on_host >= 108 * MIB
    b(f"cuda.write({opened + 512}, b'from b'); cuda.synchronize()")
    b(f"[cuda.call('cuIpcCloseMemHandle', {opened}) for _ in range(2)]")
    assert a(f"describe({plain + 70 * MIB})") == described
    assert a(f"cuda.read({shared + 512}, 6).decode()") == "from b"
    assert a("unmapped.map_again(); unmapped.is_intact() and intact()")
    assert a("cuda.get('cuMemRetainAllocationHandle', unmapped.address + 65 * MIB) == unmapped.handle")


def test_a_swap_goes_on_during_a_capture_and_gives_way_to_a_kernel_that_waits(pair):
    cards, a, b = pair
    a("stream = cuda.create_stream(); take(190, stream=stream); flag, address = new_flag()")
    a("cuda.synchronize(); cuda.call('cuStreamBeginCapture_v2', stream, api.GLOBAL); buffers[0].write(7)")
    b("take(190)")
    assert cards.swapping("a").on_host
    a("graph = c_uint64(); cuda.call('cuStreamEndCapture', stream, byref(graph))")
    assert a(
        "cuda.call('cuGraphLaunch', cuda.get('cuGraphInstantiateWithFlags', graph, 0), stream); intact()"
    )

    a("cuda.launch(cuda.function(module, 'wait_for'), address, stream=stream); buffers[0].write(8)")
    b.tell("intact()")
    eventually(lambda: cards.swapping("a").stuck)
    assert (has_answered(b), cards.swapping("a").on_host) == (False, 0)
    a("cuda.launch(cuda.function(module, 'set_flag'), address)")
    assert answer(b)
    assert a("intact()")


def test_a_stopped_borrower_delays_only_borrowers_and_new_bookings(machine):
    cards = Cards(machine, 3 * 150 + 256 + MARGIN)
    actors = [cards.tenant(name, 150, 278) for name in "ab"] + [cards.tenant("running", 150)]
    a, b, running = (actor.started() for actor in actors)
    a("take(178)")
    b("take(178)")
    stop(a)
    stop(b)
    assert running("len(fill(2 * MIB))") == 25

    newcomer = cards.tenant("new", 128 + MARGIN)
    newcomer.tell("start(); len(fill(2 * MIB))")
    eventually(lambda: cards.swapping("a").stuck and cards.swapping("b").stuck)
    assert (has_answered(newcomer), cards.on_card(newcomer)) == (False, 0)
    b.process.send_signal(signal.SIGCONT)
    assert answer(newcomer) == 14 + MARGIN // 2
    assert cards.on_card() <= cards.size

    b.tell("intact()")
    eventually(lambda: cards.swapping("b").waiting)
    record = cards.state.record_path("b", cards.uuids[0])
    assert not records.supply_figure(record, cards.usage("b"), 0), "what is on its way in is not in NVML yet"
    eventually(lambda: cards.usage("b").seconds_idle == 0)
    a.kill()
    assert answer(b)


def test_a_tenant_that_is_stopped_in_the_middle_of_a_swap_costs_no_guarantee(machine):
    cards = Cards(machine, 2 * CONTEXT + 150 + 512)
    actors = [cards.tenant(name, CONTEXT, CONTEXT + 512) for name in "ab"] + [cards.tenant("running", 150)]
    a, b, running = (actor.started() for actor in actors)
    a("take(512)")
    b.tell("take(512) and intact()")
    eventually(lambda: cards.swapping("a").on_host)
    stop(a)
    assert running("len(fill(2 * MIB))") == 25
    a.process.send_signal(signal.SIGCONT)
    assert answer(b)

    a.tell("intact()")
    eventually(lambda: cards.swapping("a").bytes_in)
    a.kill()
    assert b("intact()")
    assert cards.on_card() == cards.size - CONTEXT


def test_a_call_that_comes_as_an_idle_tenant_leaves_does_not_make_it_count_as_busy(machine):
    cards = Cards(machine, 2 * CONTEXT + 512)
    a, b = (cards.tenant(name, CONTEXT, CONTEXT + 512).started() for name in "ab")
    a("take(512) and intact()")
    time.sleep(1.2)  # longer than the slowest swap out and back
    b.tell("take(512) and intact()")
    while not (cards.swapping("a").on_host or has_answered(b)):
        pass
    stop(a)
    a.tell("buffers[0].write(7); intact()")
    a.process.send_signal(signal.SIGCONT)
    assert [answer(a), answer(b), a("intact()")] == [True] * 3
    assert cards.busy_until("a") < time.monotonic() + 0.5


def test_an_idle_tenant_gives_all_that_is_lacking_even_if_it_takes_the_room_to_be_free(machine, tmp_path):
    """An old reading of the card misleads it for a moment. Without NVML it is misled for good."""
    cards = Cards(machine, 3 * CONTEXT + 256 + 160)
    Actor(machine, SWAP_ACTOR, machine.node.environment()).started()  # outside any tenant
    for name in "ab":
        cards.grant(name, Share(CONTEXT * MIB, swappable=256 * MIB))
        (cards.state.tenant_folder(name) / LIMITER.name).symlink_to(LIMITER)
    (blind := tmp_path / "blind").mkdir()
    (blind / "libnvidia-ml.so.1").touch()
    a = cards.process("a", LD_LIBRARY_PATH=f"{blind}:{machine.node.library_folder}").started()
    b = cards.process("b").started()
    a("[take(8) for _ in range(32)]")
    for _ in range(3):
        b.tell("(buffers or [take(8) for _ in range(32)]) and intact()")
        assert answer(b)
        assert cards.on_card() <= cards.size
        assert a("intact()")


def test_borrowers_leave_a_margin_for_what_the_driver_charges_to_nobody(machine):
    cards = Cards(machine, 3 * CONTEXT + 512)
    booked = cards.tenant("booked", CONTEXT)
    a, b = (cards.tenant(name, CONTEXT, CONTEXT + 256).started() for name in "ab")
    booked.started()
    for actor in (a, b):
        actor("[take(8) for _ in range(32)]")
    assert cards.size - 2 * MARGIN <= cards.on_card() <= cards.size - MARGIN


def test_memory_that_comes_back_while_the_room_is_counted_is_not_taken_for_an_outsiders(machine):
    cards = Cards(machine, 3 * CONTEXT + 128)
    Actor(machine, SWAP_ACTOR, machine.node.environment()).started()  # outside any tenant
    a, b = (cards.tenant(name, CONTEXT, CONTEXT + 128).started() for name in "ab")
    a("take(128)")
    b("take(128); buffers.pop().free()")
    assert cards.on_card(a) == CONTEXT

    def memory(_):
        assert a("intact()")
        return SimpleNamespace(used=cards.on_card() * MIB)

    listed = [GPUProcess(each.pid, cards.on_card(each) * MIB) for each in (a, b)]
    nvml = SimpleNamespace(processes=lambda _: listed, memory=memory)
    gpu = replace(GPUS[0], uuid=cards.uuids[0])
    (room,) = survey.rooms(nvml, [gpu], cards.state, Rules())
    assert room.outside == CONTEXT * MIB


def test_swaps_go_on_beside_a_higher_priority_that_never_pauses(machine):
    cards = Cards(machine, 3 * CONTEXT + 70)
    actors = [cards.tenant(name, CONTEXT, CONTEXT + 70, compute=20) for name in "ab"]
    high = cards.tenant("high", CONTEXT, priority=Priority.HIGH).started()
    for actor in actors:
        actor.started()("take(70)")
    high("keep_busy()")
    assert all(actor("intact()") for actor in actors)
    assert [cards.swapping(name).bytes_in for name in "ab"] == [70 * MIB] * 2


def test_in_its_turn_a_tenant_also_has_the_percent_of_one_that_waits_on_the_host(machine):
    cards = Cards(machine, 2 * CONTEXT + 32)
    a = cards.tenant("a", CONTEXT, CONTEXT + 32, compute=20).started()
    b = cards.tenant("b", CONTEXT, CONTEXT + 32, compute=35).started()
    for actor in (a, b):
        actor("take(32); keep_busy()")

    def in_turn(name):
        return cards.state.record_path(name, cards.uuids[0]).read_bytes()[153]

    eventually(lambda: (in_turn("a"), in_turn("b")) == (55, 0))
    eventually(lambda: (in_turn("a"), in_turn("b")) == (0, 55))
    assert cards.usage("b").share.compute == 35
    a.kill()
    eventually(lambda: not in_turn("b"))


def test_shareable_memory_that_could_never_be_shared_gives_only_what_is_needed(machine):
    cards = Cards(machine, 2 * CONTEXT + 256)
    a, b = (cards.tenant(name, CONTEXT, CONTEXT + 256).started() for name in "ab")
    a("take(256, 'exportable')")
    b("take(64)")
    assert 0 < cards.swapping("a").on_host < 256 * MIB
    assert a("intact()")


def test_top_and_the_metrics_show_what_has_moved(pair):
    cards, a, b = pair
    a("take(192)")
    b("take(192)")
    a("intact()")
    eventually(lambda: cards.swapping("a").swaps and not cards.swapping("a").waiting)

    def report(command):
        return cards.machine.node.run([*ALIQUOT, command, "--interval", "0.5"], check=True).stdout

    families = text_string_to_metric_families(report("metrics"))
    samples = [sample for family in families for sample in family.samples]
    found = {(each.name, each.labels.get("name")): each.value for each in samples}
    away = cards.swapping("b").on_host

    def metric(name):
        return [found.get((f"aliquot_tenant_{name}", tenant)) for tenant in ("a", "b", "ballast")]

    assert (metric("memory_swapped_bytes"), away >= 122 * MIB) == ([0, away, None], True)
    assert metric("memory_used_bytes")[:2] == [292 * MIB, 292 * MIB - away]
    assert metric("memory_booked_bytes") == [170 * MIB, 170 * MIB, None]
    assert metric("swaps_total") == [1, 0, None]
    assert metric("swap_wait_seconds_total")[0] == pytest.approx(cards.swapping("a").seconds_waited)

    stop(a)
    eventually(lambda: cards.swapping("a").stuck)
    text = report("top")
    assert (text.count("on the host, waited"), "for 1 swap\n" in text) == (2, True), text
    assert "cannot give memory back" in text


def test_a_running_tenant_takes_up_a_new_grant(pair):
    cards, a, b = pair
    a("take(200)")
    b("take(70)")
    smaller = Share(110 * MIB, 20, swappable=190 * MIB)
    cards.grant("a", smaller)
    eventually(lambda: cards.usage("a").share == smaller)
    assert cards.swapping("a").on_host == 0, "the room is still there"

    cards.grant("a", smaller := Share(110 * MIB, swappable=190 * MIB))
    cards.grant("b", Share(110 * MIB, swappable=190 * MIB))
    eventually(lambda: cards.usage("a").share == cards.usage("b").share == smaller)
    cards.leave(2 * 110 + 190)
    eventually(lambda: cards.on_card() <= 2 * 110 + 190)
    assert a("intact()")
    assert b("intact()")
    assert cards.on_card() <= 2 * 110 + 190


def test_access_by_another_gpu_comes_back_with_the_memory(machine_with):
    cards = Cards(machine_with("2xT4"), 2 * CONTEXT + 64)
    a, b = (cards.tenant(name, CONTEXT, CONTEXT + 64) for name in "ab")
    a("start(1); peer = cuda.get('cuCtxGetCurrent'); take(20); start(0)")
    a("cuda.call('cuCtxEnablePeerAccess', peer, 0); cuda.open_context(1); take(20)")
    b("start(1); take(64)")
    assert cards.swapping("a", gpu=1).on_host == 40 * MIB
    access = "cuda.get('cuMemGetAccess', byref(api.Location(api.ON_DEVICE, 0)), each.address)"
    assert a(f"[{access} for each in buffers]") == [3, 3]


def test_a_context_starts_while_a_thread_is_stuck_on_another_gpu(machine_with):
    a = Cards(machine_with("2xT4"), 400).tenant("a", CONTEXT, CONTEXT + 128).started()
    assert a("full = FullStream(); cuda.open_context(1); full.stands()")


@pytest.mark.parametrize("seed", os.environ.get("ALIQUOT_SWAP_SEEDS", "1").split())
def test_nothing_is_lost_by_tenants_that_use_memory_at_random(machine_with, seed):
    cards = Cards(machine_with("2xT4"), 4 * 200 + 330)
    names = ("one", "two", "killed")
    for name, booked in zip(names, (200, 400, 200), strict=True):
        cards.grant(name, Share(booked * MIB, swappable=330 * MIB))
        (cards.state.tenant_folder(name) / LIMITER.name).symlink_to(LIMITER)
    layout = [("one", [0, 0, 1]), ("two", [0, 1]), ("two", [1, 0]), ("killed", [1, 0, 0])]
    *actors, killed = everyone = [cards.process(name) for name, _ in layout]
    cards.leave(800 + 330)
    for number, (actor, (_, devices)) in enumerate(zip(everyone, layout, strict=True)):
        actor(f"begin_walks('{seed} {number}', 140 * MIB, {devices})")

    def swaps():
        return min(cards.swapping(name).swaps for name in names[:2])

    eventually(lambda: swaps() >= 3 and cards.swapping("killed").on_host, 120)
    killed.kill()
    assert [actor("end_walks()") for actor in actors] == [[True] * 3, [True] * 2, [True] * 2]


def test_ranks_that_wait_for_each_other_take_turns_with_other_such_ranks(machine_with, tmp_path):
    cards = Cards(machine_with("2xT4"), 2 * CONTEXT + 64)
    ranks = []
    for name in "ab":
        cards.grant(name, Share(CONTEXT * MIB, swappable=64 * MIB))
        (cards.state.tenant_folder(name) / LIMITER.name).symlink_to(LIMITER)
        (tmp_path / name).touch()
        ranks += [(name, rank, cards.process(name, CUDA_VISIBLE_DEVICES=str(rank))) for rank in (0, 1)]
    for _, _, actor in ranks:
        actor("start(); take(64)")
    for name, rank, actor in ranks:
        actor(f"keep_meeting({str(tmp_path / name)!r}, {rank})")
    eventually(lambda: all(cards.swapping(name).swaps >= 2 for name in "ab"), 120)
    for _, _, actor in ranks:
        actor("before = meetings")
        eventually(lambda actor=actor: actor("meetings > before"), 120)


def test_run_books_one_headroom_for_all(machine):
    rules = machine.node.root / "etc/aliquot/rules.yaml"
    rules.parent.mkdir(parents=True, exist_ok=True)
    rules.write_text("kind: MachineRules\nswap: 20Gi\n")
    (share,) = machine.state.grant_of(machine.run("--memory 1g --memory-limit 90%").tenant).shares.values()
    assert (share.memory_request, share.memory_limit > 13000 * MIB) == (1024 * MIB, True)

    def refusal(*arguments):
        result = machine.node.run([*ALIQUOT, "run", *arguments, "--", "true"])
        return result.returncode, result.stderr

    assert refusal("--memory", "200m", "--memory-limit", "4g") == (0, "")
    status, text = refusal("--memory", "200m", "--memory-limit", "10g")
    assert (status, "of host memory is left to swap to" in text) == (75, True)
    status, text = refusal("--memory", "2g")
    assert (status, "is kept for memory limits" in text) == (75, True)


def test_the_benchmark_finds_the_same_results_across_swaps(machine, tmp_path):
    flags = ["--swaps=10", "--patience=5", f"--output={tmp_path}/found"]
    result = machine.node.run([sys.executable, "-m", "bench.swap", "driver", *flags], cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    found = json.loads((tmp_path / "found").read_text())["driver"]
    assert (found["same_as_bare_without_swaps"], found["same"], found["swaps"] >= 9) == (True, True, True)
