"""What is left of a GPU beside the tenants of one machine, and which GPUs a share should go to."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, islice

import msgspec

from aliquot.core import mps
from aliquot.core.allocations import Isolation, Server
from aliquot.core.errors import AliquotError, InputError
from aliquot.core.gpus import GPU, Links
from aliquot.core.quantities import MIB, format_memory
from aliquot.core.room import DeviceState, Tolerance, shortage
from aliquot.core.shares import UNLIMITED, Amount, Request, Share
from aliquot.limiter.grant_files import NO_SWAP_UNDER_MPS
from aliquot.limiter.state import Tenant

_MOST_SETS_COMPARED = 20_000
_OVERLOOKED = 32 * MIB
"""An idle display server holds a few MiB of every card, for which a job of 100% would wait for ever."""


class NoRoomError(AliquotError):
    """The share cannot start now, but could once others have ended. Commands exit with status 75."""

    exit_status = os.EX_TEMPFAIL


class Wish(msgspec.Struct, frozen=True):
    """A request as it comes out on this machine: any `count` of these GPUs, all or none."""

    count: int
    shares: dict[str, Share]
    """By UUID, what it would book on each GPU that it may use."""
    isolation: Isolation = Isolation.LIMITER
    group: str = ""

    def describe(self) -> str:
        share = next(iter(self.shares.values()))
        asked = [format_memory(share.memory_request)] if share.memory_request else []
        asked += [f"a limit of {format_memory(share.most_memory)}"] * bool(share.swappable)
        asked += [f"{share.compute}% compute"] if share.compute else []
        return (" and ".join(asked) or "any size") + f" on each of {self.count} GPUs" * (self.count > 1)


@dataclass(frozen=True)
class Room:
    """One GPU with the tenants that are on it."""

    gpu: GPU
    tenants: tuple[Tenant, ...] = ()
    outside: int = 0
    """The memory that programs outside any tenant hold, MPS servers included."""
    in_servers: int = 0
    swap_space: int = UNLIMITED
    """The host memory for swapping, less what is booked on the other GPUs."""

    @cached_property
    def device(self) -> DeviceState:
        """A tenant takes up its share, or what it holds and cannot swap out if that is more."""
        uuid = self.gpu.uuid
        amounts = (
            tenant.allocation.shares[uuid].amount.peak(Amount(_immovable(tenant, uuid)))
            for tenant in self.tenants
        )
        return DeviceState(
            uuid,
            self.gpu.name,
            _capacity(self.gpu),
            booked=sum(amounts, Amount()),
            unmanaged_memory=self.outside,
            tolerance=Tolerance.NEVER,
            exclusive_compute=False,
            swap_space=self.swap_space,
        )

    def device_for(self, wish: Wish) -> DeviceState:
        """An MPS server's room is set aside whether or not it has started."""
        servers = {tenant.allocation.server for tenant in self.tenants} - {None}
        if wish.isolation is Isolation.MPS:
            servers.add(Server(wish.group, (self.gpu.uuid,) * wish.count))
        set_aside = len(servers) * mps.SERVER_MIB * MIB
        return msgspec.structs.replace(
            self.device,
            server_memory=set_aside,
            unmanaged_memory=max(self.outside - min(self.in_servers, set_aside), 0),
            # Each of the wish's GPUs needs as much of what is left.
            swap_space=self.device.booked.host_memory + self.device.free_swap_space // wish.count,
        )

    def with_tenants(self, tenants: Iterable[Tenant]) -> "Room":
        """The room as it would be with these in place of its own."""
        return replace(self, tenants=tuple(tenants))

    def suits(self, wish: Wish) -> bool:
        """An earlier release's clients of MPS take no turns, so only others under MPS can join them."""
        old = any(tenant.allocation.mps and not tenant.allocation.group for tenant in self.tenants)
        return not old or wish.isolation is Isolation.MPS

    def has_group(self, group: str) -> bool:
        return bool(group) and any(tenant.allocation.group == group for tenant in self.tenants)

    def fits(self, wish: Wish) -> bool:
        """A program that books no memory still needs some to be free."""
        if (share := wish.shares.get(self.gpu.uuid)) is None or not self.suits(wish):
            return False
        return shortage(self.device_for(wish), share.amount.peak(Amount(memory=1))) is None

    def describe(self, wish: Wish) -> str:
        names = ", ".join(repr(tenant.allocation.name) for tenant in self.tenants)
        device, beside = self.device_for(wish), f", beside {names}" if names else ""
        if headroom := device.booked.headroom:
            beside += f". {format_memory(headroom)} more is kept for memory limits, which all may share"
        if wish.shares.get(self.gpu.uuid, Share()).swappable > device.free_swap_space:
            beside += f". Only {format_memory(device.free_swap_space)} of host memory is left to swap to"
        return (
            f"  GPU {self.gpu.index} ({self.gpu.name}) has {format_memory(device.free_memory)} "
            f"and {device.free_compute}% compute free{beside}"
        )


def _immovable(tenant: Tenant, uuid: str) -> int:
    return tenant.held_on(uuid) - (usage.swapping.movable if (usage := tenant.usage.get(uuid)) else 0)


def _capacity(gpu: GPU) -> int:
    return gpu.usable_memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def share_for(request: Request, gpu: GPU, isolation: Isolation) -> Share:
    """The share is never whole, since nothing keeps other programs off the card."""
    memory = request.memory_on(_capacity(gpu) - (mps.SERVER_MIB * MIB if isolation is Isolation.MPS else 0))
    memory = max(memory, MIB if request.memory_percent else 0)
    limit = memory
    if request.memory_limit or request.memory_limit_percent:
        if not memory:
            raise InputError("--memory-limit needs --memory, which is the part that always stays on the GPU")
        if (limit := request.memory_limit_on(_capacity(gpu))) < memory:
            raise InputError(
                f"a memory limit of {format_memory(limit)} is below the booking of {format_memory(memory)}: "
                "raise --memory-limit, or lower --memory"
            )
    if limit > memory and isolation is Isolation.MPS:
        raise InputError(NO_SWAP_UNDER_MPS)
    return Share(memory, request.compute, request.burst, request.priority, swappable=limit - memory)


def wish_for(request: Request, gpus: Sequence[GPU], isolation: Isolation, group: str = "") -> Wish:
    """Raises InputError if it would not fit even on an empty machine."""
    if request.gpus > len(gpus):
        raise InputError(
            f"{request.gpus} GPUs were asked for, and only {len(gpus)} can be used: ask for fewer"
        )
    wish = Wish(
        request.gpus, {gpu.uuid: share_for(request, gpu, isolation) for gpu in gpus}, isolation, group
    )
    refuse_impossible(wish, gpus)
    return wish


def refuse_impossible(wish: Wish, gpus: Iterable[GPU]) -> None:
    """Raises InputError if the wish would not fit even on an empty machine."""
    empty = [Room(gpu) for gpu in gpus]
    if sum(room.fits(wish) for room in empty) < wish.count:
        raise InputError(
            f"a share of {wish.describe()} does not fit, even with no other tenant:",
            *(room.describe(wish) for room in empty),
            "Ask for less.",
        )


def room_on(gpu: GPU, used_on_card: int, tenants: Iterable[Tenant], in_servers: int = 0) -> Room:
    here = tuple(tenant for tenant in tenants if gpu.uuid in tenant.allocation.shares)
    outside = used_on_card - sum(tenant.held_on(gpu.uuid) for tenant in here)
    return Room(gpu, here, outside if outside > _OVERLOOKED else 0, in_servers)


def find_gpu(gpus: Sequence[GPU], wanted: str) -> GPU:
    """The GPU that an index, a UUID or the start of a UUID names. Raises InputError unless there is one."""
    text = wanted.strip().lower()
    if text.isdecimal() and len(text) < 4:
        matches = [gpu for gpu in gpus if gpu.index == int(text)]
    else:
        start = "gpu-" + text.removeprefix("gpu-")
        matches = [gpu for gpu in gpus if len(start) > 4 and gpu.uuid.lower().startswith(start)]
    if len(matches) != 1:
        listing = [f"  {gpu.index}  {gpu.uuid}  {gpu.name}" for gpu in gpus]
        raise InputError(
            f"{wanted!r} names {'several GPUs' if matches else 'no GPU'}. Give one of these:", *listing
        )
    return matches[0]


def choose(fitting: Sequence[Room], wish: Wish, links: Links) -> dict[str, Share]:
    """The best-linked GPUs, and of equals the least busy: on one machine nothing is gained by crowding.

    A card where its overlap group is comes first. They come in the order in which the wish names them.
    """

    def distance(rooms: tuple[Room, ...]) -> tuple[int, ...]:
        pairs = (frozenset((one.gpu.uuid, other.gpu.uuid)) for one, other in combinations(rooms, 2))
        joined = [links[pair] for pair in pairs if pair in links]
        return (
            -sum(link.nvlinks for link in joined),
            len({room.gpu.name for room in rooms}),
            -sum(link.pci for link in joined),
        )

    ranked = sorted(fitting, key=lambda room: (not room.has_group(wish.group), _busyness(room)))
    sets = combinations(ranked, wish.count)
    chosen = {room.gpu.uuid for room in min(islice(sets, _MOST_SETS_COMPARED), key=distance)}
    return {uuid: share for uuid, share in wish.shares.items() if uuid in chosen}


def _busyness(room: Room) -> tuple[int, ...]:
    return len(room.tenants), -room.device.free_compute, -room.device.free_memory, room.gpu.index


def refusal(rooms: Sequence[Room], wish: Wish, patience: str) -> NoRoomError:
    """For a wish that too few of the rooms fit. `patience` is the last advice, such as "add --wait"."""
    rooms = [room for room in rooms if room.gpu.uuid in wish.shares]
    if sum(room.suits(wish) for room in rooms) >= wish.count:
        problem, fix = f"a share of {wish.describe()} does not fit:", "Ask for less"
    else:
        problem = "tenants that an earlier release started with --mps take no turns:"
        fix = "Restart them, add --mps"
    return NoRoomError(problem, *(room.describe(wish) for room in rooms), f"{fix}, or {patience}.")
