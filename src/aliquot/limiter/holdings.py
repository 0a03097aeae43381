"""How much of a machine a person holds, which decides both their ceiling and their place in the line."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from aliquot.core.shares import Share
from aliquot.limiter.room import Room, Wish
from aliquot.limiter.state import Tenant


@dataclass(frozen=True, order=True)
class Holding:
    """Shares on any GPUs, added up."""

    gpus: float = 0
    """Each share counts as its part of the GPU's memory or of its time, whichever is larger."""
    memory: int = 0

    def __add__(self, other: "Holding") -> "Holding":
        return Holding(self.gpus + other.gpus, self.memory + other.memory)


def size_on(card: Room, share: Share, in_use: int = 0) -> Holding:
    """A memory limit counts in full, as in a quota, since the tenant can take all of it at will."""
    memory = max(share.most_memory, in_use)
    return Holding(max(memory / card.device.memory, share.compute / 100), memory)


def held_by(tenant: Tenant, card: Room) -> Holding:
    """A tenant that has booked no memory holds what it uses."""
    share = tenant.allocation.shares[card.gpu.uuid]
    return size_on(card, share, 0 if share.memory_request else tenant.held_on(card.gpu.uuid))


def held_by_person(rooms: Iterable[Room]) -> defaultdict[int | None, Holding]:
    held: defaultdict[int | None, Holding] = defaultdict(Holding)
    for card in rooms:
        for tenant in card.tenants:
            held[tenant.owner] += held_by(tenant, card)
    return held


def least_size(wish: Wish, rooms: Iterable[Room]) -> Holding:
    """What the wish comes to on the GPUs where that is least."""
    sizes = sorted(
        size_on(card, wish.shares[card.gpu.uuid]) for card in rooms if card.gpu.uuid in wish.shares
    )
    return sum(sizes[: wish.count], Holding())
