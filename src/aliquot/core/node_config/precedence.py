"""Which items apply to a node, and who wins where two of them disagree."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import msgspec

from aliquot.core.node_config.items import (
    NAMED_LISTS,
    Entry,
    Item,
    KernelArgument,
    KernelModule,
    RuntimeConfig,
    RuntimeParameter,
    RuntimeSection,
    SystemdUnit,
    selects,
)
from aliquot.core.node_config.runtime_settings import Key, Settings, as_version_2, parse_path, settings_of


def for_node(items: Iterable[Item], labels: Mapping[str, str]) -> list[Item]:
    """The items that select a node, in the order in which they apply.

    Where two disagree the later one wins, and the earlier loses that entry: otherwise each would undo
    the other on every run.
    """
    selected = [item for item in items if selects(item.spec.nodeconfigselector, labels)]
    selected.sort(key=lambda item: (item.spec.priority, item.name))
    for index in range(len(selected)):
        for later in selected[index + 1 :]:
            selected[index] = _yield_to(selected[index], later)
    return selected


def disagree(one: Entry, other: Entry) -> bool:
    """Whether two entries of one list ask different things of the same thing, however each spells it."""
    if isinstance(one, KernelArgument) and isinstance(other, KernelArgument):
        present, absent = (one, other) if one.exist else (other, one)
        same = one.param == other.param and absent.value in ("", present.value)
        return same and one.exist != other.exist
    one, other = _spelt_plainly(one), _spelt_plainly(other)
    return one.name == other.name and one != other


def overruled(key: Key, value: Any, later: Settings) -> bool:
    """Also where one of them has a value and the other a table."""
    return any(
        key[: len(theirs)] == theirs[: len(key)] and (key, repr(value)) != (theirs, repr(their_value))
        for theirs, their_value in later.items()
    )


def _spelt_plainly(entry: Entry) -> Entry:
    if isinstance(entry, SystemdUnit):
        return msgspec.structs.replace(entry, name=entry.name.removesuffix(".service"))
    if isinstance(entry, KernelModule):
        return msgspec.structs.replace(entry, name=entry.name.replace("-", "_"))
    return entry


def _yield_to(item: Item, later: Item) -> Item:
    lost = []
    kept: dict[str, Any] = {}
    for section in NAMED_LISTS:
        entries, theirs = getattr(item.spec, section), getattr(later.spec, section)
        kept[section] = tuple(each for each in entries if not any(disagree(each, other) for other in theirs))
        lost += [entry.name for entry in entries if entry not in kept[section]]
    settings = settings_of(later.spec.runtimecfg)

    def standing(table: Key, values: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
        left: list[tuple[str, Any]] = []
        for name, value in values:
            if isinstance(value, dict):
                left.append((name, dict(standing((*table, name), value.items()))))
            elif overruled(as_version_2((*table, name)), value, settings):
                lost.append(name)
            else:
                left.append((name, value))
        return left

    sections = []
    for own in item.spec.runtimecfg.config_sections:
        params = standing(parse_path(own.path), ((param.key, param.value) for param in own.params))
        sections.append(RuntimeSection(own.path, tuple(RuntimeParameter(*each) for each in params)))
    spec = msgspec.structs.replace(item.spec, runtimecfg=RuntimeConfig(tuple(sections)), **kept)
    notes = tuple(f"{name} is left to {later.name}, which comes later and differs" for name in lost)
    return replace(item, spec=spec, warnings=item.warnings + notes)
