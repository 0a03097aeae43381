"""The kernel's command line in GRUB's defaults, which are a shell script.

Arguments are held as they would be written between double quotes, however the file quotes them.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from aliquot.core.node_config.runtime_settings import Key, Settings
from aliquot.host.machine import HostError

GRUB_DEFAULTS = "/etc/default/grub"

_PIECE = re.compile(r""""(?:[^"\\]|\\.)*"|'[^']*'|\\.|[^\s"';\\]""", re.DOTALL)
_ASSIGNMENT = re.compile(
    r"^[ \t]*(?:export[ \t]+)?GRUB_CMDLINE_LINUX(?P<only_normal_boots>_DEFAULT)?="
    rf"(?P<value>(?:{_PIECE.pattern})*+)(?=[\s;]|\Z)",
    re.DOTALL | re.MULTILINE,
)
_SPECIAL = '"\\$`'


class GrubDefaults:
    """A key is one argument, and its value says whether it should be there."""

    mode = 0o644

    def edit(self, text: str | None, own: Settings, others: Settings) -> str | None:
        for (argument,), wanted in own.items():
            present = any(means(argument, word, wanted) for word in arguments(text or "", wanted))
            if wanted and not present:
                text = _add(text or "", argument)
                if argument not in arguments(text, effective=True):
                    raise HostError(
                        f"cannot add {argument} to {GRUB_DEFAULTS}: check that its quotes are closed"
                    )
            elif present and not wanted:
                text = _remove(text or "", partial(means, argument, exactly=False))
        return text

    def undo(self, text: str, original: str | None, keys: Iterable[Key]) -> str | None:
        before = arguments(original or "")
        for (argument,) in keys:
            if argument not in before:
                text = _remove(text, argument.__eq__)
            for word in before:
                if means(argument, word, exactly=False) and word not in arguments(text):
                    text = _add(text, word)
        return text


def means(argument: str, word: str, exactly: bool) -> bool:
    """To remove an argument, its name alone stands for any value."""
    return word == argument or (not exactly and word.startswith(f"{argument}="))


def arguments(text: str, effective: bool = False) -> list[str]:
    """With `effective`, only what is left once later assignments have replaced earlier ones."""
    variables: dict[str | None, list[str]] = {}
    for assignment in _ASSIGNMENT.finditer(text):
        variable, value = assignment["only_normal_boots"], assignment["value"]
        earlier = variables.get(variable, []) if not effective or "GRUB_CMDLINE_LINUX" in value else []
        variables[variable] = earlier + [word for word, _ in _words(list(_signs(value)))]
    return [word for words in variables.values() for word in words]


def as_the_kernel_gets_it(argument: str) -> str:
    return re.sub(r"\\(.)", r"\1", argument)


class _Sign(NamedTuple):
    written: str
    meant: str
    """Empty for the shell's own quotes, and for a backslash that joins two lines."""


def _signs(value: str) -> Iterator[_Sign]:
    def literal(sign: str) -> str:
        return f"\\{sign}" if sign in _SPECIAL else sign

    for piece in _PIECE.findall(value):
        quote = piece[0] if piece[0] in "\"'" else ""
        yield _Sign(quote, "")
        for sign in re.findall(r"(?s)." if quote == "'" else r"(?s)\\?.", piece[1:-1] if quote else piece):
            if quote == "'":
                yield _Sign(sign, literal(sign))
            elif sign == "\\\n":
                yield _Sign(sign, "")
            else:
                yield _Sign(sign, literal(sign[1]) if sign[1:] and not quote else sign)
        yield _Sign(quote, "")


def _words(signs: list[_Sign]) -> list[tuple[str, range]]:
    """Each with its signs. As for the kernel, a space between quotes of its own does not end one."""
    words: list[list[int]] = [[]]
    quoted = False
    for index, sign in enumerate(signs):
        quoted ^= sign.meant == '\\"'
        if sign.meant.isspace() and not quoted:
            words.append([])
        elif sign.meant:
            words[-1].append(index)
    return [("".join(signs[i].meant for i in each), range(each[0], each[-1] + 1)) for each in words if each]


def _with_value(text: str, assignment: re.Match[str], value: str) -> str:
    return f"{text[: assignment.start('value')]}{value}{text[assignment.end('value') :]}"


def _add(text: str, argument: str) -> str:
    assignments = [each for each in _ASSIGNMENT.finditer(text) if not each["only_normal_boots"]]
    # We cannot tell where a value ends that runs a command.
    if not assignments or re.search(r"\$\(|`", value := assignments[-1]["value"]):
        start = text if text.endswith("\n") or not text else f"{text}\n"
        return f'{start}GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX {argument}"\n'
    if re.fullmatch(r"[\w.,:=/@+%-]*", value):
        value = f'"{value}"'
    added = f" {argument}" if any(sign.meant for sign in _signs(value)) else argument
    quote = _PIECE.findall(value)[-1][0]
    if quote == '"' or (quote == "'" and not {*argument} & {*_SPECIAL, "'"}):
        return _with_value(text, assignments[-1], f"{value[:-1]}{added}{quote}")
    return _with_value(text, assignments[-1], f'{value}"{added}"')


def _remove(text: str, unwanted: Callable[[str], bool]) -> str:
    for assignment in reversed(list(_ASSIGNMENT.finditer(text))):
        signs = list(_signs(assignment["value"]))
        words = _words(signs)
        gone: set[int] = set()
        any_kept = False
        for index, (word, place) in enumerate(words):
            if not unwanted(word):
                any_kept = True
            elif any_kept:  # With the space before it, or else with the space after it.
                gone.update(range(words[index - 1][1].stop, place.stop))
            else:
                gone.update(
                    range(place.start, words[index + 1][1].start if words[index + 1 :] else place.stop)
                )
        kept = (sign for i, sign in enumerate(signs) if i not in gone or _is_quote(sign))
        text = _with_value(text, assignment, "".join(sign.written for sign in kept))
    return text


def _is_quote(sign: _Sign) -> bool:
    return not sign.meant and sign.written in ('"', "'")
