"""Sizes, percentages and durations as people type them."""

import re
from fractions import Fraction

from aliquot.core.errors import InputError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
TIB = 1 << 40

_PERCENT = re.compile(r"(?P<number>[0-9]{1,3})(?:\.0+)?\s*%?")
_SECONDS = {"w": 604_800, "d": 86_400, "h": 3600, "m": 60, "s": 1}
_SPAN = r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([wdhms]) ?"


def parse_duration(text: str) -> float:
    """Read `90s`, `1.5h`, `1h30m` or `7d`, as seconds."""
    spans = text.strip().lower()
    if not re.fullmatch(f"(?:{_SPAN}){{1,5}}", spans):
        raise InputError(f"{text!r} is not a duration: write a number and a unit, such as 90s, 1h30m or 7d")
    if not (seconds := sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_SPAN, spans))):
        raise InputError(f"a duration of {text!r} is no time at all: give a longer one")
    return seconds


def format_duration(seconds: float, most_units: int = len(_SECONDS)) -> str:
    """As `parse_duration` reads it, with no weeks. What is below the first `most_units` units is left off."""
    parts: list[str] = []
    for unit in "dhms":
        count, seconds = (round(seconds, 3), 0) if unit == "s" else divmod(seconds, _SECONDS[unit])
        if count or parts:
            parts.append(f"{count:g}{unit}" if count else "")
    return "".join(parts[:most_units]) or "0s"


def parse_compute(text: str) -> int:
    """Read a whole percentage of GPU time, `25` or `25%`."""
    match = _PERCENT.fullmatch(text.strip())
    if match is None or not 1 <= int(match["number"]) <= 100:
        raise InputError(f"{text!r} is not a compute share: give a whole percent from 1 to 100, such as 25")
    return int(match["number"])


def percent_advice(typed: str | int | Fraction) -> str:
    """What to write where Kubernetes wants a whole percentage, in place of `25%` or `0.25`."""
    if isinstance(typed, str):
        if (match := _PERCENT.fullmatch(typed.strip())) and int(match["number"]) <= 100:
            return f"write {int(match['number'])}, without the percent sign"
    elif 0 < typed < 1 and (typed * 100).denominator == 1:
        return f"for {typed * 100}%, write {typed * 100}"
    return "write a whole number of percent, such as 25"


def up_to_mib(size: int | Fraction) -> int:
    """In bytes, rounded up to whole MiB."""
    return -(-size // MIB) * MIB


def format_memory(size: int) -> str:
    """Whole GiB where that is exact, else MiB rounded down, so that the text can be typed back."""
    if size and size % GIB == 0:
        return f"{size // GIB} GiB"
    return f"{size // MIB} MiB"
