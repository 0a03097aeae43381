"""Who goes next. Every GPU here has 16 GiB."""

import random
from dataclasses import replace

import pytest

from aliquot.core.allocations import Allocation
from aliquot.core.gpus import Link, PCIPath
from aliquot.core.quantities import GIB, MIB
from aliquot.core.shares import Share
from aliquot.limiter import order, room
from aliquot.limiter.line import Waiter
from aliquot.limiter.room import Room, room_on
from aliquot.limiter.rules import Ceiling, Rules
from aliquot.limiter.state import Tenant
from tests.unit.limiter.lab import ANN, BOB, CAT, GPUS, NOW, plan, rooms, tenant, waiter

HOUR = 3600


def gpus_of(shares):
    return [gpu.index for gpu in GPUS if gpu.uuid in shares]


CASES = {
    "who holds least goes first, even if they came later": (
        [tenant(ANN, 8)],
        [waiter("ann", ANN, 8, waited=60), waiter("bob", BOB, 8)],
        ["bob"],
    ),
    "of equals, who was served last goes last": (
        [],
        [waiter("ann", ANN, 16, waited=60, counted_from=NOW - 1), waiter("bob", BOB, 16)],
        ["bob"],
    ),
    "a long wait makes up for holding a little": (
        [tenant(ANN, 2)],
        [waiter("ann", ANN, 14, waited=HOUR), waiter("bob", BOB, 14)],
        ["ann"],
    ),
    "one person's jobs keep their order": (
        [],
        [waiter("second", ANN, 16, waited=5), waiter("first", ANN, 16, waited=6)],
        ["first"],
    ),
    "a small job fills a gap that the large one will not need": (
        [tenant(CAT, 10)],
        [waiter("large", ANN, 12, waited=60), waiter("small", BOB, 4)],
        ["small"],
    ),
    "but not one that it will": (
        [tenant(CAT, 10)],
        [waiter("large", ANN, 13, waited=60), waiter("small", BOB, 4)],
        [],
    ),
    "gaps that were filled before count": (
        [tenant(CAT, 8), tenant(CAT, 3, age=30)],
        [waiter("large", ANN, 12, waited=60), waiter("small", BOB, 2)],
        [],
    ),
    "nothing refills the room when only such jobs are in the way": (
        [tenant(CAT, 4), tenant(CAT, 4, age=30)],
        [waiter("large", ANN, 10, waited=60), waiter("small", BOB, 2)],
        [],
    ),
    "a job that books no memory could take any of it": (
        [tenant(CAT, 10)],
        [waiter("large", ANN, 12, waited=60), waiter("loose", BOB, 0)],
        [],
    ),
    "a stopped waiter holds nobody up": (
        [],
        [waiter("stopped", ANN, 16, waited=60, stopped=True), waiter("bob", BOB, 16)],
        ["bob"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_on_one_gpu(case):
    tenants, waiters, starting = CASES[case]
    assert list(plan(tenants, waiters).starts) == starting


@pytest.mark.parametrize(
    ("tenants", "waited", "first"),
    [([], 60, "bob"), ([tenant(BOB, 4)], 60, "ann"), ([], HOUR, "ann")],
    ids=["of equals", "but holding less counts for more", "and so does a long wait"],
)
def test_who_has_had_least_lately_goes_first(tenants, waited, first):
    waiters = [waiter("ann", ANN, 12, waited=waited), waiter("bob", BOB, 12)]
    planned = order.plan(waiters, rooms(tenants, 1), Rules(), dict, NOW, {ANN: 1e9, CAT: 1e12})
    assert list(planned.starts) == [first]


def test_people_alternate_down_the_line():
    waiters = [
        waiter(f"{who}{n}", who, 16, waited=5000 - who - n / 10) for who in (ANN, BOB) for n in range(3)
    ]
    assert [each.owner for each in plan([tenant(CAT, 16)], waiters).order] == [ANN, BOB] * 3


def test_a_job_on_several_gpus_keeps_a_free_one_and_leaves_the_rest_open():
    tenants = [tenant(CAT, 4, on=1), tenant(CAT, 8, on=2)]
    starts = plan(tenants, [waiter("pair", ANN, 16, waited=60, count=2), waiter("small", BOB, 4)], 3).starts
    assert {name: gpus_of(shares) for name, shares in starts.items()} == {"small": [2]}


def test_no_room_is_kept_where_a_program_outside_is_in_the_way():
    waiters = [waiter("whole", ANN, 16, waited=60), waiter("small", BOB, 4)]
    assert list(order.plan(waiters, [Room(GPUS[0], outside=GIB)], Rules(), dict, NOW).starts) == ["small"]


@pytest.mark.parametrize(("mib", "starts"), [(4, True), (32, True), (33, False)])
def test_an_idle_display_server_does_not_keep_out_a_job_for_a_whole_gpu(mib, starts):
    card = room_on(GPUS[0], mib * MIB, [])
    assert bool(order.plan([waiter("whole", ANN, 16)], [card], Rules(), dict, NOW).starts) == starts


def test_a_job_over_its_owners_ceiling_waits_and_keeps_no_room():
    rules = Rules(users={ANN: Ceiling(gpus=1)})
    waiters = [waiter("ann", ANN, 16, waited=9 * HOUR), waiter("bob", BOB, 16)]
    outcome = plan([tenant(ANN, 4)], waiters, 2, rules)
    assert (list(outcome.starts), outcome.over_ceiling) == (["bob"], {"ann"})


def test_a_memory_limit_counts_against_the_ceiling():
    elastic = {GPUS[0].uuid: Share(GIB, swappable=5 * GIB)}
    asker = Waiter("ann", ANN, room.Wish(1, elastic), NOW, NOW)
    running = Tenant(Allocation("t", "", elastic), {}, ANN, NOW)
    for ceiling in (Ceiling(gpus=0.5), Ceiling(memory=8 * GIB)):
        assert list(plan([], [asker], rules=Rules(everyone=ceiling)).starts) == ["ann"]
        assert plan([running], [asker], rules=Rules(everyone=ceiling)).over_ceiling == {"ann"}


def test_linked_gpus_are_preferred_to_idle_ones():
    links = {frozenset((one.uuid, other.uuid)): Link(0, PCIPath.SAME_CPU) for one in GPUS for other in GPUS}
    wish, cards = waiter("pair", ANN, 4, count=2).wish, rooms([tenant(BOB, 4, on=1)], 4)
    assert gpus_of(room.choose(cards, wish, links)) == [0, 2]
    links[frozenset((GPUS[1].uuid, GPUS[3].uuid))] = Link(4, PCIPath.CROSS_CPU)
    assert gpus_of(room.choose(cards, wish, links)) == [1, 3]


@pytest.mark.parametrize("seed", range(5))
def test_a_large_job_starts_despite_a_notebook_and_an_endless_stream_of_small_ones(seed):
    """Its owner holds the notebook, and so always more than the newcomers who own the stream."""
    chance, now = random.Random(seed), NOW
    large, running = waiter("large", ANN, 16, count=2), [(tenant(ANN, 1), float("inf"))]
    for newcomer in range(2000, 2400):
        small = waiter("small", newcomer, chance.choice((2, 4, 8)), waited=NOW - now)
        starts = plan([each for each, _ in running], [large, small], 3, now=now).starts
        if "large" in starts:
            assert gpus_of(starts["large"]) == [1, 2]
            return
        if shares := starts.get("small"):
            started = tenant(newcomer, 0, age=NOW - now)
            started = replace(started, allocation=replace(started.allocation, shares=shares))
            running.append((started, now + chance.uniform(60, 600)))
        assert all(card.device.booked.memory <= 16 * GIB for card in rooms([each for each, _ in running], 3))
        now += 30
        running = [(each, end) for each, end in running if end > now]
    pytest.fail("it starved")
