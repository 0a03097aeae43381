"""The file that the simulated libraries share. This mirrors native/sim/state.h."""

import ctypes
import fcntl
import mmap
import os
import struct
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import Structure, c_char, c_uint8, c_uint32, c_uint64
from enum import IntEnum
from pathlib import Path

from aliquot.core.errors import AliquotError
from aliquot.core.quantities import MIB
from aliquot.host import linux
from aliquot.sim.hardware import Card
from aliquot.sim.mig import InstanceProfile
from aliquot.sim.profiles import MAX_GPUS

STATE_PATH = Path("run/nvidia-persistenced/socket")
MAGIC = b"ALIQSIM"
VERSION = 2
MAX_XIDS = 64
MIG_SLICES = 8
_CHECKPOINTED = 2
_MAX_DEVICES = MAX_GPUS * (1 + MIG_SLICES)
_Recent = c_uint64 * 12
_LOCK = struct.Struct("hhqqi4x")
# The first driver branch for each CUDA version.
_CUDA_VERSIONS = {580: 13000, 575: 12090, 570: 12080, 560: 12060, 550: 12040, 535: 12020, 0: 12000}


class Fabric(IntEnum):
    """The state of a node's NVSwitch fabric. NONE is a node without a switch."""

    NONE = 0
    UP = 1
    DOWN = 2


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _MigProfile(Structure):
    _fields_ = (
        ("name", c_char * 16),
        *_fields(c_uint32, "kind id slices most size starts"),
        *_fields(c_uint32, "memory_mib multiprocessors copy_engines decoders jpeg_engines ofa_engines"),
    )


class _GPUInstance(Structure):
    _fields_ = _fields(c_uint32, "profile id taken_slices")


class _GPU(Structure):
    _fields_ = (
        ("name", c_char * 64),
        ("uuid", c_uint8 * 16),
        *_fields(c_uint64, "memory reserved_memory"),
        *_fields(c_uint32, "minor pci_bus pci_device_id numa_node"),
        *_fields(c_uint32, "compute_major compute_minor multiprocessors threads_per_multiprocessor"),
        *_fields(c_uint32, "features nvlinks sm_mhz memory_mhz idle_watts max_watts bytes_per_nanosecond"),
        *_fields(c_uint32, "lost bad_memory recovery_action compute_mode"),
        *_fields(c_uint64, "booked_until gpu_time bytes_moved bytes_to_host bytes_from_host"),
        ("recent", _Recent),
        ("profiles", _MigProfile * 8),
        ("instances", _GPUInstance * MIG_SLICES),
        *_fields(c_uint32, "mig_mode pending_mig_mode taken_slices instance_start compute_slices"),
    )


class _Usage(Structure):
    _fields_ = (*_fields(c_uint64, "memory managed_memory gpu_time contexts"), ("recent", _Recent))


class _Process(Structure):
    _fields_ = (
        *_fields(c_uint64, "ticket valid_for"),
        *_fields(c_uint32, "pid stage"),
        ("pid_namespace", c_uint64),
        ("usage", _Usage * _MAX_DEVICES),
    )


class _XID(Structure):
    _fields_ = _fields(c_uint32, "gpu number")


class State(Structure):
    """The whole state file, which must match the C layout byte for byte."""

    _fields_ = (
        ("magic", c_char * 8),
        *_fields(c_uint32, "version size"),
        ("driver_version", c_char * 32),
        *_fields(c_uint32, "cuda_version gpu_count hung fabric no_reset clique"),
        *_fields(c_uint64, "host_pid_namespace loaded_at tickets xid_count"),
        ("xids", _XID * MAX_XIDS),
        ("gpus", _GPU * _MAX_DEVICES),
        ("processes", _Process * 1024),
    )


def _describe(card: Card) -> _GPU:
    profile = card.profile
    return _GPU(
        name=profile.name.encode(),
        uuid=tuple(uuid.UUID(card.uuid.removeprefix("GPU-")).bytes),
        memory=profile.memory_mib * MIB,
        reserved_memory=profile.reserved_mib * MIB,
        minor=card.minor,
        pci_bus=card.pci_bus,
        pci_device_id=profile.pci_device_id,
        numa_node=card.numa_node,
        compute_major=profile.compute_capability[0],
        compute_minor=profile.compute_capability[1],
        multiprocessors=profile.multiprocessors,
        threads_per_multiprocessor=profile.threads_per_multiprocessor,
        features=profile.features,
        nvlinks=profile.nvlinks,
        sm_mhz=profile.sm_mhz,
        memory_mhz=profile.memory_mhz,
        idle_watts=profile.idle_watts,
        max_watts=profile.max_watts,
        bytes_per_nanosecond=profile.gigabytes_per_second,
        profiles=tuple(map(_describe_instance_profile, profile.mig_profiles)),
        mig_mode=card.mig_enabled,
        pending_mig_mode=card.mig_enabled,
    )


def _describe_instance_profile(profile: InstanceProfile) -> _MigProfile:
    starts = sum(1 << start for start in profile.starts)
    return _MigProfile(**profile._asdict() | {"name": profile.name.encode(), "starts": starts})


def create_state(path: Path, cards: Sequence[Card], driver_version: str, fabric: Fabric) -> None:
    branch = int(driver_version.partition(".")[0])
    state = State(
        magic=MAGIC,
        version=VERSION,
        size=ctypes.sizeof(State),
        driver_version=driver_version.encode(),
        cuda_version=next(cuda for first, cuda in _CUDA_VERSIONS.items() if branch >= first),
        gpu_count=len(cards),
        fabric=fabric,
        loaded_at=time.monotonic_ns(),
        gpus=tuple(map(_describe, cards)),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}")
    with scratch.open("wb") as file:
        file.write(ctypes.string_at(ctypes.addressof(state), State.processes.offset))
        file.truncate(ctypes.sizeof(State))
    scratch.chmod(0o666)
    scratch.replace(path)


class OpenState:
    """A node's state file, mapped so that running programs see each change to `shared`."""

    def __init__(self, descriptor: int, path: Path) -> None:
        self._descriptor = descriptor
        header = os.pread(descriptor, 16, 0)
        expected = struct.pack("8sII", MAGIC, VERSION, ctypes.sizeof(State))
        if header != expected or os.fstat(descriptor).st_size != ctypes.sizeof(State):
            raise AliquotError(f"{path} is not from this version's simulated driver: lay the node out again")
        self.shared = State.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(State)))

    def processes(self, *, alive: bool) -> list[_Process]:
        """Oldest first. With `alive`, only those whose memory the card still holds."""
        used = self.shared.processes[: self.shared.tickets]
        found = [process for process in used if not alive or self._is_on_cards(process)]
        return sorted(found, key=lambda process: int(process.ticket))

    def mig_devices(self, gpu: int) -> list[int]:
        """Their places in `shared.gpus`, in NVML's order."""
        first = MAX_GPUS + gpu * MIG_SLICES
        return [place for place in range(first, first + MIG_SLICES) if self.shared.gpus[place].compute_slices]

    def _is_on_cards(self, process: _Process) -> bool:
        return process.stage != _CHECKPOINTED and self._is_held(process.ticket)

    def _is_held(self, ticket: int) -> bool:
        question = _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 2 * ticket, 1, 0)
        kind: int = _LOCK.unpack(fcntl.fcntl(self._descriptor, linux.F_OFD_GETLK, question))[0]
        return kind != fcntl.F_UNLCK


@contextmanager
def open_state(path: Path) -> Iterator[OpenState]:
    if not path.is_file():
        raise AliquotError(f"no simulated driver is loaded there: {path} is not its state file")
    with path.open("r+b") as file:
        yield OpenState(file.fileno(), path)
