"""Who goes next on one machine: a pure function of the line, the GPUs and the rules.

The person who holds least goes first, and of equals the one who has had least lately. A job that does not fit
keeps the GPUs that are closest to having room for it. Later jobs start there only if they cannot delay it.
"""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from aliquot.core.allocations import Allocation
from aliquot.core.gpus import Links
from aliquot.core.shares import Share
from aliquot.limiter import room
from aliquot.limiter.holdings import Holding, held_by, held_by_person, least_size, size_on
from aliquot.limiter.line import Waiter
from aliquot.limiter.room import Room
from aliquot.limiter.rules import Rules
from aliquot.limiter.state import Tenant

SECONDS_PER_GPU = 4 * 3600
"""The wait that makes up for holding one GPU more, so that holding a little never means waiting for ever."""
SECONDS_FOR_PAST_USE = SECONDS_PER_GPU // 8
"""The wait that makes up for having had all that the people in the line have had lately."""


@dataclass
class Plan:
    """What would happen if every waiter looked now. All keys are waiters' IDs."""

    order: list[Waiter] = field(default_factory=list)
    starts: dict[str, dict[str, Share]] = field(default_factory=dict)
    over_ceiling: set[str] = field(default_factory=set)
    keeps_until: float = math.inf
    """When time alone may first make a job keep other GPUs."""


def _since(tenant: Tenant, moment: float) -> bool:
    return tenant.started is not None and tenant.started > moment


def _would_delay(newcomer: Tenant, waiter: Waiter, card: Room) -> bool:
    """Whether the waiter could start later for it, however long each tenant runs."""
    uuid = card.gpu.uuid
    if waiter.wish.shares[uuid].memory_request and not newcomer.allocation.shares[uuid].memory_request:
        return True
    earlier = [tenant for tenant in card.tenants if not _since(tenant, waiter.counted_from)]
    later = [tenant for tenant in card.tenants if _since(tenant, waiter.counted_from)]
    # If it must wait for earlier tenants anyway, it is enough that it fits once those have ended.
    staying = card.tenants if card.with_tenants(earlier).fits(waiter.wish) else later
    return not card.with_tenants([*staying, newcomer]).fits(waiter.wish)


class _Planner:
    def __init__(self, rooms: Sequence[Room], rules: Rules, links: Callable[[], Links], now: float) -> None:
        self.rooms = {each.gpu.uuid: each for each in rooms}
        self.rules, self.links, self.now = rules, links, now
        self.held = held_by_person(rooms)
        self.kept_for: dict[str, list[Waiter]] = defaultdict(list)
        self.keeping: dict[int, list[room.Wish]] = defaultdict(list)
        self.plan = Plan()

    def _cards(self, waiter: Waiter) -> list[Room]:
        return [self.rooms[uuid] for uuid in waiter.wish.shares if uuid in self.rooms]

    def _size(self, shares: dict[str, Share]) -> Holding:
        return sum((size_on(self.rooms[uuid], share) for uuid, share in shares.items()), Holding())

    def _as_tenant(self, waiter: Waiter, shares: dict[str, Share]) -> Tenant:
        allocation = Allocation(
            waiter.id, waiter.name, shares, waiter.wish.isolation, group=waiter.wish.group
        )
        return Tenant(allocation, {}, waiter.owner, self.now)

    def _is_open_to(self, waiter: Waiter, card: Room) -> bool:
        if not card.fits(waiter.wish):
            return False
        newcomer = self._as_tenant(waiter, waiter.wish.shares)
        return not any(_would_delay(newcomer, ahead, card) for ahead in self.kept_for[card.gpu.uuid])

    def _keep_cards_for(self, waiter: Waiter) -> None:
        wish = waiter.wish
        # A sweep keeps room for one job at a time, or it would close every GPU to small jobs.
        if wish in self.keeping[waiter.owner]:
            return
        self.keeping[waiter.owner].append(wish)
        # A server or a notebook may never end. In time it is older than this, and passing jobs are not.
        long_ago = (waiter.counted_from + self.now) / 2
        for tenant in (each for card in self._cards(waiter) for each in card.tenants):
            if tenant.started is not None and tenant.started > long_ago:
                self.plan.keeps_until = min(self.plan.keeps_until, 2 * tenant.started - waiter.counted_from)

        def remoteness(card: Room) -> tuple[bool, int, float]:
            lasting = card.with_tenants(each for each in card.tenants if not _since(each, long_ago))
            taken = sum(held_by(each, card).gpus for each in card.tenants)
            return not lasting.fits(wish), len(self.kept_for[card.gpu.uuid]), 0 if card.fits(wish) else taken

        # Keeping a GPU is no use if programs outside any tenant leave too little of it.
        possible = [card for card in self._cards(waiter) if card.with_tenants(()).fits(wish)]
        if len(possible) >= wish.count:
            for card in sorted(possible, key=remoteness)[: wish.count]:
                self.kept_for[card.gpu.uuid].append(waiter)

    def serve(self, waiter: Waiter, least: Holding) -> bool:
        """Starts the waiter if it may start, and otherwise keeps room for it."""
        ceiling, held, wish = self.rules.ceiling_of(waiter.owner), self.held[waiter.owner], waiter.wish
        if not ceiling.allows(held + least):
            self.plan.over_ceiling.add(waiter.id)
            return False
        cards = [card for card in self._cards(waiter) if self._is_open_to(waiter, card)]
        if len(cards) >= wish.count:
            shares = room.choose(cards, wish, self.links() if 1 < wish.count < len(cards) else {})
            if not ceiling.allows(held + self._size(shares)):
                # The same share is a smaller part of a larger GPU.
                cards.sort(key=lambda card: size_on(card, wish.shares[card.gpu.uuid]))
                shares = room.choose(cards[: wish.count], wish, {})
            if ceiling.allows(held + self._size(shares)):
                self._start(waiter, shares)
                return True
        self._keep_cards_for(waiter)
        return False

    def _start(self, waiter: Waiter, shares: dict[str, Share]) -> None:
        self.plan.starts[waiter.id] = shares
        self.held[waiter.owner] += self._size(shares)
        tenant = self._as_tenant(waiter, shares)
        for uuid in shares:
            self.rooms[uuid] = self.rooms[uuid].with_tenants([*self.rooms[uuid].tenants, tenant])


def plan(
    waiters: Iterable[Waiter],
    rooms: Sequence[Room],
    rules: Rules,
    links: Callable[[], Links],
    now: float,
    recent: Mapping[int, float] | None = None,
) -> Plan:
    """`links` is called only where there is a choice among several GPUs, since it takes the driver long.

    `recent` is how much each person has booked lately, in any unit.
    """
    planner = _Planner(rooms, rules, links, now)
    queues: dict[int, deque[Waiter]] = defaultdict(deque)
    for waiter in sorted(waiters, key=lambda waiter: (waiter.since, waiter.id)):
        queues[waiter.owner].append(waiter)
    # A person's jobs that are ahead count as held, so that people alternate down the line.
    ahead = {owner: planner.held[owner].gpus for owner in queues}
    had = {owner: (recent or {}).get(owner, 0) for owner in queues}
    delay = {owner: SECONDS_FOR_PAST_USE * own / (sum(had.values()) or 1) for owner, own in had.items()}
    served: set[int] = set()

    def rank(owner: int) -> tuple[float, float, int]:
        first = queues[owner][0]
        waited_from = now if owner in served else first.counted_from
        return waited_from + delay[owner] + ahead[owner] * SECONDS_PER_GPU, first.since, owner

    heap = sorted(map(rank, queues))
    while heap:
        *_, owner = heapq.heappop(heap)
        planner.plan.order.append(waiter := queues[owner].popleft())
        if not waiter.stopped:
            least = least_size(waiter.wish, rooms)
            if planner.serve(waiter, least):
                served.add(owner)
            ahead[owner] += 0 if waiter.id in planner.plan.over_ceiling else least.gpus
        if queues[owner]:
            heapq.heappush(heap, rank(owner))
    return planner.plan
