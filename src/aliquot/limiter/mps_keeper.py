"""The control daemon behind `aliquot run --mps`: one for each group and its GPUs, while it has members.

Each tenant's folder has a link to the daemon's pipes. That is how the next tenant finds the daemon, and
how the process that keeps it knows that it is still needed.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from aliquot.core.allocations import Allocation
from aliquot.core.errors import InputError
from aliquot.core.mps import DEFAULT_GROUP, PIPE_VARIABLE
from aliquot.gpu import mps
from aliquot.gpu.mps_service import Service
from aliquot.limiter.state import StateDirectory

LINK = "mps"
_POLL_SECONDS = 1
_DRAIN_SECONDS = 5


def group_for(name: str) -> str:
    """All who use a daemon that is not ours are one group, whoever they are."""
    if given := os.environ.get(PIPE_VARIABLE):
        if name != DEFAULT_GROUP:
            raise InputError(
                f"the daemon in {given} serves one group: drop --overlap, or unset {PIPE_VARIABLE}"
            )
        return os.path.realpath(given)
    return f"{os.geteuid()}/{name}"


def _links(state: StateDirectory) -> Iterator[tuple[Allocation, Path]]:
    """Our user's members, each with its pipe folder."""
    for allocation in (tenant.allocation for tenant in state.tenants()):
        with suppress(OSError, InputError):
            link = state.tenant_folder(allocation.tenant) / LINK
            if link.parent.lstat().st_uid == link.lstat().st_uid == os.geteuid():
                yield allocation, link.readlink()


def _can_join(new: Allocation, old: Allocation) -> bool:
    default = new.group.endswith(f"/{DEFAULT_GROUP}")
    return new.shares.keys() == old.shares.keys() and (old.group == new.group or (default and not old.group))


def stop_work(
    state: StateDirectory, tenant: str, pids: Collection[int], base: Mapping[str, str] = os.environ
) -> None:
    """Call it before killing a tenant's processes, which could otherwise end the rest of its group."""
    with suppress(OSError, mps.MPSError):
        pipes = (state.tenant_folder(tenant) / LINK).readlink()
        mps.stop_work(pids, {**base, PIPE_VARIABLE: str(pipes)}, _DRAIN_SECONDS)


def find_or_start(state: StateDirectory, allocation: Allocation) -> Path:
    """The pipe folder of a daemon that answers. Hold the booking lock until the tenant links to it."""
    if shutil.which(mps.CONTROL) is None:
        raise mps.MPSError(f"{mps.NOT_INSTALLED} on the PATH: {mps.INSTALL}")
    if given := os.environ.get(PIPE_VARIABLE):
        if not mps.answers(os.environ):
            raise mps.MPSError(
                f"no MPS control daemon answers in {given}: start it, or unset {PIPE_VARIABLE} to get one"
            )
        return Path(given).absolute()
    for pipes in {pipes for member, pipes in _links(state) if _can_join(allocation, member)}:
        if mps.answers({**os.environ, PIPE_VARIABLE: str(pipes)}):
            return pipes
    started = subprocess.run(
        [sys.executable, "-m", __name__, state.path, *sorted(allocation.shares)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        start_new_session=True,
        cwd="/",
    )
    if started.returncode:
        raise mps.MPSError(f"cannot start MPS: {started.stderr.strip()}")
    return Path(started.stdout.removesuffix("\n"))


def _is_needed(state: StateDirectory, uuids: Sequence[str], pipes: Path) -> bool:
    if any(pipes == linked for _, linked in _links(state)):
        return True
    # A tenant whose files have been removed may be one of ours.
    return any(
        uuids[0] in allocation.shares and allocation.mps and state.grant_of(allocation.tenant) is None
        for allocation in (tenant.allocation for tenant in state.tenants_on(uuids))
    )


def _keep(state: StateDirectory, uuids: Sequence[str], pipes: Path, service: Service) -> None:
    while True:
        with suppress(mps.MPSError):  # It is tried again for as long as there are members.
            service.tend(_POLL_SECONDS)
        if _is_needed(state, uuids, pipes):
            continue
        with ExitStack() as stack:
            # A tenant that is being booked may have chosen us already.
            with suppress(FileNotFoundError):
                stack.callback(os.close, bookings := os.open(state.path / "tenants", os.O_RDONLY))
                fcntl.flock(bookings, fcntl.LOCK_EX)
            if not _is_needed(state, uuids, pipes):
                return


def _main(state: StateDirectory, uuids: Sequence[str]) -> None:
    """Returns, in the first process, once the daemon answers. A second one stays to keep it."""
    pipes = Path(tempfile.mkdtemp(prefix="aliquot-mps-"))
    outcome, report = os.pipe()
    if os.fork():
        os.close(report)
        if (said := os.read(outcome, 4096).decode()) != "started":
            sys.exit(said or "its keeper crashed")
        print(pipes)
        return
    service = Service(mps.ControlDaemon(pipes, pipes, uuids, os.environ))
    try:
        with (pipes / "output.log").open("wb") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
        try:
            service.start()
        except (mps.MPSError, OSError) as error:
            os.write(report, f"{error}: {(pipes / 'output.log').read_text(errors='replace')[-500:]}".encode())
            return
        os.write(report, b"started")
        _keep(state, uuids, pipes, service)
    finally:
        service.stop(None)
        shutil.rmtree(pipes, ignore_errors=True)


if __name__ == "__main__":
    _main(StateDirectory(Path(sys.argv[1])), sys.argv[2:])
