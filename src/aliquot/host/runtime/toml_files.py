"""Editing TOML so that comments, order and every other setting survive."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from aliquot.core.node_config.runtime_settings import Key, Settings, flatten
from aliquot.host.machine import HostError


def parse(text: str | None, path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text or "")
    except tomllib.TOMLDecodeError as error:
        raise HostError(f"{path} is not valid TOML, so it is left alone: {error}") from error


def values_in(text: str | None, path: str) -> Settings:
    return flatten((), parse(text, path))


@dataclass(frozen=True)
class TomlFile:
    path: str
    mode: int = 0o644

    def edit(self, text: str | None, own: Settings, others: Settings) -> str | None:
        for key, value in own.items():
            text = self._with(text or "", key, value)
        return text

    def undo(self, text: str, original: str | None, keys: Iterable[Key]) -> str | None:
        before = values_in(original, self.path)
        for key in keys:
            text = self._with(text, key, before.get(key))
        return text

    def _with(self, text: str, key: Key, value: Any) -> str:
        """`text` with one key set, or removed for None."""
        expected = values_in(text, self.path)
        # By repr, because True == 1.
        if repr(expected.get(key)) == repr(value):
            return text
        expected = {k: v for k, v in (expected | {key: value}).items() if v is not None}
        try:
            document = tomlkit.parse(text)
            if value is None:
                _remove(document, key)
            else:
                _set(document, key, value)
            edited = document.as_string()
            if "\r\n" in text:
                edited = edited.replace("\r\n", "\n").replace("\n", "\r\n")
            # A second parser confirms that this key changed and no other.
            if flatten((), tomllib.loads(edited)) == expected:
                return edited
        except (TOMLKitError, tomllib.TOMLDecodeError, TypeError, AttributeError, ValueError):
            pass
        raise HostError(f"cannot set {'.'.join(key)} in {self.path} without disturbing another setting")


def _set(table: Any, key: Key, value: Any) -> None:
    if len(key) == 1:
        table[key[0]] = value
    elif key[0] in table:
        _set(table[key[0]], key[1:], value)
    else:
        for part in reversed(key[1:]):
            value = {part: value}
        table[key[0]] = value


def _remove(table: Any, key: Key) -> None:
    """Tables that this leaves empty go too: containerd refuses a runtime that has no settings."""
    if len(key) > 1:
        _remove(table[key[0]], key[1:])
    if len(key) == 1 or (key[0] in table and not table[key[0]]):
        del table[key[0]]
