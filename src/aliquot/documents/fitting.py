"""Fitting parsed values to a msgspec model, with messages for people where they do not fit."""

import functools
import re
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import inspect as types

from aliquot.core.spelling import closest, suggestion
from aliquot.documents.nodes import Location, Node

UnknownKeys = Literal["ignore", "warn", "refuse-typos", "refuse"]

MOST_UNKNOWN_KEYS = 200

_INTEGER = re.compile(r"[-+]?(0{0,30}[0-9]|[1-9][0-9]{0,30})(\.0*)?")
_FLOAT = re.compile(r"[-+]?([0-9]*\.)?[0-9]+([eE][-+]?[0-9]+)?")
_RECORDS = (types.StructType, types.DataclassType)
_LISTS = (types.ListType, types.VarTupleType, types.SetType, types.FrozenSetType)
_type_info = functools.cache(types.type_info)


class Misfit(Exception):
    """A value that does not fit its model. `Document.decode` adds the file and the line."""

    def __init__(self, at: Location, problem: str, without_value: str = "") -> None:
        self.at = at
        self.problem = problem
        self.without_value = without_value or problem


class Fitter:
    """Fits one value to one model. It raises at the first misfit, and collects the warnings."""

    def __init__(self, model: Any, unknown: UnknownKeys) -> None:
        self._model = _type_info(model)
        self._unknown = unknown
        self.warnings: list[tuple[Location, str]] = []

    def fit(self, node: Node, at: Location) -> Any:
        """Plain values that msgspec will convert to the model."""
        return self._fit(node, self._model, at)

    def _fit(self, node: Node, wanted: types.Type, at: Location) -> Any:
        value = node.value
        if isinstance(wanted, types.Metadata):
            return self._fit(node, wanted.type, at)
        if isinstance(wanted, types.UnionType):
            return self._fit_one_of(node, wanted, at)
        if isinstance(wanted, _RECORDS):
            if value is None or isinstance(value, dict):
                return self._fit_record(value or {}, wanted, at)
        elif isinstance(wanted, types.DictType):
            if value is None or isinstance(value, dict):
                items = (value or {}).items()
                return {key: self._fit(item, wanted.value_type, (*at, key)) for key, item in items}
        elif isinstance(wanted, _LISTS):
            if value is None or isinstance(value, list):
                if len(value or []) < (wanted.min_length or 0):
                    raise Misfit(at, f"needs at least {wanted.min_length} item(s)")
                return [self._fit(item, wanted.item_type, (*at, i)) for i, item in enumerate(value or [])]
        elif _describe(wanted) is None:
            return node.plain()
        elif value is not None and node.written is not None:
            return _fit_scalar(node, node.written, wanted, at)
        raise _mismatch(node, wanted, at)

    def _fit_one_of(self, node: Node, union: types.UnionType, at: Location) -> Any:
        if node.value is None and union.includes_none:
            return None
        options = [option for option in map(_bare, union.types) if not isinstance(option, types.NoneType)]
        alike = [option for option in options if _holds(option, node.value)]
        if sum(isinstance(option, _RECORDS) for option in alike) > 1:
            return node.plain()  # Tagged structs: msgspec tells them apart.
        misfits = []
        for option in alike or options:
            try:
                return self._fit(node, option, at)
            except Misfit as misfit:
                misfits.append(misfit)
        raise misfits[0] if len(misfits) == 1 else _mismatch(node, union, at)

    def _fit_record(
        self, given: dict[str, Node], wanted: types.StructType | types.DataclassType, at: Location
    ) -> dict[str, Any]:
        fields = {field.encode_name: field for field in wanted.fields}
        missing = [name for name, field in fields.items() if field.required and name not in given]
        fitted = {}
        for key, node in given.items():
            if key == getattr(wanted, "tag_field", None):
                fitted[key] = node.value
            elif key not in fields:
                self._note_unknown(key, wanted, missing, (*at, key))
            elif node.value is not None or fields[key].required:
                fitted[key] = self._fit(node, fields[key].type, (*at, key))
        if missing:
            raise Misfit(at, f"{missing[0]!r} is missing: add it")
        return fitted

    def _note_unknown(
        self, key: str, record: types.StructType | types.DataclassType, missing: list[str], at: Location
    ) -> None:
        names = [field.encode_name for field in record.fields]
        meant = closest(key, names) if missing or self._unknown != "ignore" else None
        if getattr(record, "forbid_unknown_fields", False) or meant in missing:
            raise Misfit(at, f"unknown key: {suggestion(key, names)}")
        if self._unknown == "ignore":
            return
        if len(self.warnings) >= MOST_UNKNOWN_KEYS:
            raise Misfit(at, f"more than {MOST_UNKNOWN_KEYS} unknown keys: is it the right file?")
        hint = f"did you mean {meant!r}?" if meant else None
        if key != key.strip():
            hint = "it starts or ends with a special space, so retype the line"
        elif hint is None and (home := next(_homes(key, self._model, (), set()), None)) is not None:
            hint = f"it belongs {f'under {home!r}' if home else 'at the top'}, so check the indentation"
        if self._unknown == "refuse" or (hint and self._unknown == "refuse-typos"):
            raise Misfit(at, f"unknown key: {hint or 'remove it'}")
        self.warnings.append((at, f"unknown key, ignored: {hint}" if hint else "unknown key, ignored"))


def _fit_scalar(node: Node, text: str, wanted: types.Type, at: Location) -> Any:
    if isinstance(wanted, types.StrType):
        if len(text) < (wanted.min_length or 0) or len(text) > (wanted.max_length or len(text)):
            raise Misfit(at, f"{_shown(node)} is too {'long' if wanted.max_length and text else 'short'}")
        if wanted.pattern and not re.search(wanted.pattern, text):
            raise Misfit(at, f"{_shown(node)} must match {wanted.pattern}")
        return text
    if isinstance(wanted, types.LiteralType | types.EnumType):
        values = wanted.values if isinstance(wanted, types.LiteralType) else [m.value for m in wanted.cls]
        choices = {str(value): value for value in values}
        if text not in choices:
            raise Misfit(at, f"{_shown(node)} is not a known value: {suggestion(text, choices)}")
        return choices[text]
    if isinstance(wanted, types.BoolType):
        if isinstance(node.value, bool):
            return node.value
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
    if isinstance(wanted, types.IntType) and _INTEGER.fullmatch(text):
        return _within_bounds(int(text.partition(".")[0]), wanted, at)
    if isinstance(wanted, types.FloatType) and _FLOAT.fullmatch(text):
        return _within_bounds(float(text), wanted, at)
    raise _mismatch(node, wanted, at)


def _within_bounds(number: float, wanted: types.IntType | types.FloatType, at: Location) -> float:
    if wanted.ge is not None and number < wanted.ge:
        raise Misfit(at, f"{number} is too small: give {wanted.ge} or more")
    if wanted.le is not None and number > wanted.le:
        raise Misfit(at, f"{number} is too large: give {wanted.le} or less")
    return number


def _mismatch(node: Node, wanted: types.Type, at: Location) -> Misfit:
    hint = ""
    if isinstance(wanted, _LISTS):
        hint = ": start each item with '- '"
    elif isinstance(wanted, (*_RECORDS, types.DictType)) and isinstance(node.value, list):
        hint = ": remove the '- '"
    expected = f"expected {_describe(wanted)}"
    without_value = "" if node.written is None or node.value is None else expected + hint
    return Misfit(at, f"{expected}, not {_shown(node)}{hint}", without_value)


def _shown(node: Node) -> str:
    if node.value is None:
        return "an empty value"
    if node.written is None:
        return "a list" if isinstance(node.value, list) else "'key: value' lines"
    return repr(node.written if len(node.written) <= 60 else node.written[:57] + "...")


def _describe(wanted: types.Type) -> str | None:
    """None for the types that are left to msgspec."""
    match _bare(wanted):
        case types.UnionType(types=options):
            return " or ".join(filter(None, map(_describe, options)))
        case types.StrType():
            return "text"
        case types.IntType():
            return "a whole number"
        case types.FloatType():
            return "a number"
        case types.BoolType():
            return "true or false"
        case types.LiteralType(values=values):
            return " or ".join(map(repr, values))
        case types.EnumType(cls=members):
            return " or ".join(repr(member.value) for member in members)
        case other if isinstance(other, _LISTS):
            return "a list"
        case other if isinstance(other, (*_RECORDS, types.DictType)):
            return "'key: value' lines"
    return None


def _holds(option: types.Type, value: object) -> bool:
    """Whether `value` is of this type as it stands."""
    own: dict[type, tuple[type, ...]] = {
        dict: (*_RECORDS, types.DictType),
        list: _LISTS,
        bool: (types.BoolType,),
        int: (types.IntType, types.FloatType),
        float: (types.FloatType,),
        str: (types.StrType,),
    }
    return isinstance(option, own.get(type(value), ()))


def _bare(wanted: types.Type) -> types.Type:
    return wanted.type if isinstance(wanted, types.Metadata) else wanted


def _homes(key: str, wanted: types.Type, path: tuple[str, ...], seen: set[int]) -> Iterator[str]:
    """The places in the model that have a field called `key`."""
    wanted = _bare(wanted)
    if isinstance(wanted, types.UnionType):
        for option in wanted.types:
            yield from _homes(key, option, path, seen)
    elif isinstance(wanted, _LISTS):
        yield from _homes(key, wanted.item_type, path, seen)
    elif isinstance(wanted, _RECORDS) and id(wanted) not in seen:
        seen.add(id(wanted))
        if any(field.encode_name == key for field in wanted.fields):
            yield ".".join(path)
        for field in wanted.fields:
            yield from _homes(key, field.type, (*path, field.encode_name), seen)
