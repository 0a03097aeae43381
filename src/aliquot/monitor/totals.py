"""Each tenant's GPU time so far. It is kept in a file, so that the counter outlasts whoever counts.

The limiter does not time a lone tenant without a cap, so that part is added up from samples of the card.
"""

import fcntl
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from aliquot.api.versions import NewerFormat, decode_versioned
from aliquot.limiter.folders import open_own

VERSION = 1
LONGEST_GAP_SECONDS = 300
"""A sample stands for the time since the one before, up to this."""
_FORGET_SECONDS = 3600


class Reading(NamedTuple):
    """One tenant on one GPU, in one round."""

    timed: float | None
    """The seconds in its usage record, if it has one."""
    untimed_part: float | None
    """Of the time since this process's last round. None in its first."""
    present: bool
    """Whether it has a process on the GPU."""


class _Total(msgspec.Struct):
    seconds: float
    timed: float
    present: bool
    at: float


class _File(msgspec.Struct):
    version: int = VERSION
    totals: dict[str, _Total] = {}


class Totals:
    """Counters that start when a tenant is first seen, and never fall. Processes may share the file."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def add(self, now: float, window: float, readings: Mapping[str, Reading]) -> dict[str, float]:
        """The totals by the readings' keys, or none if the file cannot be kept.

        `now` is the monotonic clock, and `window` the time since this process's last round.
        """
        if not readings:
            return {}
        try:
            with open(self._path, "r+b", opener=open_own) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                totals = self._parse(file.read())
                for key, reading in readings.items():
                    totals[key] = _advance(totals.get(key), reading, now, window)
                kept = {key: total for key, total in totals.items() if abs(now - total.at) < _FORGET_SECONDS}
                kept |= {key: totals[key] for key in readings}
                file.seek(0)
                file.write(msgspec.json.encode(_File(totals=kept)))
                file.truncate()
        except (OSError, NewerFormat):
            return {}
        return {key: totals[key].seconds for key in readings}

    def _parse(self, content: bytes) -> dict[str, _Total]:
        try:
            return decode_versioned(content, _File, str(self._path), VERSION).totals
        except msgspec.DecodeError:
            return {}


def _advance(before: _Total | None, reading: Reading, now: float, window: float) -> _Total:
    if before is None:
        return _Total(reading.timed or 0, reading.timed or 0, reading.present, now)
    if reading.untimed_part is None:
        return before
    timed = before.timed if reading.timed is None else reading.timed
    gap, newly_timed = max(now - before.at, 0), max(timed - before.timed, 0)
    # A tenant that was not on the GPU at the last look may have come only a moment ago.
    span = min(gap, LONGEST_GAP_SECONDS, gap if before.present else window)
    untimed = min(reading.untimed_part * span, max(gap - newly_timed, 0))
    return _Total(before.seconds + newly_timed + untimed, timed, reading.present, now)
