"""NVIDIA's MPS control daemon, driven through its own program."""

import re
import subprocess
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from aliquot.core.errors import AliquotError
from aliquot.core.gpus import GPUProcess
from aliquot.core.mps import PIPE_VARIABLE, SERVER_MIB
from aliquot.core.quantities import MIB
from aliquot.gpu.mps_drain import drain

CONTROL = "nvidia-cuda-mps-control"
SERVER = "nvidia-cuda-mps-server"
NOT_INSTALLED = f"the driver has no {CONTROL}"
INSTALL = "install the driver's package that has it, such as nvidia-compute-utils or nvidia-cuda-mps"

_ANSWER_SECONDS = 20


class MPSError(AliquotError):
    """The control daemon did not start, or did not answer."""


def is_server(process: GPUProcess) -> bool:
    """Any program can take the name, so one that holds more than a server's room does not count."""
    try:
        name = Path(f"/proc/{process.pid}/comm").read_bytes()
    except OSError:
        return False
    # The kernel keeps 15 characters.
    return name == f"{SERVER[:15]}\n".encode() and (process.memory or 0) <= SERVER_MIB * MIB


def ask(command: str, environment: Mapping[str, str], seconds: float | None = _ANSWER_SECONDS) -> str:
    """The answer of the daemon whose pipe folder `environment` names."""
    try:
        done = subprocess.run(
            [CONTROL], input=f"{command}\n", env=environment, capture_output=True, text=True, timeout=seconds
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise MPSError(f"cannot ask the MPS control daemon: {error}") from error
    if done.returncode:
        raise MPSError(f"the MPS control daemon does not answer: {(done.stderr or done.stdout).strip()}")
    return done.stdout.strip()


def answers(environment: Mapping[str, str]) -> bool:
    try:
        return ask("get_default_active_thread_percentage", environment)[:1].isdigit()
    except MPSError:
        return False


def _numbers(command: str, environment: Mapping[str, str]) -> list[int]:
    return [int(word) for word in ask(command, environment).split() if word.isdecimal()]


def _terminate(pids: Collection[int], environment: Mapping[str, str]) -> list[int]:
    """Ends the GPU work of those that are clients, and returns them. A running kernel can fail the others."""
    return [
        client
        for server in _numbers("get_server_list", environment)
        for client in _numbers(f"get_client_list {server}", environment)
        if client in pids and ask(f"terminate_client {server} {client}", environment) == "0"
    ]


def stop_work(pids: Collection[int], environment: Mapping[str, str], patience: float) -> set[int]:
    """Makes clients safe to kill, and returns them. Work that outlasts `patience` seconds is terminated."""
    drained = drain(Path(environment[PIPE_VARIABLE]), pids, patience)
    if busy := set(pids) - drained:
        return drained.union(_terminate(busy, environment))
    return drained


class ControlDaemon:
    """A child of this process, which logs to our output. It starts a server when the first client comes."""

    def __init__(
        self,
        pipes: Path,
        logs: Path,
        uuids: Sequence[str],
        base: Mapping[str, str],
        wrapper: Sequence[str] = (),
    ) -> None:
        """The daemon's command line is passed to `wrapper`, which must become it."""
        self.pipes, self.multi_user = pipes, False
        self._wrapper = wrapper
        self._count = len(uuids)
        # A client's limits, inherited by the daemon, would become every client's.
        self._environment = {name: value for name, value in base.items() if not name.startswith("CUDA_MPS_")}
        self._environment |= {PIPE_VARIABLE: str(pipes), "CUDA_MPS_LOG_DIRECTORY": str(logs)}
        self._environment["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self, *, multi_user: bool = False) -> None:
        """A driver that does not know `multi_user` gets a daemon that serves one user at a time."""
        self.multi_user = multi_user and self._comes_up("-M")
        if not self.multi_user and not self._comes_up():
            raise MPSError(f"{CONTROL} ended with status {self._process and self._process.returncode}")

    def _comes_up(self, *flags: str) -> bool:
        try:
            self._process = subprocess.Popen(
                [*self._wrapper, CONTROL, "-f", *flags], env=self._environment, stdin=subprocess.DEVNULL
            )
        except OSError as error:
            raise MPSError(f"cannot run {CONTROL}: {error.strerror}") from error
        deadline = time.monotonic() + _ANSWER_SECONDS
        while self.running:
            if answers(self._environment):
                return True
            if time.monotonic() > deadline:
                self.stop(0)
                raise MPSError(f"{CONTROL} did not answer within {_ANSWER_SECONDS} s")
            time.sleep(0.01)
        return False

    def clients(self) -> list[int]:
        servers = _numbers("get_server_list", self._environment)
        return [pid for server in servers for pid in _numbers(f"get_client_list {server}", self._environment)]

    def stop_work(self, pids: Collection[int], patience: float) -> set[int]:
        return stop_work(pids, self._environment, patience)

    def terminate(self, pids: Collection[int]) -> list[int]:
        return _terminate(pids, self._environment)

    def has_fault(self) -> bool:
        """After a fault, the server refuses new clients until all of its old ones have gone."""
        servers = _numbers("get_server_list", self._environment)
        return any("FAULT" in ask(f"get_server_status {each}", self._environment) for each in servers)

    def limit_memory(self, mib: int) -> bool:
        """Sets the most that any new client can take. Returns whether the daemon says so afterwards.

        GPUs go by their place in the daemon's list, because it takes a UUID and then ignores it.
        """
        servers = _numbers("get_server_list", self._environment)
        confirmed = True
        for place in range(self._count):
            ask(f"set_default_device_pinned_mem_limit {place} {mib}M", self._environment)
            for server in servers:
                ask(f"set_device_pinned_mem_limit {server} {place} {mib}M", self._environment)
            said = re.match(
                r"([0-9]+)([GM])", ask(f"get_default_device_pinned_mem_limit {place}", self._environment)
            )
            # It answers in whole units.
            unit = 1024 if said and said[2] == "G" else 1
            confirmed &= said is not None and int(said[1]) == mib // unit
        return confirmed

    def stop(self, patience: int | None) -> None:
        """Clients get `patience` seconds to end, or with None as long as they need."""
        if self._process is None or not self.running:
            return
        with suppress(MPSError, subprocess.TimeoutExpired):
            if patience is None:
                ask("quit", self._environment, None)
            else:
                ask(f"quit -t {patience}", self._environment, patience + _ANSWER_SECONDS)
            self._process.wait(_ANSWER_SECONDS)
        self._process.kill()
        self._process.wait()
