"""When the watcher may sleep, and whom it rings. Every GPU here has 16 GiB."""

import math
from dataclasses import replace

import pytest

from aliquot.core.quantities import GIB
from aliquot.limiter import forecast, order
from aliquot.limiter.admission import Outlook
from aliquot.limiter.records import Usage
from aliquot.limiter.rules import Ceiling, Rules
from tests.unit.limiter.lab import ANN, BOB, CAT, GPUS, NOW, rooms, tenant, waiter


def outlook(tenants, waiters, gpus=1, outside=0, ceiling=None, recent=None):
    rules = Rules(everyone=Ceiling(gpus=ceiling))

    def plan_for(cards, recent):
        return order.plan(waiters, cards, rules, dict, NOW, recent)

    cards = [replace(card, outside=outside * GIB) for card in rooms(tenants, gpus)]
    return Outlook(cards, None, plan_for(cards, recent), recent or {}, plan_for)


def unbooked(owner, gib):
    share = (loose := tenant(owner, 0)).allocation.shares[GPUS[0].uuid]
    return replace(loose, usage={GPUS[0].uuid: Usage(share, (), gib * GIB, 0, 0, 0, None)})


LARGE, SMALL = waiter("large", ANN, 13, waited=60), waiter("small", BOB, 4)
SLEEPS = {
    "bookings leave no room": (outlook([tenant(CAT, 13)], [LARGE, SMALL]), math.inf),
    "nor would they without the outsider": (outlook([tenant(CAT, 13)], [SMALL], outside=2), math.inf),
    "only a stopped job fits": (outlook([], [replace(SMALL, stopped=True)]), math.inf),
    "a job is about to start": (outlook([], [SMALL]), 0),
    "an outsider is in the way": (outlook([], [SMALL], outside=13), 0),
    "an outsider that frees a little lets a later job in": (
        outlook([tenant(CAT, 10)], [LARGE, SMALL], outside=5),
        0,
    ),
    "a tenant without a booking is in the way": (outlook([unbooked(CAT, 13)], [SMALL]), 0),
    "such a tenant fills its owner's ceiling": (outlook([unbooked(BOB, 6)], [SMALL], ceiling=0.5), 0),
    "room is kept, and the order may drift": (outlook([tenant(CAT, 10)], [LARGE, SMALL]), 60),
    "a passing tenant is about to count as lasting": (
        outlook([tenant(CAT, 10, age=25)], [LARGE, SMALL]),
        10,
    ),
}


@pytest.mark.parametrize(("seen", "seconds"), SLEEPS.values(), ids=SLEEPS)
def test_how_long_a_plan_holds(seen, seconds):
    assert forecast.holds_until(seen, NOW) - NOW == seconds


SHORTFALLS = {
    "the smallest job counts": (outlook([], [LARGE, SMALL], outside=13), [1]),
    "a stopped one does not": (outlook([], [LARGE, replace(SMALL, stopped=True)], outside=13), [10]),
    "a tenant without a booking": (outlook([unbooked(CAT, 14)], [SMALL]), [2]),
    "freeing would not help": (outlook([tenant(CAT, 13)], [SMALL], outside=2), []),
}


@pytest.mark.parametrize(("seen", "gib"), SHORTFALLS.values(), ids=SHORTFALLS)
def test_how_much_memory_must_be_freed(seen, gib):
    assert [short / GIB for short in forecast.shortfalls(seen).values()] == gib


HEIRS = {
    "all who fit": (outlook([tenant(CAT, 16)], [waiter("half", ANN, 8), SMALL]), {"half", "small"}),
    "one who is not first": (
        outlook(
            [tenant(CAT, 16), tenant(CAT, 16, on=1)], [waiter("first", ANN, 16, 60, among=[1]), SMALL], 2
        ),
        {"small"},
    ),
    "one who needs the neighbour to end too": (
        outlook(
            [tenant(CAT, 8), tenant(BOB, 8), tenant(CAT, 16, on=1)],
            [waiter("first", ANN, 16, 60, among=[1]), waiter("whole", ANN, 16, among=[0])],
            2,
        ),
        {"whole"},
    ),
    "one who needs two GPUs": (
        outlook([tenant(CAT, 16), tenant(BOB, 16, on=1)], [waiter("both", ANN, 16, count=2)], 2),
        {"both"},
    ),
}


@pytest.mark.parametrize(("seen", "expected"), HEIRS.values(), ids=HEIRS)
def test_who_is_rung_when_the_first_tenant_ends(seen, expected):
    assert {each.id for each in forecast.heirs(seen, seen.rooms[0].tenants[0])} == expected


@pytest.mark.parametrize(
    ("rival_had", "heir", "seconds"), [(0, "other", math.inf), (20, "large", 0), (600, "large", 300)]
)
def test_a_tenants_owner_is_its_heir_only_until_they_have_had_more_than_a_rival(rival_had, heir, seconds):
    seen = outlook(
        [own := tenant(ANN, 16)], [LARGE, waiter("other", BOB, 16)], recent={ANN: 5, BOB: rival_had}
    )
    (next_up,) = forecast.heirs(seen, own)
    assert (next_up.id, forecast.heirs_last(seen, own, [next_up])) == (heir, seconds)
