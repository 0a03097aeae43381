"""Aliquot from Python, on one machine. This module is the public API, and no other is.

Each function runs the `aliquot` command, so it works from any thread and from inside a tenant, and it
leaves the caller's own share and driver session alone.
"""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, Literal, TypedDict, Unpack

import msgspec

from aliquot.core.errors import AliquotError, InputError
from aliquot.limiter import nesting, reports
from aliquot.limiter.room import NoRoomError
from aliquot.monitor.listing import Listing

__all__ = [
    "AliquotError",
    "InputError",
    "Job",
    "Listing",
    "NoRoomError",
    "Options",
    "ps",
    "resize",
    "run",
    "start",
]

# With -P, a file in the working folder cannot pass for one of our modules.
_ALIQUOT = (sys.executable, "-P", "-m", "aliquot")
_DURATIONS = ("wait_timeout", "time", "idle_timeout")
_FOR_POPEN = ("cwd", "stdin", "stdout", "stderr", "text")

Command = Sequence[str | os.PathLike[str]]
Stream = int | IO[Any] | None


class Options(TypedDict, total=False):
    """The flags of `aliquot run`, and then those arguments of `subprocess.Popen` that a job needs.

    A size is text such as "4Gi" or "25%". A duration is a number of seconds, or text such as "1h30m".
    """

    memory: str | None
    memory_limit: str | None
    compute: int | None
    burst: bool
    priority: Literal["high", "normal", "low"]
    mps: bool
    overlap: str | None
    gpus: int | None
    gpu: Sequence[int | str] | int | str | None
    name: str | None
    wait: bool
    wait_timeout: float | str | None
    time: float | str | None
    idle_timeout: float | str | None
    cwd: str | os.PathLike[str] | None
    env: Mapping[str, str] | None
    stdin: Stream
    stdout: Stream
    stderr: Stream
    text: bool


@dataclass(frozen=True)
class Job:
    """A program that has its share."""

    id: str
    """The tenant's ID, as `ps` lists it."""
    process: subprocess.Popen[Any]
    """The program itself: wait for it, read from it or signal it as any other child."""


def _flags(options: Mapping[str, object]) -> list[str]:
    flags = []
    for name, value in options.items():
        if name not in Options.__annotations__:
            raise TypeError(f"{name!r} is not an option: see aliquot.client.Options")
        if name in (*_FOR_POPEN, "env") or value is None or value is False:
            continue
        if name in _DURATIONS and isinstance(value, int | float):
            value = f"{value:.3f}s"
        elif isinstance(value, Sequence) and not isinstance(value, str):
            value = ",".join(map(str, value))
        flags.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    return flags


def start(command: Command, **options: Unpack[Options]) -> Job:
    """Starts a program on a share of its own, and returns once it has that share.

    Raises NoRoomError if there is no room now or, with `wait_timeout`, by then. Raises InputError for a
    share that can never be had. If the wait is interrupted, the job leaves the line.
    """
    if isinstance(command, str) or not command:
        raise InputError("give the command as a list of words, such as ['python', 'train.py']")
    flags, given = _flags(options), options.get("env")
    passed: dict[str, Any] = {name: value for name, value in options.items() if name in _FOR_POPEN}
    # Wherever the job's own variables lead, it is booked where our neighbours are.
    ours = {
        name: os.environ[name] for name in ("ALIQUOT_STATE_DIR", "ALIQUOT_HOST_ROOT") if name in os.environ
    }
    environment = nesting.outside_environment(os.environ if given is None else {**ours, **given})
    # Ray hides the GPUs in this way from a task that has asked it for none.
    if environment.get("CUDA_VISIBLE_DEVICES") == "":
        del environment["CUDA_VISIBLE_DEVICES"]
    hearing, telling = os.pipe()
    with os.fdopen(hearing, "rb") as report:
        try:
            arguments: Command = [*_ALIQUOT, "run", f"--report-fd={telling}", *flags, "--", *command]
            process = subprocess.Popen(arguments, env=environment, pass_fds=[telling], **passed)
        finally:
            os.close(telling)
        try:
            if line := report.readline():
                return Job(reports.read_report(line), process)
            said = process.communicate()[1] or ""
            problem = f"aliquot run ended with status {process.returncode} before the job had its share"
            raise reports.error_for(process.returncode, problem, *os.fsdecode(said).splitlines())
        except BaseException:
            with process:
                process.terminate()
            raise


def run(command: Command, **options: Unpack[Options]) -> subprocess.CompletedProcess[Any]:
    """As `start`, and then waits for the program. The result's status is always the program's own."""
    with start(command, **options).process as process:
        try:
            output, errors = process.communicate()
        except BaseException:
            process.kill()
            raise
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def _ask(*arguments: str) -> bytes:
    """What an `aliquot` command prints."""
    done = subprocess.run(
        [*_ALIQUOT, *arguments],
        env=nesting.outside_environment(os.environ),
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if done.returncode:
        said = done.stderr.decode(errors="replace").removeprefix("aliquot: ")
        raise reports.error_for(done.returncode, *said.splitlines())
    return done.stdout


def ps() -> Listing:
    """The machine's tenants and waiters, and what is left to book."""
    return msgspec.json.decode(_ask("ps", "--json"), type=Listing)


def resize(
    tenant: str,
    *,
    memory: str | None = None,
    memory_limit: str | None = None,
    compute: int | None = None,
    priority: Literal["high", "normal", "low"] | None = None,
) -> None:
    """Returns once the tenant, given by ID or name, has the new share. Raises NoRoomError if it must wait."""
    changes = {"memory": memory, "memory_limit": memory_limit, "compute": compute, "priority": priority}
    _ask("resize", *_flags(changes), "--", tenant)
