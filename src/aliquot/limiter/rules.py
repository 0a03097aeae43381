"""The administrator's rules for one machine: the pool, the default share, ceilings and swap space."""

import os
import pwd
import stat
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec

from aliquot.api.dialects.command_line import parse_memory
from aliquot.core.errors import AliquotError, InputError
from aliquot.core.gpus import GPU
from aliquot.core.quantities import format_memory, parse_compute
from aliquot.core.shares import Priority, Request
from aliquot.host.root import Root
from aliquot.limiter import room
from aliquot.limiter.holdings import Holding, least_size

if TYPE_CHECKING:
    from aliquot.documents import Document, Location, Meaning

KIND = "MachineRules"
PATH = "etc/aliquot/rules.yaml"
_NO_MEMORY = Request(memory_percent=0, burst=False)
_T = TypeVar("_T")


class UnusableRulesError(AliquotError):
    """No job starts until root has mended the file."""


class Ceiling(msgspec.Struct, frozen=True):
    """The most that one person may hold on all GPUs together. None is no bound."""

    gpus: float | None = None
    """In the measure of `Holding.gpus`."""
    memory: int | None = None
    priority: Priority = Priority.HIGH

    def allows(self, held: Holding) -> bool:
        # Parts that add up to the ceiling may be a little over it as floats.
        return (self.gpus is None or held.gpus <= self.gpus + 1e-9) and (
            self.memory is None or held.memory <= self.memory
        )

    def describe(self) -> str:
        bounds = [f"{self.gpus:g} GPUs' worth"] if self.gpus is not None else []
        bounds += [f"{format_memory(self.memory)} of memory"] if self.memory is not None else []
        return " and ".join(bounds) or "any amount"


def _half_of_host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


@dataclass(frozen=True)
class Rules:
    """The defaults are those of a machine without a rules file. They bind `aliquot`, not a hostile user."""

    pool_names: tuple[str, ...] | None = None
    default: Request = _NO_MEMORY
    everyone: Ceiling = Ceiling()  # noqa: RUF009 - it is frozen
    users: Mapping[int, Ceiling] = field(default_factory=dict)
    swap_space: int = field(default_factory=_half_of_host_memory)
    """The host memory that all tenants together may swap to."""

    def ceiling_of(self, uid: int) -> Ceiling:
        return self.users.get(uid, self.everyone)

    def pool(self, gpus: Sequence[GPU]) -> list[GPU]:
        """A GPU that the pool names and the machine has lost does not keep the others from being used."""
        if self.pool_names is None:
            return list(gpus)
        named = set()
        for name in self.pool_names:
            with suppress(InputError):
                named.add(room.find_gpu(gpus, name))
        return [gpu for gpu in gpus if gpu in named]

    def apply_to(self, request: Request, uid: int) -> Request:
        """With the default for what it leaves out. Raises InputError for what this user may never have."""
        ceiling, default = self.ceiling_of(uid), self.default
        if not _books_memory(request):
            request = msgspec.structs.replace(
                request, memory=default.memory, memory_percent=default.memory_percent
            )
        if default.compute and not request.compute:
            burst = request.burst or default.burst
            request = msgspec.structs.replace(request, compute=default.compute, burst=burst)
        if not _books_memory(request) and (ceiling.gpus, ceiling.memory) != (None, None):
            raise InputError(
                f"{path()} lets you hold {ceiling.describe()}, so say what you need with --memory"
            )
        if request.priority is Priority.HIGH and ceiling.priority is not Priority.HIGH:
            raise InputError(f"{path()} gives you priority {ceiling.priority} at most: drop --priority")
        if ceiling.priority is Priority.LOW:
            request = msgspec.structs.replace(request, priority=Priority.LOW)
        return request

    def refuse_oversized_swap(self, wish: room.Wish) -> None:
        """Raises InputError if the wish alone may swap more than the host has for all."""
        if (on_host := min(share.swappable for share in wish.shares.values()) * wish.count) > self.swap_space:
            raise InputError(
                f"a share of {wish.describe()} may swap {format_memory(on_host)} to the host, which has "
                f"{format_memory(self.swap_space)} for that: lower --memory-limit, raise --memory, "
                f"or have root raise swap in {path()}"
            )

    def refuse_oversized(self, wish: room.Wish, gpus: Iterable[GPU], uid: int) -> None:
        """Raises InputError if the wish alone is over this user's ceiling, wherever it is placed."""
        self.refuse_oversized_swap(wish)
        if not (ceiling := self.ceiling_of(uid)).allows(least_size(wish, map(room.Room, gpus))):
            raise InputError(
                f"a share of {wish.describe()} is over your ceiling of {ceiling.describe()} in {path()}: "
                "ask for less"
            )


def _books_memory(request: Request) -> bool:
    return bool(request.memory or request.memory_percent)


def host_root() -> Path:
    return Path(os.environ.get("ALIQUOT_HOST_ROOT") or "/")


def this_host() -> Root:
    return Root(host_root().absolute())


def path() -> Path:
    return host_root() / PATH


def load() -> Rules:
    """Raises if there is a file that cannot be obeyed, since going on without it would lift every ceiling."""
    try:
        status = path().stat()
    except (FileNotFoundError, NotADirectoryError):
        return Rules()
    except OSError as error:
        raise UnusableRulesError(
            f"cannot read {path()}: {error.strerror}. Have root let everyone read it"
        ) from error
    # In a user namespace or a simulated node, root is whoever owns `/`.
    if status.st_uid not in (0, host_root().stat().st_uid) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise UnusableRulesError(f"only root may be able to change {path()}: give it to root, with mode 644")
    # Loaded late, since most machines have no rules and a tenant should start at once.
    from aliquot.documents import read_file

    try:
        first, *others = read_file(path())
        if others:
            raise others[0].error((), "the rules are one document: merge this one into the first")
        return read(first)
    except InputError as error:
        raise UnusableRulesError(
            f"the machine's rules have a mistake, which root must mend: {error}"
        ) from error


class _WrittenShare(msgspec.Struct):
    memory: str | None = None
    compute: str | None = None
    burst: bool = False


class _WrittenCeiling(msgspec.Struct):
    gpus: float | None = None
    memory: str | None = None
    priority: Priority | None = None


class _Written(msgspec.Struct):
    kind: str = ""
    pool: list[str] | None = None
    default: _WrittenShare = msgspec.field(default_factory=_WrittenShare)
    everyone: _WrittenCeiling = msgspec.field(default_factory=_WrittenCeiling)
    users: dict[str, _WrittenCeiling] = {}
    swap: str | None = None


def _parsed(document: "Document", at: "Location", parse: Callable[[str], _T], text: str) -> _T:
    try:
        return parse(text)
    except InputError as error:
        raise document.error(at, str(error)) from None


def _ceiling(document: "Document", at: "Location", written: _WrittenCeiling, base: Ceiling) -> Ceiling:
    memory = base.memory
    if written.memory is not None and not (
        memory := _parsed(document, (*at, "memory"), parse_memory, written.memory).memory
    ):
        raise document.error((*at, "memory"), "write a size such as 40Gi, or bound a part of a GPU with gpus")
    if written.gpus is not None and not 0 <= written.gpus < float("inf"):
        raise document.error((*at, "gpus"), "write a number that is not negative, such as 2 or 0.5")
    return Ceiling(
        base.gpus if written.gpus is None else written.gpus, memory, written.priority or base.priority
    )


def _swap_space(document: "Document", written: str | None) -> int:
    if written is None:
        return _half_of_host_memory()
    if written.strip() == "0":
        return 0
    return _parsed(document, ("swap",), parse_memory, written).memory_on(2 * _half_of_host_memory())


def _uid_of(name: str) -> int | None:
    if name.isascii() and name.isdecimal() and len(name) <= 10:
        return int(name)
    try:
        return pwd.getpwnam(name).pw_uid
    except (KeyError, ValueError):
        return None


def read(document: "Document") -> Rules:
    # A key that is skipped could be a ceiling that the administrator relies on.
    written = document.decode(_Written, unknown="refuse")
    if written.kind != KIND:
        raise document.error(("kind",), f"start the file with the line 'kind: {KIND}'")
    if written.pool == []:
        raise document.error(("pool",), "an empty pool leaves no GPU to use: list some, or leave pool out")
    for index, name in enumerate(written.pool or ()):
        if not (digits := name.lower().removeprefix("gpu-")) or digits.strip("0123456789abcdef-"):
            raise document.error(("pool", index), f"{name[:64]!r} is not a GPU: write its index or its UUID")
    default, share = _NO_MEMORY, written.default
    if share.memory is not None:
        default = _parsed(document, ("default", "memory"), parse_memory, share.memory)
    compute = 0
    if share.compute is not None:
        compute = _parsed(document, ("default", "compute"), parse_compute, share.compute)
    everyone, users = _ceiling(document, ("everyone",), written.everyone, Ceiling()), {}
    for name, own in written.users.items():
        ceiling = _ceiling(document, ("users", name), own, everyone)
        if (uid := _uid_of(name)) is None:
            document.warn(("users", name), "this machine has no such user, so the entry has no effect")
        elif uid in users:
            raise document.error(("users", name), f"user {uid} has an entry already: merge the two")
        else:
            users[uid] = ceiling
    return Rules(
        None if written.pool is None else tuple(written.pool),
        msgspec.structs.replace(default, compute=compute, burst=share.burst),
        everyone,
        users,
        _swap_space(document, written.swap),
    )


def explain(document: "Document") -> "Meaning":
    from aliquot.documents import Meaning

    rules = read(document)
    default = rules.default
    percent = float(default.memory_percent)
    summary = [f"The pool is {'GPUs ' + ', '.join(rules.pool_names) if rules.pool_names else 'every GPU'}."]
    if _books_memory(default):
        size = format_memory(default.memory) if default.memory else f"{percent:g}%"
        summary.append(f"A job without --memory books {size} of each of its GPUs.")
    if default.compute:
        bound = "at least" if default.burst else "exactly"
        summary.append(f"A job without --compute gets {bound} {default.compute}% of the time.")
    summary.append(f"Jobs with --memory-limit may swap {format_memory(rules.swap_space)} to the host in all.")
    people = {"Each user": rules.everyone} | {f"User {uid}": each for uid, each in rules.users.items()}
    summary += [
        f"{who} may hold {ceiling.describe()}, with priority {ceiling.priority} at most."
        for who, ceiling in people.items()
    ]
    details = {
        "pool": rules.pool_names,
        "default": {
            "memory": default.memory or None,
            "memory_percent": None if default.memory else percent or None,
            "compute": default.compute or None,
            "burst": default.burst,
        },
        "swap": rules.swap_space,
        "everyone": rules.everyone,
        "users": rules.users,
    }
    return Meaning(summary, details)
