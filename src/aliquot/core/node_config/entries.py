"""Two entries about the same thing: what they ask together, and whether one has to give way."""

from typing import Any

from msgspec.structs import fields, replace

from aliquot.core.node_config.items import (
    Entry,
    KernelArgument,
    KernelModule,
    Package,
    Repository,
    SystemdUnit,
)
from aliquot.core.node_config.packages import satisfies


def differ(one: Entry, other: Entry) -> bool:
    """Whether two entries of one list say different things of the same thing, however each spells it."""
    if isinstance(one, KernelArgument) and isinstance(other, KernelArgument):
        present, absent = (one, other) if one.exist else (other, one)
        same = one.param == other.param and absent.value in ("", present.value)
        return same and one.exist != other.exist
    one, other = _spelt_plainly(one), _spelt_plainly(other)
    return one.name == other.name and one != other


def combine(earlier: Entry, later: Entry) -> tuple[Entry, bool]:
    """For entries that `differ`: `later` with what only `earlier` asks, and whether they also disagree."""
    if _exclude_each_other(earlier, later):
        return later, True
    if getattr(later, "state", "present") == "absent":
        return later, False
    taken: dict[str, Any] = {}
    disagree = False
    for field in fields(later)[1:]:
        old, new = getattr(earlier, field.name), getattr(later, field.name)
        if old in (field.default, new):
            continue
        if new == field.default or _says_more(field.name, old, new):
            taken[field.name] = old
        elif field.name != "description" and not _says_more(field.name, new, old):
            disagree = True
    return replace(later, **taken), disagree


def _spelt_plainly(entry: Entry) -> Entry:
    if isinstance(entry, SystemdUnit):
        return replace(entry, name=entry.name.removesuffix(".service"))
    if isinstance(entry, KernelModule):
        return replace(entry, name=entry.name.replace("-", "_"))
    return entry


def _exclude_each_other(one: Entry, other: Entry) -> bool:
    match one, other:
        case KernelModule() as one, KernelModule() as other:
            return (one.autoload or other.autoload) and (one.blacklist or other.blacklist)
        case Package() as one, Package() as other:
            return one.state != other.state
        case Repository() as one, Repository() as other:
            # Nothing is handed on then: one server's login and keys are not another's.
            elsewhere = (one.url.rstrip("/"), one.suite) != (other.url.rstrip("/"), other.suite)
            return one.state != other.state or (one.state == "present" and elsewhere)
    return isinstance(one, KernelArgument)


def _says_more(field: str, one: Any, other: Any) -> bool:
    """Whether `one` is `other`, with at most some detail added."""
    if field == "version":
        return satisfies(one, other)
    if field == "address":
        return Repository("", other).login in (None, Repository("", one).login)
    return False
